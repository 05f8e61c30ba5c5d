//! Without eBPF: `kvm_entry` in a private ftrace instance, beside an event that shows which thread
//! delivers a connection's packets.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use log::debug;

use super::event_format;
use crate::base::ids::{Pid, VcpuId};
use crate::format::bytes::Endian;
use crate::format::event::Field;
use crate::format::page::{Layout, SubBuffer};
use crate::kernel::bpf::FactSource;
use crate::kernel::tracefs::{Control, PrivateInstance, Tracefs};

/// The most that one call reads of a CPU's buffer, which a busy host fills as fast as we read.
const MOST_PAGES: usize = 512;

pub(crate) struct EntryWatch {
    /// The vCPU that each thread has run.
    pub(crate) vcpus: BTreeMap<Pid, VcpuId>,
    /// How many packets each thread has delivered.
    pub(crate) carriers: BTreeMap<Pid, usize>,
    entry_id: u16,
    /// `common_type`, `common_pid` and `vcpu_id`.
    fields: [Field; 3],
    layout: Layout,
    page: Vec<u8>,
    pipes: Vec<File>,
    /// Last, since it cannot be removed while its files are open.
    _instance: PrivateInstance,
}

impl EntryWatch {
    pub(super) fn start(delivery: Option<(&str, String)>) -> Result<Self> {
        FactSource::Ftrace.require()?;
        let tracefs = Tracefs::find()?;
        let entry = event_format(&tracefs, "kvm", "kvm_entry")?;
        let [kind, thread, vcpu] = ["common_type", "common_pid", "vcpu_id"].map(|name| {
            entry.field(name).cloned().with_context(|| format!("kvm_entry has no {name} here"))
        });
        let fields = [kind?, thread?, vcpu?];
        let header_page = tracefs.top().read_bytes(&Control::PAGE_HEADER)?;
        let instance = tracefs.private_instance("vcpus")?;
        instance.write(&Control::under_events(&["kvm/kvm_entry/enable"]), "1")?;
        if let Some((event, filter)) = delivery {
            let enabled = instance
                .write(&Control::under_events(&[event, "filter"]), &filter)
                .and_then(|()| instance.write(&Control::under_events(&[event, "enable"]), "1"));
            enabled.unwrap_or_else(|error| debug!("{error:#}"));
        }
        // A CPU that was never online has no buffer.
        let pipes = instance.cpus()?.into_iter().filter_map(|cpu| instance.raw_pipe(cpu).ok());
        Ok(Self {
            vcpus: BTreeMap::new(),
            carriers: BTreeMap::new(),
            entry_id: entry.id,
            fields,
            layout: Layout::new(Endian::NATIVE, &header_page, size_of::<usize>()),
            page: vec![0; instance.sub_buffer_size()],
            pipes: pipes.collect(),
            _instance: instance,
        })
    }

    /// Takes in what has been recorded since the last call.
    pub(crate) fn read(&mut self) {
        let [kind, thread, vcpu] = &self.fields;
        for pipe in &mut self.pipes {
            for _ in 0..MOST_PAGES {
                let Ok(size @ 1..) = pipe.read(&mut self.page) else { break };
                let Ok(events) = SubBuffer::new(self.layout, &self.page[..size]) else { continue };
                for (_, event) in events.map_while(Result::ok) {
                    let Some(thread) = thread.integer(event).map(|tid| Pid(tid as i32)) else {
                        continue;
                    };
                    if kind.unsigned(event) == Some(self.entry_id.into()) {
                        self.vcpus
                            .extend(vcpu.unsigned(event).map(|id| (thread, VcpuId(id as u32))));
                    } else {
                        *self.carriers.entry(thread).or_default() += 1;
                    }
                }
            }
        }
    }
}
