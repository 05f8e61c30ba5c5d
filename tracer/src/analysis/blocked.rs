//! How long each thread of a VMM was blocked on each kernel stack, for a flame graph.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::engine::Engine;
use crate::base::ids::Pid;
use crate::base::time::{Nanos, Ticks};
use crate::model::decode::Decoded;
use crate::model::notes::Unanswerable;
use crate::model::quality::DataQuality;
use crate::model::roles::Roles;
use crate::model::stacks::StackIndex;
use crate::model::tasks::Task;
use crate::model::threads::ThreadState;
use crate::model::{AnalysisScope, HostModel, Observer};
use crate::timeline::Event;

/// Gathers the answer.
pub(crate) struct BlockedStacks {
    engine: Engine,
    /// Each thread that has been seen, with the time up to which its sleeps are counted.
    counted_until: HashMap<Pid, Ticks>,
    times: HashMap<(Task, Option<StackIndex>), Nanos>,
}

impl Observer for BlockedStacks {
    #[inline]
    fn event(&mut self, model: &HostModel<'_>, event: &Event<'_>, decoded: &Decoded<'_>) {
        self.engine.event(model, event, decoded, &mut |_, _| {});
        if let Decoded::Switch { prev, next, .. } = *decoded
            && event.machine_id() == model.scope.host
        {
            self.count(model, prev.pid);
            self.count(model, next.pid);
        }
    }
}

impl BlockedStacks {
    pub(crate) fn new(scope: &AnalysisScope<'_>) -> Self {
        Self {
            engine: Engine::new(scope),
            counted_until: HashMap::default(),
            times: HashMap::default(),
        }
    }

    fn count(&mut self, model: &HostModel<'_>, pid: Pid) {
        let (host, task) = (&self.engine.host, model.host().tasks.current(pid));
        if model.vm_served_by(task).is_none_or(|vm| !model.scope.includes(Some(vm))) {
            return;
        }
        let from =
            self.counted_until.insert(pid, model.now).unwrap_or(model.start).max(model.start);
        let sleeps = host.threads.spans(pid, from, model.end());
        for sleep in sleeps.filter(|span| matches!(span.state, ThreadState::Blocked { .. })) {
            let stack = host.stacks.of_sleep(pid, &sleep, model.now);
            if !stack.is_some_and(|stack| host.is_halt(stack)) {
                *self.times.entry((task, stack)).or_default() +=
                    sleep.clipped(from, model.end()).length();
            }
        }
    }

    /// Each stack's frames, from the VM inwards, with its time. Halts are left out.
    pub(crate) fn report(
        mut self,
        model: &HostModel<'_>,
    ) -> Result<BTreeMap<Vec<String>, Nanos>, Unanswerable> {
        DataQuality::new(model, &[])?;
        if !self.engine.host.stacks.are_recorded() {
            return Err(Unanswerable::NoStacks { host: model.scope.host_file().path().into() });
        }
        let seen: Vec<_> = self.counted_until.keys().copied().collect();
        seen.into_iter().for_each(|pid| self.count(model, pid));
        let (roles, mut folded) = (Roles::new(model), BTreeMap::<_, Nanos>::new());
        for ((task, stack), time) in self.times {
            let Some(vcpu) =
                model.vm_served_by(task).and_then(|vm| model.vcpu_table.vcpus_of(vm).next())
            else {
                continue;
            };
            let thread = roles.host_task(task, vcpu);
            let name =
                thread.job_text().map_or(thread.to_string(), |job| format!("{job} {}", thread.tid));
            let mut frames = vec![thread.vm.unwrap_or_default(), name];
            match stack {
                Some(stack) => frames.extend(self.engine.host.stacks[stack].iter().rev().cloned()),
                None => frames.push("(short sleeps)".into()),
            }
            *folded.entry(frames).or_default() += time;
        }
        Ok(folded)
    }
}
