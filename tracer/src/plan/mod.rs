//! trace-cmd's order-dependent recording flags, turned into a plain, validated plan.
//!
//! The command line and the agent both come through here. Nothing in a plan has touched the
//! machine yet: whether its events, tracers and clocks exist is for `capture` to find out.

mod flags;
mod fold;
mod listener;
mod profile;
mod select;
mod target;
mod watch;
mod why;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use flags::{Mode, add_flags};
pub(crate) use listener::{ListenerAddress, ListenerPlan};
pub(crate) use select::{EventName, select_some};
pub(crate) use target::{Address, KeyFile, Target};
pub(crate) use why::Until;

use crate::base::clock::Clock;
use crate::base::ids::Pid;
use crate::format::dat::{EventHook, FileOption, Version};

/// How long a silent peer is waited for, unless `--timeout` says otherwise.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// One run of `record` or one of its relatives.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub(crate) host: MachinePlan,
    pub(crate) guests: Vec<GuestPlan>,
    pub(crate) output: PathBuf,
    /// `--temp`.
    pub(crate) spool_directory: Option<PathBuf>,
    /// Where the recording goes in place of `output`.
    pub(crate) listener: Option<ListenerPlan>,
    /// What is for `tracer profile` alone.
    pub(crate) profile: ProfileOutput,
    pub(crate) version: Version,
    /// The first `-C`: the clock of the guests, and of buffers without one of their own.
    pub(crate) clock: Option<Clock>,
    /// Store the factor that turns cycles into nanoseconds.
    pub(crate) tsc_to_ns: bool,
    pub(crate) date: bool,
    pub(crate) ts_offset: Option<i64>,
    /// `-m`, in bytes for each CPU.
    pub(crate) cap: Option<u64>,
    /// `--min-free`, in bytes.
    pub(crate) min_free: Option<u64>,
    pub(crate) command: Vec<OsString>,
    /// How long to record, if there is no command.
    pub(crate) length: Option<Duration>,
    pub(crate) user: Option<String>,
    /// `-F`.
    pub(crate) command_only: bool,
    /// `--fork`.
    pub(crate) leaves_command: bool,
    /// `--proc-map`.
    pub(crate) address_maps: bool,
    pub(crate) sync: SyncChoice,
    pub(crate) sync_interval: Option<Duration>,
    pub(crate) timeout: Duration,
    /// `--notimeout`.
    pub(crate) wait_for_metadata: bool,
    pub(crate) flight: bool,
    /// Store the map of all VMs.
    pub(crate) kvm: bool,
    pub(crate) exits_of: ExitsOf,
    pub(crate) fail_on_loss: bool,
    pub(crate) daemonize: bool,
    pub(crate) quiet: bool,
    /// `--stderr`.
    pub(crate) avoids_stdout: bool,
    pub(crate) verbose: Option<String>,
    /// `extract -a`.
    pub(crate) all_instances: bool,
    /// `extract -t`.
    pub(crate) with_top: bool,
}

/// The VMs whose exits the host's preset records.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) enum ExitsOf {
    #[default]
    All,
    Guests,
    /// Those of these VMMs.
    Vmms(Vec<Pid>),
}

/// How a profile is printed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ProfileOutput {
    pub(crate) file: Option<PathBuf>,
    /// `-G`.
    pub(crate) global_interrupts: bool,
    /// `--by-comm`.
    pub(crate) by_name: bool,
}

impl Plan {
    /// Moves the host's one buffer to an instance that no other process has.
    fn use_own_instance(&mut self, command: &str) {
        // With guests, the clock is the one that syncs best.
        self.clock = self.guests.is_empty().then_some(Clock::Mono);
        self.host.function_tracing = FunctionTracing::Unchanged;
        let buffer = &mut self.host.buffers[0];
        buffer.name = format!("{command}-{}", std::process::id());
        buffer.clock.clone_from(&self.clock);
        // An instance starts with the options of the top level, which somebody may have set.
        buffer.options = ["nostacktrace", "nouserstacktrace", "overwrite"].map(String::from).into();
    }

    /// Whether the recording ends when tracing goes off on any machine.
    pub(crate) fn is_triggered(&self) -> bool {
        let guests = self.guests.iter().map(|guest| &guest.machine);
        self.flight || guests.chain([&self.host]).any(MachinePlan::has_stop_conditions)
    }
}

/// What to do on one machine.
#[derive(Clone, Debug, Default)]
pub(crate) struct MachinePlan {
    /// The buffers in use, the top-level one first.
    pub(crate) buffers: Vec<BufferPlan>,
    /// `-i`.
    pub(crate) ignore_missing: bool,
    /// `-a`.
    pub(crate) all_formats: bool,
    /// `-k`.
    pub(crate) keep: bool,
    /// `-K`.
    pub(crate) continues: bool,
    /// Its rings are read only at the end.
    pub(crate) is_flight: bool,
    /// `extract -s`.
    pub(crate) from_snapshot: bool,
    pub(crate) function_tracing: FunctionTracing,
    /// `-H`.
    pub(crate) hooks: Vec<EventHook>,
    /// `--no-filter`.
    pub(crate) show_recorder: bool,
    pub(crate) cmdlines_size: Option<u32>,
    pub(crate) readers: ReaderPlan,
    pub(crate) detail: Detail,
}

