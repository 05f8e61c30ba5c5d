//! Finds the threads behind vCPUs, reads their TSC offsets, and stamps clock probes.
//!
//! The stamps around an exit are only as good as they are close to the guest's own readings. So an
//! exit is stamped first thing and an entry last thing, and the record waits for the next exit:
//! sending it raises an interrupt, which would throw the vCPU straight out again.
#![no_std]
#![no_main]

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_get_smp_processor_id};
use aya_ebpf::macros::{kprobe, kretprobe, map, raw_tracepoint, tracepoint};
use aya_ebpf::maps::{HashMap, LruHashMap, PerCpuArray};
use aya_ebpf::programs::{ProbeContext, RawTracePointContext, RetProbeContext, TracePointContext};
use aya_ebpf::{EbpfContext, Global};
use aya_log_ebpf::debug;
use bytemuck::Zeroable;
use tracer_common::sync::{MARKED_LEAF, Record, TcpLayout, Topic, Tsc, VcpuLayout, kind};
use tracer_ebpf::{Rings, current_task, field, follow, now, read};

tracer_ebpf::object!();

/// A shorter stay in the VMM is device emulation, and no pause.
const SHORTEST_PAUSE_NS: u64 = 2_000_000;
/// A guest that writes its TSC in a loop gets no more reports than this allows.
const REPORT_SPACING_NS: u64 = 10_000_000;
/// `VIRTIO_VSOCK_OP_RW`: a packet that carries data.
const VSOCK_DATA: u16 = 5;

#[unsafe(no_mangle)]
// SAFETY: a `VcpuLayout` is integers alone.
static VCPU_LAYOUT: Global<VcpuLayout> = Global::new(unsafe { core::mem::zeroed() });
#[unsafe(no_mangle)]
static TCP_LAYOUT: Global<TcpLayout> = Global::new(TcpLayout { local_port: 0, peer_port: 0 });

#[map]
static RECORDS: Rings<Record> = Rings::new();
/// How many more records of each topic user space wants.
#[map]
static SUBSCRIPTIONS: HashMap<Topic, u32> = HashMap::with_max_entries(8192, 0);
/// By thread id.
#[map]
static VCPUS: LruHashMap<u32, Vcpu> = LruHashMap::with_max_entries(8192, 0);
/// The call of `vp_notify` that is under way: its task and its time.
#[map]
static RINGING: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);

#[derive(Clone, Copy, Zeroable)]
struct Vcpu {
    /// Of its `struct kvm_vcpu`.
    address: u64,
    task: u64,
    exited: u64,
    /// The exit that is being stamped. Its kind is 0 if there is none.
    stamped: Record,
    /// When the current pause began, or 0.
    away_since: u64,
    tsc_written: u64,
    at_entry: Reported,
    at_tsc_read: Reported,
}

#[derive(Clone, Copy, Zeroable)]
struct Reported {
    tsc: Tsc,
    /// 0 for never.
    time: u64,
}

/// The vCPU that the running thread serves.
#[inline(always)]
fn current_vcpu() -> Option<&'static mut Vcpu> {
    vcpu_of(bpf_get_current_pid_tgid())
}

/// `task` must be the running one.
#[inline(always)]
fn vcpu_of(task: u64) -> Option<&'static mut Vcpu> {
    let vcpu = VCPUS.get_ptr_mut(task as u32)?;
    // SAFETY: only a thread itself touches its entry, and none of these hooks is in an interrupt
    // that could cut into another.
    Some(unsafe { &mut *vcpu })
}

/// A record of the running thread.
#[inline(always)]
fn record(topic: Topic, from: u64, number: u64) -> Record {
    let task = bpf_get_current_pid_tgid();
    let (thread, process) = (task as i32, (task >> 32) as i32);
    Record { topic, from, to: 0, tsc: Tsc::zeroed(), thread, process, number }
}

/// Whether user space wants one more record of `topic`.
#[inline(always)]
fn wanted(topic: &Topic) -> bool {
    let Some(left) = SUBSCRIPTIONS.get_ptr_mut(topic) else { return false };
    // SAFETY: the map keeps the value alive. A race between CPUs only lets an extra record through.
    unsafe {
        let Some(fewer) = (*left).checked_sub(1) else { return false };
        *left = fewer;
    }
    true
}

