//! ftrace's clocks, and all that is known about each.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A clock that stamps events, by its name in tracefs's `trace_clock` and in files.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(from = "String", into = "String")]
pub(crate) enum Clock {
    /// The kernel's default.
    #[default]
    Local,
    Global,
    Perf,
    /// Counts events, not time.
    Counter,
    /// Advances once for each timer tick.
    Uptime,
    Mono,
    MonoRaw,
    Boot,
    Tai,
    /// x86's time stamp counter.
    Tsc,
    /// What trace-cmd calls the TSC in a file that holds its rate. No kernel knows this name.
    TscWithRate,
    /// POWER's time base.
    PowerTimeBase,
    /// A clock that is newer than this list. Its name may come from an untrusted file or guest.
    Other(String),
}

impl Clock {
    const KNOWN: [Self; 12] = [
        Self::Local,
        Self::Global,
        Self::Perf,
        Self::Counter,
        Self::Uptime,
        Self::Mono,
        Self::MonoRaw,
        Self::Boot,
        Self::Tai,
        Self::Tsc,
        Self::TscWithRate,
        Self::PowerTimeBase,
    ];

    /// The clock that a user names with `-C`, as the kernel knows it.
    pub(crate) fn from_flag(name: &str) -> Self {
        Self::from(name.trim().to_ascii_lowercase()).in_kernel()
    }

    pub(crate) fn name(&self) -> &str {
        match self {
            Self::Local => "local",
            Self::Global => "global",
            Self::Perf => "perf",
            Self::Counter => "counter",
            Self::Uptime => "uptime",
            Self::Mono => "mono",
            Self::MonoRaw => "mono_raw",
            Self::Boot => "boot",
            Self::Tai => "tai",
            Self::Tsc => "x86-tsc",
            Self::TscWithRate => "tsc2nsec",
            Self::PowerTimeBase => "ppc-tb",
            Self::Other(name) => name,
        }
    }

    /// The kernel's clock behind this one.
    pub(crate) fn in_kernel(&self) -> Self {
        match self {
            Self::TscWithRate => Self::Tsc,
            other => other.clone(),
        }
    }

    /// Whether trace-cmd prints its times as seconds. It prints those of `boot` as plain counts,
    /// though they are nanoseconds too.
    pub(crate) fn is_shown_in_seconds(&self) -> bool {
        match self {
            Self::Counter | Self::Boot | Self::Tsc | Self::PowerTimeBase => false,
            Self::Other(name) => name.starts_with("mono"),
            _ => true,
        }
    }

    /// Whether it counts a processor's cycles, at a rate that its name does not tell.
    pub(crate) fn counts_cycles(&self) -> bool {
        matches!(self, Self::Tsc | Self::PowerTimeBase)
    }

    /// Whether it follows real time closely enough to be synced with another machine's.
    pub(crate) fn tells_time(&self) -> bool {
        !matches!(self, Self::Counter | Self::Uptime)
    }

    /// Whether the kernel guarantees that it shows the same time on all CPUs.
    pub(crate) fn is_same_on_all_cpus(&self) -> bool {
        matches!(self, Self::Mono | Self::MonoRaw | Self::Boot | Self::Tai)
    }

    /// Whether NTP changes its rate.
    pub(crate) fn is_steered(&self) -> bool {
        matches!(self, Self::Mono | Self::Boot | Self::Tai)
    }

    /// Whether it can be set, and so go backward.
    pub(crate) fn can_be_set(&self) -> bool {
        matches!(self, Self::Tsc | Self::Tai)
    }

    /// The names of some clocks, for a message.
    pub(crate) fn list(clocks: &[Self]) -> String {
        clocks.iter().map(Self::name).collect::<Vec<_>>().join(", ")
    }
}

impl From<&str> for Clock {
    fn from(name: &str) -> Self {
        let known = Self::KNOWN.into_iter().find(|clock| clock.name() == name);
        known.unwrap_or_else(|| Self::Other(name.into()))
    }
}

impl From<String> for Clock {
    fn from(name: String) -> Self {
        name.as_str().into()
    }
}

impl From<Clock> for String {
    fn from(clock: Clock) -> Self {
        clock.name().into()
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_is_stored_as_it_is_and_reads_back() {
        for clock in Clock::KNOWN.into_iter().chain([Clock::Other("arm-cnt".into())]) {
            let stored = serde_json::to_string(&clock).unwrap();
            assert_eq!(stored, format!("\"{clock}\""));
            assert_eq!(serde_json::from_str::<Clock>(&stored).unwrap(), clock);
        }
    }

    #[test]
    fn a_flag_names_a_clock_of_the_kernel() {
        assert_eq!([" MONO\r", "tsc2nsec"].map(Clock::from_flag), [Clock::Mono, Clock::Tsc]);
    }
}
