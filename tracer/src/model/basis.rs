//! What an answer rests on, and what its recording lacks.

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::coverage::{circumstances, unreadable_options};
use super::facts::Kind;
use super::roster::Vm;
use super::vcpus::{MachineState, Signs};
use super::{Model, Timebase};
use crate::base::ids::VmIndex;
use crate::base::time::{Nanos, Ticks, percent};
use crate::format::private::sync::{Method, SyncReport};
use crate::timeline::Seconds;

/// An event that an analysis wants. Any of the kinds will do.
#[derive(Clone, Copy)]
pub(crate) struct Wanted(&'static [Kind], &'static str);

pub(crate) const ENTRIES: Wanted = Wanted(&[Kind::Entry], "kvm:kvm_entry");
pub(crate) const EXITS: Wanted = Wanted(&[Kind::Exit], "kvm:kvm_exit");
pub(crate) const HALT_ENDS: Wanted = Wanted(&[Kind::HaltEnd], "kvm:kvm_vcpu_wakeup");
pub(crate) const SUBJECTS: Wanted = Wanted(
    &[Kind::Msr, Kind::Pio, Kind::Mmio, Kind::FastMmio, Kind::PageFault],
    "kvm:kvm_msr -e kvm:kvm_pio -e kvm:kvm_mmio",
);
pub(crate) const SWITCHES: Wanted = Wanted(&[Kind::Switch], "sched:sched_switch");
pub(crate) const WAKEUPS: Wanted = Wanted(&[Kind::Waking, Kind::Wakeup], "sched:sched_wakeup");
pub(crate) const TIMERS: Wanted = Wanted(&[Kind::TimerEntry], "timer:hrtimer_expire_entry");
pub(crate) const TIMER_STARTS: Wanted = Wanted(&[Kind::TimerStart], "timer:hrtimer_start");
pub(crate) const INTERRUPTS: Wanted =
    Wanted(&[Kind::IrqEntry, Kind::VectorEntry], "irq -e irq_vectors");

impl Wanted {
    pub(crate) fn is_in(self, machine: &MachineState<'_>) -> bool {
        self.0.iter().any(|&kind| machine.decoder.has_seen(kind))
    }

    fn name(self) -> String {
        self.1.replace(" -e ", " or ")
    }
}

/// The fields that all answers have. `docs/latency.md` describes them.
#[derive(Debug, Serialize)]
pub(crate) struct Basis {
    pub(crate) from_ns: Ticks,
    pub(crate) to_ns: Ticks,
    pub(crate) lost: u64,
    pub(crate) guests: Vec<GuestBasis>,
    pub(crate) notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(crate) struct GuestBasis {
    pub(crate) name: String,
    pub(crate) method: Option<Method>,
    pub(crate) bound_ns: Option<Nanos>,
    pub(crate) lost: u64,
}

impl Basis {
    /// Fails if the range holds none of the host's time, or the host lacks a `needed` event.
    pub(crate) fn new(model: &Model<'_>, needed: &[Wanted]) -> Result<Self> {
        let (scope, host) = (model.scope, model.host());
        let file = &scope.recording.machines()[scope.host];
        let path = file.path().display();
        let cure = "`tracer record --kvm` and `tracer record -A GUEST` record all that is needed \
                    when they are given no -e";
        let Some(first) = host.coverage.first else { bail!("{path} holds no events: {cure}") };
        let (first, last) = (Seconds::from_nanos(first), Seconds::from_nanos(host.coverage.last));
        ensure!(
            scope.to > host.coverage.first.unwrap_or_default(),
            "--to is before {path} begins, at {first}"
        );
        ensure!(
            model.start < model.end() || scope.from == Ticks(0),
            "--from is after {path} ends, at {last}"
        );
        let missing: Vec<_> = needed.iter().filter(|w| !w.is_in(host)).map(|w| w.name()).collect();
        if !missing.is_empty() {
            let until = if host.coverage.is_over() { "" } else { " before --to" };
            let guest = if file.head().time_shift().is_some() {
                "it is a guest's file, so give its host's"
            } else {
                cure
            };
            bail!("{path} has no {} events{until}: {guest}", missing.join(" and no "));
        }

        let lost = host.coverage.lost(file);
        let mut basis = Self {
            from_ns: model.start,
            to_ns: model.end(),
            lost,
            guests: Vec::new(),
            notes: Vec::new(),
        };
        for error in unreadable_options(file) {
            basis.note(format!("In {path}, {error}."));
        }
        if let Timebase::Estimated(hertz) = scope.timebase {
            basis.note(format!(
                "The files hold cycles without their rate. The events suggest {hertz} Hz; if you \
                 know better, give --ts2secs."
            ));
        }
        if lost > 0 {
            basis.note(format!(
                "The host lost at least {lost} events. The times around them count as unknown; \
                 record with a larger buffer (-b)."
            ));
        }
        if let Some(failure) = circumstances(file).failure {
            basis.note(format!(
                "The host's recording ended early: {failure}. Some of its last second may be unknown."
            ));
        }
        for (index, vm) in chosen_vms(model) {
            basis.add_guest(model, index, vm);
        }
        Ok(basis)
    }

