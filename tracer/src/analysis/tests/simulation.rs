//! A simulated host, whose truth is known: with any events lost, nothing is named that was not so.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::base::ids::VcpuIndex;
use crate::base::time::{Nanos, Ticks};
use crate::format::private::tasks::Quota;
use crate::model::Observer;
use crate::model::fixture::{self, PERIOD_TIMER};
use crate::model::state::{Slice, VcpuState, WaitCause};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Truth {
    Guest,
    Host,
    Asleep,
    Paused,
    /// The idle task is 0.
    Behind(i32),
    Throttled,
}

/// One vCPU that has a host CPU to itself, but for two other tasks.
pub(super) struct Simulation {
    cpu: i32,
    now: u64,
    /// Each with its time.
    pub(super) events: Vec<(u64, String)>,
    /// Each from that time on.
    truths: Vec<(u64, Truth)>,
}

impl Simulation {
    pub(super) fn new(cpu: i32) -> Self {
        let mut simulation = Self { cpu, now: 0, events: Vec::new(), truths: Vec::new() };
        simulation.event(0, "sched_wakeup 50");
        simulation.switch(0, 0, 100 + cpu);
        simulation
    }

    fn event(&mut self, pid: i32, text: &str) {
        self.events.push((self.now, format!("{} {pid} {text}", self.cpu)));
    }

    fn spend(&mut self, truth: Truth, micros: u64) {
        self.truths.push((self.now, truth));
        self.now += micros;
    }

    fn switch(&mut self, prev: i32, state: u32, next: i32) {
        self.event(prev, &format!("sched_switch {prev} {state} {next}"));
    }

    /// From one entry to the next.
    pub(super) fn round(&mut self, kind: u8, length: u64, is_busy: bool) {
        let (cpu, vcpu) = (self.cpu, 100 + self.cpu);
        let (hog, second) = (7 + cpu, 17 + cpu);
        let other = if is_busy { hog } else { 0 };
        self.event(vcpu, &format!("kvm_entry {cpu}"));
        self.spend(Truth::Guest, 50 + length % 900);
        self.event(vcpu, if kind == 3 { "kvm_exit 12" } else { "kvm_exit 1" });
        self.spend(Truth::Host, 5);
        match kind {
            0 => {}
            // Preempted, while another cgroup is throttled and gets its quota back.
            1 => {
                self.switch(vcpu, 256, hog);
                self.spend(Truth::Behind(hog), length);
                self.event(hog, &format!("cgroup_throttled 4 {cpu} 1000 1000"));
                self.switch(hog, 256, second);
                self.spend(Truth::Behind(second), length);
                self.event(second, &format!("^hrtimer_expire_entry 4 0 {PERIOD_TIMER}"));
                self.event(second, &format!("^cgroup_unthrottled 4 {cpu} 1000 1000"));
                self.spend(Truth::Behind(second), 10);
                self.switch(second, 256, vcpu);
            }
            2 => {
                self.event(vcpu, &format!("cgroup_throttled 3 {cpu} 1000 1000"));
                self.switch(vcpu, 256, other);
                self.spend(Truth::Throttled, length);
                self.event(other, &format!("^hrtimer_expire_entry 3{cpu} 0 {PERIOD_TIMER}"));
                self.event(other, &format!("^cgroup_unthrottled 3 {cpu} 1000 1000"));
                self.spend(Truth::Behind(other), 10);
                self.switch(other, 256, vcpu);
            }
            // Halted, blocked or stopped.
            _ => {
                let began = self.now;
                self.switch(vcpu, [1, 2, 4][usize::from(kind - 3)], other);
                self.spend(if kind == 5 { Truth::Paused } else { Truth::Asleep }, length);
                self.event(other, &format!("^sched_wakeup {vcpu} {cpu}"));
                self.spend(Truth::Behind(other), if is_busy { length } else { 20 });
                self.switch(other, 256, vcpu);
                if kind == 3 {
                    self.event(vcpu, &format!("kvm_vcpu_wakeup {}000", self.now - began));
                }
            }
        }
        self.spend(Truth::Host, 5);
    }

    /// Whether it was so during all of a slice.
    fn was(&self, slice: &Slice, is_so: impl Fn(Truth) -> bool) -> bool {
        let ends = self.truths.iter().skip(1).map(|next| next.0).chain([self.now]);
        let overlaps = |from, to| slice.within(Ticks(from * 1000), Ticks(to * 1000)).is_some();
        self.truths.iter().zip(ends).all(|(&(from, truth), to)| !overlaps(from, to) || is_so(truth))
    }
}

