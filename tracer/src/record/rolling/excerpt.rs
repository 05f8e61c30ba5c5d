//! A few seconds of a rolling recording, on their way into files.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use super::history::CpuExcerpt;
use super::symbols::{Functions, HostFunctions};
use crate::base::ids::{Cpu, Pid};
use crate::capture::{TaskNameFeed, merge_names, unpack_symbols};
use crate::files::{Destination, Inputs, machine_paths};
use crate::format::dat::{self, Buffer, BufferData, FileOption, GuestOption, Head, Version};
use crate::format::private::recording::RecordingInfo;
use crate::kernel::{disks, system};
use crate::record::spool::Bounded;
use crate::record::store::BufferInfo;

/// What a file has beside its events, at a guess.
const METADATA_BYTES: u64 = 128 << 10;
/// Events take no more than this part of their size once they are compressed, at a guess.
const COMPRESSION: u64 = 4;

pub(super) struct MachineExcerpt {
    pub(super) head: Head,
    pub(super) buffer: BufferInfo,
    pub(super) cpus: Vec<(Cpu, CpuExcerpt)>,
}

/// A guest's symbols, which are unpacked when they are first needed.
#[derive(Default)]
pub(super) struct GuestSymbols {
    pub(super) packed: Arc<[u8]>,
    pub(super) functions: OnceLock<Functions>,
}

pub(super) struct GuestExcerpt {
    pub(super) machine: MachineExcerpt,
    pub(super) map: GuestOption,
    pub(super) symbols: Arc<GuestSymbols>,
}

pub(crate) struct Excerpt {
    pub(super) host: MachineExcerpt,
    pub(super) names: TaskNameFeed,
    pub(super) guests: Vec<GuestExcerpt>,
    /// More for the host's file.
    pub(crate) options: Vec<FileOption>,
    /// The addresses that those have.
    pub(crate) addresses: Vec<u64>,
}

impl Excerpt {
    /// About how many bytes its files will take.
    pub(crate) fn likely_size(&self) -> u64 {
        let machines = self.guests.iter().map(|guest| &guest.machine).chain([&self.host]);
        let events =
            |machine: &MachineExcerpt| machine.pages().map(|page| page.len() as u64).sum::<u64>();
        machines.map(|machine| METADATA_BYTES + events(machine) / COMPRESSION).sum()
    }

    /// Returns the files, the host's first. `recorder` has the tasks that are never a culprit.
    pub(crate) fn write(
        mut self,
        path: &Path,
        functions: &mut HostFunctions,
        (recorder, min_free): (Vec<Pid>, Option<u64>),
    ) -> Result<Vec<PathBuf>> {
        let paths = machine_paths(path, self.guests.iter().map(|guest| guest.map.name.as_str()));
        // With ids of their own, the files of two excerpts cannot be taken for a pair.
        let (host, host_id) = (&mut self.host.head, system::new_trace_id());
        for (guest, path) in self.guests.into_iter().zip(&paths[1..]) {
            let GuestExcerpt { mut machine, map, symbols } = guest;
            let trace_id = system::new_trace_id();
            host.options.push(FileOption::Guest(GuestOption { trace_id, ..map }));
            for option in &mut machine.head.options {
                match option {
                    FileOption::TraceId(own) => *own = trace_id,
                    FileOption::TimeShift(shift) => shift.host = host_id,
                    _ => {}
                }
            }
            let unpack = || Functions::new(&unpack_symbols(&symbols.packed).unwrap_or_default());
            machine.write(
                path,
                (symbols.functions.get_or_init(unpack), &[]),
                Vec::new(),
                min_free,
            )?;
        }
        host.options.extend(self.options);
        host.options.extend([FileOption::TraceId(host_id), FileOption::private(&disks::disks())]);
        host.metadata.cmdlines = self.names.news();
        self.host.write(path, (functions.get(), &self.addresses), recorder, min_free)?;
        Ok(paths)
    }
}

impl MachineExcerpt {
    pub(super) fn pages(&self) -> impl Iterator<Item = &[u8]> {
        self.cpus.iter().flat_map(|(_, excerpt)| excerpt.pages())
    }

    fn write(
        mut self,
        path: &Path,
        (functions, addresses): (&Functions, &[u64]),
        recorder: Vec<Pid>,
        min_free: Option<u64>,
    ) -> Result<()> {
        let symbols = functions.excerpt((self.pages(), self.head.metadata.endian), addresses);
        let (head, BufferInfo { name, clock, page_size }) = (&mut self.head, self.buffer);
        head.metadata.kallsyms = symbols;
        head.metadata.cmdlines = merge_names(&head.metadata.cmdlines);
        head.add_private(&RecordingInfo {
            recorder,
            newest_only: true,
            ..RecordingInfo::default()
        });
        let cpus =
            self.cpus.into_iter().map(|(cpu, pages)| (cpu, Box::new(pages) as Box<dyn Read>));
        let buffers =
            vec![Buffer { name, clock, page_size, data: BufferData::Pages(cpus.collect()) }];
        Destination::new(path, &Inputs::default())?.write(|out| {
            Ok(dat::write(&mut Bounded::new(out, min_free)?, head, Version::default(), buffers)?)
        })
    }
}
