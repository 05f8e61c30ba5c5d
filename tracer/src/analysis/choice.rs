//! The tasks that a user asks about.

use std::fmt;
use std::str::FromStr;

use crate::base::ids::Pid;
use crate::base::text::is_same_name;

/// A pid, a name, or both as a table prints them: `cyclictest-228`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) struct TaskChoice {
    text: String,
    /// If the text is a number, or ends in a dash and one: that pid, and what comes before.
    pid: Option<(Pid, Option<String>)>,
}

impl TaskChoice {
    /// Whether a task is one of `wanted`. If none is named, all are wanted.
    pub(crate) fn any(wanted: &[Self], pid: Pid, comm: &[u8]) -> bool {
        wanted.is_empty() || wanted.iter().any(|task| task.matches(pid, comm))
    }

    fn matches(&self, pid: Pid, comm: &[u8]) -> bool {
        /// The kernel keeps this much of a name.
        const KEPT: usize = 15;
        let is_called = |name: &str| {
            let (kept, comm) =
                (&name.as_bytes()[..name.len().min(KEPT)], String::from_utf8_lossy(comm));
            is_same_name(&String::from_utf8_lossy(kept), &comm) || is_same_name(name, &comm)
        };
        match &self.pid {
            Some((wanted, None)) => *wanted == pid,
            Some((wanted, Some(name))) if *wanted == pid && is_called(name) => true,
            _ => is_called(&self.text),
        }
    }
}

impl FromStr for TaskChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.is_empty() {
            return Err("give a task's name or pid, as its guest knows it");
        }
        let (name, number) = match text.rsplit_once('-') {
            Some((name, number)) => (Some(name.to_owned()), number),
            None => (None, text),
        };
        Ok(Self { text: text.into(), pid: number.parse().ok().map(|pid| (Pid(pid), name)) })
    }
}

impl fmt::Display for TaskChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pid {
            Some((pid, None)) => write!(f, "with pid {pid}"),
            _ => write!(f, "named {}", self.text),
        }
    }
}
