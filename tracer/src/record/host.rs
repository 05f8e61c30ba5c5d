//! Stores what this machine's capture holds.
//!
//! A [`HostWriter`] fills one store, and only borrows the capture. So a capture that is set up once
//! can be saved any number of times, each with a new writer.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::store::{BufferInfo, MachineStore, OptionGroup, StorePart};
use crate::base::ids::Pid;
use crate::capture::{Capture, Pace, ReaderPool, TaskNameFeed};
use crate::format::dat::{FileOption, Head};
use crate::kernel::system;
use crate::kernel::tracefs::Control;

/// How often the store gets the names and counters, which it would lack if we were killed.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

/// It must be dropped before its capture, whose rings it may have open.
pub(super) struct HostWriter {
    readers: ReaderPool,
    store: MachineStore,
    names: TaskNameFeed,
    /// For the head, beside the capture's own.
    options: Vec<FileOption>,
    is_reading: bool,
    reported: Instant,
    containers: Vec<FileOption>,
    /// Every thread that we have had.
    threads: BTreeSet<Pid>,
    lost: u64,
}

impl HostWriter {
    /// Stores the metadata. The events stay in the rings until `read` or `finish`.
    pub(super) fn new(
        capture: &mut Capture,
        options: Vec<FileOption>,
        store: MachineStore,
    ) -> Result<Self> {
        let head = capture.head()?;
        let mut writer = Self {
            readers: ReaderPool::new()?,
            store,
            names: capture.names(),
            options,
            is_reading: false,
            reported: Instant::now(),
            containers: Vec::new(),
            threads: BTreeSet::from_iter(system::own_threads()),
            lost: 0,
        };
        writer.put_head(capture, head)?;
        writer.put_containers(capture.containers());
        Ok(writer)
    }

    /// Begins to store the events.
    pub(super) fn read(&mut self, capture: &mut Capture, pace: Pace) -> Result<()> {
        let sizes: Vec<_> = capture.instances().map(|i| i.sub_buffer_size()).collect();
        self.is_reading = true;
        capture.read(&mut self.readers, pace, |buffer, cpu| {
            Ok(self.store.sink(buffer, cpu, sizes[buffer])?)
        })?;
        self.threads.extend(system::own_threads());
        Ok(())
    }

    /// The bytes that are stored, and the events that are lost.
    pub(super) fn counts(&self) -> (u64, u64) {
        (self.readers.bytes(), self.lost)
    }

    /// To be called often while the recording runs.
    pub(super) fn tend(&mut self, capture: &Capture) {
        if let Some(error) = self.readers.take_error() {
            self.store.fail(error);
        }
        if !self.is_reading || self.reported.elapsed() < REPORT_PERIOD {
            return;
        }
        self.reported = Instant::now();
        self.report(capture, false);
        let containers = capture.containers();
        if containers != self.containers {
            self.put_containers(containers);
        }
    }

    /// Empties the rings into the store. Tracing must be off, and may go on again afterwards.
    /// Returns our threads.
    pub(super) fn finish(mut self, capture: &mut Capture) -> Result<Vec<Pid>> {
        self.put_containers(capture.containers());
        if !self.is_reading {
            self.read(capture, Pace::ONCE)?;
        }
        self.threads.extend(system::own_threads());
        self.readers.join();
        if let Some(error) = self.readers.take_error() {
            self.store.fail(error);
        }
        for (number, instance) in capture.instances().enumerate() {
            if capture.is_latency(number) {
                self.store.put(StorePart::Report(number, instance.read_bytes(&Control::TEXT)?));
            }
        }
        self.report(capture, true);
        if let Some(head) = capture.newer_head()? {
            self.put_head(capture, head)?;
        }
        Ok(self.threads.into_iter().collect())
    }

