//! Which events a pattern of `-e` stands for.

use std::fmt;

use anyhow::{Result, bail};
use glob::{MatchOptions, Pattern};

/// A kind of trace event, such as `sched:sched_switch`.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct EventName {
    pub(crate) system: String,
    pub(crate) event: String,
}

impl EventName {
    /// From `system:event`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (system, event) = text.trim().split_once(':')?;
        Some(Self { system: system.into(), event: event.into() })
    }
}

impl fmt::Display for EventName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.system, self.event)
    }
}

/// The events of `known` that `pattern` stands for: `system:event`, `system/event`, `system:`, a
/// name of either kind, or `all`. Shell wildcards work, and case does not count.
pub(super) fn select<'a>(pattern: &str, known: &'a [EventName]) -> Vec<&'a EventName> {
    let pattern = if pattern.eq_ignore_ascii_case("all") { "*" } else { pattern };
    match pattern.split_once([':', '/']) {
        Some((system, event)) => {
            let (system, event) = (matcher(system), matcher(event));
            known.iter().filter(|name| system(&name.system) && event(&name.event)).collect()
        }
        None if pattern.is_empty() => Vec::new(),
        None => {
            let either = matcher(pattern);
            known.iter().filter(|name| either(&name.system) || either(&name.event)).collect()
        }
    }
}

/// As [`select`], but a pattern that stands for nothing is an error.
pub(crate) fn select_some<'a>(pattern: &str, known: &'a [EventName]) -> Result<Vec<&'a EventName>> {
    let found = select(pattern, known);
    if !found.is_empty() {
        return Ok(found);
    }
    match nearest(pattern, known).join(", ").as_str() {
        "" => bail!("there is no event \"{pattern}\": `tracer list -e` shows them"),
        nearest => bail!("there is no event \"{pattern}\". The nearest: {nearest}"),
    }
}

fn matcher(text: &str) -> impl Fn(&str) -> bool {
    let text = if text.trim().is_empty() { "*" } else { text.trim() };
    let wild = if text.contains(['*', '?', '[']) { Pattern::new(text).ok() } else { None };
    let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    move |name| match &wild {
        Some(pattern) => pattern.matches_with(name, options),
        None => name.eq_ignore_ascii_case(text),
    }
}

/// Up to three names that are most like a pattern that matched nothing.
pub(super) fn nearest(pattern: &str, known: &[EventName]) -> Vec<String> {
    const LEAST_LIKENESS: f64 = 0.55;
    let wanted = pattern.trim_end_matches([':', '/']).rsplit([':', '/']).next().unwrap_or_default();
    let wanted: String = wanted.to_ascii_lowercase().chars().take(64).collect();
    let mut systems: Vec<&String> = known.iter().map(|name| &name.system).collect();
    systems.dedup();
    let likeness = |name: &str| strsim::normalized_levenshtein(&wanted, name);
    let events = known.iter().map(|name| (likeness(&name.event), name as &dyn ToString));
    let systems = systems.into_iter().map(|system| (likeness(system), system as &dyn ToString));
    let mut alike: Vec<_> = events.chain(systems).filter(|(l, _)| *l >= LEAST_LIKENESS).collect();
    alike.sort_by(|a, b| b.0.total_cmp(&a.0));
    alike.iter().take(3).map(|(_, name)| name.to_string()).collect()
}
