//! Debian's libvirt, for real.

use anyhow::{Result, ensure};
use xtask::lab::Lab;

use super::{
    assert_reaches, assert_records, command_in, cure_of, each_of, finding, json, make_busy, mapped,
    refusal, start_agent,
};
use crate::support::{MARK, expect};

pub(super) const LIBVIRT: &str = ". /opt/lab/libvirt.sh";

/// Guest 2 as the domain `web`, with an agent.
fn start_web(lab: &Lab) -> Result<()> {
    lab.add_libvirt()?;
    lab.run(&format!("{LIBVIRT}; start_libvirt_guest 2 web"))?;
    start_agent(lab, 2)
}

pub(super) fn domain(lab: &Lab) -> Result<()> {
    start_web(lab)?;
    each_of(lab, &[names, suspend, without_vsock, cpu_limits, pinning, memory_limit])
}

fn names(lab: &Lab) -> Result<()> {
    lab.run("grep -q '^Uid:.64055' /proc/$(cat /run/vm2.pid)/status")?;
    let cid = json(lab, r#"virsh dumpxml web | sed -n "s/.*<cid .*address='\(.*\)'.*/\1/p""#)?;
    let web = mapped(lab, 2)?;
    ensure!(web["name"] == "web" && web["cid"] == cid, "{web}");
    let threads =
        lab.run(r#"sed -n "s/.*<vcpu id=.* pid='\(.*\)'.*/\1/p" /run/libvirt/qemu/web.xml"#)?;
    assert_eq!(threads, format!("{}\n{}\n", web["vcpus"][0]["tid"], web["vcpus"][1]["tid"]));
    assert_records(lab, 2, "web")?;
    assert_reaches(lab, 2, &cid.to_string())
}

fn suspend(lab: &Lab) -> Result<()> {
    let script = "sleep 0.3; virsh suspend web; sleep 2; virsh resume web; sleep 0.3";
    let paused = finding(lab, "web", script, "vm.paused")?;
    ensure!(paused["worst_ns"].as_u64() >= Some(2_000_000_000), "{paused}");
    lab.run("tracer check why.dat; test -e why-web.dat; virsh suspend web")?;
    assert_eq!(lab.run(command_in(cure_of(&paused))?)?.trim(), "paused (user)");
    let error = refusal(lab, "web", &["is paused", "`virsh resume web`"])?;
    lab.run(command_in(&error)?)?;
    assert_reaches(lab, 2, "web")
}

/// The cure works as it is printed, whatever the domain is called.
fn without_vsock(lab: &Lab) -> Result<()> {
    lab.run(&format!(
        "{LIBVIRT}; domain_xml 3 'no vsock' | sed '/<vsock/d; /<kernel/s/<kernel.*//; /<cmdline/d' >bare.xml
         virsh define bare.xml; virsh start 'no vsock'"
    ))?;
    let error = refusal(lab, "'no vsock'", &["has no vsock device. ", "virsh attach-device"])?;
    ensure!(!error.contains("vhost-vsock-pci"), "{error}");
    lab.run(command_in(&error)?)?;
    for launcher in ["", "TRACER_DISABLE=ebpf"] {
        let doctor = lab.sh(&format!("{launcher} tracer doctor --timeout 2 -A 'no vsock'"))?;
        expect(&doctor, 1, &["vsock CID 5, port 823"])?;
    }
    lab.run("virsh destroy 'no vsock'")?;
    refusal(lab, "'no vsock'", &["no VM is called no vsock"]).map(drop)
}

/// The cure is run as it is printed, and lifts the limit that was found.
fn assert_lifts(lab: &Lab, finding: &serde_json::Value, file: &str) -> Result<()> {
    let read = format!("cat /sys/fs/cgroup{}/{file}", finding["culprit"]["cgroup"]);
    let is_unlimited = || -> Result<bool> {
        let text = lab.run(&read)?;
        Ok(text.trim().parse::<u64>().map_or(text.starts_with("max"), |bytes| bytes >= 1 << 62))
    };
    ensure!(!is_unlimited()?, "{finding}");
    lab.run(command_in(cure_of(finding))?)?;
    ensure!(is_unlimited()?, "{}: {finding}", lab.run(&read)?);
    Ok(())
}

fn cpu_limits(lab: &Lab) -> Result<()> {
    make_busy(lab, 2)?;
    for quota in ["vcpu_quota", "global_quota"] {
        let script = format!("virsh schedinfo web --live {quota}=20000; sleep 1.5");
        let limit = finding(lab, "web", &script, "cpu.limit")?;
        ensure!(cure_of(&limit).contains(quota), "{limit}");
        assert_lifts(lab, &limit, "cpu.max")?;
    }
    Ok(())
}

fn pinning(lab: &Lab) -> Result<()> {
    lab.run("virsh vcpupin web 0 1; virsh vcpupin web 1 2")?;
    let neighbour = finding(lab, "web", "taskset -c 1 cpu-hog 1500", "cpu.host_task")?;
    lab.run(&command_in(cure_of(&neighbour))?.replace("VCPU CPUS", "0 2"))?;
    let thread = &mapped(lab, 2)?["vcpus"][0]["tid"];
    lab.run(&format!("grep -q 'Cpus_allowed_list:.2$' /proc/{thread}/status")).map(drop)
}

fn memory_limit(lab: &Lab) -> Result<()> {
    lab.guest_run(2, "signal busy KILL; signal agent TERM")?;
    let script = "used=$(cat /sys/fs/cgroup/machine/*web*/memory.current)
        in_guest 2 'spawn grow sh -c \"sleep 1.5; exec lab-work alloc 100000\"'
        virsh memtune web --soft-limit $((used / 1024)); sleep 6";
    assert_lifts(lab, &finding(lab, "web", script, "memory.limit")?, "memory.high")
}

/// To a second libvirt on the same host, while `why` records and the map follows.
pub(super) fn migration(lab: &Lab) -> Result<()> {
    start_web(lab)?;
    let uri = lab.run(&format!("{LIBVIRT}; start_libvirt_apart there"))?;
    let source = json(lab, "cat /run/vm2.pid")?;
    lab.run("spawn map tracer map --follow --json; wait_for grep -q web map.log")?;
    lab.run(
        "virsh vcpupin web 0 1; virsh vcpupin web 1 2; virsh emulatorpin web 0
         virsh migrate-setspeed web 1; in_guest 2 'dd if=/dev/zero of=logged bs=1M count=40'",
    )?;
    lab.put(
        "/tmp/migrate",
        format!(
            ". /opt/lab/helpers.sh; set -e
             spawn migration virsh migrate web '{}' --live --unsafe --migrateuri unix:///tmp/migration
             wait_for sh -c 'virsh domjobinfo web | grep -q \"Memory processed:.*[KM]iB\"'
             in_guest 2 'taskset -c 0 lab-work write logged; {MARK} last words'; sleep 2
             virsh migrate-setspeed web 1000; await migration; sleep 2",
            uri.trim()
        ),
    )?;
    let output = lab.sh("taskset -c 0 tracer why web --json -- sh migrate")?;
    expect(&output, 0, &["web failed", "has ended, as after a shutdown or a migration"])?;
    ensure!(lab.run("virsh domstate web --reason")?.trim() == "shut off (migrated)");
    let why: serde_json::Value = serde_json::from_str(&output.stdout)?;
    let mut findings = why["findings"].as_array().into_iter().flatten();
    ensure!(findings.all(|it| it["cause"] != "unknown"), "{why}");
    // In all of the recording, the faults are at the edge of what makes a finding. The writing ends
    // just before the mark.
    let range = lab.run(
        r#"tracer report --guests why.dat | sed -n 's/.* \([0-9.]*\): print:.*last words.*/\1/p' |
           awk '{ printf "--from %.3f --to %.3f", $1 - 0.7, $1 }'"#,
    )?;
    ensure!(!range.is_empty(), "the guest's last words are missing");
    let writing = json(lab, &format!("tracer why -i why.dat --json {range}"))?;
    let mut findings = writing["findings"].as_array().into_iter().flatten();
    let logging = findings.find(|it| it["cause"] == "memory.dirty_log");
    ensure!(
        logging.is_some_and(|it| cure_of(it).contains("`virsh migrate-setspeed web")),
        "{writing}"
    );
    let check = lab.sh("tracer check why.dat")?;
    expect(&check, 1, &["ended early"])?;
    ensure!(!check.stdout.contains("larger buffer"), "{check}");

    // The same name now leads to the new VMM, and to the CID that it has there.
    lab.run(&format!("{LIBVIRT}; link_domain 2; wait_for in_guest 2 true"))?;
    let web = mapped(lab, 2)?;
    ensure!(web["name"] == "web" && web["pid"] != source, "{web}");
    let changes = lab.run("grep -v -e vcpu_mapped -e tsc_changed map.log | grep '\"web\"'")?;
    let changes: Vec<serde_json::Value> = changes.lines().flat_map(serde_json::from_str).collect();
    let story: Vec<_> =
        changes.iter().map(|it| (it["event"].as_str(), it["pid"] == source)).collect();
    let [started, stopped] = [Some("vm_started"), Some("vm_stopped")];
    assert_eq!(story, [(started, true), (started, false), (stopped, true)]);
    assert_records(lab, 2, "web")
}
