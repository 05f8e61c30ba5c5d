//! The scheduler's switches and wake-ups, which also teach the names of tasks.

use super::NumberField;
use crate::base::ids::Pid;
use crate::format::event::{Field, Format};
use crate::format::print::flag_names;
use crate::format::print::out::Out;
use crate::report::body::{Body, PrintState, body};
use crate::timeline::Event;

/// A task, as `name:pid [priority]`.
struct TaskFields<'a> {
    name: &'a Field,
    pid: NumberField,
    priority: NumberField,
}

impl<'a> TaskFields<'a> {
    fn of(format: &'a Format, prefix: &str) -> Option<Self> {
        let number = |name: &str| NumberField::of(format, &format!("{prefix}{name}"));
        let name = format.field(&format!("{prefix}comm"))?;
        Some(Self { name, pid: number("pid")?, priority: number("prio")? })
    }

    /// Leaves the bracket open.
    #[inline]
    fn write(&self, shared: &mut PrintState<'_>, event: &Event<'_>, out: &mut Vec<u8>) {
        let (start, pid) = (out.len(), Pid(self.pid.get(event) as i32));
        out.put_until_nul(self.name.bytes(event.payload()).unwrap_or_default());
        shared.names[event.machine_id()].suggest(pid, &out[start..]);
        out.push(b':');
        out.put_unsigned(self.pid.get(event));
        out.put(" [");
    }
}

pub(super) fn switch(format: &Format) -> Option<Body<'_>> {
    let (previous, next) = (TaskFields::of(format, "prev_")?, TaskFields::of(format, "next_")?);
    let (state, letters) = (NumberField::of(format, "prev_state")?, state_letters(format));
    Some(body(move |shared, event, out| {
        previous.write(shared, event, out);
        out.put_signed(previous.priority.signed(event));
        out.put("] ");
        let (mut left, start) = (state.get(event) & ((1 << letters.len()) - 1), out.len());
        while left != 0 {
            out.put_block(b"|", usize::from(out.len() > start));
            out.push(letters[left.trailing_zeros() as usize]);
            left &= left - 1;
        }
        out.put_block(b"R", usize::from(out.len() == start));
        out.put(" ==> ");
        next.write(shared, event, out);
        out.put_signed(next.priority.signed(event));
        out.push(b']');
    }))
}

/// The letter of each bit of a task's state, from the lowest on.
fn state_letters(format: &Format) -> Vec<u8> {
    let names = flag_names(format, "prev_state").unwrap_or_default();
    let letter = |bit: u32| names.iter().find(|(mask, _)| *mask == 1 << bit)?.1.bytes().next();
    let letters: Vec<_> = (0..32).map_while(letter).collect();
    if (1..32).contains(&letters.len()) { letters } else { b"SDTtXZPI".into() }
}

pub(super) fn wakeup(format: &Format) -> Option<Body<'_>> {
    let task = TaskFields::of(format, "")?;
    let (success, cpu) =
        (NumberField::of(format, "success"), NumberField::of(format, "target_cpu"));
    Some(body(move |shared, event, out| {
        task.write(shared, event, out);
        out.put_signed(task.priority.signed(event));
        out.push(b']');
        if let Some(success) = success {
            out.put(" success=");
            out.put_unsigned(success.get(event));
        }
        if let Some(cpu) = cpu {
            out.put(" CPU:");
            out.put_zero_padded(cpu.get(event), 3);
        }
    }))
}