/// How the rings are read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ReaderPlan {
    /// `-s`.
    pub(crate) pause: Option<Duration>,
    /// `-r`.
    pub(crate) priority: Option<u32>,
    /// `--poll`.
    pub(crate) polls: bool,
    /// `--nosplice`.
    pub(crate) copies: bool,
}

/// What becomes of the option `function-trace`, and of the sysctl `kernel.ftrace_enabled`.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum FunctionTracing {
    #[default]
    Unchanged,
    /// Both are on, whatever an earlier `-d` or `-D` has left.
    On,
    /// `-d`: the option is off.
    Off,
    /// `-D`: both are off.
    OffEverywhere,
}

/// What a machine records beside the events of its buffers. Our own events go to the first one.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Detail {
    #[default]
    Events,
    /// Also when cgroups are throttled.
    Throttling,
    /// And when they hold back a disk's requests.
    Io,
    /// And the page faults that can put a vCPU to sleep, and writes to taps. No other fault costs more.
    Stalls,
    /// When cgroups hold anything back, the kinds of page faults, and the stacks of sleeps. These take a while to set up.
    Causes,
}

impl MachinePlan {
    /// What its file stores of `-H`: the last first, as in trace-cmd's.
    pub(crate) fn hook_options(&self) -> Vec<FileOption> {
        self.hooks.iter().rev().map(|hook| FileOption::Hook(hook.to_string())).collect()
    }

    fn has_stop_conditions(&self) -> bool {
        self.buffers.iter().any(|buffer| !buffer.stop_on.is_empty())
    }
}

/// What to do with one ring buffer.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct BufferPlan {
    /// Empty for the top level, and for a container, which names its instance when it is found.
    pub(crate) name: String,
    pub(crate) container: Option<String>,
    pub(crate) events: Vec<EventChoice>,
    pub(crate) stop_on: Vec<StopCondition>,
    pub(crate) tracer: Option<String>,
    pub(crate) functions: Vec<String>,
    pub(crate) skipped_functions: Vec<String>,
    pub(crate) graph_functions: Vec<String>,
    pub(crate) graph_depth: Option<u32>,
    /// Trace options, each with a `no` before it to turn it off.
    pub(crate) options: Vec<String>,
    pub(crate) pids: Vec<Pid>,
    pub(crate) follow_children: bool,
    /// Hex digits, or `-1` for every CPU.
    pub(crate) cpu_mask: Option<String>,
    pub(crate) size_kb: Option<u64>,
    pub(crate) sub_buffer_kb: Option<u32>,
    pub(crate) clock: Option<Clock>,
    /// `set -v -B name`.
    pub(crate) remove: bool,
    /// `--profile`.
    pub(crate) is_profiled: bool,
}

impl BufferPlan {
    pub(crate) fn is_top(&self) -> bool {
        self.name.is_empty() && self.container.is_none()
    }

    /// Whether its tracer writes a report in text, in place of events.
    pub(crate) fn is_latency(&self) -> bool {
        const LATENCY: [&str; 6] =
            ["irqsoff", "preemptoff", "preemptirqsoff", "wakeup", "wakeup_rt", "wakeup_dl"];
        self.tracer.as_deref().is_some_and(|tracer| LATENCY.contains(&tracer))
    }

    fn traces_something(&self) -> bool {
        self.tracer.is_some() || self.events.iter().any(|choice| !choice.exclude)
    }
}

/// One `-e`, with the flags that belong to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct EventChoice {
    pub(crate) pattern: String,
    pub(crate) filter: Option<String>,
    pub(crate) triggers: Vec<String>,
    /// It came after `-v`.
    pub(crate) exclude: bool,
    /// It is part of a preset, which suits kernels that lack it too.
    pub(crate) optional: bool,
}

/// One `--stop-on 'EVENT [if FILTER]'`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StopCondition {
    pub(crate) pattern: String,
    pub(crate) filter: Option<String>,
}

impl std::str::FromStr for StopCondition {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let text = text.trim();
        let (pattern, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let filter = match rest.trim_start().split_at_checked(2) {
            Some((word, filter))
                if word.eq_ignore_ascii_case("if") && filter.starts_with([' ', '\t', '(']) =>
            {
                Some(filter.trim().to_owned())
            }
            _ if rest.is_empty() && !pattern.is_empty() => None,
            _ => anyhow::bail!("--stop-on takes 'EVENT' or 'EVENT if FILTER', not '{text}'"),
        };
        Ok(Self { pattern: pattern.into(), filter })
    }
}

impl std::fmt::Display for StopCondition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.pattern)?;
        self.filter.iter().try_for_each(|filter| write!(f, " if {filter}"))
    }
}

/// One `-A`.
#[derive(Clone, Debug)]
pub(crate) struct GuestPlan {
    pub(crate) target: Target,
    /// Safe in a file name, and unique in the plan.
    pub(crate) name: String,
    pub(crate) machine: MachinePlan,
    /// The flags for its agent, all of which trace-cmd knows. The clock is not among them.
    pub(crate) arguments: Vec<String>,
    pub(crate) version: Version,
    pub(crate) key_file: Option<KeyFile>,
}

/// `--tsync`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, clap::ValueEnum)]
pub(crate) enum SyncChoice {
    #[default]
    Auto,
    Kvm,
    Cpuid,
    Vsock,
    Ptp,
    None,
}

#[cfg(test)]
mod tests;
