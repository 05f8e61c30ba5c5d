//! Finds the VM at the other end of a connection, and the host thread behind each guest CPU.
//!
//! A [`VmmSearch`] watches while the agent runs on one CPU after another, which wakes even idle vCPUs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use log::debug;
use tracer_common::sync::{Topic, kind};

use crate::base::ids::{Cpu, Pid, VcpuId};
use crate::kernel::bpf::FactSource;
use crate::kernel::kvm;
use crate::kernel::probes::{Attached, EntryWatch, Hooks, Probes, Subscription};
use crate::transport::Route;
use crate::vm::{self, RunningVm};

/// How many of the connection's packets are traced to the thread that delivered them.
const PACKETS: usize = 32;

/// What is known of one guest CPU's vCPU.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct MappedVcpu {
    pub(super) id: Option<VcpuId>,
    /// With the source that showed it.
    pub(super) thread: Option<(Pid, FactSource)>,
}

pub(super) struct VmmSearch {
    probes: Arc<Probes>,
    route: Option<Route>,
    deliveries: Option<Subscription>,
    /// How many packets each thread has delivered.
    carriers: BTreeMap<Pid, usize>,
    ftrace: Option<EntryWatch>,
    pub(super) vmm: Option<Pid>,
    attached: Vec<Attached>,
}

impl VmmSearch {
    /// Without a `route` no agent will go round, and only what is already known can be found.
    /// With `marks`, the caller learns the VMM from marked `cpuid`s on any transport.
    pub(super) fn begin(
        probes: &Arc<Probes>,
        route: Option<Route>,
        vmm: Option<Pid>,
        marks: bool,
    ) -> Self {
        let mut search = Self {
            probes: Arc::clone(probes),
            route,
            deliveries: None,
            carriers: BTreeMap::new(),
            ftrace: None,
            vmm,
            attached: Vec::new(),
        };
        let Some(route) = route else { return search };
        // TCP's tracepoint is slow to detach, and names the VMM less reliably.
        let needless = vmm.is_some() || (marks && matches!(route, Route::Tcp { .. }));
        let delivery = Delivery::of(route).filter(|_| !needless);
        match probes.reads_vcpus().and_then(|()| probes.attach(Hooks::Entries)) {
            Ok(entries) => {
                search.attached.push(entries);
                search.deliveries = delivery.and_then(|delivery| {
                    let attached = probes.attach(delivery.hooks);
                    search.attached.push(attached.inspect_err(|error| debug!("{error:#}")).ok()?);
                    probes.subscribe(delivery.topic, PACKETS).ok()
                });
            }
            Err(error) => {
                let watch = probes.fall_back(&error, delivery.map(|it| (it.event, it.filter)));
                search.ftrace = watch.inspect_err(|error| debug!("{error:#}")).ok();
            }
        }
        search
    }

    /// Takes in what the last visit has shown.
    pub(super) fn look(&mut self) {
        for packet in self.deliveries.iter_mut().flat_map(|packets| packets.take().0) {
            *self.carriers.entry(Pid(packet.thread)).or_default() += 1;
        }
        if let Some(ftrace) = &mut self.ftrace {
            ftrace.read();
            self.carriers.clone_from(&ftrace.carriers);
        }
        self.vmm = self.vmm.or_else(|| self.carrier());
    }

    /// The VMM whose threads deliver most of the connection's packets.
    fn carrier(&self) -> Option<Pid> {
        let is_tcp = matches!(self.route, Some(Route::Tcp { .. }));
        let mut vcpus: BTreeSet<Pid> = self.probes.vcpus().iter().map(|vcpu| vcpu.thread).collect();
        vcpus.extend(self.ftrace.iter().flat_map(|ftrace| ftrace.vcpus.keys()));
        let mut votes = BTreeMap::<Pid, usize>::new();
        // A segment from a real network interrupts whatever runs, and often that is a vCPU.
        for (&thread, count) in self.carriers.iter().filter(|it| !is_tcp || !vcpus.contains(it.0)) {
            if let Some(process) = kvm::vmm_of_worker(thread) {
                *votes.entry(process).or_default() += count;
            }
        }
        let needed = if is_tcp { (self.carriers.values().sum::<usize>() / 2).max(2) } else { 1 };
        let mut likely = votes.into_iter().filter(|&(_, count)| count >= needed).map(|it| it.0);
        let vmm = likely.find(|&process| !kvm::vcpu_ids(process).is_empty());
        vmm.inspect(|vmm| debug!("the threads that carry the connection belong to process {vmm}"))
    }

