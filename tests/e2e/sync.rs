//! The vCPU map and the clock sync, against KVM's debugfs and as stock trace-cmd reads them.

use std::fs;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::pair::{self, Truth};

use crate::harness::Case;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("ebpf_alone", ebpf_alone).guests(2).all_kernels().clean(),
        Case::lab("each_fallback_alone", each_fallback_alone).full().clean(),
        Case::lab("mono_and_a_pause", mono_and_a_pause).full().clean(),
        Case::lab("twenty_of_twenty", twenty_of_twenty).full().clean(),
        Case::lab("other_clocks", other_clocks).full().clean(),
        Case::lab("stock_agents", stock_agents).full().clean(),
        Case::lab("stock_hosts", stock_hosts).full(),
        Case::lab("hybrid_tcp_and_sparse_ids", hybrid_tcp_and_sparse_ids).full(),
        Case::lab("clock_jumps", clock_jumps).full(),
    ]
}

/// Leaves eBPF as the only source. What follows it has no debugfs.
const EBPF_ALONE: &str = "TRACER_DISABLE=ftrace,debugfs,names unshare -m \
                          sh -c 'umount /sys/kernel/debug && exec \"$@\"' sh";

/// Runs a command that records into `t.dat`, fetches the files, and gives what it said.
fn record(lab: &Lab, command: &str) -> Result<String> {
    lab.run(&format!(
        "rm -f t.dat t-*.dat /out/t.dat /out/t-*.dat
         {command} >said 2>&1 || {{ cat said >&2; false; }}
         cp t.dat t-*.dat /out/; cat said"
    ))
}

fn stop_agent(lab: &Lab, n: u8) -> Result<()> {
    lab.guest_run(n, "signal agent TERM; await agent || true").map(drop)
}

/// The exit status of `tracer check`, and what it says of the guest.
fn check(lab: &Lab, host: &str, guest: &str) -> Result<(i32, Value)> {
    let output = lab.native.sh(&format!("tracer check --json {host} {guest}"))?;
    let report: Value = serde_json::from_str(&output.stdout).context(output.stderr)?;
    let guests = report["guests"].as_array().context("no guests")?;
    let given = guests.iter().find(|guest| guest["events"].as_u64() > Some(0));
    Ok((output.status, given.with_context(|| format!("no events: {report}"))?.clone()))
}

fn threads(truth: &[Truth]) -> Vec<i64> {
    truth.iter().map(|vcpu| vcpu.thread).collect()
}

/// Every vCPU of guest `n` has its true thread in the file.
fn assert_mapped(lab: &Lab, n: u8, truth: &[Truth]) -> Result<()> {
    assert_eq!(pair::threads(&lab.native, "t.dat", &format!("vm{n}"))?, threads(truth));
    Ok(())
}

/// The map is true, and both readers find every event of guest `n` inside its vCPU's windows.
/// Gives what `check` says of the guest.
fn assert_good(lab: &Lab, n: u8, truth: &[Truth], method: &str) -> Result<Value> {
    assert_mapped(lab, n, truth)?;
    let file = format!("t-vm{n}.dat");
    let (status, guest) = check(lab, "t.dat", &file)?;
    assert_eq!((status, guest["method"].as_str()), (0, Some(method)), "{guest}");
    assert!(guest["judged"].as_u64() > Some(20), "{guest}");
    let windows = pair::windows(&lab.native, "t.dat", &file, &threads(truth))?;
    assert!(windows.judged > 20 && windows.outside == 0, "{windows:?} of {guest}");
    Ok(guest)
}

/// For a method whose bound is wider than the slack in the windows: no event of guest `n` lies
/// further outside them than the file says that it can.
fn assert_within_bound(lab: &Lab, n: u8, method: &str) -> Result<()> {
    let (_, guest) = check(lab, "t.dat", &format!("t-vm{n}.dat"))?;
    assert!(guest["method"] == method && guest["judged"].as_u64() > Some(20), "{guest}");
    let bound = guest["bound_ns"].as_u64().context("no bound")?;
    assert!(guest["outside_max_ns"].as_u64().unwrap_or(0) <= bound, "{guest}");
    Ok(())
}

/// The file holds one offset for each CPU, or the same throughout, and that is KVM's.
fn assert_exact(lab: &Lab, n: u8, truth: &[Truth]) -> Result<()> {
    let mut offsets = pair::offsets(&lab.native, &format!("t-vm{n}.dat"))?;
    offsets.iter_mut().for_each(Vec::dedup);
    assert_eq!(offsets, truth.iter().map(|vcpu| [vcpu.offset]).collect::<Vec<_>>());
    Ok(())
}

