//! Small recordings for tests, written as text.
//!
//! A line is `MICROSECONDS CPU PID EVENT VALUE...`, with a value for the first few of the event's
//! fields in [`EVENTS`]. `!` before the event marks a loss before it, `^` a hard interrupt and `~`
//! a soft one. A task is called `t` and its pid, unless that is written as `7=name`. The host runs
//! one VM, `web`, on the threads 100 and 101.

use std::collections::BTreeMap;
use std::io::{Cursor, Read};
use std::sync::Arc;

use super::{AnalysisScope, HostModel, Observer, Timebase};
use crate::base::ids::{CgroupId, Cpu, MachineIndex, Pid, TraceId, VcpuId};
use crate::base::time::Timestamp;
use crate::format::bytes::c_integer;
use crate::format::dat::{
    self, Buffer, BufferData, FileOption, GuestOption, Head, Metadata, System,
};
use crate::format::dat::{Sample, TimeShift, Version};
use crate::format::event::{IN_HARD_IRQ, IN_SOFT_IRQ};
use crate::format::page::{Builder, Lost};
use crate::format::private::recording::RecordingInfo;
use crate::format::private::tasks::{HostCgroup, HostTasks};
use crate::format::private::vms::{HostVcpu, HostVm, HostVms};
use crate::timeline::{Machine, Recording};

/// Where the host has `sched_cfs_period_timer`.
pub(crate) const PERIOD_TIMER: u64 = 0x2000;
/// Where it has `sched_rt_period_timer`.
pub(crate) const REALTIME_TIMER: u64 = 0x2100;
/// Where a guest has `hrtimer_wakeup`.
pub(crate) const SLEEP_TIMER: u64 = 0x2200;

const KALLSYMS: &str = "1000 T native_cpuid\n2000 t sched_cfs_period_timer\n\
    2100 t sched_rt_period_timer\n2200 t hrtimer_wakeup\n3000 T _etext\n";

/// The system of the probes of `tracer why`. A file has their formats only if it has one's event.
const WHY: &str = "tracer_9";

/// System, name and fields. One that ends in `comm` is the name of the task in the field before it.
const EVENTS: [(&str, &str, &str); 57] = [
    ("kvm", "kvm_entry", "vcpu_id"),
    ("kvm", "kvm_exit", "exit_reason isa guest_rip"),
    ("kvm", "kvm_vcpu_wakeup", "ns"),
    ("kvm", "kvm_msr", "ecx write"),
    (
        "sched",
        "sched_switch",
        "prev_pid prev_comm prev_state next_pid next_comm next_prio prev_prio",
    ),
    ("sched", "sched_waking", "pid comm target_cpu prio"),
    ("sched", "sched_wakeup", "pid comm target_cpu prio"),
    ("sched", "sched_migrate_task", "pid dest_cpu"),
    ("irq_vectors", "local_timer_entry", ""),
    ("irq_vectors", "local_timer_exit", ""),
    ("timer", "hrtimer_start", "hrtimer expires function"),
    ("timer", "hrtimer_expire_entry", "hrtimer now function"),
    ("timer", "hrtimer_expire_exit", ""),
    ("irq", "irq_handler_entry", "irq name"),
    ("test", "tick", ""),
    ("kvm", "kvm_userspace_exit", "reason errno"),
    ("task", "task_newtask", "pid clone_flags"),
    ("cgroup", "cgroup_attach_task", "pid dst_id dst_path dst_root"),
    ("tracer", "cgroup_throttled", "id target_cpu quota period"),
    ("tracer", "cgroup_unthrottled", "id target_cpu quota period"),
    ("kvm", "kvm_pio", "port rw"),
    ("kvm", "kvm_page_fault", "fault_address"),
    ("kvm", "kvm_async_pf_not_present", "gva"),
    ("kvm", "kvm_async_pf_ready", "gva"),
    ("kvm", "kvm_hypercall", "nr a1"),
    ("kmem", "mm_page_alloc", "gfp_flags"),
    ("vmscan", "mm_vmscan_memcg_reclaim_begin", ""),
    ("compaction", "mm_compaction_begin", ""),
    ("nmi", "nmi_handler", "handler delta_ns"),
    ("csd", "csd_queue_cpu", "cpu"),
    ("irq_vectors", "call_function_entry", ""),
    ("irq_vectors", "call_function_exit", ""),
    ("irq", "softirq_entry", "vec"),
    ("irq", "softirq_exit", ""),
    ("ftrace", "print", "buf"),
    ("irq", "irq_handler_exit", ""),
    ("kvm", "kvm_mmio", "gpa type"),
    ("kvm", "kvm_fast_mmio", "gpa"),
    ("kvm", "kvm_apic_accept_irq", "apicid vec"),
    ("kvm", "kvm_apicv_accept_irq", "apicid vec"),
    ("block", "block_bio_queue", "dev sector nr_sector rwbs"),
    ("block", "block_bio_complete", "dev sector nr_sector rwbs"),
    ("block", "block_rq_issue", "dev sector nr_sector rwbs"),
    ("block", "block_rq_complete", "dev sector nr_sector rwbs"),
    ("net", "net_dev_start_xmit", "name skbaddr len queue_mapping"),
    ("net", "netif_receive_skb", "name skbaddr len"),
    ("skb", "kfree_skb", "skbaddr reason"),
    ("tracer", "io_held", "major minor sector bytes flags cgroup"),
    ("tracer", "tap_written", ""),
    (WHY, "fault_new_page", ""),
    (WHY, "fault_swap", ""),
    (WHY, "fault_page_moves", ""),
    (WHY, "fault_file", ""),
    (WHY, "fault_user", ""),
    (WHY, "fault_read_only", "zeros mergeable file"),
    (WHY, "fault_numa", ""),
    (WHY, "page_logged", ""),
];

