//! Puts into words what has held up a VM's requests.

use super::describe::Describer;
use super::findings::Group;
use super::losses::Entry;
use crate::analysis::engine::{Cause, Culprit, Detail};
use crate::base::ids::VcpuIndex;
use crate::format::private::settings::IoCgroup;
use crate::model::decode::Irq;

impl Describer<'_> {
    pub(crate) fn io_cgroup(&self, vcpu: VcpuIndex, position: Option<usize>) -> Option<&IoCgroup> {
        self.settings(vcpu)?.io_cgroups.get(position?)
    }

    /// What a request went to, beyond the threads of the VMM of `vcpu`.
    pub(crate) fn outside(&self, culprit: Culprit, vcpu: VcpuIndex) -> String {
        let irqs = &self.model.host().irqs;
        match culprit {
            Culprit::OutsideTask(task) => format!("{} answered", self.host_task(task, vcpu)),
            Culprit::OutsideIrq(Irq::NET_RX) => "the answer came over the network".into(),
            Culprit::OutsideIrq(irq) if irqs.is_tick(irq) => {
                "the VMM waited for a timer, as for a limit of its own".into()
            }
            Culprit::OutsideIrq(irq) if irqs.name(irq).contains(" vfio") => {
                format!("a device that is passed through ({})", irqs.name(irq))
            }
            Culprit::OutsideIrq(irq) => format!("{} answered", irqs.name(irq)),
            _ if self.settings(vcpu).is_some_and(|vm| vm.devices.has_passthrough) => {
                "no sign of it on the host, as with a device that is passed through".into()
            }
            _ => "nothing on the host shows what it waited for".into(),
        }
    }

    /// What was seen, if it is requests that waited.
    pub(super) fn about_io(&self, group: &Group) -> Option<Vec<String>> {
        let &Entry { vcpu, cause, culprit, .. } = group.is_of_io().then(|| group.first())?;
        let detail = group.details().first().map(|found| found.0);
        let slept = match detail {
            Some(Detail::Slept(stack)) => Some(self.place(stack, cause)),
            _ => None,
        };
        let seen = match (culprit, detail) {
            (Culprit::HostDisk(disk), _) => {
                let name = self.disks.name(disk);
                format!("Its requests waited for {name} longer than its own load explains")
            }
            (Culprit::IoLimit { disk, cgroup }, _) => {
                let (own, name) = (self.io_cgroup(vcpu, cgroup), self.disks.name(disk));
                let number = format!(" {}:{} ", disk.major(), disk.minor());
                let limits = own.into_iter().flat_map(|own| {
                    let limits = own.limits.iter().filter(|limit| limit.contains(&number));
                    limits.map(|limit| format!("{} has {limit}", own.cgroup))
                });
                let path = own.map_or("a cgroup", |own| &own.cgroup);
                let seen = format!("The limit of {path} held back its requests to {name}");
                return Some([seen].into_iter().chain(limits).collect());
            }
            (_, Some(Detail::Backend(thread))) => {
                let what = match culprit {
                    Culprit::HostTask(task) => {
                        format!("ready to run, behind {}", self.host_task(task, vcpu))
                    }
                    Culprit::Limit(limit) => format!("throttled by {}", self.roles.limit(limit)),
                    _ => "ready to run, on a CPU that stayed idle".into(),
                };
                format!("{} had work waiting and was {what}", self.host_task(thread, vcpu))
            }
            (Culprit::HostTask(thread), _) => {
                let did = slept
                    .map_or("was busy with other things".into(), |at| format!("slept in {at}"));
                format!("{} had work waiting and {did}", self.host_task(thread, vcpu))
            }
            _ if cause == Cause::DiskDevice => {
                format!("Its VMM waited for the host's storage, in {}", slept.unwrap_or_default())
            }
            _ => format!(
                "Its disk's requests left the VMM's threads: {}",
                self.outside(culprit, vcpu)
            ),
        };
        Some(vec![seen])
    }
}