#[inline(always)]
fn thread_topic(kind: u32) -> Topic {
    Topic::new(kind, bpf_get_current_pid_tgid() as u32)
}

/// Reports the vCPU at `address` if that is news.
#[inline(always)]
fn report(ctx: &impl EbpfContext, kind: u32, address: u64, last: &mut Reported) -> Option<()> {
    let layout = VCPU_LAYOUT.load();
    if layout.id == 0 {
        return None;
    }
    let ratio = if layout.tsc_ratio == 0 { 0 } else { read(address, layout.tsc_ratio)? };
    let holder = if layout.is_offset_in_vm == 0 { address } else { follow(address, layout.vm)? };
    let offset = if layout.tsc_offset == 0 { 0 } else { read(holder, layout.tsc_offset)? };
    let tsc = Tsc { offset, ratio };
    if last.time != 0 && (tsc == last.tsc || now() - last.time < REPORT_SPACING_NS) {
        return None;
    }
    let id: u32 = read(address, layout.id)?;
    let seen = Record { tsc, ..record(Topic::new(kind, 0), now(), id.into()) };
    // A record that found no room is sent again next time.
    RECORDS.send(ctx, &seen).then(|| *last = Reported { tsc, time: seen.from })
}

/// The vCPU of a `kvm_entry`. It is loaded, which puts it on its task's list of preemption notifiers.
#[inline(always)]
fn entering_vcpu(ctx: &RawTracePointContext) -> Option<u64> {
    let notifiers = tracer_ebpf::field_of!(VCPU_LAYOUT: VcpuLayout, task_notifiers);
    if notifiers == 0 {
        return Some(ctx.arg(0));
    }
    let within = tracer_ebpf::field_of!(VCPU_LAYOUT: VcpuLayout, notifier);
    Some(follow(current_task(), notifiers)?.wrapping_sub(within.into()))
}

#[raw_tracepoint]
fn kvm_entry(ctx: RawTracePointContext) {
    let (Some(address), task) = (entering_vcpu(&ctx), bpf_get_current_pid_tgid()) else { return };
    let mut known = vcpu_of(task).filter(|vcpu| vcpu.address == address && vcpu.task == task);
    if known.is_none() {
        // If the map has no room, the next entry tries again.
        let _ = VCPUS.insert(task as u32, Vcpu { address, task, ..Vcpu::zeroed() }, 0);
        debug!(&ctx, "thread {} of process {} runs a vCPU", task as u32, (task >> 32) as u32);
        known = vcpu_of(task);
    }
    let Some(vcpu) = known else { return };
    if vcpu.away_since != 0 {
        let (topic, back) = (thread_topic(kind::VCPU_PAUSE), now());
        let notable = vcpu.tsc_written != 0 || back - vcpu.away_since >= SHORTEST_PAUSE_NS;
        if notable && wanted(&topic) {
            let pause = Record { to: back, ..record(topic, vcpu.away_since, vcpu.tsc_written) };
            RECORDS.send(&ctx, &pause);
        }
        (vcpu.away_since, vcpu.tsc_written) = (0, 0);
    }
    report(&ctx, kind::VCPU_AT_ENTRY, address, &mut vcpu.at_entry);
    if vcpu.stamped.topic.kind != 0 && vcpu.stamped.to == 0 {
        vcpu.stamped.to = now();
    }
}

#[raw_tracepoint]
fn kvm_exit(ctx: RawTracePointContext) {
    let exited = now();
    let Some(vcpu) = current_vcpu() else { return };
    vcpu.exited = exited;
    if vcpu.stamped.topic.kind != 0 {
        RECORDS.send(&ctx, &vcpu.stamped);
        vcpu.stamped.topic.kind = 0;
    }
}

/// For x86 alone, whose registers `ctx.arg` reads.
#[kprobe]
fn kvm_read_l1_tsc(ctx: ProbeContext) {
    if let Some(vcpu) = current_vcpu()
        && ctx.arg(0) == Some(vcpu.address)
    {
        report(&ctx, kind::VCPU_AT_TSC_READ, vcpu.address, &mut vcpu.at_tsc_read);
    }
}

