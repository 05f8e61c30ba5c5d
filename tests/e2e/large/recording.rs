//! Recording on a host that has many VMs, CPUs or tasks.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::{Lab, marks};
use xtask::{pair, plants};

use crate::support::{CTRL_C, begin, end, expect, states, stock_report};

/// How many of KVM's events and how many switches a file has of the VM `bystander`, by stock's report.
fn events_of_bystander(lab: &Lab, file: &str) -> Result<[usize; 2]> {
    let report = stock_report(lab, &[file])?;
    ensure!(report.lines().any(|line| line.contains("qemu") && line.contains(" kvm_exit: ")));
    let count = |event| {
        report.lines().filter(|line| line.contains("tiny-vm-") && line.contains(event)).count()
    };
    Ok([" kvm_", " sched_switch: "].map(count))
}

/// A VM that nobody asks about has no exit recorded, and is still named as the culprit.
pub(super) fn other_vms(lab: &Lab) -> Result<()> {
    plants::install(lab)?;
    lab.run(
        ". /opt/lab/plants.sh; settle; busy 0; start_agent 1
         spawn other /usr/local/bin/taskset -c 1 tiny-vm -name bystander vm vcpu=0 spin=0
         wait_for grep -q ready other.log",
    )?;
    let before = states(lab, &[])?;
    let answer: Value = serde_json::from_str(&lab.run("tracer why vm1 --for 1 --json")?)?;
    let first = &answer["findings"][0];
    ensure!(first["cause"] == "cpu.other_vm" && first["culprit"]["vm"] == "bystander", "{answer}");
    let [exits, switches] = events_of_bystander(lab, "why.dat")?;
    ensure!(exits == 0 && switches > 0, "{exits}, {switches}");
    let steal: Value = serde_json::from_str(&lab.native.run("tracer steal why.dat --json")?)?;
    assert_eq!(steal["vcpus"].as_array().map(Vec::len), Some(2), "{steal}");
    let refusal = lab.native.sh("tracer why -i why.dat bystander")?;
    expect(&refusal, 1, &["lacks the exits of bystander", "--kvm"])?;

    for (flags, has_exits) in
        [("-A 3", false), ("--kvm -A vm1", true), ("--io -e kvm_exit -A vm1", true)]
    {
        lab.run(&format!("tracer record {flags} sleep 0.3"))?;
        let [exits, switches] = events_of_bystander(lab, "trace.dat")?;
        ensure!((exits > 0) == has_exits && switches > 0, "{flags}: {exits}, {switches}");
    }
    assert_eq!(states(lab, &[])?, before);
    lab.run("! grep -v none /sys/kernel/tracing/events/kvm/*/filter").map(drop)
}

/// A new vCPU of the chosen VM gets a pid from among those that are left out.
pub(super) fn new_vcpu(lab: &Lab) -> Result<()> {
    lab.run(
        "start_guest 2 1,sockets=2,maxcpus=2; start_agent 2
         for pid in 20000 25000; do
           echo $pid >/proc/sys/kernel/ns_last_pid
           spawn at$pid /usr/local/bin/taskset -c 1 tiny-vm vm vcpus=1; wait_for grep -q ready at$pid.log
         done",
    )?;
    begin(lab, "--timeout 60 -A vm2")?;
    let script = format!(
        "grep -q 'common_pid > 250' /sys/kernel/tracing/events/kvm/kvm_exit/filter || exit 9
         echo 22000 >/proc/sys/kernel/ns_last_pid
         monitor 2 device_add host-x86_64-cpu,socket-id=1,core-id=0,thread-id=0
         in_guest 2 'online=/sys/devices/system/cpu/cpu1/online; wait_for test -e $online; echo 1 >$online
           taskset -c 1 cpu-hog 1000'
         {CTRL_C}"
    );
    expect(&end(lab, &script)?, 0, &["2 of 2 vCPUs mapped"])?;
    let new = pair::truth(lab, 2)?[1].thread;
    ensure!((22_000..25_000).contains(&new), "{new}");
    let is_its_exit =
        |line: &str| line.contains(&format!("-{new} ")) && line.contains(" kvm_exit: ");
    ensure!(stock_report(lab, &["trace.dat"])?.lines().any(is_its_exit));
    Ok(())
}

/// The default rings grow for the recording alone, and a size that somebody has chosen stays.
pub(super) fn rings(lab: &Lab) -> Result<()> {
    const SIZE: &str = "/sys/kernel/tracing/buffer_size_kb";
    let size_during = |flags: &str| -> Result<u64> {
        Ok(lab
            .run(&format!("tracer record -q {flags} -e sched_switch cat {SIZE}"))?
            .trim()
            .parse()?)
    };
    let before = states(lab, &[])?;
    let available: u64 =
        lab.run("awk '/^MemAvailable/ { print $2 }' /proc/meminfo")?.trim().parse()?;
    let (usual, flight) = (size_during("")?, size_during("--flight")?);
    ensure!(usual > 7000 && flight > usual && 3 * flight < available / 30, "{usual}, {flight}");
    ensure!(size_during("-b 100")? < 110);
    assert_eq!(states(lab, &[])?, before);

    lab.run("small_disk small 40m")?;
    let cramped = size_during("--flight -o small/trace.dat")?;
    ensure!(3 * cramped < 20 << 10, "{cramped}");
    lab.run(&format!("umount small; echo 200 >{SIZE}"))?;
    ensure!(size_during("")? < 210);
    lab.run(&format!("echo 1408 >{SIZE}")).map(drop)
}

