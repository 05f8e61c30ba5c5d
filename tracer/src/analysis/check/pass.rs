//! The pass over all events that `check` bases its verdict on.

use std::collections::BTreeSet;

use super::CheckRequest;
use super::losses::Losses;
use super::windows::{Edge, WindowChecker, WindowCounts};
use crate::base::ids::{Cpu, MachineIndex};
use crate::format::private::sync::{SyncReport, Unsynced};
use crate::model::coverage::Coverage;
use crate::model::decode::{Decoded, Decoder};
use crate::model::vcpu_table::VcpuTable;
use crate::timeline::{self, Machine, OnProgress, PROGRESS_STEP};

/// What the pass gathers about one machine.
pub(super) struct MachineCounts {
    pub(super) decoder: Decoder,
    pub(super) coverage: Coverage,
    pub(super) losses: Losses,
    pub(super) events: u64,
    pub(super) without_format: u64,
    pub(super) unmapped_cpus: BTreeSet<Cpu>,
    pub(super) sync: Option<SyncReport>,
    pub(super) unsynced: u64,
    pub(super) windows: WindowCounts,
}

pub(super) fn gather(
    CheckRequest { recording, host, .. }: CheckRequest<'_>,
    vcpu_table: &VcpuTable,
    progress: OnProgress<'_>,
) -> Result<Vec<MachineCounts>, timeline::Error> {
    let mut events = recording.events();
    let start = |(index, machine): (MachineIndex, &Machine)| {
        let decoder = Decoder::new(machine);
        let mut coverage = Coverage::new(&events, index, &decoder);
        if index == host {
            coverage.find_tail(machine, &decoder, 1.0);
        }
        MachineCounts {
            coverage,
            decoder,
            losses: Losses::default(),
            events: 0,
            without_format: 0,
            unmapped_cpus: BTreeSet::new(),
            sync: machine.head().private().flatten().next(),
            unsynced: 0,
            windows: WindowCounts::default(),
        }
    };
    let mut all: Vec<_> = recording.numbered().map(start).collect();
    let mut checkers = vec![WindowChecker::default(); vcpu_table.len()];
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
            match vcpu_table.vcpu_at(index, cpu) {
                _ if own.sync.as_ref().is_some_and(|sync| sync.unsynced.iter().any(holds)) => {
                    own.unsynced += 1;
                }
                Some(vcpu) => checkers[vcpu].guest_event(time),
                None => drop(own.unmapped_cpus.insert(cpu)),
            }
            continue;
        }
        let (blind, may_lack_cpu) = (own.coverage.is_blind(), own.coverage.may_lack_a_cpu());
        if let decoded @ (Decoded::Entry { .. } | Decoded::Exit { .. }) = own.decoder.decode(&event)
            && !own.coverage.is_cut_off()
            && let Some(vcpu) = vcpu_table.find(event.pid())
            && let Some(guest) = vcpu_table.vm_of(vcpu).and_then(|vm| vm.machine)
        {
            let checker = &mut checkers[vcpu];
            let enters = matches!(decoded, Decoded::Entry { .. });
            if may_lack_cpu {
                // The vCPU may have spent the time since its last exit on that CPU.
                checker.forget_if_outside();
            }
            checker.edge(Edge { time, enters }, &mut all[guest].windows);
            if blind {
                checker.forget();
            }
        }
        if loses_next {
            checkers.iter_mut().for_each(WindowChecker::forget);
        }
    }
    Ok(all)
}
