//! `tracer map --follow`.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use xtask::lab::Lab;

use super::{MOUNT_DEBUGFS, Tiny, UNMOUNT_DEBUGFS, true_vcpus};

/// Everything that a process can put in the kernel through eBPF.
const IN_KERNEL: &str = "{ bpftool prog; bpftool link; bpftool map; } | grep -v ^[[:space:]] \
    | grep -v -e iterator -e libbpf -e pid_iter | cut -d ' ' -f 2-
    cat /sys/kernel/debug/kprobes/list /sys/kernel/tracing/kprobe_events; ls /sys/fs/bpf";

/// A running `tracer map --follow --json`.
pub(super) struct Follower<'a>(&'a Lab);

impl<'a> Follower<'a> {
    /// `launcher` goes before the command, and `options` after it.
    pub(super) fn start(lab: &'a Lab, launcher: &str, options: &str) -> Result<Self> {
        lab.run(&format!(
            "spawn follow {launcher} tracer map --follow --json {options}
             wait_for grep -qE 'following|error:' follow.log
             grep -q following follow.log || {{ cat follow.log >&2; exit 1; }}"
        ))?;
        Ok(Self(lab))
    }

    /// Waits until `count` lines match `pattern`.
    pub(super) fn expect(&self, count: usize, pattern: &str) -> Result<()> {
        let script = format!(
            "enough() {{ [ $(grep -c '{pattern}' follow.log) -ge {count} ]; }}
             PATIENCE=30 wait_for enough || {{ tail -n 30 follow.log; exit 1; }}"
        );
        self.0.run(&script).map(drop)
    }

    pub(super) fn messages(&self) -> Result<String> {
        self.0.run("grep ^tracer: follow.log")
    }

    pub(super) fn events(&self) -> Result<Vec<Value>> {
        let lines = self.0.run("grep -v ^tracer: follow.log")?;
        let events: Vec<Value> =
            lines.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        assert!(events.iter().all(|event| event["time"].as_f64() > Some(1.7e9)), "{lines}");
        Ok(events)
    }

    /// The events of one pid, in short. How often a VMM sets a new vCPU's TSC is its own affair.
    fn story(&self, pid: i64) -> Result<Vec<String>> {
        let mut story = Vec::new();
        for event in self.events()?.iter().filter(|event| event["pid"] == pid) {
            let is_mapped = |line: &String| line.starts_with(&format!("vcpu {} ", event["id"]));
            story.push(match event["event"].as_str().unwrap_or_default() {
                "vm_started" => format!("start {}", event["name"].as_str().unwrap_or_default()),
                "vcpu_mapped" => format!("vcpu {} on {}", event["id"], event["tid"]),
                "tsc_changed" if !story.iter().any(is_mapped) => continue,
                "tsc_changed" => format!("tsc {}", event["id"]),
                other => other.to_owned(),
            });
        }
        Ok(story)
    }

    /// The map that a reader of the events holds by now, in the shape of [`true_vcpus`].
    fn replayed(&self) -> Result<Vec<[i64; 4]>> {
        let mut map = BTreeMap::new();
        for event in self.events()? {
            let [pid, id, tid, offset] =
                ["pid", "id", "tid", "tsc_offset"].map(|key| event[key].as_i64().unwrap_or(0));
            match event["event"].as_str().unwrap_or_default() {
                "vcpu_mapped" => drop(map.insert((pid, id), [pid, id, tid, offset])),
                "tsc_changed" => drop(map.entry((pid, id)).and_modify(|row| row[3] = offset)),
                "vm_stopped" => map.retain(|key, _| key.0 != pid),
                _ => {}
            }
        }
        Ok(map.into_values().collect())
    }

    pub(super) fn stop(&self) -> Result<()> {
        self.0.run("signal follow TERM; await follow").map(drop)
    }
}

