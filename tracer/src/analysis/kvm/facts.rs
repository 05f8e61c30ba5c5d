//! Turns the events that the analyses understand into typed facts.
//!
//! Fields are found by name in each file's own formats, so nothing here is fixed to one kernel.

use super::subject::Subject;
use crate::format::event::{Field, Format, Integer};
use crate::format::ids::{Cpu, Pid, VcpuId};
use crate::format::private::container::ContainerInfo;
use crate::timeline::{Event, Machine};

/// A kind of event that the analyses understand.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Kind {
    Entry,
    Exit,
    HaltEnd,
    Msr,
    Pio,
    Mmio,
    FastMmio,
    PageFault,
    Switch,
    Waking,
    Wakeup,
    Migrate,
    IrqEntry,
    IrqExit,
    VectorEntry,
    SoftirqEntry,
    SoftirqExit,
    TimerStart,
    TimerEntry,
    TimerExit,
}

impl Kind {
    /// The kind of an event, and the fields that it needs. `a|b` is either name.
    fn of(system: &str, name: &str) -> Option<(Self, &'static str)> {
        Some(match (system, name) {
            ("kvm", "kvm_entry") => (Self::Entry, "vcpu_id"),
            ("kvm", "kvm_exit") => {
                (Self::Exit, "exit_reason|esr_ec|scause guest_rip|vcpu_pc|sepc isa|ret")
            }
            ("kvm", "kvm_vcpu_wakeup") => (Self::HaltEnd, "ns"),
            ("kvm", "kvm_msr") => (Self::Msr, "ecx write"),
            ("kvm", "kvm_pio") => (Self::Pio, "port rw"),
            ("kvm", "kvm_mmio") => (Self::Mmio, "gpa type"),
            ("kvm", "kvm_fast_mmio") => (Self::FastMmio, "gpa"),
            ("kvm", "kvm_page_fault") => (Self::PageFault, "fault_address"),
            ("sched", "sched_switch") => {
                (Self::Switch, "prev_pid prev_state prev_comm next_pid next_prio next_comm")
            }
            ("sched", "sched_waking") => (Self::Waking, "pid target_cpu"),
            ("sched", "sched_wakeup" | "sched_wakeup_new") => (Self::Wakeup, "pid target_cpu"),
            ("sched", "sched_migrate_task") => (Self::Migrate, "pid dest_cpu"),
            ("irq", "irq_handler_entry") => (Self::IrqEntry, "irq name"),
            ("irq", "irq_handler_exit") => (Self::IrqExit, ""),
            ("irq", "softirq_entry") => (Self::SoftirqEntry, "vec"),
            ("irq", "softirq_exit") => (Self::SoftirqExit, ""),
            ("irq_vectors", _) if name.ends_with("_entry") => (Self::VectorEntry, ""),
            ("irq_vectors", _) if name.ends_with("_exit") => (Self::IrqExit, ""),
            ("timer", "hrtimer_start") => (Self::TimerStart, "hrtimer expires"),
            ("timer", "hrtimer_expire_entry") => (Self::TimerEntry, "hrtimer now function"),
            ("timer", "hrtimer_expire_exit") => (Self::TimerExit, ""),
            _ => return None,
        })
    }
}

/// An interrupt, as its machine numbers it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Irq {
    Device(u32),
    /// One of the processor's own, by the id of its entry event.
    Vector(u16),
    Soft(u32),
}

/// One side of a context switch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Side<'a> {
    pub(crate) pid: Pid,
    pub(crate) name: &'a [u8],
}

/// What an event says.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Fact<'a> {
    /// arm64 does not say which vCPU enters.
    Entry {
        id: Option<VcpuId>,
    },
    /// `code` tells reasons apart; its name is in the event's format.
    Exit {
        code: u64,
        address: u64,
    },
    /// A halt is over, `length` nanoseconds after KVM began to poll or sleep.
    HaltEnd {
        length: u64,
    },
    About(Subject),
    Switch {
        prev: Side<'a>,
        still_runnable: bool,
        next: Side<'a>,
        realtime: bool,
    },
    /// `queued` is false while the waker is still choosing a CPU.
    Wake {
        pid: Pid,
        cpu: Cpu,
        queued: bool,
    },
    Migrate {
        pid: Pid,
        to: Cpu,
    },
    IrqEntry {
        irq: Irq,
        device: &'a [u8],
    },
    IrqExit {
        soft: bool,
    },
    /// `expires` and `now` are on the timer's own clock.
    TimerStart {
        timer: u64,
        expires: u64,
    },
    TimerEntry {
        timer: u64,
        now: u64,
        function: u64,
    },
    TimerExit,
    Other,
}

const MOST_FIELDS: usize = 6;

/// How to read one kind of event.
struct Recipe {
    kind: Kind,
    fields: [Option<Field>; MOST_FIELDS],
    /// The same fields, where they are numbers.
    numbers: [Option<Integer>; MOST_FIELDS],
    /// The buffer that had such an event first. Copies in other buffers are passed over.
    buffer: usize,
}

enum Slot {
    Unseen,
    Ignored,
    Known(Box<Recipe>),
}

/// Decodes the events of one machine.
pub(crate) struct Decoder {
    /// By event id.
    slots: Vec<Slot>,
    usable: Vec<bool>,
    /// A bit for each [`Kind`] that has occurred.
    seen: u32,
}

impl Decoder {
    pub(crate) fn new(machine: &Machine) -> Self {
        Self { slots: Vec::new(), usable: usable_buffers(machine), seen: 0 }
    }

    /// Whether an event is in a buffer that covers the whole machine, on the common time line.
    #[inline]
    pub(crate) fn accepts(&self, event: &Event<'_>) -> bool {
        self.usable[event.buffer()]
    }

