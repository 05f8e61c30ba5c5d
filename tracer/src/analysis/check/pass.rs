//! The pass over all events that `check` bases its verdict on.

use std::collections::BTreeSet;

use super::Request;
use super::losses::Losses;
use super::windows::{Edge, Findings, Judge};
use crate::base::ids::{Cpu, MachineIndex};
use crate::format::private::sync::{SyncReport, Unsynced};
use crate::model::coverage::Coverage;
use crate::model::facts::{Decoder, Fact};
use crate::model::roster::Roster;
use crate::timeline::{self, Machine, OnProgress, PROGRESS_STEP};

/// What the pass gathers about one machine.
pub(super) struct Tallies {
    pub(super) decoder: Decoder,
    pub(super) coverage: Coverage,
    pub(super) losses: Losses,
    pub(super) events: u64,
    pub(super) without_format: u64,
    pub(super) unmapped_cpus: BTreeSet<Cpu>,
    pub(super) sync: Option<SyncReport>,
    pub(super) unsynced: u64,
    pub(super) findings: Findings,
}

pub(super) fn gather(
    Request { recording, host, .. }: Request<'_>,
    roster: &Roster,
    progress: OnProgress<'_>,
) -> Result<Vec<Tallies>, timeline::Error> {
    let mut events = recording.events();
    let start = |(index, machine): (MachineIndex, &Machine)| {
        let decoder = Decoder::new(machine);
        let mut coverage = Coverage::new(&events, index, &decoder);
        if index == host {
            coverage.find_tail(machine, &decoder, 1.0);
        }
        Tallies {
            coverage,
            decoder,
            losses: Losses::default(),
            events: 0,
            without_format: 0,
            unmapped_cpus: BTreeSet::new(),
            sync: machine.head().private().flatten().next(),
            unsynced: 0,
            findings: Findings::default(),
        }
    };
    let mut all: Vec<_> = recording.numbered().map(start).collect();
    let mut judges = vec![Judge::default(); roster.len()];
    for count in 0u64.. {
        if count.is_multiple_of(PROGRESS_STEP) {
            progress(events.progress());
        }
        let Some(event) = events.next_event()? else { break };
        let (index, time) = (event.machine_id(), event.time());
        let own = &mut all[index];
        own.events += 1;
        own.without_format += u64::from(event.format().is_none());
        own.losses.pass(&event);
        if !own.decoder.accepts(&event) {
            continue;
        }
        let loses_next = own.coverage.pass(&event);
        if index != host {
            let (cpu, raw) = (event.cpu(), event.raw_time());
            let holds = |span: &Unsynced| span.cpu == cpu && (span.from..=span.to).contains(&raw);
            match roster.behind(index, cpu) {
                _ if own.sync.as_ref().is_some_and(|sync| sync.unsynced.iter().any(holds)) => {
                    own.unsynced += 1;
                }
                Some(vcpu) => judges[vcpu].guest_event(time),
                None => drop(own.unmapped_cpus.insert(cpu)),
            }
            continue;
        }
        let (blind, may_lack_cpu) = (own.coverage.is_blind(), own.coverage.may_lack_a_cpu());
        if let fact @ (Fact::Entry { .. } | Fact::Exit { .. }) = own.decoder.decode(&event)
            && !own.coverage.is_cut_off()
            && let Some(vcpu) = roster.find(event.pid())
            && let Some(guest) = roster.vm_of(vcpu).and_then(|vm| vm.machine)
        {
            let judge = &mut judges[vcpu];
            let enters = matches!(fact, Fact::Entry { .. });
            if may_lack_cpu {
                // The vCPU may have spent the time since its last exit on that CPU.
                judge.forget_if_outside();
            }
            judge.edge(Edge { time, enters }, &mut all[guest].findings);
            if blind {
                judge.forget();
            }
        }
        if loses_next {
            judges.iter_mut().for_each(Judge::forget);
        }
    }
    Ok(all)
}
