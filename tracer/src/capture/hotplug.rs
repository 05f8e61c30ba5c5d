//! CPUs that come online during a recording.
//!
//! tracefs has files for every CPU that the machine can have, but the kernel makes a CPU's ring
//! only as it first comes up, before that CPU's first event. A machine may have room for hundreds,
//! so their readers sleep, and one thread watches for all of them.

use std::io;
use std::sync::mpsc::Sender;
use std::time::Duration;

use super::check::CheckedBuffer;
use super::reader::ReaderThread;
use crate::base::ids::Cpu;
use crate::kernel::tracefs::{Ring, Stats};

/// How long a new ring may go unread. If it overruns meanwhile, the kernel counts that.
const PERIOD: Duration = Duration::from_millis(100);

/// Hands each ring to its reader once it exists. The others' readers end when this does.
pub(super) fn watch(
    handle: &ReaderThread,
    mut absent: Vec<(Ring, Sender<Ring>)>,
) -> io::Result<()> {
    let mut goes_on = true;
    while goes_on && !absent.is_empty() {
        goes_on = handle.rest(PERIOD)?;
        for (ring, reader) in absent.extract_if(.., |(ring, _)| ring.exists()) {
            // Its reader does nothing but wait for this.
            let _ = reader.send(ring);
        }
    }
    Ok(())
}

impl CheckedBuffer {
    /// Whether `-M` lets `cpu` in. The kernel traces a new CPU whatever the mask.
    pub(super) fn wants(&self, cpu: Cpu) -> bool {
        self.plan.cpu_mask.as_ref().is_none_or(|mask| is_in_mask(mask, cpu))
    }

    pub(super) fn stats(&self, cpu: Cpu) -> Stats {
        if self.wants(cpu) { self.instance.stats(cpu) } else { Stats::default() }
    }
}

/// Whether the hex digits of `-M`, or its `-1`, include `cpu`.
fn is_in_mask(mask: &str, cpu: Cpu) -> bool {
    mask == "-1" || digit(mask, cpu.index() / 4) >> (cpu.0 % 4) & 1 != 0
}

/// `mask`, with `cpus` added.
pub(super) fn widened(mask: &str, cpus: &[Cpu]) -> String {
    if mask == "-1" {
        return mask.into();
    }
    let length = cpus.iter().map(|cpu| cpu.index() / 4 + 1).fold(mask.len(), usize::max);
    let mut digits: Vec<u32> = (0..length).map(|place| digit(mask, place)).collect();
    for cpu in cpus {
        digits[cpu.index() / 4] |= 1 << (cpu.0 % 4);
    }
    digits.into_iter().rev().filter_map(|digit| char::from_digit(digit, 16)).collect()
}

/// Counted from the right.
fn digit(mask: &str, place: usize) -> u32 {
    mask.chars().nth_back(place).and_then(|digit| digit.to_digit(16)).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_are_read_from_the_right() {
        let members = |mask| (0..12).filter(|&cpu| is_in_mask(mask, Cpu(cpu))).collect::<Vec<_>>();
        assert_eq!(members("A1"), [0, 5, 7]);
        assert_eq!(members("-1").len(), 12);
        assert_eq!(widened("A1", &[Cpu(1), Cpu(8)]), "1a3");
        assert_eq!(widened("-1", &[Cpu(1)]), "-1");
    }
}
