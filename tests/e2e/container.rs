//! `record --container`, on real containers. Stock trace-cmd reads the files.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::Value;
use xtask::lab::Lab;
use xtask::lab::marks::{self, EVENT, Mark, field, pid_of};

use crate::harness::Case;
use crate::support::expect;

const HASH: &str = "4f1c9be0a7d35e2c8b6f90d1e3a5c7b9f2d4e6a8c0b1d3f5e7a9c2b4d6f8e0a1";
const WEB: &str = "container-web";
const OTHER: &str = "container-4f1c9be0a7d3";
/// The tags from this one up are those of tasks that must not be traced.
const OUTSIDE: u64 = 90;

const HELPERS: &str = r#"
# record FLAG...: starts a recording, which lasts until finish.
record() {
  rm -f on off
  spawn record tracer record "$@" marker touch on await off
  wait_for test -e on -o -s /run/record.status
  [ -e on ] || { cat record.log >&2; return 1; }
}
finish() {
  touch off
  await record || { cat record.log >&2; return 1; }
  cp trace*.dat record.log /out/
}
list=/sys/kernel/tracing/instances/container-web/set_event_pid
listed() { grep -qx "$(cat "$1")" $list; }
unfenced() { ! grep -q '^[0-9]' "${list%pid}notrace_pid"; }
unlisted() { [ -n "$(head -1 $list)" ] && ! listed "$1" && unfenced; }
# settled FILE...: the list is exactly the threads in these files, so tracer will not write to it.
settled() { [ "$(sort $list)" = "$(sort "$@")" ] && unfenced; }
"#;

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("v2", |lab| two_containers(lab, "", "")).all_kernels(),
        Case::lab("v1", |lab| two_containers(lab, "use_cgroup_v1", "/pids")).full(),
        Case::lab("hybrid_with_runc", hybrid_with_runc).full(),
        Case::lab("without_ebpf", |lab| two_containers(lab, "export TRACER_DISABLE=ebpf", ""))
            .full(),
        Case::lab("functions", functions).full(),
        Case::lab("errors", errors).clean(),
        Case::lab("reused_pid", reused_pid).full(),
        Case::lab("crowd_and_storm", crowd_and_storm).full(),
        Case::lab("births_during_writes", births_during_writes).full(),
        Case::lab("restart", |lab| restart(lab, "")).all_kernels().full(),
        Case::lab("restart_without_ebpf", |lab| restart(lab, "export TRACER_DISABLE=ebpf")).full(),
        Case::lab("losses", |lab| losses(lab, "")).all_kernels().full(),
        Case::lab("losses_without_ebpf", |lab| losses(lab, "export TRACER_DISABLE=ebpf")).full(),
        Case::lab("with_a_guest", with_a_guest).full(),
        Case::lab("engines", engines).full(),
    ]
}

fn run(lab: &Lab, script: &str) -> Result<String> {
    lab.run(&format!("{HELPERS}\n{script}"))
}

fn stock_report(lab: &Lab) -> Result<String> {
    lab.native.run("trace-cmd report -R trace.dat")
}

/// How many marks of each tag an instance has.
fn tally(marks: &[Mark], instance: &str) -> BTreeMap<u64, usize> {
    let mut counts = BTreeMap::new();
    for mark in marks.iter().filter(|mark| mark.instance == instance) {
        *counts.entry(mark.tag).or_default() += 1;
    }
    counts
}

/// Checks that our report selects the container, and shows each of `tags` by its pid inside.
fn check_pids_inside(lab: &Lab, container: &str, tags: &[u64]) -> Result<()> {
    let command = format!("tracer report -R --container {container} --container-pids trace.dat");
    let marks = marks::parse(&lab.native.run(&command)?)?;
    assert_eq!(marks.iter().map(|mark| &mark.instance).collect::<BTreeSet<_>>().len(), 1);
    for &tag in tags {
        let tagged: Vec<_> = marks.iter().filter(|mark| mark.tag == tag).collect();
        let wrong: Vec<_> = tagged.iter().filter(|mark| mark.pid != mark.own_pid).collect();
        ensure!(!tagged.is_empty() && wrong.is_empty(), "tag {tag} has wrong pids: {wrong:?}");
    }
    Ok(())
}

fn hybrid_with_runc(lab: &Lab) -> Result<()> {
    lab.add_container_engines()?;
    two_containers(lab, "use_cgroup_hybrid; RUNTIME=runc", "/pids")
}

