//! What a recording costs the guests, and how long it takes to undo, in the lab.

use std::time::Duration;

use anyhow::Result;

use super::figures::Figures;
use super::table::{Table, Target};
use crate::cargo::Programs;
use crate::lab::{Config, Lab};
use crate::plants;

const ROUNDS: u32 = 6;

/// Prints times for one way of tracing, `$1`. The bystander is a VM that nobody asks about.
const SAMPLE: &str = r#". /opt/lab/plants.sh
in_guest 1 'for turn in $(seq 10); do lab-work count 500000; done' | sed "s/^/count_$1 /"
in_guest 1 'for turn in $(seq 10); do lab-work exits 1000; done' | sed "s/^/exits_$1 /"
work disk /dev/vda 400 | sed "s/^[0-9]*/read_$1/"
: >/tmp/go
wait_for test -s /run/bystander.status
sed -n "s/^storm/bystander_$1/p" /tmp/bystander.log
"#;

/// They take turns, so that a slow spell of the machine falls on each. `why` finds no agent.
const ROUND: &str = r#". /opt/lab/plants.sh
STOCK='trace-cmd record --notimeout -q -e kvm -e sched -e irq'
under() {
  name=$1; shift; rm -f go
  spawn bystander /usr/local/bin/taskset -c 2 tiny-vm -name bystander vm vcpu=0 storm=0:8 wait=/tmp/go \
    $(seq 20 | sed 's/.*/storm=0:200/') exit
  wait_for grep -q waiting bystander.log
  "$@" sh -ec "sh -e /tmp/sample $name >/tmp/figures" >&2
  cat figures
}
under none taskset -c 0
under why taskset -c 0 tracer why vm1 --
under stock taskset -c 0 $STOCK
under pair taskset -c 0 tracer record -q -A vm1@3:825
echo "strays $(tracer report -F kvm | grep -c tiny-vm || true)"
under stockpair taskset -c 0 $STOCK -A vm1@3:824 -e sched -e irq
"#;

pub(super) fn run(programs: &Programs, table: &mut Table) -> Result<()> {
    let lab = Lab::start(Config::default(), programs)?;
    lab.set_timeout(Duration::from_secs(1800));
    plants::install(&lab)?;
    lab.put("sample", SAMPLE)?;
    lab.run(
        ". /opt/lab/plants.sh; settle; one_vcpu; host_disk; add_disk 1 /dev/sda iothread
         timed disk /dev/vda 20; taskset -p 4 \"$(io_thread 1)\"
         start_agent 1 tracer agent -p 825; start_agent 1 trace-cmd agent -p 824",
    )?;
    let figures = Figures::of(&lab, &format!("for round in $(seq {ROUNDS}); do\n{ROUND}done"))?;
    for (load, name) in [
        ("CPU-bound", "count"),
        ("exit-bound", "exits"),
        ("I/O-bound", "read"),
        ("exit-bound, not asked about", "bystander"),
    ] {
        let time = |how: &str| figures.lower_quartile(&format!("{name}_{how}"));
        let slowdown = |how| anyhow::Ok(100.0 * (time(how)? / time("none")? - 1.0));
        for (command, ours, stock) in [("why", "why", "stock"), ("record -A", "pair", "stockpair")]
        {
            let row = table.row(format!("Slowdown under {command}: {load}"), slowdown(ours)?, "%");
            let target =
                if name == "count" { Target::AtMost(2.0) } else { Target::RatioAtMost(0.5) };
            row.peer(slowdown(stock)?).target(target);
        }
    }
    let strays = figures.all("strays")?.into_iter().sum();
    table
        .row("KVM's events of a VM that was not asked about", strays, "")
        .target(Target::AtMost(0.0));
    table.note(format!(
        "In the emulated lab. Each is the lower quartile of samples from {ROUNDS} rounds, against no \
         tracing. The peer is trace-cmd 3.4 with -e kvm -e sched -e irq, and for a pair with \
         -e sched -e irq in the guest."
    ));
    Ok(())
}

const FILTER_ALL: &str = "start -e all -f common_preempt_count==20";
/// What is in tracefs beforehand, and the commands that are then timed.
const UNDOINGS: [(&str, &str, &[&str]); 3] = [
    (
        "vfs_* as the function filter",
        "echo 'vfs_*' >/sys/kernel/tracing/set_ftrace_filter",
        &["record -p function true", "record -e sched_switch true", "reset"],
    ),
    ("nothing", "", &[FILTER_ALL, "reset"]),
    ("nothing", "", &[FILTER_ALL, "stop", "record -e sched_switch true", "reset"]),
];

pub(super) fn run_undoing(programs: &Programs, table: &mut Table) -> Result<()> {
    for (state, prepare, commands) in UNDOINGS {
        let times = |tool: &str| {
            let lab = Lab::start(Config::default(), programs)?;
            lab.set_timeout(Duration::from_secs(900));
            lab.run(&format!("signal vm1 KILL; {prepare}"))?;
            let time = |command: &&str| {
                let now = "sed 's/ .*//; s/^/now /' /proc/uptime";
                Figures::of(&lab, &format!("{now}; {tool} {command} >&2; {now}"))?.rise("now")
            };
            commands.iter().map(time).collect::<Result<Vec<_>>>()
        };
        let (ours, stock) = (times("tracer")?, times("trace-cmd")?);
        for ((command, ours), stock) in commands.iter().zip(&ours).zip(&stock) {
            table.row(format!("From {state}: {command}"), *ours, "s").peer(*stock);
        }
        let row = table.row("All of those", ours.iter().sum(), "s");
        row.peer(stock.iter().sum()).target(Target::RatioAtMost(1.0));
    }
    table.note("In the emulated lab, one command after another. Unlike tracer, trace-cmd puts nothing back.");
    Ok(())
}