pub(super) fn changes(lab: &Lab) -> Result<()> {
    let before = lab.run(IN_KERNEL)?;
    lab.run(UNMOUNT_DEBUGFS)?;
    let follower = Follower::start(lab, "", "")?;
    let present = follower.events()?;
    let kinds: Vec<_> = present.iter().map(|event| &event["event"]).collect();
    assert_eq!(kinds, ["vm_started", "vcpu_mapped", "vcpu_mapped"]);

    let steps = "-name one vm cid=77 vcpus=1 wait=go vcpu=4 run=4 run=0 tsc=4:1 fork";
    let tiny = Tiny::start(lab, "tiny", steps)?;
    let first = tiny.thread(0)?;
    follower.expect(1, "vcpu_mapped.*\"one\".*\"cid\":77")?;
    lab.run("touch go; wait_for grep -q ready tiny.log")?;
    follower.expect(1, "tsc_changed.*\"id\":4.*\"tsc_offset\"")?;
    lab.run(MOUNT_DEBUGFS)?;
    let mut expected = vec![
        "start one".to_owned(),
        format!("vcpu 0 on {first}"),
        format!("vcpu 4 on {}", tiny.thread(4)?),
        format!("vcpu 0 on {}", tiny.thread(0)?),
        "tsc 4".to_owned(),
        "vm_stopped".to_owned(),
    ];
    assert_eq!(follower.replayed()?, true_vcpus(lab)?);
    // The VM has stopped although the child still holds its files.
    tiny.kill()?;
    follower.expect(1, "vm_stopped.*\"one\"")?;
    lab.run(&format!("kill -9 {}", tiny.said("child ")?))?;

    // Another VM gets the same pid.
    let thread = lab.run(&format!(
        "taskset -p 6 $$ >/dev/null
         echo {} >/proc/sys/kernel/ns_last_pid; tiny-vm -name two vm vcpus=1 wait=end exit >two.log &
         wait_for grep -q waiting two.log; wait_for grep -q '\"two\"' follow.log; touch end; wait
         sed -n 's/^vcpu 0 //p' two.log",
        tiny.pid - 1
    ))?;
    follower.expect(1, "vm_stopped.*\"two\"")?;
    expected.extend(
        ["start two", &format!("vcpu 0 on {}", thread.trim()), "vm_stopped"].map(String::from),
    );
    assert_eq!(follower.story(tiny.pid)?, expected);
    assert!(!follower.messages()?.contains("warning"));

    assert_ne!(lab.run(IN_KERNEL)?, before);
    lab.put("before", &before)?;
    lab.run(&format!(
        "signal follow KILL
         is_clean() {{ ({IN_KERNEL}) >after; cmp -s before after; }}
         PATIENCE=30 wait_for is_clean || diff before after"
    ))?;
    Ok(())
}

/// QEMU, with no more of a guest than its firmware.
pub(super) fn hotplug(lab: &Lab) -> Result<()> {
    let follower = Follower::start(lab, "", "")?;
    lab.run(
        "spawn vm2 /usr/local/bin/taskset -c 1,2 qemu-system-x86_64 -name guest=plug,debug-threads=off \
           -accel kvm -cpu host -smp 1,sockets=2,cores=3,maxcpus=6 -m 16 -nodefaults -display none \
           -device vhost-vsock-pci,guest-cid=9 -monitor unix:/run/vm2.monitor,server,nowait",
    )?;
    follower.expect(1, "vcpu_mapped.*\"plug\".*\"cid\":9")?;
    lab.run("monitor 2 device_add host-x86_64-cpu,socket-id=1,core-id=0,thread-id=0")?;
    follower.expect(1, "vcpu_mapped.*\"id\":4,.*\"plug\"")?;
    let threads =
        |rows: Vec<[i64; 4]>| rows.iter().map(|row| row[..3].to_vec()).collect::<Vec<_>>();
    assert_eq!(threads(follower.replayed()?), threads(true_vcpus(lab)?));
    lab.run("signal vm2 KILL")?;
    follower.expect(1, "vm_stopped.*\"plug\"")?;
    follower.stop()
}