    fn add_guest(&mut self, model: &Model<'_>, index: VmIndex, vm: &Vm) {
        let Some(machine) = vm.machine else { return };
        let (name, file) = (&vm.name, &model.scope.recording.machines()[machine]);
        let sync: Option<SyncReport> = file.head().private().flatten().next();
        let lost = model.machines[machine].coverage.lost(file);
        self.guests.push(GuestBasis {
            name: name.clone(),
            method: sync.as_ref().map(|sync| sync.method),
            bound_ns: sync.as_ref().map(|sync| Nanos(sync.bound_ns)),
            lost,
        });
        if lost > 0 {
            self.note(format!(
                "{name} lost at least {lost} events: record with a larger buffer (-b)."
            ));
        }
        if let Some(failure) = circumstances(file).failure {
            self.note(format!("The recording of {name} ended early: {failure}."));
        }
        if sync.is_some_and(|sync| !sync.unsynced.is_empty()) {
            self.note(format!("Some times of {name} are unsynced: `tracer check` says which."));
        }
        let vcpus = || model.roster.all().filter(|&vcpu| model.roster[vcpu].vm == Some(index));
        if vm.inferred {
            self.note(format!(
                "The host's file lacks vCPU threads of {name}. It was given the only ones that \
                 can be its own."
            ));
        } else if vcpus().all(|vcpu| model.roster[vcpu].cpu.is_none()) {
            self.note(format!(
                "The host's file names no vCPU threads for {name}, so its events cannot be set \
                 against the host's. `tracer record -A` finds the threads."
            ));
        }

        let sum = |of: fn(&Signs) -> u64| vcpus().map(|vcpu| of(model.signs(vcpu))).sum::<u64>();
        let (placed, misplaced) = (sum(|signs| signs.placed), sum(|signs| signs.misplaced));
        if !ENTRIES.is_in(model.host()) || !EXITS.is_in(model.host()) {
            return;
        }
        if misplaced * 100 > placed {
            self.note(format!(
                "The clock sync of {name} is off: {} of its events lie at times when their vCPU \
                 was not running, so time may go to the wrong guest task. See `tracer check \
                 --repair`.",
                percent(misplaced, placed)
            ));
        } else if sum(|signs| signs.posted) * 10 > sum(|signs| signs.interrupts).max(100) {
            self.note(format!(
                "{name} takes interrupts without exits (posted interrupts), so their delivery does \
                 not show. To see it, load kvm_intel with enable_apicv=0 or kvm_amd with avic=0."
            ));
        }
        if vcpus().any(|vcpu| idles_without_halting(model.signs(vcpu))) {
            self.note(format!(
                "{name} idles without halting (idle=poll, or halts that do not exit), so its idle \
                 time counts as time in the guest. To see halts, boot it without idle=poll, on a VMM \
                 that intercepts them (QEMU: cpu-pm=off)."
            ));
        }
    }

    pub(crate) fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    /// Says what follows if the host lacks an event. Returns whether it has it.
    pub(crate) fn host_should_have(
        &mut self,
        model: &Model<'_>,
        wanted: Wanted,
        or_else: &str,
    ) -> bool {
        let has = wanted.is_in(model.host());
        if !has {
            let (name, flags) = (wanted.name(), wanted.1);
            self.note(format!(
                "The host has no {name} events, so {or_else}. Record it with -e {flags}."
            ));
        }
        has
    }

    /// The same for each chosen guest whose file is here.
    pub(crate) fn guests_should_have(&mut self, model: &Model<'_>, wanted: Wanted, or_else: &str) {
        for (_, Vm { name: guest, machine, .. }) in chosen_vms(model) {
            if machine.is_some_and(|machine| !wanted.is_in(&model.machines[machine])) {
                let (name, flags) = (wanted.name(), wanted.1);
                self.note(format!(
                    "{guest} has no {name} events, so {or_else}. Record it with -e {flags} after its -A."
                ));
            }
        }
    }

    /// Says what follows for the chosen VMs whose files are not here.
    pub(crate) fn should_have_guests(&mut self, model: &Model<'_>, or_else: &str) {
        let vcpus = model.chosen();
        let has_vcpus = |vm: VmIndex| vcpus.iter().any(|&vcpu| model.roster[vcpu].vm == Some(vm));
        let absent =
            chosen_vms(model).filter(|(index, vm)| vm.machine.is_none() && has_vcpus(*index));
        let absent: Vec<_> = absent.map(|(_, vm)| vm.name.as_str()).collect();
        if !absent.is_empty() {
            let names = absent.join(", ");
            self.note(format!(
                "No guest's file is paired for {names}, so {or_else}. Record with -A."
            ));
        }
        if vcpus.iter().any(|&vcpu| model.roster[vcpu].vm.is_none()) {
            self.note(
                "The host's file does not say which VM some vCPU threads belong to. `tracer record \
                 --kvm` stores that.",
            );
        }
    }

    /// Says so if a limit may have throttled a vCPU without a trace.
    pub(crate) fn should_have_throttling(&mut self, model: &Model<'_>) {
        if model.may_hide_throttling() {
            self.note(
                "The host's file does not say when cgroups were throttled, so time under a CPU \
                 limit may be unknown, or go to the task that ran meanwhile. `tracer record --kvm` \
                 stores that, on a kernel with kprobes and BTF.",
            );
        }
    }

    /// Says so if the host's migrations are needed and missing.
    pub(crate) fn should_have_migrations(&mut self, model: &Model<'_>) {
        if model.unseen_migrations > 0 {
            let wanted = Wanted(&[Kind::Migrate], "sched:sched_migrate_task");
            self.host_should_have(
                model,
                wanted,
                "it is not known behind whom a vCPU waited if it moved to another CPU",
            );
        }
    }
}

fn chosen_vms<'a>(model: &'a Model<'_>) -> impl Iterator<Item = (VmIndex, &'a Vm)> {
    VmIndex::enumerate(&model.roster.vms).filter(|(index, _)| model.scope.includes(Some(*index)))
}

/// An idle task that halts runs for microseconds each time.
fn idles_without_halting(signs: &Signs) -> bool {
    signs.idling > Nanos::millis(20) && signs.idling.0 / (signs.halts + 1) > Nanos::millis(3).0
}