/// Each round that `--verbose` has `said` of guest `n` holds KVM's offset within its bound.
fn assert_bounded(said: &str, n: u8, truth: &[Truth], method: &str) {
    let rounds = pair::rounds(said, &format!("vm{n}"));
    assert!(rounds.len() >= 2 * truth.len(), "{said}");
    for round in rounds {
        assert_eq!(round.method, method, "{said}");
        let error = round.offset.abs_diff(truth[round.cpu].offset);
        assert!(error <= round.bound, "{round:?} is off by {error}");
    }
}

fn ebpf_alone(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1 & start_agent 2; wait $!")?;
    let truths = [(1, pair::truth(lab, 1)?), (2, pair::truth(lab, 2)?)];
    // With CIDs, nothing on a VMM's command line leads to it.
    let run = |flags: &str| {
        let guests = "-A 3 --name vm1 -A 4 --name vm2";
        record(
            lab,
            &format!("{EBPF_ALONE} tracer record --verbose -o t.dat {flags} {guests} sleep 0.5"),
        )
    };
    let said = run("")?;
    assert!(said.contains("kvm from kvm_read_l1_tsc") || said.contains("kvm from kvm_entry"));
    for (n, truth) in &truths {
        let vmm = lab.run(&format!("cat /run/vm{n}.pid"))?;
        assert!(said.contains(&format!("connection belong to process {}", vmm.trim())), "{said}");
        assert_exact(lab, *n, truth)?;
        assert_eq!(assert_good(lab, *n, truth, "kvm")?["bound_ns"], 0);
    }
    lab.native.kshark_pair(&["t.dat", "t-vm1.dat", "t-vm2.dat"])?;

    for method in ["cpuid", "vsock"] {
        // The guests' events come over vsock too, and must not confuse the probes.
        let said = run(&format!("--tsync {method} --tsync-interval 100"))?;
        for (n, truth) in &truths {
            assert_bounded(&said, *n, truth, method);
            assert_good(lab, *n, truth, method)?;
        }
    }
    stop_agent(lab, 1).and(stop_agent(lab, 2))
}

fn each_fallback_alone(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let truth = pair::truth(lab, 1)?;
    // This guest's threads have no names, so `hybrid_tcp_and_sparse_ids` tries those.
    for (source, others, method) in
        [("ftrace", "debugfs,names", "ptp"), ("debugfs", "ftrace,names", "kvm")]
    {
        let tracer = format!("TRACER_DISABLE=ebpf,{others} tracer");
        let said = record(lab, &format!("{tracer} record --verbose -o t.dat -A vm1@3 true"))?;
        assert_eq!(said.matches("looking for the vCPUs without eBPF").count(), 1, "{said}");
        assert!(
            said.contains(&format!("2 of 2 vCPUs mapped by {source}, clock sync {method}")),
            "{said}"
        );
        assert_eq!(said.contains("no vsock clock sync, so trying ptp"), method == "ptp", "{said}");
        assert_mapped(lab, 1, &truth)?;
        assert_bounded(&said, 1, &truth, method);
        assert_within_bound(lab, 1, method)?;
    }
    let named = lab.sh("TRACER_DISABLE=ebpf tracer record --tsync cpuid -o no.dat -A vm1 true")?;
    assert!(named.status != 0 && named.stderr.contains("--tsync cpuid does not work"), "{named:?}");
    lab.run("test ! -e no.dat; test -z \"$(ls /sys/kernel/tracing/instances)\"")?;
    stop_agent(lab, 1)
}

/// Copies guest `n`'s file to `shifted.dat`, with all its offsets greater by `by`.
fn shift(lab: &Lab, n: u8, by: i64) -> Result<()> {
    lab.native.run(&format!("tracer convert --compression none -i t-vm{n}.dat -o shifted.dat"))?;
    let path = lab.native.dir().join("shifted.dat");
    let mut bytes = fs::read(&path)?;
    for offsets in pair::offsets(&lab.native, "shifted.dat")? {
        let encode = |by: i64| -> Vec<u8> {
            offsets.iter().flat_map(|offset| (offset + by).to_le_bytes()).collect()
        };
        let (old, new) = (encode(0), encode(by));
        let at = bytes.windows(old.len()).position(|run| run == old).context("no offsets")?;
        bytes[at..][..new.len()].copy_from_slice(&new);
    }
    Ok(fs::write(path, bytes)?)
}

