//! Reads any trace clock by writing events to a private instance and reading their stamps back.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};

use anyhow::{Context, Result, bail};

use crate::base::clock::Clock;
use crate::base::ids::Cpu;
use crate::base::time::{Bracket, Timestamp};
use crate::format::bytes::Endian;
use crate::format::page::{Layout, SubBuffer};
use crate::kernel::sched::current_cpu;
use crate::kernel::tracefs::{Control, PrivateInstance, Tracefs};

pub(super) struct Marker {
    file: File,
    pipes: BTreeMap<Cpu, File>,
    page: Vec<u8>,
    layout: Layout,
    /// What the latest event carries. The high bits set it apart from an event's other bytes.
    token: u64,
    /// Last, since it cannot be removed while its files are open.
    instance: PrivateInstance,
}

impl Marker {
    pub(super) fn open(clock: &Clock) -> Result<Self> {
        let tracefs = Tracefs::find()?;
        let instance = tracefs.private_instance("clock")?;
        instance
            .write(&Control::CLOCK, clock.name())
            .with_context(|| format!("this kernel has no trace clock \"{clock}\""))?;
        // A new instance inherits the top level's options, and this one may be off there.
        instance.write(&Control::option("markers"), "1")?;
        let file = File::options().write(true).open(instance.path(&Control::RAW_MARKER));
        let header_page = tracefs.top().read_bytes(&Control::PAGE_HEADER)?;
        Ok(Self {
            file: file.context("cannot open trace_marker_raw")?,
            pipes: BTreeMap::new(),
            page: vec![0; instance.sub_buffer_size()],
            layout: Layout::new(Endian::NATIVE, &header_page, size_of::<usize>()),
            token: 0x7472_6163 << 32,
            instance,
        })
    }

    pub(super) fn around<T>(&mut self, action: impl FnOnce() -> T) -> Result<(Bracket, T)> {
        self.token += 2;
        let tokens = [self.token - 1, self.token].map(u64::to_ne_bytes);
        let started_on = current_cpu();
        let (first, result, second) =
            (self.file.write(&tokens[0]), action(), self.file.write(&tokens[1]));
        first.and(second).context("cannot write to trace_marker_raw")?;

        let mut times = [None; 2];
        self.collect(started_on, &tokens, &mut times)?;
        if times.contains(&None) {
            self.collect(current_cpu(), &tokens, &mut times)?;
        }
        if times.contains(&None) {
            for cpu in self.instance.cpus()? {
                // A CPU that was never online has no buffer.
                let _ = self.collect(cpu, &tokens, &mut times);
            }
        }
        let [Some(from), Some(to)] = times else { bail!("a trace marker was lost") };
        Ok((Bracket { from, to }, result))
    }

    /// Empties the buffer of `cpu`, and notes the times of the `tokens` that are in it.
    fn collect(
        &mut self,
        cpu: Cpu,
        tokens: &[[u8; 8]; 2],
        times: &mut [Option<Timestamp>; 2],
    ) -> Result<()> {
        let pipe = match self.pipes.entry(cpu) {
            Entry::Occupied(pipe) => pipe.into_mut(),
            Entry::Vacant(place) => place.insert(self.instance.raw_pipe(cpu)?),
        };
        while times.contains(&None) {
            let size = match pipe.read(&mut self.page) {
                Ok(0) => break,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                read => read.context("cannot read a trace marker back")?,
            };
            for event in SubBuffer::new(self.layout, &self.page[..size])? {
                let (time, payload) = event?;
                let carried = |token: &[u8; 8]| payload.windows(8).any(|bytes| bytes == token);
                if let Some(which) = tokens.iter().position(carried) {
                    times[which] = Some(time);
                }
            }
        }
        Ok(())
    }
}