    pub(super) fn vcpu_count(&self) -> Option<usize> {
        Some(kvm::vcpu_ids(self.vmm?).len()).filter(|&count| count > 0)
    }

    /// Gives the programs, for the caller to detach when nobody waits for that.
    pub(super) fn end(self) -> Vec<Attached> {
        self.attached
    }

    /// Settles on a VMM, if need be by what the VMMs say of themselves.
    pub(super) fn settle(&mut self, name: &str, hint: Option<Pid>) -> Option<Pid> {
        let peer = match self.route {
            Some(Route::Unix { peer_pid }) => peer_pid,
            _ => None,
        };
        let listed = || {
            let vms = vm::running();
            let mut fitting = vms.iter().filter(|vm| could_be_peer(vm, self.route, name));
            fitting.next().filter(|_| fitting.next().is_none()).map(|vm| vm.pid)
        };
        let peer = || peer.filter(|&peer| !kvm::vcpu_ids(peer).is_empty());
        self.vmm = self.vmm.or_else(peer).or(hint).or_else(listed);
        self.vmm
    }

    /// Fills in what `places`, one for each guest CPU, still lack. Gives the number of vCPUs.
    pub(super) fn complete(&self, places: &mut [MappedVcpu]) -> Option<usize> {
        let vmm = self.vmm?;
        let seen = self.probes.vcpus().into_iter().filter(|vcpu| vcpu.process == vmm);
        let seen: BTreeMap<VcpuId, Pid> = seen.map(|vcpu| (vcpu.id, vcpu.thread)).collect();
        let ids: BTreeSet<VcpuId> =
            kvm::vcpu_ids(vmm).into_iter().chain(seen.keys().copied()).collect();
        assign_ids(places, &ids);
        fill(places, FactSource::Ebpf, || seen);
        fill(places, FactSource::Ftrace, || {
            let entered = self.ftrace.iter().flat_map(|ftrace| &ftrace.vcpus);
            let ours = entered.filter(|&(&thread, _)| kvm::process_of(thread) == Some(vmm));
            ours.map(|(&thread, &id)| (id, thread)).collect()
        });
        fill(places, FactSource::Debugfs, || {
            let vcpus = kvm::debugfs_vcpus(vmm).inspect_err(|error| debug!("{error:#}"));
            vcpus.into_iter().flatten().filter_map(|vcpu| Some((vcpu.id, vcpu.thread?))).collect()
        });
        fill(places, FactSource::Names, || {
            let vmms =
                FactSource::Names.enabled().then(kvm::survey_without_ebpf).into_iter().flatten();
            let vcpus = vmms.filter(|it| it.pid() == vmm).flat_map(|it| it.vcpus.into_values());
            vcpus.filter_map(|vcpu| Some((vcpu.id, vcpu.thread?))).collect()
        });
        Some(ids.len())
    }
}

/// Whether what a VMM says of itself fits the guest `name` at the end of `route`.
fn could_be_peer(vm: &RunningVm, route: Option<Route>, name: &str) -> bool {
    // A CID behind a Unix socket is unknown to this kernel, and any number of VMs may share it.
    match (route, vm.cid.filter(|_| vm.vsock_socket.is_none())) {
        (Some(Route::Vsock { peer_cid, .. }), Some(cid)) => cid == peer_cid,
        _ => vm.name == name,
    }
}

