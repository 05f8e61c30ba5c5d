//! Where and when a recording was made.

use jiff::Timestamp;

use crate::base::time::Ticks;
use crate::format::dat::FileOption;
use crate::format::private::wall_clock::WallClock;
use crate::timeline::Machine;

/// What a host's file says of itself.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) host: Option<String>,
    pub(crate) kernel: Option<String>,
    /// From the time line to the nanoseconds since 1970.
    wall_offset: Option<i128>,
}

impl Origin {
    pub(crate) fn of(file: &Machine) -> Self {
        let (mut uname, mut is_dated) = ("", false);
        for option in &file.head().options {
            match option {
                FileOption::Uname(text) => uname = text,
                FileOption::Date(_) => is_dated = true,
                _ => {}
            }
        }
        // It is stored as system, node, release and machine. A node may have spaces in its name.
        let mut words = uname.split_once(' ').unwrap_or_default().1.rsplitn(3, ' ').skip(1);
        let mut word = || words.next().filter(|word| !word.is_empty()).map(String::from);
        let stored = file.head().private::<WallClock>().flatten().next();
        let offset =
            |at: WallClock| i128::from(at.unix_ns) - i128::from(file.time_line()(at.clock).0);
        Self {
            kernel: word(),
            host: word(),
            wall_offset: stored.map(offset).or(is_dated.then_some(0)),
        }
    }

    /// In microseconds since 1970.
    #[inline]
    pub(crate) fn unix_micros(&self, time: Ticks) -> Option<i64> {
        Some(i64::try_from(i128::from(time.0) + self.wall_offset?).ok()? / 1000)
    }

    pub(crate) fn wall_clock(&self, time: Ticks) -> Option<Timestamp> {
        Timestamp::from_microsecond(self.unix_micros(time)?).ok()
    }
}
