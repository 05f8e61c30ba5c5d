//! What a killed recorder has left in tracefs is undone, and what others have done since is not.

use anyhow::Result;
use xtask::lab::Lab;

use crate::harness::Case;
use crate::support::{FEW_SYMBOLS, MARK, STATE, begin, end, expect};

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("others_trace_on", others_trace_on).all_kernels().full(),
        Case::lab("of_the_first_release", of_the_first_release).all_kernels().full(),
    ]
}

const TRACEFS: &str = "cd /sys/kernel/tracing";
/// Any command that sets tracing up first undoes the journals that it finds.
const RECOVER: &str = "tracer set -B bystander; rmdir /sys/kernel/tracing/instances/bystander";

fn kill_a_recorder(lab: &Lab, flags: &str) -> Result<()> {
    begin(lab, flags)?;
    end(lab, "signal recorder KILL").map(drop)
}

/// Fails if a recovery stops the tracing that `script` sets up, or loses its events.
fn assert_unharmed(lab: &Lab, script: &str) -> Result<()> {
    let theirs = format!(
        "({TRACEFS}; cat tracing_on set_event trace_clock buffer_size_kb; grep -c theirs trace)"
    );
    let before = lab.run(&format!("({TRACEFS}; {script}); {MARK} theirs; {theirs}"))?;
    assert_eq!(lab.run(&format!("{RECOVER}; {theirs}"))?, before, "after {script}");
    Ok(())
}

fn others_trace_on(lab: &Lab) -> Result<()> {
    let before = lab.run(&format!("{FEW_SYMBOLS}; {STATE}"))?;
    let flags = "-C mono -b 3000 -e sched_process_exec -B side -e sched_process_exit";
    for script in [
        "echo 1 >events/signal/signal_generate/enable",
        // Nothing but the time of the write tells this from what the recorder left.
        "echo sched_process_exec >set_event",
    ] {
        lab.run(&format!("{TRACEFS}; echo 0 >tracing_on"))?;
        kill_a_recorder(lab, flags)?;
        assert_unharmed(lab, script)?;
        lab.run(&format!(
            "{TRACEFS}; test ! -e instances/side; test -z \"$(cat set_event_notrace_pid)\""
        ))?;
        expect(&lab.sh("tracer record -e sched true")?, 1, &["somebody has enabled"])?;
        // The rest is undone once they have finished.
        assert_eq!(lab.run(&format!("tracer reset; {STATE}"))?, before);
    }

    // One setting is somebody else's, and so are an instance and a trigger under our names.
    kill_a_recorder(lab, &format!("--stop-on 'sched_waking if prio < -5' {flags}"))?;
    let trigger = "events/sched/sched_waking/trigger";
    let left = lab.run(&format!(
        "{TRACEFS}; echo 33 >buffer_percent; rmdir instances/side; mkdir instances/side
         echo '!traceoff' >>{trigger}; echo 'traceoff if prio < -7' >>{trigger}
         {RECOVER}; cat buffer_percent {trigger} set_event events/sched/sched_waking/enable; ls instances
         echo 50 >buffer_percent; rmdir instances/side; echo '!traceoff' >>{trigger}"
    ))?;
    // An event with a trigger is listed although it is off, which its `0*` says.
    assert_eq!(left, "33\ntraceoff:unlimited if prio < -7\nsched:sched_waking\n0*\nside\n");
    assert_eq!(lab.run(&format!("! ls /run/tracer | grep journal; {STATE}"))?, before);
    Ok(())
}

/// Its journals say how to undo each change, but not what that change left.
fn of_the_first_release(lab: &Lab) -> Result<()> {
    let before = lab.run(&format!("{FEW_SYMBOLS}; {STATE}"))?;
    let kill = || {
        kill_a_recorder(
            lab,
            "-C mono -b 3000 -e sched_process_exec -B side -e sched_process_exit",
        )?;
        lab.run(
            "for journal in /run/tracer/journal-*; do
                 grep '^{\"undo\"' $journal >plain; cat plain >$journal
             done; sleep 2",
        )
    };
    kill()?;
    assert_eq!(lab.run(&format!("{RECOVER}; {STATE}"))?, before);
    for script in ["echo 1 >events/signal/signal_generate/enable", "trace-cmd start -e signal"] {
        kill()?;
        assert_unharmed(lab, script)?;
        let state =
            lab.run(&format!("tracer reset; {TRACEFS}; cat buffer_percent; ls instances"))?;
        assert_eq!(state, "50\n");
    }
    Ok(())
}