/// A guest's APIC ids are KVM's ids, unless the VMM has made up others. Where they are not known,
/// the order decides: Linux numbers its CPUs as the VMM lists them, by rising id.
fn assign_ids(places: &mut [MappedVcpu], ids: &BTreeSet<VcpuId>) {
    let told: Vec<VcpuId> = places.iter().filter_map(|place| place.id).collect();
    let distinct: BTreeSet<VcpuId> = told.iter().copied().collect();
    let believed = distinct.len() == told.len() && distinct.is_subset(ids);
    let mut spare = ids.iter().copied().filter(|id| !believed || !distinct.contains(id));
    for place in places.iter_mut().filter(|place| !believed || place.id.is_none()) {
        place.id = spare.next();
    }
}

/// Asks a source only if there is something left to find.
fn fill(
    places: &mut [MappedVcpu],
    source: FactSource,
    threads: impl FnOnce() -> BTreeMap<VcpuId, Pid>,
) {
    let is_open = |place: &MappedVcpu| place.id.is_some() && place.thread.is_none();
    if !places.iter().any(is_open) {
        return;
    }
    let threads = threads();
    for (cpu, place) in (0..).map(Cpu).zip(places).filter(|(_, place)| is_open(place)) {
        if let Some(&thread) = place.id.and_then(|id| threads.get(&id)) {
            debug!("guest CPU {cpu} is thread {thread}, by {}", source.name());
            place.thread = Some((thread, source));
        }
    }
}

/// How to see a connection's packets arrive, with eBPF and with ftrace.
struct Delivery {
    hooks: Hooks,
    topic: Topic,
    event: &'static str,
    filter: String,
}

impl Delivery {
    fn of(route: Route) -> Option<Self> {
        match route {
            Route::Vsock { local_port, peer_cid, peer_port, .. } => Some(Self {
                hooks: Hooks::PacketsIn,
                topic: Topic {
                    kind: kind::VSOCK_RECEIVED,
                    subject: [local_port, peer_cid.0, peer_port],
                },
                event: "vsock/virtio_transport_recv_pkt",
                filter: format!("src_cid == {peer_cid} && dst_port == {local_port}"),
            }),
            Route::Tcp { local, peer } => Some(Self {
                hooks: Hooks::Segments,
                topic: Topic {
                    kind: kind::TCP_RECEIVED,
                    subject: [local.port().into(), 0, peer.port().into()],
                },
                event: "tcp/tcp_probe",
                filter: format!("sport == {} && dport == {}", local.port(), peer.port()),
            }),
            Route::Unix { .. } => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::Cid;

    fn assigned(told: &[Option<u32>], ids: impl IntoIterator<Item = u32>) -> Vec<Option<u32>> {
        let place = |id: &Option<u32>| MappedVcpu { id: id.map(VcpuId), thread: None };
        let mut places: Vec<MappedVcpu> = told.iter().map(place).collect();
        assign_ids(&mut places, &ids.into_iter().map(VcpuId).collect());
        places.iter().map(|place| place.id.map(|id| id.0)).collect()
    }

    #[test]
    fn a_cid_behind_a_unix_socket_is_not_that_of_a_vsock_peer() {
        let route = Route::Vsock { local_port: 1024, peer_cid: Cid(3), peer_port: 823 };
        let mut vm = RunningVm::default();
        vm.cid = Some(Cid(3));
        assert!(could_be_peer(&vm, Some(route), "web"));
        vm.vsock_socket = Some("/run/v.sock".into());
        assert!(!could_be_peer(&vm, Some(route), "web"));
    }

    #[test]
    fn sparse_ids_go_to_the_cpus_in_order_however_many_there_are() {
        assert_eq!(assigned(&[None; 4], [0, 1, 4]), [Some(0), Some(1), Some(4), None]);
        assert_eq!(assigned(&[None; 1000], (0..1000).map(|id| id * 2))[999], Some(1998));
    }

    #[test]
    fn apic_ids_win_unless_kvm_has_no_such_vcpus() {
        assert_eq!(assigned(&[Some(0), Some(4), None], [0, 2, 4]), [Some(0), Some(4), Some(2)]);
        assert_eq!(assigned(&[Some(0), Some(9)], [0, 1]), [Some(0), Some(1)]);
        assert_eq!(assigned(&[Some(0), Some(0)], [0, 1]), [Some(0), Some(1)]);
    }
}
