//! What each machine is called. No name is empty, and no two machines share one.

use std::collections::HashMap;
use std::path::Path;

use super::Machine;
use crate::files::guest_name_in;
use crate::format::dat::{GuestOption, Head};
use crate::format::private::vms::{HostVm, HostVms};

/// The guests that `host` lists. `file_of` gives the path of one whose file is at hand.
///
/// trace-cmd stores an empty name for a guest that was given by its CID. Such a guest is called as
/// in the host's list of VMs, or else as in its file's name. Guests of one name get a number each:
/// the pid of the VMM, or else their place in the list.
pub(super) fn guests<'a>(
    (host, path): (&Head, &Path),
    file_of: impl Fn(&GuestOption) -> Option<&'a Path>,
) -> Vec<GuestOption> {
    let mut guests: Vec<GuestOption> = host.guests().cloned().collect();
    if guests.is_empty() {
        return guests;
    }
    let vms: Vec<HostVm> = host.private::<HostVms>().flatten().flat_map(|all| all.vms).collect();
    let mut by_thread = HashMap::new();
    for vm in &vms {
        by_thread.extend(vm.vcpus.iter().filter_map(|vcpu| Some((vcpu.thread?, vm))));
    }
    let vm_of =
        |guest: &GuestOption| guest.vcpus.iter().find_map(|(_, t)| by_thread.get(t).copied());

    for guest in guests.iter_mut().filter(|guest| is_blank(&guest.name)) {
        let listed = vm_of(guest).map(|vm| vm.name.clone());
        let by_file = file_of(guest).map(|file| guest_name_in(path, file));
        let name = listed.into_iter().chain(by_file).find(|name| !is_blank(name));
        guest.name = name.unwrap_or_else(|| "guest".into());
    }
    for index in repeated(guests.iter().map(|guest| guest.name.as_str())) {
        let number = vm_of(&guests[index]).map_or(index as i64 + 1, |vm| vm.pid.0.into());
        guests[index].name += &format!("-{number}");
    }
    guests
}

/// Calls machines by their paths where they have one name, as those of two recordings do.
pub(super) fn tell_apart(machines: &mut [Machine]) {
    for index in repeated(machines.iter().map(Machine::name)) {
        machines[index].name = machines[index].path().display().to_string();
    }
}

/// The positions of the names that come more than once.
pub(crate) fn repeated<'a>(names: impl Iterator<Item = &'a str> + Clone) -> Vec<usize> {
    let mut counts = HashMap::<&str, usize>::new();
    names.clone().for_each(|name| *counts.entry(name).or_default() += 1);
    names.enumerate().filter(|(_, name)| counts[name] > 1).map(|(index, _)| index).collect()
}

fn is_blank(name: &str) -> bool {
    name.trim().is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ids::{Cpu, Pid, TraceId, VcpuId};
    use crate::format::dat::FileOption;
    use crate::format::private::vms::HostVcpu;

    /// Guest N has the thread 101 + N. The host's list has only the first, as `listed` with pid 100.
    fn names(stored: &[&str], file: Option<&str>) -> Vec<String> {
        let mut head = Head::default();
        for (n, name) in (0..).zip(stored) {
            let (trace_id, vcpus) = (TraceId(n as u64), vec![(Cpu(0), Pid(101 + n))]);
            head.options.push(FileOption::Guest(GuestOption {
                name: (*name).into(),
                trace_id,
                vcpus,
            }));
        }
        let vcpus = vec![HostVcpu { id: VcpuId(0), thread: Some(Pid(101)) }];
        let vm = HostVm { name: "listed".into(), pid: Pid(100), vcpus, ..HostVm::default() };
        let mut list = HostVms::default();
        list.vms.push(vm);
        head.add_private(&list);
        let guests = guests((&head, "a/t.dat".as_ref()), |_| file.map(Path::new));
        guests.into_iter().map(|guest| guest.name).collect()
    }

    #[test]
    fn a_guest_without_a_name_has_its_vms_or_its_files() {
        assert_eq!(names(&["", " ", "db"], Some("a/t-vm1.dat")), ["listed", "vm1", "db"]);
        assert_eq!(names(&["db", ""], Some("other.dat")), ["db", "other"]);
        assert_eq!(names(&["db", "", ""], None), ["db", "guest-2", "guest-3"]);
    }

    #[test]
    fn guests_of_one_name_are_numbered() {
        assert_eq!(names(&["web", "web", "网", "库"], None), ["web-100", "web-2", "网", "库"]);
    }
}
