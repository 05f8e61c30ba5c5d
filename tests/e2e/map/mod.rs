//! The vCPU map, against KVM's own account in debugfs and what `tiny-vm` says of itself.

mod follow;
mod operators;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::lab::Lab;

use crate::harness::Case;
pub(crate) use operators::sample;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("snapshot", snapshot).all_kernels().clean(),
        Case::lab("follow", follow::changes).all_kernels().clean(),
        Case::lab("hotplug", follow::hotplug).full().clean(),
        Case::lab("full_ring", follow::full_ring).full().clean(),
        Case::lab("polling", follow::polling).clean(),
        Case::lab("late_modules", follow::late_modules).full(),
        Case::lab("metrics", operators::metrics).clean(),
        Case::lab("service", operators::service).all_kernels().clean(),
        Case::lab("service_without_btf", operators::service_without_btf).clean(),
        Case::lab("service_before_kvm", operators::service_before_kvm).full(),
        Case::lab("unstable_tsc", follow::unstable_tsc).unstable_tsc().full(),
        Case::lab("top", operators::top).clean(),
    ]
}

const UNMOUNT_DEBUGFS: &str = "umount /sys/kernel/debug";
const MOUNT_DEBUGFS: &str = "mount -t debugfs none /sys/kernel/debug";

/// A running `tiny-vm`.
struct Tiny<'a> {
    lab: &'a Lab,
    job: &'a str,
    pid: i64,
}

impl<'a> Tiny<'a> {
    /// Returns when it has carried out `commands`, up to the first `wait`.
    fn start(lab: &'a Lab, job: &'a str, commands: &str) -> Result<Self> {
        let pid = lab.run(&format!(
            "spawn {job} /usr/local/bin/taskset -c 1,2 tiny-vm {commands}
             wait_for grep -qE '^(ready|waiting|Error)' {job}.log
             if grep -A 3 ^Error {job}.log >&2; then exit 1; fi
             cat /run/{job}.pid"
        ))?;
        Ok(Self { lab, job, pid: pid.trim().parse()? })
    }

    /// The thread that it says it has last given vCPU `id`.
    fn thread(&self, id: u32) -> Result<i64> {
        self.said(&format!("vcpu {id} "))
    }

    fn said(&self, start: &str) -> Result<i64> {
        let log = self.lab.run(&format!("cat {}.log", self.job))?;
        let number = log.lines().rev().find_map(|line| line.strip_prefix(start));
        Ok(number.with_context(|| format!("no \"{start}\" in {log}"))?.parse()?)
    }

    fn kill(&self) -> Result<()> {
        self.lab.run(&format!("signal {0} KILL; await {0} || true", self.job)).map(drop)
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Each vCPU of a map as `[pid, id, tid, tsc_offset]`, in order.
fn vcpus(map: &Value) -> Vec<[i64; 4]> {
    let mut rows = Vec::new();
    for vm in list(&map["vms"]) {
        for vcpu in list(&vm["vcpus"]) {
            let cells = [&vm["pid"], &vcpu["id"], &vcpu["tid"], &vcpu["tsc_offset"]];
            rows.push(cells.map(|cell| cell.as_i64().unwrap_or(0)));
        }
    }
    rows.sort_unstable();
    rows
}

/// The same, from debugfs.
fn true_vcpus(lab: &Lab) -> Result<Vec<[i64; 4]>> {
    let lines = lab.run(
        "cd /sys/kernel/debug/kvm
         for dir in */vcpu*; do
           read tid <$dir/pid; read offset <$dir/tsc-offset
           echo \"[${dir%%-*}, ${dir##*vcpu}, $tid, $offset]\"
         done",
    )?;
    let mut rows = lines.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?;
    rows.sort_unstable();
    Ok(rows)
}

/// What `tracer map --json` prints, and what it says beside.
fn map(lab: &Lab, prefix: &str) -> Result<(Value, String)> {
    let output = lab.sh(&format!("{prefix} tracer map --json"))?;
    let said = output.stderr.clone();
    Ok((serde_json::from_str(&output.checked()?)?, said))
}

fn snapshot(lab: &Lab) -> Result<()> {
    // Sparse ids, a vCPU that has moved, one that never ran, and a child with the same files.
    let tiny =
        Tiny::start(lab, "tiny", "vm cid=77 vcpus=2 vcpu=5 vcpu=9 run=9 run=1 tsc=0:1 fork")?;
    let twins = Tiny::start(lab, "twins", "-name twin vm vcpus=1 vm vcpu=3 run=3")?;
    let qemu: i64 = lab.run("cat /run/vm1.pid")?.trim().parse()?;
    let truth = true_vcpus(lab)?;
    assert_eq!(truth.len(), 8);
    let moved = [tiny.pid, 1, tiny.thread(1)?];
    assert!(truth.iter().any(|row| row[..3] == moved), "{truth:?}");

    lab.run(UNMOUNT_DEBUGFS)?;
    let (full, said) = map(lab, "")?;
    assert_eq!((vcpus(&full), full["source"].as_str(), &*said), (truth.clone(), Some("ebpf"), ""));
    let identities: Vec<_> =
        list(&full["vms"]).iter().map(|vm| json!([vm["name"], vm["pid"], vm["cid"]])).collect();
    let twin = json!(["twin", twins.pid, null]);
    let expected = [json!(["vm1", qemu, 3]), json!(["tiny-vm", tiny.pid, 77]), twin.clone(), twin];
    assert_eq!(identities, expected);
    for vcpu in list(&full["vms"][1]["vcpus"]) {
        assert_eq!(vcpu["tsc_ratio"], 1.0);
        assert_eq!(matches!(vcpu["cpu"].as_u64(), Some(1 | 2)), vcpu["id"] != 5, "{vcpu}");
    }

    let table = lab.run("tracer map")?;
    let row: Vec<_> = table.lines().nth(1).unwrap_or_default().split_whitespace().collect();
    let [pid, id, tid, offset] = truth[0].map(|number| number.to_string());
    assert_eq!([&row[..5], &row[6..]].concat(), ["vm1", &pid, "3", &id, &tid, &offset, "1.000000"]);

    // procfs alone gives every vCPU, and the threads that sleep in theirs or bear their names.
    let (bare, _) = map(lab, "TRACER_DISABLE=ebpf")?;
    let ids = |rows: &[[i64; 4]]| rows.iter().map(|row| [row[0], row[1]]).collect::<Vec<_>>();
    assert_eq!(ids(&vcpus(&bare)), ids(&truth));
    for (found, real) in vcpus(&bare).iter().zip(&truth) {
        assert!([0, real[2]].contains(&found[2]), "{found:?} is {real:?}");
    }
    lab.run(MOUNT_DEBUGFS)?;
    let (plain, said) = map(lab, "TRACER_DISABLE=ebpf")?;
    assert_eq!((vcpus(&plain), plain["source"].as_str()), (truth, Some("procfs")));
    assert!(said.contains("without eBPF"), "{said}");

    let (own, said) = map(lab, "as_user")?;
    assert!(list(&own["vms"]).is_empty() && said.contains("only this user's VMs"), "{said}");

    lab.run(&format!("kill -9 {}", tiny.said("child ")?))?;
    tiny.kill().and(twins.kill())
}