#[derive(Default)]
struct Slices(Vec<(VcpuIndex, Slice)>);

impl Observer for Slices {
    fn slice(&mut self, vcpu: VcpuIndex, slice: &Slice) {
        self.0.push((vcpu, *slice));
    }
}

/// Either some runs of events are lost, with a mark, or some lone switches and wake-ups vanish. With
/// both, a loss could take the only event that shows what has vanished.
fn script(simulation: &Simulation, luck: &[u8], marked: bool) -> String {
    let (mut text, mut mark, mut next_to_vanish) = (String::new(), "", 12);
    for (at, (time, event)) in simulation.events.iter().enumerate() {
        let (luck, is_last) = (luck[at % luck.len()], at + 1 == simulation.events.len());
        if marked && at > 1 && !is_last && (luck == 0 || mark == "!" && luck % 2 == 0) {
            mark = "!";
        } else if !marked && luck < 20 && at >= next_to_vanish && event.contains("sched_") {
            next_to_vanish = at + 12;
        } else {
            let [cpu, pid, rest] = event.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!() };
            text += &format!("{time} {cpu} {pid} {}{rest}\n", std::mem::take(&mut mark));
        }
    }
    text
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default() })]

    #[test]
    fn nothing_is_named_without_evidence(
        rounds in [(); 2].map(|()| prop::collection::vec((0..6u8, 100..40_000u64, any::<bool>()), 1..30)),
        luck in prop::collection::vec(0..60u8, 97),
        is_whole in prop::bool::weighted(0.2),
        (probed, marked) in any::<(bool, bool)>(),
    ) {
        let simulations = [0, 1].map(|cpu| {
            let mut simulation = Simulation::new(cpu);
            rounds[cpu as usize].iter().for_each(|&(kind, length, busy)| simulation.round(kind, length, busy));
            simulation.event(100 + cpu, "kvm_entry");
            simulation.events.retain(|(_, event)| probed || !event.contains("throttled"));
            simulation
        });
        let luck = if is_whole { vec![99] } else { luck };
        let host: String = simulations.iter().map(|one| script(one, &luck, marked)).collect();
        let quota = Some(Quota { quota_us: 1, period_us: 1 });
        let options = fixture::host_options_with(|_, tasks| (tasks.probed, tasks.cgroups[2].quota) = (probed, quota));
        let recording = fixture::open([fixture::file(&host, options)]);
        let (scope, mut slices) = (fixture::scope(&recording), Slices::default());
        let model = fixture::run(&scope, &mut slices);

        let mut covered = [Nanos::ZERO; 2];
        for (vcpu, slice) in slices.0 {
            covered[vcpu] += slice.length();
            let is_so = |truth: Truth| match (slice.state, truth) {
                (VcpuState::Unknown | VcpuState::Waiting { behind: WaitCause::Unknown, .. }, _) if is_whole && probed => false,
                (VcpuState::Unknown, _) => true,
                (VcpuState::Waiting { behind: WaitCause::Unknown, .. }, Truth::Behind(_) | Truth::Throttled) => true,
                (VcpuState::Waiting { behind: WaitCause::Task { task, .. }, .. }, Truth::Behind(pid)) => task.pid.0 == pid,
                // The task did run, and nothing in such a file says that the vCPU could not have.
                (VcpuState::Waiting { behind: WaitCause::Task { .. } | WaitCause::Idle, .. }, Truth::Throttled) => !probed,
                (VcpuState::Guest, Truth::Guest)
                | (VcpuState::Host { .. }, Truth::Host)
                | (VcpuState::Asleep { .. }, Truth::Asleep)
                | (VcpuState::Paused { .. }, Truth::Paused)
                | (VcpuState::Waiting { behind: WaitCause::Idle, .. }, Truth::Behind(0))
                | (VcpuState::Waiting { behind: WaitCause::Throttled(_), .. }, Truth::Throttled) => true,
                _ => false,
            };
            prop_assert!(simulations[vcpu].was(&slice, is_so), "{vcpu:?} {slice:?} in\n{host}");
        }
        prop_assert_eq!(covered, [Nanos::between(model.start, model.end()); 2]);
    }
}