/// Both readers notice when the pair that was last recorded is shifted by a millisecond.
fn assert_shift_shows(lab: &Lab, n: u8, truth: &[Truth]) -> Result<()> {
    shift(lab, n, 1_000_000)?;
    let (status, guest) = check(lab, "t.dat", "shifted.dat")?;
    assert!(status == 1 && guest["outside"].as_u64() > Some(0), "{guest}");
    assert!(pair::windows(&lab.native, "t.dat", "shifted.dat", &threads(truth))?.outside > 0);
    Ok(())
}

/// The guest's `mono` is KVM's clock, which stands still while the VM is paused.
fn mono_and_a_pause(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let truth = pair::truth(lab, 1)?;
    record(lab, "tracer record -C mono -o t.dat -A vm1 sleep 0.5")?;
    assert_good(lab, 1, &truth, "cpuid")?;
    assert_shift_shows(lab, 1, &truth)?;
    lab.native.run("mv t-vm1.dat stranger.dat")?;

    let said = record(
        lab,
        "spawn record tracer record -C mono --tsync-interval 300 -o t.dat -A vm1 \
           sh -c 'touch begun; until [ -e enough ]; do sleep 0.1; done'
         wait_for test -e begun; sleep 0.5; monitor 1 stop; sleep 2; monitor 1 cont; sleep 0.5
         touch enough; await record; cat record.log",
    )?;
    assert!(said.contains("1 clock jump") && !said.contains("unsynced"), "{said}");
    assert_good(lab, 1, &truth, "cpuid")?;
    let offsets = &pair::offsets(&lab.native, "t-vm1.dat")?[0];
    assert!(offsets[offsets.len() - 1] - offsets[0] > 1_500_000_000, "{offsets:?}");
    assert_eq!(lab.native.sh("tracer check t.dat stranger.dat")?.status, 1);
    stop_agent(lab, 1)
}

fn twenty_of_twenty(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let truth = pair::truth(lab, 1)?;
    let few = "-e sched:sched_process_exec";
    for _ in 0..20 {
        record(
            lab,
            &format!("{EBPF_ALONE} tracer record -o t.dat {few} -A 3 --name vm1 {few} true"),
        )?;
        assert_mapped(lab, 1, &truth)?;
        assert_exact(lab, 1, &truth)?;
    }
    stop_agent(lab, 1)
}

fn other_clocks(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let truth = pair::truth(lab, 1)?;
    for clock in ["local", "mono_raw", "boot"] {
        record(lab, &format!("tracer record -C {clock} -o t.dat -A vm1 sleep 0.3"))?;
        assert_good(lab, 1, &truth, "cpuid")?;
    }
    // More rounds than are kept, while nothing is saved, and a CPU that comes online among them.
    lab.guest_run(1, "echo 0 >/sys/devices/system/cpu/cpu1/online")?;
    let said = record(
        lab,
        "spawn record tracer record --verbose --flight -C mono --tsync-interval 1 -b 20000 -o t.dat \
           -e kvm:kvm_entry -e kvm:kvm_exit -A vm1
         wait_for grep -q 'round 20,' record.log
         in_guest 1 'echo 1 >/sys/devices/system/cpu/cpu1/online'
         wait_for grep -q 'round 270,' record.log
         signal record INT; await record; tail record.log",
    )?;
    assert!(said.contains("2 of 2 vCPUs mapped"), "{said}");
    assert_good(lab, 1, &truth, "cpuid")?;
    assert!(pair::offsets(&lab.native, "t-vm1.dat")?[0].len() < 260);
    stop_agent(lab, 1)
}

fn stock_agents(lab: &Lab) -> Result<()> {
    let truth = pair::truth(lab, 1)?;
    // A stock agent that has served over TCP cannot have its port again for a minute.
    for (agent, address, method) in [
        ("trace-cmd agent", "3", "kvm"),
        ("trace-cmd-3.1 agent", "3", "ptp"),
        ("trace-cmd agent -N 10.0.1.1 -p 8230", "10.0.1.2:8230", "ptp"),
        ("trace-cmd-3.1 agent -N 10.0.1.1 -p 8231", "10.0.1.2:8231", "kvm"),
    ] {
        lab.run(&format!("start_agent 1 {agent}"))?;
        let flags = format!("--verbose --notimeout --tsync {method} -o t.dat");
        let guest =
            format!("-A {address} --name vm1 -e sched:sched_switch -e irq --compression none");
        let said = record(lab, &format!("{EBPF_ALONE} tracer record {flags} {guest} sleep 0.5"))?;
        assert!(said.contains("the threads that carry the connection"), "{said}");
        assert_mapped(lab, 1, &truth)?;
        assert_bounded(&said, 1, &truth, method);
        if method == "kvm" {
            assert_exact(lab, 1, &truth)?;
            assert_good(lab, 1, &truth, method)?;
        } else {
            assert_within_bound(lab, 1, method)?;
        }
        stop_agent(lab, 1)?;
    }
    Ok(())
}