/// While the follower is stopped its rings fill, and the changes after that are lost.
pub(super) fn full_ring(lab: &Lab) -> Result<()> {
    let victim = Tiny::start(lab, "victim", "-name victim vm vcpus=1")?;
    let tiny = Tiny::start(lab, "tiny", "vm vcpus=2 wait=go tsc=0:4000 run=1")?;
    let follower = Follower::start(lab, "", "--metrics 9823")?;
    let pin = |pid: i64| format!("taskset -a -p 2 {pid} >/dev/null");
    lab.run(&format!(
        "{}; {}; signal follow STOP; touch go; wait_for grep -q ready tiny.log",
        pin(tiny.pid),
        pin(victim.pid)
    ))?;
    victim.kill()?;
    lab.run("signal follow CONT")?;
    follower.expect(1, "vm_stopped.*victim")?;
    follower.expect(1, &format!("vcpu_mapped.*\"tid\":{},", tiny.thread(1)?))?;
    let truth = true_vcpus(lab)?;
    follower.expect(1, &format!("tsc_changed.*\"tsc_offset\":{},", truth[2][3]))?;
    assert_eq!(follower.replayed()?, truth);
    assert!(follower.messages()?.contains("a full ring has dropped"));

    let page = lab.run("wget -qO- http://127.0.0.1:9823/metrics")?;
    let dropped = super::operators::sample(&page, "tracer_dropped_events_total")?;
    assert!((100.0..4010.0).contains(&dropped), "{dropped}");
    tiny.kill().and(follower.stop())
}

pub(super) fn polling(lab: &Lab) -> Result<()> {
    let follower = Follower::start(lab, "env TRACER_DISABLE=ebpf", "")?;
    assert!(follower.messages()?.contains("polling procfs and debugfs without eBPF"));
    let tiny = Tiny::start(lab, "tiny", "vm vcpus=1 wait=go run=0 tsc=0:1")?;
    follower.expect(1, "vcpu_mapped.*tiny-vm")?;
    lab.run("touch go; wait_for grep -q ready tiny.log")?;
    follower.expect(2, "vcpu_mapped.*tiny-vm")?;
    follower.expect(1, "tsc_changed.*tiny-vm")?;
    assert_eq!(follower.replayed()?, true_vcpus(lab)?);
    tiny.kill()?;
    follower.expect(1, "vm_stopped.*tiny-vm")?;
    follower.stop()
}

/// KVM gives a vCPU a new offset each time that it wakes, which is no news.
pub(super) fn unstable_tsc(lab: &Lab) -> Result<()> {
    for launcher in ["", "env TRACER_DISABLE=ebpf"] {
        let follower = Follower::start(lab, launcher, "")?;
        let before = true_vcpus(lab)?;
        lab.guest_run(1, "for cpu in 0 1; do taskset -c $cpu sleep 1; done")?;
        assert_ne!(true_vcpus(lab)?, before, "the offsets are stable");
        follower.stop()?;
        let kinds: Vec<_> = follower.events()?.iter().map(|event| event["event"].clone()).collect();
        assert_eq!(kinds, ["vm_started", "vcpu_mapped", "vcpu_mapped"]);
        assert_eq!(follower.messages()?.matches("the TSC is unstable").count(), 1);
    }
    Ok(())
}

/// A service may start before KVM's modules are loaded.
pub(super) fn late_modules(lab: &Lab) -> Result<()> {
    lab.run("signal vm1 KILL; wait_for rmmod vhost_vsock; wait_for rmmod kvm_amd; rmmod kvm")?;
    let follower = Follower::start(lab, "", "")?;
    follower.expect(1, "polling.*the kvm module is not loaded")?;
    lab.run("insmod /modules/*-kvm.ko; insmod /modules/*-kvm-amd.ko")?;
    follower.expect(1, "eBPF works now")?;
    lab.run("insmod /modules/*-vhost_vsock.ko")?;
    Tiny::start(lab, "tiny", "vm cid=77 vcpus=1")?;
    let has_cid = "wait_for sh -c 'tracer map | grep -q \" 77 \"'";
    lab.run(has_cid)?;
    follower.expect(1, "vcpu_mapped.*tiny-vm")?;
    follower.expect(1, "CIDs are seen now")?;
    lab.run("signal tiny KILL")?;
    follower.expect(1, "vm_stopped.*\"cid\":77")
}
