//! The plan of `tracer watch`, whose flags choose only guests and what they may trigger on.

use anyhow::{Result, ensure};

use super::select::select;
use super::{Detail, EventChoice, EventName, Mode, Plan, StopCondition};
use crate::format::catalog::Preset;

/// Each CPU's ring, in KiB. As much again may be held of what has been read, and the kernel and the
/// eBPF rings need a little of the 4 MiB too.
const RING_KB: u64 = 1900;
/// What all rings get beyond that, which matters on a small host.
const SHARED_KB: u64 = 3 << 10;

impl Plan {
    /// `words` are `record`'s flags for the guests. The host has `cpus` CPUs.
    pub(crate) fn for_watch(words: &[String], cpus: u32) -> Result<Self> {
        let mut plan = Self::from_words(&[&["--kvm".into()], words].concat(), Mode::Record)?;
        ensure!(
            !plan.host.has_stop_conditions(),
            "--stop-on is for a guest: put it after an -A. SIGUSR1 saves the host's last seconds"
        );
        plan.host.detail = Detail::Stalls;
        plan.use_own_instance("watch");
        plan.host.buffers[0].size_kb = Some(RING_KB + SHARED_KB / u64::from(cpus.max(1)));
        let choice = |pattern: &str| EventChoice {
            pattern: pattern.into(),
            optional: true,
            ..EventChoice::default()
        };
        plan.host.buffers[0].events = Preset::Watch.events().into_iter().map(choice).collect();
        for guest in &mut plan.guests {
            guest.arguments.extend(flags_for(&guest.machine.buffers[0].stop_on));
        }
        Ok(plan)
    }
}

/// The flags that have a guest record these events. Those that are there for the analyses' sake
/// stay unfiltered, and so does one that several conditions are about.
fn flags_for(conditions: &[StopCondition]) -> Vec<String> {
    let recorded = Preset::Guest.events().into_iter().chain(["ftrace:print"]);
    let recorded: Vec<_> = recorded.filter_map(EventName::parse).collect();
    let mut flags = Vec::new();
    for StopCondition { pattern, filter } in conditions {
        flags.extend(["-e".into(), pattern.clone()]);
        if let Some(filter) = filter
            && conditions.len() == 1
            && select(pattern, &recorded).is_empty()
        {
            flags.extend(["-f".into(), filter.clone()]);
        }
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(words: &[&str]) -> Result<Plan> {
        Plan::for_watch(&words.iter().map(|&word| word.into()).collect::<Vec<_>>(), 256)
    }

    #[test]
    fn the_host_has_an_instance_of_its_own_and_no_event_of_an_exit() {
        let [buffer] = &plan(&[]).unwrap().host.buffers[..] else { panic!("more than one buffer") };
        assert!(!buffer.is_top() && buffer.size_kb < Some(2000));
        let kvm = buffer.events.iter().filter(|choice| choice.pattern.starts_with("kvm:"));
        assert!(
            kvm.clone().count() == 2 && kvm.clone().all(|one| one.pattern.contains("async_pf"))
        );
    }

    #[test]
    fn a_trigger_filters_only_events_that_no_analysis_needs() {
        let last = |condition| {
            let plan = plan(&["-A", "web", "--stop-on", condition]).unwrap();
            plan.guests[0].arguments.rchunks(2).next().unwrap().join(" ")
        };
        assert_eq!(last("sched_waking if prio < 10"), "-e sched_waking");
        assert_eq!(last("mark_victim if pid > 1"), "-f pid > 1");
        assert!(
            plan(&["--stop-on", "mark_victim"]).unwrap_err().to_string().contains("after an -A")
        );
    }
}
