//! The interrupts that one VM's devices raise, and the guest's handlers that they start.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::request::{Family, Source};
use crate::base::ids::VcpuIndex;
use crate::base::keep_latest;
use crate::base::time::Ticks;
use crate::model::decode::Irq;

/// How many of the latest handlers are kept.
const KEPT_HANDLERS: usize = 64;
/// Further interrupts of a guest are not told apart.
const MOST_IRQS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct Raised {
    pub(super) time: Ticks,
    pub(super) source: Source,
    pub(super) vcpu: VcpuIndex,
    /// `None` in a file that shows only that the vCPU was woken.
    pub(super) vector: Option<u8>,
}

/// One run of a handler in the guest.
#[derive(Clone, Copy, Debug)]
pub(super) struct Handler {
    pub(super) entered: Ticks,
    pub(super) vcpu: VcpuIndex,
    pub(super) raised: Option<Raised>,
    kind: IrqKind,
}

/// By the name that Linux gives the interrupt of a virtio queue.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum IrqKind {
    Requests,
    /// With the number of the queue.
    Input(Option<u16>),
    Output,
    Other,
}

impl IrqKind {
    fn of(name: &[u8]) -> Self {
        match name.splitn(2, |&byte| byte == b'-').nth(1) {
            Some(queue) if queue.starts_with(b"req") => Self::Requests,
            Some(queue) if queue.starts_with(b"input.") => {
                let number = queue.rsplit(|&byte| byte == b'.').next().unwrap_or_default();
                Self::Input(str::from_utf8(number).ok().and_then(|number| number.parse().ok()))
            }
            Some(queue) if queue.starts_with(b"output.") => Self::Output,
            _ => Self::Other,
        }
    }

    pub(super) fn family(self) -> Option<Family> {
        match self {
            Self::Requests => Some(Family::Disk),
            Self::Input(_) | Self::Output => Some(Family::Net),
            Self::Other => None,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Interrupts {
    /// Raised and not yet handled. As in an interrupt controller, a vCPU has each vector once.
    pending: Vec<Raised>,
    /// The vector of each of the guest's interrupts on a vCPU, once it has been the only one.
    vectors: HashMap<(VcpuIndex, Irq), Option<u8>>,
    handlers: VecDeque<Handler>,
}

impl Interrupts {
    pub(super) fn raise(&mut self, raised: Raised) {
        let is_same = |other: &Raised| (other.vcpu, other.vector) == (raised.vcpu, raised.vector);
        if !self.pending.iter().any(is_same) {
            self.pending.push(raised);
        }
    }

    pub(super) fn enter(
        &mut self,
        vcpu: VcpuIndex,
        (irq, name): (Irq, &[u8]),
        now: Ticks,
    ) -> IrqKind {
        let own = || self.pending.iter().enumerate().filter(|(_, raised)| raised.vcpu == vcpu);
        let known = self.vectors.get(&(vcpu, irq));
        let is_free = |raised: &Raised| {
            !self.vectors.iter().any(|(key, &vector)| key.0 == vcpu && vector == raised.vector)
        };
        let position = match known {
            Some(&vector) => own().find(|(_, raised)| raised.vector == vector),
            // The highest is delivered first.
            None => own().filter(|(_, raised)| is_free(raised)).max_by_key(|(_, one)| one.vector),
        };
        let position = position.map(|found| found.0);
        let is_new = known.is_none() && own().filter(|(_, raised)| is_free(raised)).count() == 1;
        let raised = position.map(|position| self.pending.swap_remove(position));
        match raised {
            Some(Raised { vector: vector @ Some(_), .. })
                if is_new && self.vectors.len() < MOST_IRQS =>
            {
                self.vectors.insert((vcpu, irq), vector);
            }
            // The guest has moved it to another vector.
            None => drop(self.vectors.remove(&(vcpu, irq))),
            _ => {}
        }
        let kind = IrqKind::of(name);
        keep_latest(
            &mut self.handlers,
            Handler { entered: now, vcpu, raised, kind },
            KEPT_HANDLERS,
        );
        kind
    }

    /// The handler that has led to a completion on `vcpu`: the one that this is in, if it is in
    /// any, or else the latest of that kind, which may have passed the work to another CPU.
    pub(super) fn behind(&self, vcpu: VcpuIndex, is_in_it: bool, kind: IrqKind) -> Option<Handler> {
        let latest = |test: &dyn Fn(&Handler) -> bool| self.handlers.iter().rfind(|one| test(one));
        let fits = |one: &Handler| {
            one.kind == kind
                || matches!((one.kind, kind), (IrqKind::Input(_), IrqKind::Input(None)))
        };
        let is_named = latest(&fits);
        match kind {
            _ if is_in_it => latest(&|handler| handler.vcpu == vcpu),
            // Each queue of a card is polled where its interrupt came.
            IrqKind::Input(_) => latest(&|one| one.vcpu == vcpu && fits(one)).or(is_named),
            _ => is_named,
        }
        .or_else(|| latest(&|handler| handler.kind == IrqKind::Other))
        .copied()
    }

    pub(super) fn lose_events(&mut self) {
        self.pending.clear();
        self.handlers.clear();
    }
}