/// The quick ways to undo leave just what the slow ones would.
pub(super) fn undoing(lab: &Lab) -> Result<()> {
    const FILTERS: &str =
        "cd /sys/kernel/tracing/events; grep -v '^none' sched/*/filter irq/*/filter timer/*/filter";
    lab.run(
        "cd /sys/kernel/tracing; echo 'vfs_*' >set_ftrace_filter; echo 'kvm_vcpu_*' >set_ftrace_notrace
         echo 'pid == 7' >events/sched/sched_waking/filter; echo 'vec == 1' >events/irq/softirq_raise/filter",
    )?;
    let state = || anyhow::Ok(states(lab, &[])? + &lab.run(FILTERS)?);
    let before = state()?;
    ensure!(before.contains("vfs_read") && before.contains("pid == 7"), "{before}");
    let opened = lab.run(
        "strace -f -e trace=write -o calls tracer record -q -p function -l schedule true
         grep -c '^[0-9]* *write([0-9]*, \"vfs_' calls || true",
    )?;
    assert_eq!((opened.trim(), state()?), ("0", before.clone()));

    lab.run("tracer record -q -e sched -f 'pid > 0' -e irq:softirq_e* -f 'vec > 0' -e timer -f 'common_pid > 0' true")?;
    assert_eq!(state()?, before);
    lab.run("tracer start -e sched -f 'pid > 0' -e irq -f 'common_pid > 0'; tracer reset")?;
    assert_eq!(lab.sh(FILTERS)?.stdout, "");
    Ok(())
}

/// The kernel's table holds 4,096 names, or a few more.
pub(super) fn many_tasks(lab: &Lab) -> Result<()> {
    const TASKS: usize = 9000;
    lab.run(&format!("tracer record -q -e {} marker storm 1 {TASKS}", marks::EVENT))?;
    let report = stock_report(lab, &["trace.dat"])?;
    let marks: Vec<_> = report.lines().filter(|line| line.contains("fadvise")).collect();
    let named = marks.iter().filter(|line| line.contains(" marker-")).count();
    assert_eq!(marks.len(), TASKS);
    // The kernel saves no name while another CPU, or a reader, holds the table's lock.
    ensure!(named > TASKS * 98 / 100, "{named} have a name");
    Ok(())
}

/// Nothing piles up, on the host or in an agent.
pub(super) fn fifty_in_a_row(lab: &Lab) -> Result<()> {
    const HELD: &str =
        "cd /proc/$(cat /run/agent.pid); ls fd | wc -l; awk '/^RssAnon/ { print $2 }' status";
    let held = |n| -> Result<Vec<u64>> {
        Ok(lab.guest_run(n, HELD)?.lines().map(str::parse).collect::<Result<_, _>>()?)
    };
    lab.run("start_agent 1; start_agent 2")?;
    let (before, mut early) = (states(lab, &[1, 2])?, Vec::new());
    for round in 1..=50 {
        let said = lab.run(
            "tracer record --fail-on-loss -A vm1 -A vm2 sleep 0.2 2>&1; cp trace*.dat /out/",
        )?;
        ensure!(said.matches("2 of 2 vCPUs mapped").count() == 2, "{round}: {said}");
        lab.native.run("tracer check trace.dat")?;
        if round == 10 {
            early = vec![held(1)?, held(2)?];
        }
    }
    assert_eq!(states(lab, &[1, 2])?, before);
    for (early, late) in early.iter().zip([held(1)?, held(2)?]) {
        ensure!(
            late[0] == early[0] && late[1] < early[1] * 3 / 2 + 4096,
            "{early:?}, then {late:?}"
        );
    }
    lab.run(
        "! ls -d *.spool /sys/kernel/tracing/instances/*; ! bpftool prog | grep -e kvm -e survey",
    )
    .map(drop)
}

/// The host could have 255 CPUs, and a guest has as many as the host.
pub(super) fn many_cpus(lab: &Lab) -> Result<()> {
    lab.set_timeout(Duration::from_secs(900));
    let cpus = lab.config.cpus;
    assert_eq!(lab.run("cat /sys/devices/system/cpu/possible")?.trim(), "0-254");
    lab.run(&format!(
        "start_guest 2 {cpus}; taskset -a -p -c 1-{} $(cat /run/vm2.pid); start_agent 2",
        cpus - 1
    ))?;
    let threads: Vec<_> = pair::truth(lab, 2)?.iter().map(|vcpu| vcpu.thread).collect();
    for method in ["kvm", "cpuid", "ptp"] {
        let said = lab.run(&format!(
            "ulimit -Sn 256; tracer record --timeout 60 --tsync {method} -A vm2 sleep 1 2>&1; cp trace*.dat /out/"
        ))?;
        ensure!(said.contains(&format!("{cpus} of {cpus} vCPUs mapped")), "{said}");
        assert_eq!(pair::threads(&lab.native, "trace.dat", "vm2")?, threads, "{method}");
        if method != "ptp" {
            let windows = pair::windows(&lab.native, "trace.dat", "trace-vm2.dat", &threads)?;
            ensure!(windows.judged > 20 && windows.outside == 0, "{method}: {windows:?}");
        }
    }

    plants::install(lab)?;
    let answer = lab.run(
        "signal vm2 KILL; . /opt/lab/plants.sh; settle; host_task_prepare
         spawn watch tracer watch --dir incidents; wait_for grep -q watching watch.log
         bpftool map show name STACKS | grep -q \"max_entries $((2048 + 255 * 128)) \"
         tracer why vm1 --json -- sh -ec '. /opt/lab/plants.sh; host_task_run'",
    )?;
    let answer: Value = serde_json::from_str(&answer)?;
    ensure!(answer["findings"][0]["culprit"]["comm"] == "culprit", "{answer}");
    Ok(())
}
