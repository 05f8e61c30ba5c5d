//! Finds the tasks that `--pid` and `--comm` name.

use anyhow::{Result, ensure};

use crate::base::ids::{MachineIndex, Pid};
use crate::base::time::Ticks;
use crate::timeline::Machine;

/// A task, after the position of its machine.
type MachineTask = (MachineIndex, Pid);

/// The fields in which the scheduler's events give a task's pid and its name.
const NAMING_FIELDS: [(&str, &str); 3] =
    [("prev_pid", "prev_comm"), ("next_pid", "next_comm"), ("pid", "comm")];

/// `first` is the machine that a bare pid is for.
pub(super) fn with_pid(
    machines: &[Machine],
    first: MachineIndex,
    text: &str,
) -> Result<Vec<MachineTask>> {
    match text.trim().parse() {
        Ok(pid) => Ok(vec![(first, Pid(pid))]),
        Err(_) => with_label(machines, first, text),
    }
}

/// `first` is the machine that a bare name is for.
pub(super) fn with_name(
    machines: &[Machine],
    first: MachineIndex,
    name: &str,
) -> Result<Vec<MachineTask>> {
    let machine = &machines[first];
    let pids = machine.tasks().keys().copied().chain([Pid(0)]);
    let named = pids.filter(|pid| machine.task_name(*pid) == Some(name.as_bytes()));
    let tasks: Vec<_> = named.map(|pid| (first, pid)).collect();
    if tasks.is_empty() { with_label(machines, first, name) } else { Ok(tasks) }
}

/// The tasks of any machine that lines and tables show as `label`, which is `NAME-PID`.
fn with_label(machines: &[Machine], first: MachineIndex, label: &str) -> Result<Vec<MachineTask>> {
    let label = label.trim();
    let parts = label.rsplit_once('-').and_then(|(name, pid)| Some((name, Pid(pid.parse().ok()?))));
    let mut tasks = Vec::new();
    if let Some((name, pid)) = parts {
        let having = |test: fn(&Machine, Pid, &[u8]) -> bool| -> Vec<MachineTask> {
            let found = MachineIndex::all(machines.len())
                .filter(|&m| test(&machines[m], pid, name.as_bytes()));
            found.map(|machine| (machine, pid)).collect()
        };
        tasks = having(|machine, pid, name| machine.task_name(pid).unwrap_or(b"<...>") == name);
        if tasks.is_empty() {
            tasks = having(is_named_by_an_event);
        }
    }
    let path = machines[first].path().display();
    let wants_guests = machines.len() == 1 && !machines[first].guests().is_empty();
    let or_guests = if wants_guests { ", and --guests adds those of its guests" } else { "" };
    ensure!(
        !tasks.is_empty(),
        "{path} has no task `{label}`: `tracer dump --cmd-lines` lists them{or_guests}"
    );
    Ok(tasks)
}

/// A file's table lacks some tasks, and has only the last name of the others.
fn is_named_by_an_event(machine: &Machine, pid: Pid, name: &[u8]) -> bool {
    let mut events = machine.events();
    while let Some(event) = events.next_until(Ticks::MAX) {
        let Some(format) = event.format().filter(|format| format.system == "sched") else {
            continue;
        };
        for (number, text) in NAMING_FIELDS {
            if let (Some(number), Some(text)) = (format.field(number), format.field(text))
                && number.integer(event.payload()) == Some(pid.0.into())
                && text.text(event.payload()) == Some(name)
            {
                return true;
            }
        }
    }
    false
}