/// Tasks get into one container in every way and leave it again, while the other stops.
///
/// The storm waits until the list has settled: a child born during a write is like a newcomer, and
/// these are gone before they can be found.
fn two_containers(lab: &Lab, setup: &str, hierarchy: &str) -> Result<()> {
    let is_v2 = hierarchy.is_empty();
    let enter = if is_v2 { "clone-into $top/web" } else { "join $top/web/cgroup.procs" };
    let threads = if is_v2 { "cgroup.threads" } else { "tasks" };
    run(
        lab,
        &format!(
            "{setup}
             top=/sys/fs/cgroup{hierarchy}
             start_container web /web marker tick 1 threads 2 3 touch ready await calm \
               storm 3 20 release touch forked await never
             start_container {HASH} /system.slice/docker-{HASH}.scope marker tick 11 await go \
               storm 12 5 touch stopping
             spawn outsider marker tick 90 await go storm 91 20 await never
             mkdir $top/web/nested
             spawn leaver marker join $top/web/nested/cgroup.procs touch leaver await go mark 4 \
               join $top/cgroup.procs touch left await late mark 92 storm 93 2
             wait_for test -e ready -a -e leaver

             record --container web -e {EVENT} -e sched_switch --container 4f1c9be0 -e {EVENT}
             ${{RUNTIME:-crun}} exec --detach --cwd /tmp --pid-file /tmp/exec web \
               marker await late mark 5 touch executed >exec.log 2>&1
             spawn moved marker join $top/web/nested/cgroup.procs touch moved await late mark 6
             spawn cloned marker {enter} touch cloned await late mark 7
             wait_for test -s moved -a -s cloned
             for task in exec moved cloned; do wait_for listed $task; done
             touch go
             wait_for test -e left -a -e stopping
             wait_for settled $top/web/{threads} $top/web/nested/{threads}
             touch calm
             wait_for test -e forked
             ${{RUNTIME:-crun}} delete --force {HASH}
             touch late
             for task in leaver moved cloned; do await $task; done
             wait_for test -e executed
             finish
             [ -z \"$(ls /sys/kernel/tracing/instances)\" ]"
        ),
    )?;
    let log = lab.native.run("cat record.log")?;
    assert_eq!(log.contains("cgroup tracepoints"), setup.contains("ebpf"), "{log}");
    assert!(log.contains("4f1c9be0a7d3 has stopped") && !log.contains("warning"), "{log}");

    let report = stock_report(lab)?;
    let marks = marks::parse(&report)?;
    let (mut web, mut other) = (tally(&marks, WEB), tally(&marks, OTHER));
    assert!(web.remove(&1).is_some() && other.remove(&11).is_some(), "{web:?} {other:?}");
    assert_eq!(web, [(2, 3), (3, 20), (4, 1), (5, 1), (6, 1), (7, 1)].into());
    assert_eq!(other, [(12, 5)].into());

    // The ticking thread never misses a tick, not even while the leaver is taken off the list.
    let ticks: Vec<_> = marks.iter().filter(|mark| mark.tag == 1).collect();
    assert!(ticks.len() > 1, "the ticking thread left no marks");
    assert!(ticks.windows(2).all(|pair| pair[1].number == pair[0].number + 1));

    // A switch belongs to the container if a member is on either side, and only then.
    let switches = report.lines().filter(|line| line.contains(" sched_switch:"));
    let sides = |line: &str| Some((field(line, "prev_pid")?, field(line, "next_pid")?));
    let switches: BTreeSet<_> = switches.filter_map(sides).collect();
    assert!(switches.iter().any(|&(from, _)| from == ticks[0].pid));
    assert!(switches.iter().any(|&(_, to)| to == ticks[0].pid));
    let outsiders = lab.run("echo 0; ls /proc/$(cat /run/outsider.pid)/task")?;
    let is_outside = |pid: &u64| outsiders.lines().any(|line| line.parse() == Ok(*pid));
    assert_eq!(switches.iter().find(|(from, to)| is_outside(from) && is_outside(to)), None);

    // Without eBPF, only a task that lives until the next listing is found.
    check_pids_inside(lab, "web", if setup.contains("ebpf") { &[1, 2] } else { &[1, 2, 3, 5] })
}

/// The function tracer has a list of its own. A busy outsider waits for any gap in either.
fn functions(lab: &Lab) -> Result<()> {
    run(
        lab,
        &format!(
            "start_container web /web marker tick 1 await calm storm 2 5 touch forked await never
             spawn outsider marker burst {OUTSIDE} 100000000
             record --container web -e {EVENT} -p function -l ksys_fadvise64_64 -l __x64_sys_fadvise64
             touch calm
             wait_for test -e forked
             spawn visitor marker join /sys/fs/cgroup/web/cgroup.procs touch visitor await go \
               mark 3 join /sys/fs/cgroup/cgroup.procs touch left await late mark 91
             wait_for test -s visitor
             wait_for listed visitor
             list=${{list%event_pid}}ftrace_pid
             wait_for listed visitor
             touch go
             wait_for test -e left
             wait_for unlisted visitor
             list=${{list%ftrace_pid}}event_pid
             wait_for unlisted visitor
             touch late
             await visitor
             finish"
        ),
    )?;
    let report = stock_report(lab)?;
    let marks = marks::parse(&report)?;
    assert_eq!(Vec::from_iter(tally(&marks, WEB).into_keys()), [1, 2, 3]);
    let calls: Vec<_> = report.lines().filter(|line| line.contains(" function:")).collect();
    let callers: BTreeSet<_> = calls.iter().filter_map(|line| pid_of(line)).collect();
    assert_eq!(callers, marks.iter().map(|mark| mark.pid).collect());
    let count = |pid| calls.iter().filter(|line| pid_of(line) == Some(pid)).count();
    let once: BTreeSet<_> = marks.iter().filter(|m| m.tag != 1).map(|m| count(m.pid)).collect();
    assert_eq!(once.len(), 1, "the visitor was traced after it had left");
    Ok(())
}

fn errors(lab: &Lab) -> Result<()> {
    let twin = HASH.replace("9be0", "0000");
    lab.run(&format!(
        "start_container web /web sleep 1000
         start_container {HASH} /docker/{HASH} sleep 1000
         start_container {twin} /docker/{twin} sleep 1000
         mkdir /sys/fs/cgroup/empty"
    ))?;
    let list = lab.run("tracer list --containers")?;
    assert!(["web", "4f1c9be0a7d3", "4f1c0000a7d3"].iter().all(|c| list.contains(c)), "{list}");

    let record = "tracer record --container";
    let cases: [(&str, &[&str]); 5] = [
        (&format!("{record} nope"), &["no container \"nope\"", "web", "4f1c9be0"]),
        (&format!("{record} 4F1C"), &["ambiguous", "4f1c9be0", "4f1c0000"]),
        (&format!("{record} /empty"), &["has no tasks", "web"]),
        (&format!("unshare --pid --fork {record} web"), &["pid namespace", "--pid=host"]),
        (&format!("{record} web -e irq --container /web"), &["container-web", "join them"]),
    ];
    for (command, words) in cases {
        let output = lab.sh(&format!("{command} -e sched true"))?;
        let says_all = words.iter().all(|word| output.stderr.contains(word));
        ensure!(output.status != 0 && says_all, "{command}: {output}");
    }
    assert_eq!(lab.run("ls /sys/kernel/tracing/instances; find . -name 'trace*'")?, "");
    lab.run(&format!(
        "for id in web {HASH} {twin}; do crun delete --force $id; done
         rmdir /sys/fs/cgroup/empty /sys/fs/cgroup/docker; rm -r /run/bundles"
    ))?;
    Ok(())
}

/// One pid goes to a member, then to an outsider, then to another member.
fn reused_pid(lab: &Lab) -> Result<()> {
    run(
        lab,
        &format!(
            "start_container web /web marker await go storm 1 1 touch first await late storm 2 1 \
               touch second await never
             spawn outsider marker await between storm {OUTSIDE} 1 touch outsider
             echo 20001 >pid
             record --container web -e {EVENT}
             # Only built-in commands come between choosing the next pid and its use.
             fork_as_20001() {{
               echo 20000 >/proc/sys/kernel/ns_last_pid; : >$1
               until [ -e $2 ]; do :; done
               wait_for unlisted pid; sleep 1
             }}
             trace-cmd start -B all -e {EVENT}
             fork_as_20001 go first; fork_as_20001 between outsider; fork_as_20001 late second
             finish
             grep -c 'marker-20001' /sys/kernel/tracing/instances/all/trace | grep -x 3"
        ),
    )?;
    let marks = marks::parse(&stock_report(lab)?)?;
    assert_eq!(Vec::from_iter(marks.iter().map(|m| (m.tag, m.pid))), [(1, 20001), (2, 20001)]);
    check_pids_inside(lab, "web", &[1, 2])
}

fn crowd_and_storm(lab: &Lab) -> Result<()> {
    lab.set_timeout(2 * Lab::TIMEOUT);
    run(
        lab,
        &format!(
            "start_container web /web marker threads 1 10000 touch ready await late release \
               touch released await never
             spawn storm marker join /sys/fs/cgroup/web/cgroup.procs touch joined await go storm 2 2000
             PATIENCE=200 wait_for test -e ready -a -e joined
             record --container web -e {EVENT}
             spawn outsider marker tick {OUTSIDE} await go storm 91 2000
             touch go
             await storm; await outsider
             touch late
             PATIENCE=200 wait_for test -e released
             finish"
        ),
    )?;
    assert_eq!(tally(&marks::parse(&stock_report(lab)?)?, WEB), [(1, 10_000), (2, 2000)].into());
    check_pids_inside(lab, "web", &[1])
}

/// Visitors make tracer write the list over and over, and each write can drop a newborn.
fn births_during_writes(lab: &Lab) -> Result<()> {
    run(
        lab,
        &format!(
            "top=/sys/fs/cgroup
             start_container web /web marker await go threads 1 3000 touch born await late release \
               touch released await never
             record --container web -e {EVENT}
             touch go
             until [ -e born ]; do
               marker join $top/web/cgroup.procs touch in await leave join $top/cgroup.procs \
                 touch out await late mark {OUTSIDE} &
               wait_for test -s in; wait_for listed in
               touch leave; wait_for test -s out
               rm in out leave
             done
             wait_for settled $top/web/cgroup.threads
             touch late
             wait_for test -e released
             finish"
        ),
    )?;
    assert_eq!(tally(&marks::parse(&stock_report(lab)?)?, WEB), [(1, 3000)].into());
    Ok(())
}

/// The container comes back in a cgroup of the same path, and then in another.
fn restart(lab: &Lab, setup: &str) -> Result<()> {
    run(
        lab,
        &format!(
            "{setup}
             start_container web /web marker await go mark 1 touch marked await never
             spawn outsider marker tick {OUTSIDE} await never
             record --container web -e {EVENT}
             touch go; wait_for test -e marked
             again() {{
               crun delete --force web; rm marked go
               start_container web $1 marker await go storm $2 5 touch marked await never
               wait_for settled /sys/fs/cgroup$1/cgroup.threads
               touch go; wait_for test -e marked
             }}
             again /web 2
             again /elsewhere 3
             spawn moved marker join /sys/fs/cgroup/elsewhere/cgroup.procs touch moved await late mark 4
             wait_for test -s moved; wait_for listed moved
             touch late; await moved
             finish"
        ),
    )?;
    let marks = marks::parse(&stock_report(lab)?)?;
    assert_eq!(tally(&marks, WEB), [(1, 1), (2, 5), (3, 5), (4, 1)].into());
    let log = lab.native.run("cat record.log")?;
    assert_eq!(log.matches("web has started again").count(), 2, "{log}");
    assert!(log.contains("traced late") && !log.contains("warning"), "{log}");
    Ok(())
}

/// Each child leaves one mark, so the marks that are missing are the children that were missed.
fn losses(lab: &Lab, setup: &str) -> Result<()> {
    const CHILDREN: usize = 1500;
    let record = |script: &str| -> Result<(String, Value, usize)> {
        let log = run(
            lab,
            &format!(
                "{setup}
                 top=/sys/fs/cgroup; rm -f go over in
                 start_container web /web marker await go storm 1 {CHILDREN} touch over await never
                 record --fail-on-loss -b 8000 --container web -e {EVENT} -e sched_waking
                 {script}
                 touch off; await record && status=0 || status=$?
                 crun delete --force web; cp trace.dat /out/; cat record.log; echo status $status"
            ),
        )?;
        let check = lab.native.sh("tracer check --json trace.dat")?;
        let marks = marks::parse(&stock_report(lab)?)?;
        Ok((log, serde_json::from_str(&check.stdout)?, tally(&marks, WEB).values().sum()))
    };

    let (log, check, marks) = record("touch go; wait_for test -e over")?;
    assert!(log.contains(", 0 lost") && log.contains("status 0"), "{log}");
    assert_eq!((&check["host"]["lost"], marks), (&0.into(), CHILDREN), "{check}");

    // Each visitor forks ten children before it can be listed, and makes tracer write the list.
    let (log, check, marks) = record(
        "touch go; visits=0
         until [ -e over ] && [ $visits -ge 3 ]; do
           marker join $top/web/cgroup.procs storm 2 10 touch in await leave \
             join $top/cgroup.procs await off &
           wait_for test -s in; wait_for listed in
           touch leave; wait_for unlisted in
           rm in leave; visits=$((visits + 1))
         done
         echo $visits >visits",
    )?;
    let visits: usize = lab.run("cat visits")?.trim().parse()?;
    let missing = CHILDREN + 10 * visits - marks;
    let lost = check["host"]["lost"].as_u64().unwrap_or(0) as usize;
    println!("{visits} visitors, {missing} children missing, {lost} tasks counted");
    assert!(log.contains(&format!(", {lost} lost")) && log.contains("status 4"), "{log}");
    // A child that is listed late may still leave its mark: at most four of a storm live at once.
    let most = missing + visits * 25;
    assert!((missing + visits..=most).contains(&lost), "{missing} + {visits}: {log}");
    expect(&lab.native.sh("tracer report trace.dat >/dev/null")?, 0, &["traced late"])?;
    expect(&lab.native.sh("tracer check trace.dat")?, 1, &["container-web lost events of"])
}

/// After `-A`, `--container` leads back to the host, as `-B` does.
fn with_a_guest(lab: &Lab) -> Result<()> {
    lab.guest_run(1, "spawn ticker marker tick 2 await never")?;
    lab.run(&format!(
        "start_container web /web marker tick 1 await never
         spawn outsider marker tick {OUTSIDE} await never
         start_agent 1
         tracer record -A vm1 -e {EVENT} --container web -e {EVENT} sleep 1
         cp trace*.dat /out/"
    ))?;
    let tags = |command| -> Result<BTreeSet<u64>> {
        Ok(marks::parse(&lab.native.run(command)?)?.iter().map(|mark| mark.tag).collect())
    };
    assert_eq!(tags("trace-cmd report -R trace.dat trace-vm1.dat")?, [1, 2].into());
    assert_eq!(tags("tracer report -R --container web trace.dat trace-vm1.dat")?, [1].into());
    lab.native.kshark_pair(&["trace.dat", "trace-vm1.dat"]).map(drop)
}

/// Docker, Podman and LXC themselves, by the names that their users gave.
fn engines(lab: &Lab) -> Result<()> {
    lab.add_container_engines()?;
    lab.run(
        r#"mkdir -p base /etc/containers /var/tmp /var/lib/lxc/box
           ln -s /run /var/run; ln -s usr/lib base/lib
           DOCKER_RAMDISK=1 spawn dockerd dockerd --iptables=false --ip6tables=false --bridge=none \
             --storage-driver=vfs --userland-proxy=false
           printf '%s\n' '[engine]' 'helper_binaries_dir = ["/usr/bin"]' 'events_logger = "none"' \
             'cgroup_manager = "cgroupfs"' >/etc/containers/containers.conf
           printf '%s\n' '[storage]' 'driver = "vfs"' 'runroot = "/run/containers/storage"' \
             'graphroot = "/var/lib/containers/storage"' >/etc/containers/storage.conf
           printf '%s\n' 'lxc.net.0.type = empty' 'lxc.console.path = none' 'lxc.autodev = 0' \
             'lxc.apparmor.profile = unconfined' 'lxc.apparmor.allow_incomplete = 1' \
             'lxc.init.cmd = /usr/local/bin/marker tick 3 await never' >/var/lib/lxc/box/config
           common='--detach --network none -v /usr:/usr -v /opt:/opt -v /lib64:/lib64'

           lxc-start -n box
           podman run --name db $common --ulimit host --log-driver none --rootfs /tmp/base \
             marker tick 2 await never
           wait_for docker info >/dev/null 2>&1
           tar -C base -c lib | docker import - base
           docker run --name web $common base marker tick 1 await never"#,
    )?;
    let list = lab.run("tracer list --containers")?;
    for pair in [["web", "docker"], ["db", "podman"], ["box", "lxc"]] {
        let has_both = |line: &str| pair.iter().all(|w| line.split(' ').any(|word| word == *w));
        assert_eq!(list.lines().filter(|line| has_both(line)).count(), 1, "{list}");
    }
    run(
        lab,
        &format!(
            "record --container web -e {EVENT} --container db -e {EVENT} --container box -e {EVENT}
             docker exec web marker burst 11 3000
             podman exec db marker burst 12 3000
             marker burst {OUTSIDE} 10
             finish"
        ),
    )?;
    let marks = marks::parse(&stock_report(lab)?)?;
    for (name, tags) in [("web", &[1, 11][..]), ("db", &[2, 12]), ("box", &[3])] {
        let part = if name == "box" { "-box".into() } else { format!("{name}-") };
        let own = marks.iter().filter(|mark| mark.instance.contains(&part));
        let own: BTreeSet<_> = own.map(|mark| mark.tag).collect();
        assert_eq!(Vec::from_iter(own), tags, "{name}");
        check_pids_inside(lab, name, tags)?;
    }
    Ok(())
}
