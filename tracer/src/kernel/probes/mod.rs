//! The user-space half of the `sync` programs, and the ftrace instance that stands in for them.

mod dispatcher;
mod entries;
mod hooks;

use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use tracer_common::sync::{TcpLayout, VcpuLayout};

pub(crate) use dispatcher::Subscription;
pub(crate) use entries::EntryWatch;
pub(crate) use hooks::{Attached, Hooks};

use super::arch;
use super::bpf::{self, Loader, embedded};
use super::tracefs::Tracefs;
use crate::format::bytes::Endian;
use crate::format::event::Format;

/// The programs forget the vCPU that they have not seen for longest, when they have seen more.
const MOST_VCPUS: u32 = 8192;

/// The `sync` object in the kernel, or the reason why it is not there. All guests share it.
pub(crate) struct Probes {
    loaded: Result<Loaded, String>,
    /// Why the programs cannot read a vCPU's id.
    layout_error: Option<String>,
    layout: VcpuLayout,
    /// Whether ftrace may stand in. Unit tests must leave the machine's tracefs alone.
    ftrace: bool,
    warned: Once,
}

/// Attaching and detaching are slow, so they have a lock of their own.
struct Loaded {
    programs: Mutex<hooks::Programs>,
    dispatcher: Mutex<dispatcher::Dispatcher>,
}

impl Probes {
    /// For a host. Nothing is attached yet.
    pub(crate) fn load() -> Arc<Self> {
        let vcpu = bpf::usable().and_then(|()| vcpu_layout());
        let layout_error = vcpu.as_ref().err().map(|error| format!("{error:#}"));
        Self::with(vcpu.unwrap_or_default(), tcp_layout().unwrap_or_default(), layout_error)
    }

    /// For a guest, which stamps only packets and doorbells and so needs no layouts.
    pub(crate) fn load_in_guest() -> Arc<Self> {
        Self::with(VcpuLayout::default(), TcpLayout::default(), Some("this is a guest".into()))
    }

    fn with(vcpu: VcpuLayout, tcp: TcpLayout, layout_error: Option<String>) -> Arc<Self> {
        let load = || {
            let loader = Loader::new(embedded!("sync")).lru_map("VCPUS", MOST_VCPUS);
            let mut object =
                loader.global("VCPU_LAYOUT", &vcpu).global("TCP_LAYOUT", &tcp).load()?;
            let dispatcher = Mutex::new(dispatcher::Dispatcher::new(&mut object)?);
            anyhow::Ok(Loaded { programs: Mutex::new(hooks::Programs::new(object)), dispatcher })
        };
        let loaded = load().map_err(|error| format!("{error:#}"));
        Arc::new(Self { loaded, layout_error, layout: vcpu, ftrace: true, warned: Once::new() })
    }

    /// Probes that are not there, as on a machine without eBPF.
    #[cfg(test)]
    pub(crate) fn absent() -> Arc<Self> {
        let loaded = Err("no eBPF".into());
        let layout = VcpuLayout::default();
        Arc::new(Self { loaded, layout_error: None, layout, ftrace: false, warned: Once::new() })
    }

    /// Fails if the programs cannot tell a vCPU's id.
    pub(crate) fn reads_vcpus(&self) -> Result<()> {
        self.loaded()?;
        match &self.layout_error {
            Some(why) => Err(anyhow!("{why}")),
            None => Ok(()),
        }
    }

    /// Fails if they cannot tell the offset of its clock.
    pub(crate) fn reads_clocks(&self) -> Result<()> {
        self.reads_vcpus().and_then(|()| has_offset(&self.layout))
    }

    /// Has ftrace take over, and says `why` once for all guests. `delivery` is an event, as
    /// `system/name`, and the filter that picks a connection.
    pub(crate) fn fall_back(
        &self,
        why: &anyhow::Error,
        delivery: Option<(&str, String)>,
    ) -> Result<EntryWatch> {
        self.warned.call_once(|| log::warn!("{why:#}; looking for the vCPUs without eBPF"));
        ensure!(self.ftrace, "no ftrace");
        EntryWatch::start(delivery)
    }

    fn loaded(&self) -> Result<&Loaded> {
        self.loaded.as_ref().map_err(|why| anyhow!("{why}"))
    }
}

/// Whether [`Probes::load`] would give programs that read the offsets of clocks. This loads none.
pub(crate) fn could_read_clocks() -> Result<()> {
    bpf::usable()?;
    has_offset(&vcpu_layout()?)
}

fn has_offset(layout: &VcpuLayout) -> Result<()> {
    ensure!(layout.tsc_offset != 0, "this kernel's KVM keeps a guest's clock in an unknown place");
    Ok(())
}

fn vcpu_layout() -> Result<VcpuLayout> {
    let kvm = bpf::module_types(&bpf::kernel_types()?, "kvm")?;
    let member = |path: &str| kvm.offset("kvm_vcpu", path);
    let id = member("vcpu_id").ok().context("the kvm module is not loaded, or has no BTF")?;
    let first_of = |paths: &[&str]| paths.iter().find_map(|path| member(path).ok());
    let in_vm = arch::COUNTER_OFFSET_MEMBER.and_then(|path| kvm.offset("kvm", path).ok());
    let task_notifiers = kvm.offset("task_struct", "preempt_notifiers.first")?;
    Ok(VcpuLayout {
        id,
        vm: member("kvm")?,
        is_offset_in_vm: in_vm.is_some().into(),
        notifier: member("preempt_notifier.link")?,
        task_notifiers: if arch::ENTRY_HAS_VCPU { 0 } else { task_notifiers },
        tsc_offset: in_vm.or(first_of(arch::TSC_OFFSET_MEMBERS)).unwrap_or(0),
        tsc_ratio: first_of(arch::TSC_RATIO_MEMBERS).unwrap_or(0),
    })
}

fn tcp_layout() -> Option<TcpLayout> {
    let format = event_format(&Tracefs::mounted().ok()??, "tcp", "tcp_probe").ok()?;
    let offset = |name: &str| Some(format.field(name)?.offset as u32);
    Some(TcpLayout { local_port: offset("sport")?, peer_port: offset("dport")? })
}

fn event_format(tracefs: &Tracefs, system: &str, event: &str) -> Result<Format> {
    let text = tracefs.event_format(system, event);
    let text = text.ok().with_context(|| format!("this kernel has no event {system}:{event}"))?;
    Ok(Format::parse(system, &text, Endian::NATIVE, size_of::<usize>())?)
}

/// What these locks guard is whole after every step, so a panic elsewhere does not spoil it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