fn stock_hosts(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1 tracer agent --no-auth")?;
    let truth = pair::truth(lab, 1)?;
    let flags = "record -C x86-tsc -o t.dat -e kvm:kvm_entry -e kvm:kvm_exit \
                 -A vm1@3 -e sched:sched_switch -e irq sleep 0.5";
    for host in ["trace-cmd", "trace-cmd-3.1"] {
        record(lab, &format!("knowing_vm1 {host} {flags}"))?;
        assert_exact(lab, 1, &truth)?;
        let windows = pair::windows(&lab.native, "t.dat", "t-vm1.dat", &threads(&truth))?;
        assert!(windows.judged > 0 && windows.outside == 0, "{windows:?}");

        record(lab, &format!("{} {host} {flags}", pair::WITHOUT_KVM_SYNC))?;
        for (offsets, vcpu) in pair::offsets(&lab.native, "t-vm1.dat")?.iter().zip(&truth) {
            // No round trip takes a tenth of a second, while a wrong clock is off by far more.
            let is_near = |offset: &i64| (1..300_000_000).contains(&offset.abs_diff(vcpu.offset));
            assert!(offsets.len() == 2 && offsets.iter().all(is_near), "{offsets:?} for {vcpu:?}");
        }
    }
    Ok(())
}

fn hybrid_tcp_and_sparse_ids(lab: &Lab) -> Result<()> {
    lab.run("start_hybrid_guest 2 4,sockets=2,cores=3,maxcpus=6 -name debug-threads=on")?;
    lab.run("start_agent 2")?;
    lab.run("test -d /sys/kernel/debug/kvm/$(cat /run/vm2.pid)-*/vcpu4")?;
    let truth = pair::truth(lab, 2)?;
    let recorder = format!("{EBPF_ALONE} tracer record --verbose --timeout 60 -C mono -o t.dat");
    let said = record(lab, &format!("{recorder} -A vm2@unix:/run/vm2.vsock sleep 0.5"))?;
    assert!(said.contains("4 of 4 vCPUs mapped"), "{said}");
    assert_good(lab, 2, &truth, "cpuid")?;
    assert_shift_shows(lab, 2, &truth)?;
    stop_agent(lab, 2)?;

    lab.run("start_agent 2 tracer agent -N 10.0.2.1 --no-auth")?;
    record(lab, &format!("{recorder} -A 10.0.2.2 --name vm2 sleep 0.5"))?;
    assert_good(lab, 2, &truth, "cpuid")?;
    assert_shift_shows(lab, 2, &truth)?;
    // Without marks, the APIC ids lead to the threads.
    for (source, others) in [("ftrace", "debugfs,names"), ("names", "ftrace,debugfs")] {
        let tracer = format!(
            "TRACER_DISABLE=ebpf,{others} tracer record --timeout 60 --tsync none -o t.dat"
        );
        let said = record(lab, &format!("{tracer} -A 10.0.2.2 --name vm2 true"))?;
        assert!(
            said.contains(&format!("4 of 4 vCPUs mapped by {source}, no clock sync")),
            "{said}"
        );
        assert_mapped(lab, 2, &truth)?;
    }
    Ok(())
}

/// Records with the clock `tai` while the guest moves its date by `seconds`.
fn record_date_change(lab: &Lab, seconds: i32) -> Result<String> {
    record(
        lab,
        &format!(
            "rm -f begun enough
             spawn record tracer record -C tai --tsync-interval 200 -o t.dat -A vm1 \
               sh -c 'touch begun; until [ -e enough ]; do sleep 0.1; done'
             wait_for test -e begun
             in_guest 1 'sleep 0.5; date -s @$(($(date +%s) + {seconds})); sleep 0.5'
             touch enough; await record; cat record.log"
        ),
    )
}

fn clock_jumps(lab: &Lab) -> Result<()> {
    lab.run("start_agent 1")?;
    let truth = pair::truth(lab, 1)?;
    let said = record_date_change(lab, 1000)?;
    assert!(said.contains("1 clock jump") && !said.contains("unsynced"), "{said}");
    assert_good(lab, 1, &truth, "cpuid")?;

    let said = record_date_change(lab, -2)?;
    assert!(said.contains("1 clock jump, 2 unsynced spans"), "{said}");
    let verdict = lab.native.sh("tracer check t.dat")?;
    ensure!(verdict.status == 1 && verdict.stdout.contains("backward"), "{verdict:?}");
    Ok(())
}
