//! Prints a pass with all CPUs.
//!
//! One thread merges the events and hands them out in batches. It prints only those itself that
//! depend on the lines before them, or that teach a task's name to the lines after.

use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::Printer;
use crate::base::ids::{MachineIndex, Pid};
use crate::base::time::Ticks;
use crate::base::workers;
use crate::timeline::{Batch, Event, Events, Lanes};

/// Its text stays in a CPU's cache.
const BATCH_EVENTS: usize = 1024;

/// The names that events have taught, in their order.
type TaughtNames = Mutex<Vec<(MachineIndex, Pid, Box<[u8]>)>>;

#[derive(Default)]
struct Job {
    batch: Batch,
    /// How many names had been taught before it.
    names_before: usize,
    printed: Vec<PrintedLine>,
    printed_text: Vec<u8>,
    text: Vec<u8>,
}

/// What the merging thread has printed.
struct PrintedLine {
    /// How many events of the batch come before it.
    position: usize,
    text: Range<usize>,
    names_after: usize,
}

impl Printer<'_> {
    /// Gives `out` the text of the events up to `limit` that `shows` accepts. It must empty that.
    pub(crate) fn print_all(
        &mut self,
        (events, limit): (&mut Events<'_>, Ticks),
        mut shows: impl FnMut(&Event<'_>, &Self) -> bool,
        mut out: impl FnMut(&mut Vec<u8>) -> io::Result<()>,
    ) -> io::Result<()> {
        let (lanes, taught) = (&events.lanes(), &TaughtNames::default());
        let (recording, style) = (self.shared.recording, &self.style.clone());
        let is_alone = style.differences || style.wakeups || workers::worker_count() == 0;
        let mut names = 0;
        let fill = |job: &mut Job| {
            job.batch.clear();
            job.printed.clear();
            job.printed_text.clear();
            job.names_before = names;
            while job.batch.len() + job.printed.len() < BATCH_EVENTS
                && let Some(event) = events.next_until(limit)
            {
                if !shows(&event, self) {
                    continue;
                }
                if !is_alone && !self.depends_on_order(&event) {
                    job.batch.push(&event);
                    continue;
                }
                let start = job.printed_text.len();
                self.print(&event, &mut job.printed_text);
                let own = &mut self.shared.names[event.machine_id()];
                for (pid, name) in own.taught.drain(..).filter(|_| !is_alone) {
                    let mut taught = taught.lock().unwrap_or_else(PoisonError::into_inner);
                    taught.push((event.machine_id(), pid, name));
                    names = taught.len();
                }
                let (position, text) = (job.batch.len(), start..job.printed_text.len());
                job.printed.push(PrintedLine { position, text, names_after: names });
            }
            Ok(job.batch.len() + job.printed.len() > 0)
        };
        let worker = || {
            let mut helper = None;
            move |job: &mut Job| match job.batch.len() {
                0 => std::mem::swap(&mut job.text, &mut job.printed_text),
                _ => {
                    let new =
                        || Helper { printer: Printer::new(recording, style.clone()), names: 0 };
                    helper.get_or_insert_with(new).print(job, lanes, taught);
                }
            }
        };
        workers::in_order(fill, worker, |job| out(&mut job.text))
    }
}

struct Helper<'a> {
    printer: Printer<'a>,
    /// How many of the taught names it knows.
    names: usize,
}

impl Helper<'_> {
    fn print(&mut self, job: &mut Job, lanes: &Lanes<'_>, taught: &TaughtNames) {
        let (mut events, mut done) = (job.batch.events(lanes), 0);
        self.learn(taught, job.names_before);
        for line in &job.printed {
            for event in events.by_ref().take(line.position - done) {
                self.printer.print(&event, &mut job.text);
            }
            done = line.position;
            job.text.extend_from_slice(&job.printed_text[line.text.clone()]);
            self.learn(taught, line.names_after);
        }
        events.for_each(|event| self.printer.print(&event, &mut job.text));
    }

    #[inline]
    fn learn(&mut self, taught: &TaughtNames, count: usize) {
        if count > self.names {
            let taught = taught.lock().unwrap_or_else(PoisonError::into_inner);
            for (machine, pid, name) in &taught[self.names..count] {
                self.printer.learn(*machine, *pid, name);
            }
            self.names = count;
        }
    }
}