/// Has the exit that is being handled stamped, if somebody wants it.
#[inline(always)]
fn stamp_exit(topic: Topic, number: u64) {
    if let Some(vcpu) = current_vcpu()
        && vcpu.exited != 0
        && vcpu.stamped.topic.kind == 0
        && wanted(&topic)
    {
        vcpu.stamped = record(topic, vcpu.exited, number);
    }
}

#[raw_tracepoint]
fn kvm_cpuid(ctx: RawTracePointContext) {
    let (leaf, nonce): (u32, u32) = (ctx.arg(0), ctx.arg(1));
    if leaf & 0xffff_0000 == MARKED_LEAF {
        stamp_exit(Topic::new(kind::MARK, nonce), (leaf & 0xffff).into());
    }
}

/// For `kvm_mmio`, `kvm_fast_mmio` and `kvm_pio`. A doorbell is always one of these.
#[raw_tracepoint]
fn device_write(_: RawTracePointContext) {
    stamp_exit(thread_topic(kind::DEVICE_WRITE), 0);
}

#[inline(always)]
fn begin_pause(tsc_written: bool) {
    let Some(vcpu) = current_vcpu() else { return };
    if vcpu.away_since == 0 {
        vcpu.away_since = now();
    }
    vcpu.tsc_written |= u64::from(tsc_written);
}

#[raw_tracepoint]
fn kvm_userspace_exit(_: RawTracePointContext) {
    begin_pause(false);
}

/// Takes only the moment. The offset is for the `kvm` method alone to know.
#[raw_tracepoint]
fn kvm_write_tsc_offset(_: RawTracePointContext) {
    begin_pause(true);
}

/// The arguments of both vsock tracepoints begin with the source's CID and port, the
/// destination's, the length, the socket type and the operation.
#[inline(always)]
fn stamp_packet(ctx: &RawTracePointContext, kind: u32, subject: [u32; 3]) {
    let (topic, length, operation): (_, u32, u16) =
        (Topic { kind, subject }, ctx.arg(4), ctx.arg(6));
    if operation == VSOCK_DATA && wanted(&topic) {
        RECORDS.send(ctx, &record(topic, now(), length.into()));
    }
}

#[raw_tracepoint]
fn virtio_transport_alloc_pkt(ctx: RawTracePointContext) {
    stamp_packet(&ctx, kind::VSOCK_SENT, [ctx.arg(1), ctx.arg(2), ctx.arg(3)]);
}

#[raw_tracepoint]
fn virtio_transport_recv_pkt(ctx: RawTracePointContext) {
    stamp_packet(&ctx, kind::VSOCK_RECEIVED, [ctx.arg(3), ctx.arg(0), ctx.arg(1)]);
}

#[tracepoint]
fn tcp_probe(ctx: TracePointContext) {
    let layout = TCP_LAYOUT.load();
    let port = |offset: u32| field::<u16>(&ctx, offset).unwrap_or(0).into();
    let subject = [port(layout.local_port), 0, port(layout.peer_port)];
    let topic = Topic { kind: kind::TCP_RECEIVED, subject };
    if wanted(&topic) {
        RECORDS.send(&ctx, &record(topic, now(), 0));
    }
}

#[kprobe]
fn vp_notify(_: ProbeContext) {
    if let Some(ringing) = RINGING.get_ptr_mut(0) {
        // SAFETY: the pointer is to this CPU's own slot.
        unsafe { *ringing = [bpf_get_current_pid_tgid(), now()] };
    }
}

#[kretprobe]
fn vp_notify_return(ctx: RetProbeContext) {
    let to = now();
    let Some(ringing) = RINGING.get_ptr_mut(0) else { return };
    // SAFETY: the pointer is to this CPU's own slot, and the helper has no preconditions.
    let ([task, from], cpu) = unsafe { (ringing.replace([0, 0]), bpf_get_smp_processor_id()) };
    let topic = Topic::new(kind::DOORBELL, cpu);
    // Another call that came in between has taken the slot, and then this one is left out.
    if from != 0 && task == bpf_get_current_pid_tgid() && wanted(&topic) {
        RECORDS.send(&ctx, &Record { to, ..record(topic, from, 0) });
    }
}