    fn put_head(&self, capture: &Capture, mut head: Head) -> Result<()> {
        head.options.extend(self.options.iter().cloned());
        let mut buffers = Vec::new();
        for instance in capture.instances() {
            let (name, clock) = (instance.name().into(), instance.clock()?);
            buffers.push(BufferInfo { name, clock, page_size: instance.sub_buffer_size() as u32 });
        }
        self.store.put(StorePart::Head(Box::new(head), buffers));
        Ok(())
    }

    fn put_containers(&mut self, containers: Vec<FileOption>) {
        self.store.put(StorePart::Options(OptionGroup::Containers, containers.clone()));
        self.containers = containers;
    }

    fn report(&mut self, capture: &Capture, is_last: bool) {
        self.threads.extend(system::own_threads());
        self.store.put(StorePart::Names(self.names.news()));
        let stats = capture.stats();
        let lost = stats.iter().flatten().map(|stats| stats.lost()).sum();
        if lost != self.lost || is_last {
            let names = capture.instances().map(|instance| instance.name());
            self.store.put_stats(names.zip(stats.iter().map(Vec::as_slice)));
        }
        self.lost = lost;
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::base::ids::{Cpu, MachineIndex};
    use crate::capture::{Checked, Purpose, Sink};
    use crate::kernel::tracefs::FakeTracefs;
    use crate::plan::{BufferPlan, EventChoice, MachinePlan};
    use crate::record::store::Store;

    #[derive(Debug, Default, PartialEq)]
    struct Saved {
        heads: usize,
        names: Vec<u8>,
        events: Vec<u8>,
    }

    #[derive(Clone, Default)]
    struct MemoryStore(Arc<Mutex<Saved>>);

    impl Store for MemoryStore {
        fn put(&self, _: MachineIndex, part: StorePart) -> io::Result<()> {
            let Saved { names, heads, .. } = &mut *self.0.lock().unwrap();
            match part {
                StorePart::Names(lines) => names.extend(lines),
                StorePart::Head(..) => *heads += 1,
                _ => {}
            }
            Ok(())
        }

        fn sink(&self, _: MachineIndex, _: usize, _: Cpu, _: usize) -> io::Result<Box<dyn Sink>> {
            Ok(Box::new(self.clone()))
        }
    }

    impl Sink for MemoryStore {
        fn put(&mut self, pages: &[u8]) -> io::Result<()> {
            self.0.lock().unwrap().events.extend(pages);
            Ok(())
        }
    }

    #[test]
    fn a_capture_is_saved_again_and_again_without_being_set_up_anew() {
        let machine = FakeTracefs::new();
        let top = machine.top();
        let events = vec![EventChoice { pattern: "sched".into(), ..EventChoice::default() }];
        let buffers = vec![BufferPlan { events, ..BufferPlan::default() }];
        let plan = MachinePlan { buffers, ..MachinePlan::default() };
        let mut capture = Checked::new(&plan, Purpose::Record).unwrap().apply(None).unwrap();
        top.write(&Control::TASK_NAMES, "1 init\n").unwrap();

        for ring in ["first", "second", "third"] {
            capture.switch(true).unwrap();
            top.write(&Control::RAW_PIPE.of_cpu(Cpu(1)), ring).unwrap();
            capture.switch(false).unwrap();
            let (before, saved) = (machine.snapshot(), MemoryStore::default());
            let store = MachineStore::of_host(Arc::new(saved.clone()));
            let writer = HostWriter::new(&mut capture, Vec::new(), store).unwrap();
            writer.finish(&mut capture).unwrap();
            // Each store is whole by itself, so it gets the names that an earlier one had too.
            let whole = Saved { heads: 1, names: b"1 init\n".into(), events: ring.into() };
            assert_eq!(*saved.0.lock().unwrap(), whole);
            assert_eq!(machine.snapshot(), before);
        }
        assert_eq!(top.enabled_events().unwrap().len(), 2);
        capture.close();
        assert!(top.enabled_events().unwrap().is_empty());
    }
}