/// As in the kernel's `kvm_exit`, `isa` chooses between Intel's table and AMD's.
const EXIT_FORMAT: &str = r#""reason %s%s%s", (REC->isa == 1) ?
    __print_symbolic(REC->exit_reason & 0xffff, { 1, "EXTERNAL_INTERRUPT" }, { 10, "CPUID" },
        { 12, "HLT" }, { 32, "MSR_WRITE" }, { 33, "INVALID_STATE" }, { 30, "IO_INSTRUCTION" },
        { 31, "MSR_READ" }, { 40, "PAUSE_INSTRUCTION" }, { 48, "EPT_VIOLATION" }) :
    __print_symbolic(REC->exit_reason, { 0x000 + 10, "read_cr10" }, { 0x072, "cpuid" }, { 0x078, "hlt" }),
    (REC->isa == 1 && REC->exit_reason & ~0xffff) ? " " : "",
    (REC->isa == 1) ? __print_flags(REC->exit_reason & ~0xffff, " ", { 0x80000000, "FAILED_VMENTRY" }) : """#;

fn metadata(script: &str) -> Metadata {
    let has_probes = EVENTS.iter().any(|event| event.0 == WHY && script.contains(event.1));
    let mut metadata = Metadata { kallsyms: KALLSYMS.into(), ..Metadata::default() };
    for (id, (system, name, fields)) in
        (1..).zip(EVENTS).filter(|(_, event)| has_probes || event.0 != WHY)
    {
        let mut text = format!(
            "name: {name}\nID: {id}\nformat:\n\
             \tfield:unsigned short common_type;\toffset:0;\tsize:2;\tsigned:0;\n\
             \tfield:unsigned char common_flags;\toffset:2;\tsize:1;\tsigned:0;\n\
             \tfield:int common_pid;\toffset:4;\tsize:4;\tsigned:1;\n\n"
        );
        for (offset, field) in (8..).step_by(8).zip(fields.split_whitespace()) {
            let c = if field.ends_with("comm") || is_text(field) {
                format!("char {field}[8]")
            } else {
                format!("u64 {field}")
            };
            text += &format!("\tfield:{c};\toffset:{offset};\tsize:8;\tsigned:0;\n");
        }
        let print = if name == "kvm_exit" { &EXIT_FORMAT.replace('\n', "") } else { "\"\"" };
        text += &format!("\nprint fmt: {print}\n");
        metadata.systems.push(System { name: system.into(), formats: vec![text.into()] });
    }
    metadata
}

fn is_text(field: &str) -> bool {
    field.ends_with("path") || ["buf", "name", "rwbs", "cgroup"].contains(&field)
}

fn payload(pid: i32, event: &str, values: &[&str]) -> Vec<u8> {
    let name = event.trim_start_matches(['!', '^', '~']);
    let id = EVENTS.iter().position(|known| known.1 == name).expect(name);
    let flag = |mark, flag| if event.contains(mark) { flag } else { 0 };
    let flags = flag('^', IN_HARD_IRQ) | flag('~', IN_SOFT_IRQ);
    let mut bytes = [&(id as u16 + 1).to_ne_bytes()[..], &[flags, 0], &pid.to_ne_bytes()].concat();
    let (mut values, mut name) = (values.iter(), String::new());
    for field in EVENTS[id].2.split_whitespace() {
        if field.ends_with("comm") {
            bytes.extend(format!("{name:\0<8}").bytes());
        } else if is_text(field) {
            bytes.extend(format!("{:\0<8}", values.next().unwrap_or(&"")).bytes());
        } else {
            let usual = match field {
                "isa" => "1",
                _ if field.ends_with("prio") => "120",
                _ => "0",
            };
            let value = values.next().copied().unwrap_or(usual);
            let (number, given) = value.split_once('=').unwrap_or((value, ""));
            name = if given.is_empty() { format!("t{number}") } else { given.into() };
            bytes.extend(c_integer(number).expect(value).to_ne_bytes());
        }
    }
    bytes
}

/// The bytes of a file with these events.
pub(crate) fn file(script: &str, options: Vec<FileOption>) -> Vec<u8> {
    let head = Head { metadata: metadata(script), cpus: 2, options };
    let mut cpus = BTreeMap::new();
    for line in script.lines().filter(|line| !line.trim().is_empty()) {
        let words: Vec<_> = line.split_whitespace().collect();
        let number = |at: usize| c_integer(words[at]).expect(line);
        let start = || (Builder::new(head.metadata.layout(), 4096), Vec::new());
        let (builder, pages) = cpus.entry(Cpu(number(1) as u32)).or_insert_with(start);
        let lost = words[3].contains('!').then_some(Lost { count: Some(7) });
        builder.push(
            pages,
            Timestamp(number(0) * 1000),
            lost,
            &payload(number(2) as i32, words[3], &words[4..]),
        );
    }
    let pages = cpus.into_iter().map(|(cpu, (mut builder, mut pages))| {
        builder.flush(&mut pages);
        (cpu, Box::new(Cursor::new(pages)) as Box<dyn Read>)
    });
    let data = BufferData::Pages(pages.collect());
    let top = Buffer { name: String::new(), clock: "mono".into(), page_size: 4096, data };
    let mut out = Cursor::new(Vec::new());
    dat::write(&mut out, &head, Version::V6, vec![top]).unwrap();
    out.into_inner()
}

pub(crate) fn host_options() -> Vec<FileOption> {
    let vcpus = vec![(Cpu(0), Pid(100)), (Cpu(1), Pid(101))];
    let guest = GuestOption { name: "web".into(), trace_id: TraceId(2), vcpus };
    vec![FileOption::TraceId(TraceId(1)), FileOption::Guest(guest)]
}

pub(crate) fn cgroup(id: u32, path: &str, threads: &[i32]) -> HostCgroup {
    HostCgroup {
        id: CgroupId(id),
        path: path.into(),
        threads: threads.iter().copied().map(Pid).collect(),
        ..HostCgroup::default()
    }
}

/// For a host whose file says that `web` is in the cgroup 3, `/vms/web`, with the threads 99 to
/// 101, and that the tasks 7 and 8 are in the cgroup 4, `/batch`. `/vms` is 2.
pub(crate) fn host_options_with(
    change: impl FnOnce(&mut HostVm, &mut HostTasks),
) -> Vec<FileOption> {
    let vcpu = |id: u32| HostVcpu { id: VcpuId(id), thread: Some(Pid(100 + id as i32)) };
    let mut vm = HostVm {
        name: "web".into(),
        pid: Pid(99),
        vcpus: vec![vcpu(0), vcpu(1)],
        ..HostVm::default()
    };
    let mut tasks = HostTasks {
        probed: true,
        cgroups: vec![
            cgroup(1, "/", &[1]),
            cgroup(2, "/vms", &[]),
            cgroup(3, "/vms/web", &[99, 100, 101]),
            cgroup(4, "/batch", &[7, 8]),
        ],
        ..HostTasks::default()
    };
    change(&mut vm, &mut tasks);
    let stored = [FileOption::private(&HostVms { vms: vec![vm] }), FileOption::private(&tasks)];
    [host_options(), stored.into()].concat()
}

/// For a host whose recorder was killed.
pub(crate) fn killed_host_options() -> Vec<FileOption> {
    let killed = RecordingInfo { failure: Some("it was killed".into()), ..Default::default() };
    [host_options(), vec![FileOption::private(&killed)]].concat()
}

/// For a guest whose times are moved by `offset` nanoseconds.
pub(crate) fn guest_options(offset: i64) -> Vec<FileOption> {
    let cpus = vec![vec![Sample::new(Timestamp(0), offset)]; 2];
    let shift = TimeShift { host: TraceId(1), interpolate: false, cpus };
    vec![FileOption::TraceId(TraceId(2)), FileOption::TimeShift(shift)]
}

pub(crate) fn open(files: impl IntoIterator<Item = Vec<u8>>) -> Recording {
    let read =
        |(name, bytes): (&str, Vec<u8>)| Machine::read(name.as_ref(), Arc::new(bytes)).unwrap();
    Recording::new(["host.dat", "guest.dat"].into_iter().zip(files).map(read).collect())
}

pub(crate) fn pair(host: &str, guest: &str) -> Recording {
    open([file(host, host_options()), file(guest, guest_options(0))])
}

pub(crate) fn scope(recording: &Recording) -> AnalysisScope<'_> {
    AnalysisScope::new(recording, MachineIndex(0), Timebase::Stored)
}

pub(crate) fn run<'a>(scope: &'a AnalysisScope<'a>, observer: &mut impl Observer) -> HostModel<'a> {
    HostModel::run(scope, observer, &|_| {})
}
