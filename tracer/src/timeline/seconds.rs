//! Times as a user reads and types them.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use super::NANOS_PER_SECOND;
use crate::base::time::Ticks;

/// A time as `report` prints it: decimal seconds, or a plain count for a clock without a unit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seconds {
    whole: u64,
    nanos: u32,
    /// It was given with the six decimals of a rounded time.
    rounded: bool,
}

impl Seconds {
    pub(crate) fn from_nanos(time: Ticks) -> Self {
        Self {
            whole: time.0 / NANOS_PER_SECOND,
            nanos: (time.0 % NANOS_PER_SECOND) as u32,
            rounded: false,
        }
    }

    /// All times from one to the other. A rounded end takes in all that rounds to it.
    pub(crate) fn range(
        from: Option<Self>,
        to: Option<Self>,
        in_nanoseconds: bool,
    ) -> RangeInclusive<Ticks> {
        let slack = |end: Self, nanos: u64| if end.rounded && in_nanoseconds { nanos } else { 0 };
        let from =
            from.map_or(0, |end| end.ticks(in_nanoseconds).0.saturating_sub(slack(end, 500)));
        let to = to.map(|end| end.ticks(in_nanoseconds).0.saturating_add(slack(end, 499)));
        Ticks(from)..=Ticks(to.unwrap_or(u64::MAX))
    }

    pub(crate) fn is_after(self, other: Self) -> bool {
        (self.whole, self.nanos) > (other.whole, other.nanos)
    }

    /// With six decimals, rounded down.
    pub(crate) fn to_micros(self) -> String {
        format!("{}.{:06}", self.whole, self.nanos / 1000)
    }

    /// The time on a clock that counts nanoseconds, or on one that does not.
    pub(crate) fn ticks(self, in_nanoseconds: bool) -> Ticks {
        if !in_nanoseconds {
            return Ticks(self.whole);
        }
        Ticks(self.whole.saturating_mul(NANOS_PER_SECOND).saturating_add(self.nanos.into()))
    }
}

impl FromStr for Seconds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_end_matches([':', 's']);
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let digits = text.contains(|c: char| c.is_ascii_digit())
            && whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        match (format!("0{whole}").parse(), format!("{fraction:0<9}").parse()) {
            (Ok(whole), Ok(nanos)) if digits && fraction.len() <= 9 => {
                Ok(Self { whole, nanos, rounded: fraction.len() == 6 })
            }
            _ => Err("give seconds as `tracer report` prints them, such as 5012.000731".into()),
        }
    }
}

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:09}", self.whole, self.nanos)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zeros_at_the_end_do_not_make_a_time_later() {
        let [long, short, later] =
            ["1.500000", "1.5", "1.51"].map(|t| t.parse::<Seconds>().unwrap());
        assert!(!long.is_after(short) && later.is_after(long));
    }

    #[test]
    fn seconds_are_read_exactly() {
        let nanos = |text: &str| text.parse::<Seconds>().map(|time| time.ticks(true).0);
        assert_eq!(nanos("1798200000.000731:"), Ok(1_798_200_000_000_731_000));
        assert_eq!(nanos(".5"), Ok(500_000_000));
        assert!(["", ".", "-1", "1e3", "1.0000000001"].iter().all(|text| nanos(text).is_err()));
    }
}
