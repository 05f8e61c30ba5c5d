//! Who is who: programs, cgroups, pids that are used again, and the names of VMs.

use super::{exits, first_vcpu, latency, show, show_all, steal};
use crate::base::ids::{Pid, VcpuId};
use crate::format::dat::FileOption;
use crate::format::private::tasks::HostProcess;
use crate::format::private::vms::{HostVcpu, HostVm, HostVms};
use crate::model::fixture::{self, host_options, host_options_with, pair, scope};

/// The vCPU waits for 100 µs behind task 1, and then for 10 µs behind each of task 7's children.
fn build(children: i32) -> String {
    let mut host =
        "0 0 100 sched_switch 100 256 1=sh\n100 0 1 sched_switch 1=sh 1 1000=cc1\n".to_owned();
    for n in 0..children {
        let (time, pid) = (110 + 10 * n, 1000 + n);
        let next = if n + 1 == children { "100".into() } else { format!("{}=cc1", pid + 1) };
        host += &format!("{} 1 7 task_newtask {pid}\n", time - 15);
        host += &format!("{time} 0 {pid} sched_switch {pid}=cc1 32 {next}\n");
    }
    host
}

#[test]
fn many_short_lived_tasks_add_up_by_program_and_by_cgroup() {
    let vcpu = first_vcpu(&build(20_000), host_options_with(|_, _| {}));
    assert_eq!(
        show_all(&vcpu["by_program"], "program threads ns"),
        ["cc1 20000 200000", "sh 1 100"]
    );
    assert_eq!(show_all(&vcpu["by_cgroup"], "cgroup ns"), ["/batch 200000", "/ 100"]);
    assert_eq!(vcpu["by"].as_array().unwrap().len(), 20_001);
    assert_eq!(vcpu["unattributed_ns"], 0);
}

#[test]
fn they_add_up_in_a_wakeup_too() {
    let host = format!(
        "0 0 100 kvm_entry 0\n0 0 100 kvm_exit 1\n{}\n300 0 100 kvm_entry 0\n400 0 100 kvm_exit 1",
        build(20)
    );
    let guest = "0 0 21 sched_wakeup 30 0\n300 0 21 sched_switch 21 0 30";
    let report = latency(&scope(&pair(&host, guest)), Vec::new()).unwrap();
    assert_eq!(
        show_all(&report["worst"][0]["parts"], "comm threads ns"),
        ["cc1 20 200", "sh 1 100"]
    );
}

#[test]
fn the_threads_of_a_process_are_one_program() {
    let host = "0 0 100 sched_switch 100 256 8=GC
               10 0   8 task_newtask 9 0x10000
               20 0   8 sched_switch 8=GC 1 9=JIT
               30 0   9 sched_switch 9=JIT 1 100";
    let java = HostProcess { pid: Pid(7), name: "java".into(), threads: vec![Pid(8)] };
    let vcpu = first_vcpu(host, host_options_with(|_, tasks| tasks.processes.push(java)));
    assert_eq!(show_all(&vcpu["by_program"], "program threads ns"), ["java 2 30"]);
}

#[test]
fn a_pid_that_is_used_again_is_another_task() {
    let host = "0 0 100 sched_switch 100 256 101=vcpu
               30 0 101 sched_switch 101=vcpu 16 101=new
               40 0 101 sched_switch 101=new 1 100";
    let vcpu = first_vcpu(host, host_options());
    assert_eq!(
        show_all(&vcpu["by"], "comm tid role ns"),
        ["vcpu 101 sibling_vcpu 30", "new 101 null 10"]
    );
}

#[test]
fn the_idle_task_suffers_nothing() {
    let host = "0 0 100 sched_switch 100 256 7\n90 0 7 sched_switch 7 1 100\n95 0 100 kvm_entry 0\n99 0 100 kvm_exit 12";
    let report = steal(&scope(&pair(host, "0 0 0 tick\n99 0 0 tick"))).unwrap();
    assert_eq!(show(&report["vcpus"][0], "steal_ns suffered"), "90 []");
}

#[test]
fn a_vcpu_that_starts_later_belongs_to_the_vm_of_its_process() {
    let host = "0 0 99 task_newtask 102 0x10000
               10 0 99 sched_switch 99 1 102
               20 0 102 kvm_entry 2
               30 0 102 kvm_exit 10
               35 0 102 kvm_entry 2";
    let recording = fixture::open([fixture::file(host, host_options_with(|_, _| {}))]);
    assert_eq!(show(&steal(&scope(&recording)).unwrap()["vcpus"][2], "vm id tid"), "web 2 102");
    assert_eq!(show_all(&exits(&scope(&recording)).unwrap()["vms"], "vm"), ["web"]);
}

#[test]
fn vms_of_one_name_stay_apart() {
    let vm = |name: &str, pid: i32| HostVm {
        name: name.into(),
        pid: Pid(pid),
        vcpus: vec![HostVcpu { id: VcpuId(0), thread: Some(Pid(pid + 1)) }],
        ..HostVm::default()
    };
    let vms =
        HostVms { vms: vec![vm("web", 99), vm("web", 199), vm("数据库", 299), vm("", 399)] };
    let file = fixture::file("0 0 100 sched_switch 100 0 7", vec![FileOption::private(&vms)]);
    let recording = fixture::open([file]);
    let scope = scope(&recording);
    assert_eq!(
        show_all(&steal(&scope).unwrap()["vcpus"], "vm"),
        ["web-99", "web-199", "数据库", "unnamed-399"]
    );
    let chosen =
        |typed: &str| scope.vcpu_table.choose(typed).iter().map(|vm| vm.get()).collect::<Vec<_>>();
    for typed in ["web-199", "199", "WEB-199/0", "w…199/0"] {
        assert_eq!(chosen(typed), [1], "{typed}");
    }
    assert_eq!([chosen("web"), chosen("数据库"), chosen("db")], [vec![0, 1], vec![2], vec![]]);
}
