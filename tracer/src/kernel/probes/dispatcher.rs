//! Sorts the records from the rings: into a table of vCPUs, and to those who subscribed to them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use aya::maps::MapData;
use log::debug;
use tracer_common::sync::{Record, Topic, kind};

use super::{Probes, lock};
use crate::base::ids::{Pid, VcpuId};
use crate::kernel::bpf::{Object, Rings};
use crate::kernel::kvm::GuestTsc;

/// 64 KiB for each CPU, which is room for the exchanges of several guests at once.
const RING_RECORDS: usize = 800;
/// As many as the programs follow. Beyond it, the vCPU that has been quiet longest is forgotten.
const MOST_VCPUS: usize = 8192;
const MOST_CHANGES: usize = 16;

/// A [`Topic`] as the key of a map.
type TopicKey = [u32; 4];

/// A vCPU that has entered its guest since the programs were attached.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SeenVcpu {
    pub(crate) id: VcpuId,
    pub(crate) thread: Pid,
    pub(crate) process: Pid,
    pub(crate) tsc: GuestTsc,
    /// `kvm_read_l1_tsc` has shown its TSC, so that did not have to come from `kvm_entry`.
    pub(crate) read: bool,
    /// Of its latest record.
    time: u64,
}

pub(super) struct Dispatcher {
    rings: Rings<Record>,
    budgets: aya::maps::HashMap<MapData, TopicKey, u32>,
    queues: HashMap<Topic, Vec<Record>>,
    /// By thread, each with the changes of its TSC that nobody has taken yet.
    vcpus: BTreeMap<Pid, (SeenVcpu, Vec<(u64, GuestTsc)>)>,
    dropped: u64,
}

impl Dispatcher {
    pub(super) fn new(object: &mut Object) -> Result<Self> {
        Ok(Self {
            rings: object.rings("RECORDS", RING_RECORDS)?,
            budgets: object.map("SUBSCRIPTIONS")?,
            queues: HashMap::new(),
            vcpus: BTreeMap::new(),
            dropped: 0,
        })
    }

    fn drain(&mut self) {
        let mut records = self.rings.drain();
        records.sort_by_key(|record| record.from);
        for record in records {
            if matches!(record.topic.kind, kind::VCPU_AT_ENTRY | kind::VCPU_AT_TSC_READ) {
                self.note_vcpu(&record);
            } else if let Some(list) = self.queues.get_mut(&record.topic) {
                list.push(record);
            }
        }
        let dropped = self.rings.dropped().unwrap_or(self.dropped);
        if std::mem::replace(&mut self.dropped, dropped) != dropped {
            debug!("the eBPF rings of the clock sync have dropped {dropped} records");
        }
    }

    fn note_vcpu(&mut self, record: &Record) {
        let new = SeenVcpu {
            id: VcpuId(record.number as u32),
            thread: Pid(record.thread),
            process: Pid(record.process),
            tsc: GuestTsc::new(record.tsc.offset, record.tsc.ratio),
            read: record.topic.kind == kind::VCPU_AT_TSC_READ,
            time: record.from,
        };
        let (old, changes) = self.vcpus.entry(new.thread).or_insert((new, Vec::new()));
        if old.tsc != new.tsc && changes.len() < MOST_CHANGES {
            changes.push((new.time, new.tsc));
        }
        *old = SeenVcpu { read: old.read || new.read, ..new };
        if self.vcpus.len() > MOST_VCPUS
            && let Some(&(oldest, _)) = self.vcpus.values().min_by_key(|(vcpu, _)| vcpu.time)
        {
            self.vcpus.remove(&oldest.thread);
        }
    }

    fn grant(&mut self, topic: Topic, budget: u32) -> Result<()> {
        let key: TopicKey = bytemuck::cast(topic);
        self.budgets.insert(key, budget, 0).context("cannot subscribe to eBPF records")
    }
}

impl Probes {
    fn with_dispatcher<T>(&self, action: impl FnOnce(&mut Dispatcher) -> T) -> Result<T> {
        let loaded = self.loaded()?;
        if let Ok(mut programs) = loaded.programs.try_lock() {
            programs.object.flush_log();
        }
        let mut dispatcher = lock(&loaded.dispatcher);
        dispatcher.drain();
        Ok(action(&mut dispatcher))
    }

    /// Makes room in the rings.
    pub(crate) fn drain(&self) {
        // Without eBPF there are no rings.
        let _ = self.with_dispatcher(|_| ());
    }

    /// The vCPUs of all VMs, the most recently seen last.
    pub(crate) fn vcpus(&self) -> Vec<SeenVcpu> {
        let all = self
            .with_dispatcher(|dispatcher| dispatcher.vcpus.values().map(|known| known.0).collect());
        let mut all: Vec<SeenVcpu> = all.unwrap_or_default();
        all.sort_by_key(|vcpu| vcpu.time);
        all
    }

    /// The vCPU that `thread` runs, and the changes of its TSC since the last call, each with a
    /// `CLOCK_MONOTONIC` time at which it was in force.
    pub(crate) fn follow(&self, thread: Pid) -> Option<(SeenVcpu, Vec<(u64, GuestTsc)>)> {
        let take = |dispatcher: &mut Dispatcher| {
            dispatcher
                .vcpus
                .get_mut(&thread)
                .map(|(vcpu, changes)| (*vcpu, std::mem::take(changes)))
        };
        self.with_dispatcher(take).ok()?
    }

    /// Has the programs send the next `budget` records of `topic`.
    pub(crate) fn subscribe(self: &Arc<Self>, topic: Topic, budget: usize) -> Result<Subscription> {
        let budget = u32::try_from(budget)?;
        let dropped = self.with_dispatcher(|dispatcher| {
            if dispatcher.queues.contains_key(&topic) {
                bail!("two guests of this recording are the same VM");
            }
            dispatcher.grant(topic, budget)?;
            dispatcher.queues.insert(topic, Vec::new());
            Ok(dispatcher.dropped)
        })??;
        Ok(Subscription { probes: Arc::clone(self), topic, budget, dropped })
    }
}

/// The records of one topic.
pub(crate) struct Subscription {
    probes: Arc<Probes>,
    topic: Topic,
    budget: u32,
    /// The rings' count when records were last taken.
    dropped: u64,
}

impl Subscription {
    /// The records since the last call, in order, and whether surely none is missing. The budget
    /// starts again.
    pub(crate) fn take(&mut self) -> (Vec<Record>, bool) {
        let take = |dispatcher: &mut Dispatcher| {
            let records = dispatcher.queues.insert(self.topic, Vec::new()).unwrap_or_default();
            let renewed = records.is_empty() || dispatcher.grant(self.topic, self.budget).is_ok();
            let lossless =
                std::mem::replace(&mut self.dropped, dispatcher.dropped) == dispatcher.dropped;
            let whole = renewed && lossless && records.len() < self.budget as usize;
            (records, whole)
        };
        self.probes.with_dispatcher(take).unwrap_or_default()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let Ok(loaded) = &self.probes.loaded else { return };
        let mut dispatcher = lock(&loaded.dispatcher);
        // If this fails, the rest of the budget is sent and thrown away.
        let _ = dispatcher.budgets.remove(&bytemuck::cast(self.topic));
        dispatcher.queues.remove(&self.topic);
    }
}
