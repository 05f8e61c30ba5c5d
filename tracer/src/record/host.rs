//! This machine's part of a recording.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use log::warn;

use super::store::{BufferInfo, Part, Shelf, Slot};
use crate::base::ids::Pid;
use crate::capture::{Capture, Names, Pace, Pumps};
use crate::format::dat::{FileOption, Head};
use crate::kernel::system;
use crate::kernel::tracefs::Control;

/// How often the store gets the names and counters, which it would lack if we were killed.
const REPORT_PERIOD: Duration = Duration::from_secs(1);

/// The fields are in the order in which they must go.
pub(super) struct Host {
    pumps: Pumps,
    capture: Capture,
    shelf: Shelf,
    names: Names,
    /// For the head, beside the capture's own.
    options: Vec<FileOption>,
    is_reading: bool,
    reported: Instant,
    containers: Vec<FileOption>,
    /// Every thread that we have had.
    pub(super) threads: BTreeSet<Pid>,
    pub(super) lost: u64,
}

impl Host {
    /// Stores the metadata. Without a `pace`, the events stay in the rings until the end.
    pub(super) fn new(
        mut capture: Capture,
        options: Vec<FileOption>,
        shelf: Shelf,
        pace: Option<Pace>,
    ) -> Result<Self> {
        capture.warnings.iter().for_each(|text| warn!("{text}"));
        let head = capture.head()?;
        let mut host = Self {
            pumps: Pumps::new()?,
            names: capture.names(),
            containers: capture.containers(),
            capture,
            shelf,
            options,
            is_reading: false,
            reported: Instant::now(),
            threads: BTreeSet::new(),
            lost: 0,
        };
        host.describe(head)?;
        host.shelf.put(Part::Options(Slot::Containers, host.containers.clone()));
        if let Some(pace) = pace {
            host.read(pace)?;
        }
        host.threads.extend(system::own_threads());
        Ok(host)
    }

    fn describe(&self, mut head: Head) -> Result<()> {
        head.options.extend(self.options.iter().cloned());
        let mut buffers = Vec::new();
        for instance in self.capture.instances() {
            let (name, clock) = (instance.name().into(), instance.clock()?);
            buffers.push(BufferInfo { name, clock, page_size: instance.sub_buffer_size() as u32 });
        }
        self.shelf.put(Part::Head(Box::new(head), buffers));
        Ok(())
    }

    fn read(&mut self, pace: Pace) -> Result<()> {
        let sizes: Vec<_> = self.capture.instances().map(|i| i.sub_buffer_size()).collect();
        self.is_reading = true;
        self.capture.read(&mut self.pumps, pace, |buffer, cpu| {
            Ok(self.shelf.sink(buffer, cpu, sizes[buffer])?)
        })
    }

    pub(super) fn capture(&self) -> &Capture {
        &self.capture
    }

    pub(super) fn bytes(&self) -> u64 {
        self.pumps.bytes()
    }

    /// To be called often while the recording runs.
    pub(super) fn tend(&mut self) {
        if let Some(error) = self.pumps.take_error() {
            self.shelf.fail(error);
        }
        if !self.is_reading || self.reported.elapsed() < REPORT_PERIOD {
            return;
        }
        self.reported = Instant::now();
        self.report(false);
        let containers = self.capture.containers();
        if containers != self.containers {
            self.shelf.put(Part::Options(Slot::Containers, containers.clone()));
            self.containers = containers;
        }
    }

    fn report(&mut self, is_last: bool) {
        self.threads.extend(system::own_threads());
        self.shelf.put(Part::Names(self.names.news()));
        let stats = self.capture.stats();
        let lost = stats.iter().flatten().map(|stats| stats.lost()).sum();
        if std::mem::replace(&mut self.lost, lost) != lost || is_last {
            let names = self.capture.instances().map(|instance| instance.name());
            self.shelf.put_stats(names.zip(stats.iter().map(Vec::as_slice)));
        }
    }

    /// Stores the rest, and puts the machine back. Tracing must be off. Returns our threads.
    pub(super) fn finish(mut self) -> Result<Vec<Pid>> {
        self.shelf.put(Part::Options(Slot::Containers, self.capture.finish_containers()));
        if !self.is_reading {
            self.read(Pace::ONCE)?;
        }
        self.threads.extend(system::own_threads());
        self.pumps.join();
        if let Some(error) = self.pumps.take_error() {
            self.shelf.fail(error);
        }
        for (number, instance) in self.capture.instances().enumerate() {
            if self.capture.is_latency(number) {
                self.shelf.put(Part::Report(number, instance.read_bytes(&Control::TEXT)?));
            }
        }
        self.report(true);
        if let Some(head) = self.capture.newer_head()? {
            self.describe(head)?;
        }
        self.capture.close();
        Ok(self.threads.into_iter().collect())
    }
}