    /// Whether such an event has occurred so far.
    #[inline]
    pub(crate) fn has_seen(&self, kind: Kind) -> bool {
        self.seen & 1 << kind as u32 != 0
    }

    #[inline]
    pub(crate) fn decode<'a>(&mut self, event: &Event<'a>) -> Fact<'a> {
        let id = usize::from(event.id());
        if matches!(self.slots.get(id), None | Some(Slot::Unseen)) {
            self.learn(id, event);
        }
        match &self.slots[id] {
            Slot::Known(recipe) if recipe.buffer == event.buffer() => {
                recipe.read(id as u16, event.payload()).unwrap_or(Fact::Other)
            }
            _ => Fact::Other,
        }
    }

    #[cold]
    fn learn(&mut self, id: usize, event: &Event<'_>) {
        self.slots.resize_with(self.slots.len().max(id + 1), || Slot::Unseen);
        self.slots[id] = match event.format().and_then(|f| Recipe::new(f, event.buffer())) {
            Some(recipe) => {
                self.seen |= 1 << recipe.kind as u32;
                Slot::Known(Box::new(recipe))
            }
            None => Slot::Ignored,
        };
    }
}

impl Recipe {
    fn new(format: &Format, buffer: usize) -> Option<Self> {
        let (kind, names) = Kind::of(&format.system, &format.name)?;
        let mut names = names.split(' ');
        let find = |_| names.next()?.split('|').find_map(|name| format.field(name)).cloned();
        let fields: [_; MOST_FIELDS] = std::array::from_fn(find);
        let numbers = fields.each_ref().map(|field| Integer::new(field.as_ref()?));
        Some(Self { kind, fields, numbers, buffer })
    }

    #[inline]
    fn read<'a>(&self, id: u16, payload: &'a [u8]) -> Option<Fact<'a>> {
        /// The bits of `prev_state` that say how a task sleeps. Higher ones mark a preemption.
        const ASLEEP: u64 = 0xff;
        /// The highest `prio` of a real-time task. A deadline task has -1.
        const LAST_REALTIME: i32 = 99;
        const MMIO_WRITE: u64 = 2;

        let number = |at: usize| Some(self.numbers[at].as_ref()?.read(payload)? as u64);
        let text = |at: usize| self.fields[at].as_ref()?.text(payload);
        let pid = |at| number(at).map(|pid| Pid(pid as i32));
        let cpu = |at| number(at).map(|cpu| Cpu(cpu as u32));
        Some(match self.kind {
            Kind::Entry => Fact::Entry { id: number(0).map(|id| VcpuId(id as u32)) },
            Kind::Exit => Fact::Exit {
                code: number(2).unwrap_or(0) << 32 ^ number(0).unwrap_or(0),
                address: number(1).unwrap_or(0),
            },
            Kind::HaltEnd => Fact::HaltEnd { length: number(0)? },
            Kind::Msr => {
                Fact::About(Subject::Msr { number: number(0)? as u32, write: number(1)? != 0 })
            }
            Kind::Pio => {
                Fact::About(Subject::Port { number: number(0)? as u16, write: number(1)? != 0 })
            }
            Kind::Mmio => {
                Fact::About(Subject::Mmio { address: number(0)?, write: number(1)? == MMIO_WRITE })
            }
            Kind::FastMmio => Fact::About(Subject::Mmio { address: number(0)?, write: true }),
            Kind::PageFault => Fact::About(Subject::Page { address: number(0)? & !0xfff }),
            Kind::Switch => Fact::Switch {
                prev: Side { pid: pid(0)?, name: text(2)? },
                still_runnable: number(1)? & ASLEEP == 0,
                next: Side { pid: pid(3)?, name: text(5)? },
                realtime: number(4)? as i32 <= LAST_REALTIME,
            },
            Kind::Waking | Kind::Wakeup => {
                Fact::Wake { pid: pid(0)?, cpu: cpu(1)?, queued: self.kind == Kind::Wakeup }
            }
            Kind::Migrate => Fact::Migrate { pid: pid(0)?, to: cpu(1)? },
            Kind::IrqEntry => Fact::IrqEntry {
                irq: Irq::Device(number(0)? as u32),
                device: text(1).unwrap_or_default(),
            },
            Kind::VectorEntry => Fact::IrqEntry { irq: Irq::Vector(id), device: b"" },
            Kind::SoftirqEntry => Fact::IrqEntry { irq: Irq::Soft(number(0)? as u32), device: b"" },
            Kind::IrqExit => Fact::IrqExit { soft: false },
            Kind::SoftirqExit => Fact::IrqExit { soft: true },
            Kind::TimerStart => Fact::TimerStart { timer: number(0)?, expires: number(1)? },
            Kind::TimerEntry => Fact::TimerEntry {
                timer: number(0)?,
                now: number(1)?,
                function: number(2).unwrap_or(0),
            },
            Kind::TimerExit => Fact::TimerExit,
        })
    }
}

/// A container's instance sees only its members. Of the others, those serve that are on the time
/// line and have the clock of the first.
fn usable_buffers(machine: &Machine) -> Vec<bool> {
    let containers: Vec<ContainerInfo> = machine.head().private().flatten().collect();
    let mut clock = None;
    let buffers = machine.buffers().iter().enumerate().map(|(index, buffer)| {
        let partial = containers.iter().any(|container| container.instance == buffer.name);
        (index == 0 || !partial && machine.is_on_time_line(index))
            && buffer.cpus().next().is_some()
            && *clock.get_or_insert(&buffer.clock) == &buffer.clock
    });
    buffers.collect()
}
