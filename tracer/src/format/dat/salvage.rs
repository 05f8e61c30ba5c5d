//! Finds the events of a version 7 buffer whose table of CPUs is gone.
//!
//! trace-cmd stores that table after the data, so it is the first thing that a cut takes. The CPUs'
//! data lie in rising order, each starting at a multiple of the sub-buffer size. Which CPUs have
//! any is known from their statistics, which come before.

use super::input::{ByteSource, Error, Input, Problem, limit};
use super::options::{FileOption, id};
use super::read::{Contents, Extent, StoredData};
use crate::base::ids::Cpu;
use crate::base::time::Timestamp;
use crate::format::page::{Layout, SubBuffer};

impl Contents {
    /// Adds the first buffer that no option points to, if there is one.
    pub(super) fn salvage(&mut self, source: &dyn ByteSource) {
        let endian = self.head.metadata.endian;
        let options = self.option_lists.iter().flat_map(|list| &list.options);
        let known: Vec<_> = options
            .filter(|(id, _)| *id == id::BUFFER)
            .map(|(_, bytes)| endian.u64(bytes, 0))
            .collect();
        let mut sections = self.sections(source).0.into_iter();
        let Some(orphan) =
            sections.find(|s| s.id == id::BUFFER && !known.contains(&Some(s.offset())))
        else {
            return;
        };
        let file = Input::new(source, endian, "the events");
        let page = u64::from(self.head.metadata.page_size);
        let end = orphan.body.offset.saturating_add(orphan.body.size).min(file.size);
        let mut starts = vec![orphan.body.offset.next_multiple_of(page)];
        while let Some(&start) = starts.last().filter(|start| **start < end)
            && starts.len() as u64 <= limit::CPUS
        {
            let input = file.to(start, "the events");
            let past = if orphan.body.compressed {
                past_chunks(input)
            } else {
                past_pages(input, self.head.metadata.layout(), page, end)
            };
            starts.push(past.map_or(end, |past| past.next_multiple_of(page).min(end)));
        }
        let is_top = self.buffers.iter().all(|buffer| !buffer.name.is_empty());
        let idle = if is_top { self.idle_cpus() } else { Vec::new() };
        let cpus =
            (0..limit::CPUS as u32).map(Cpu).filter(|cpu| idle.get(cpu.index()) != Some(&true));
        let extents = starts.windows(2).map(|run| Extent {
            offset: run[0],
            size: run[1] - run[0],
            ..orphan.body
        });
        let name = if is_top { "" } else { "unnamed" };
        self.buffers.push(self.buffer(name.into(), StoredData::Pages(cpus.zip(extents).collect())));
        let how =
            "a buffer, before its table of CPUs, so the CPU numbers of its events are inferred";
        let problem = match self.damage[0].problem {
            Problem::Truncated(_) => Problem::Truncated(how),
            _ => Problem::Damaged(
                "a buffer has lost its table, so its CPU numbers are inferred".into(),
            ),
        };
        self.damage.insert(0, problem.at(end));
    }

    /// Notices a cut in the strings or the index, which end a file and to which nothing points.
    pub(super) fn check_end(&mut self, source: &dyn ByteSource) {
        let cut = |body: Extent| body.offset.saturating_add(body.size) > source.size();
        let what = match self.sections(source).0.last().filter(|last| cut(last.body)) {
            Some(last) if last.id == id::STRINGS => "the sections' descriptions",
            Some(last) if last.id == id::INDEX => "the index",
            _ => return,
        };
        self.damage.push(Problem::Truncated(what).at(source.size()));
    }

    /// For each CPU, whether the top-level buffer's statistics say that it has no events.
    fn idle_cpus(&self) -> Vec<bool> {
        let texts = self.head.options.iter().filter_map(|option| match option {
            FileOption::CpuStat(text) => Some(text),
            _ => None,
        });
        let idle =
            |text: &String| text.contains("\nentries: 0\n") && text.contains("\nread events: 0\n");
        texts.take_while(|text| text.starts_with("CPU:")).map(idle).collect()
    }
}

fn past_chunks(mut input: Input<'_>) -> Result<u64, Error> {
    for _ in 0..input.u32()? {
        let stored = input.u32()?;
        input.skip(4 + u64::from(stored))?;
    }
    Ok(input.at)
}

/// Nothing marks the end of plain data, but the next CPU's starts at an earlier time.
fn past_pages(mut input: Input<'_>, layout: Layout, page: u64, end: u64) -> Result<u64, Error> {
    let (mut latest, mut bytes) = (Timestamp(0), Vec::new());
    while input.at < end {
        let start = input.at;
        input.fill(&mut bytes, page.min(end - start))?;
        let mut times = SubBuffer::new(layout, &bytes).into_iter().flatten().flatten().map(|e| e.0);
        let Some(first) = times.next() else { continue };
        if first < latest {
            return Ok(start);
        }
        latest = times.last().unwrap_or(first);
    }
    Ok(end)
}
