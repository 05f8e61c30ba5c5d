//! Which process each thread is in, and the tracks of both.
//!
//! A VMM's process is called after its VM. Where a file does not say which process a thread is in,
//! as a guest's mostly does not, one process stands for the rest of that machine.

use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};

use super::machines::{MachineRanges, Machines, PID_RANGE};
use super::packets::{PacketWriter, PerfettoTrack};
use super::schema::{packet, tree};
use crate::base::ids::{MachineIndex, Pid};
use crate::format::private::tasks::HostTasks;
use crate::model::decode::Decoded;
use crate::model::tasks::Task;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::Event;

pub(super) type Thread = (MachineIndex, Task);

struct KnownMachine {
    placement: MachineRanges,
    prefix: String,
    group: PerfettoTrack,
    /// Those that the trace has named.
    pids: HashSet<Pid>,
}

pub(super) struct Threads {
    /// By machine, for those that were chosen.
    machines: Vec<Option<KnownMachine>>,
    /// Whether the host's file lists all processes that have several threads.
    lists_processes: bool,
    thread_tracks: HashMap<(MachineIndex, Pid), PerfettoTrack>,
    process_tracks: HashMap<i64, PerfettoTrack>,
    other_tracks: HashMap<(MachineIndex, &'static str), PerfettoTrack>,
}

impl Threads {
    pub(super) fn new(scope: &AnalysisScope<'_>, machines: &Machines) -> Self {
        let machines = machines.parts.iter().map(|part| {
            let part = part.as_ref()?;
            let (placement, prefix) = (part.placement.clone(), part.prefix.clone());
            Some(KnownMachine { placement, prefix, group: part.group, pids: HashSet::default() })
        });
        let lists_processes =
            scope.host_file().head().private::<HostTasks>().flatten().next().is_some();
        let (thread_tracks, process_tracks, other_tracks) = Default::default();
        Self {
            machines: machines.collect(),
            lists_processes,
            thread_tracks,
            process_tracks,
            other_tracks,
        }
    }

    #[inline]
    pub(super) fn note(&mut self, event: &Event<'_>, decoded: &Decoded<'_>) {
        let pids = match *decoded {
            Decoded::Switch { prev, next, .. } => [prev.pid, next.pid],
            Decoded::Wake { pid, queued: false, .. } => [event.pid(), pid],
            _ => return,
        };
        self.add(event.machine_id(), pids);
    }

    #[inline]
    fn add(&mut self, machine: MachineIndex, pids: impl IntoIterator<Item = Pid>) {
        if let Some(machine) = &mut self.machines[machine] {
            machine.pids.extend(pids.into_iter().filter(|pid| pid.0 > 0));
        }
    }

    fn machine(&self, index: MachineIndex) -> &KnownMachine {
        self.machines[index].as_ref().expect("only a chosen machine's threads get here")
    }

    /// Its pid in the trace, and its name.
    fn process_of(&self, model: &HostModel<'_>, (index, task): Thread) -> (i64, String) {
        let (machine, tasks, is_host) =
            (self.machine(index), &model.machines[index].tasks, index == model.scope.host);
        // No task has a pid near the end of its machine's range.
        let made_up =
            |number: usize| i64::from(machine.placement.first_pid + PID_RANGE - 1) - number as i64;
        if let Some(vm) = model.vm_served_by(task).filter(|_| is_host) {
            let own = &model.vcpu_table.vms[vm];
            let pid = own
                .pid
                .filter(|pid| pid.0 > 0)
                .map_or(made_up(1 + vm.get()), |pid| machine.placement.pid(pid));
            return (pid, format!("VM {}", own.name));
        }
        match tasks
            .process(task)
            .or((is_host && self.lists_processes).then_some(task))
            .filter(|first| first.pid.0 > 0)
        {
            Some(first) => (
                machine.placement.pid(first.pid),
                format!("{}{}", machine.prefix, tasks.name(first)),
            ),
            None if is_host => (made_up(0), "tasks of the host".into()),
            None => (made_up(0), format!("tasks in {}", machine.placement.name)),
        }
    }

    pub(super) fn process_track(
        &mut self,
        packets: &mut PacketWriter,
        model: &HostModel<'_>,
        thread: Thread,
    ) -> PerfettoTrack {
        let (pid, _) = self.process_of(model, thread);
        self.add(thread.0, [thread.1.pid]);
        *self.process_tracks.entry(pid).or_insert_with(|| packets.task_track(pid, None))
    }

    #[inline]
    pub(super) fn thread_track(
        &mut self,
        packets: &mut PacketWriter,
        model: &HostModel<'_>,
        thread: Thread,
    ) -> PerfettoTrack {
        let key = (thread.0, thread.1.pid);
        if thread.1.pid.0 <= 0 {
            return self.other_track(packets, thread.0, "interrupts");
        }
        self.thread_tracks.get(&key).copied().unwrap_or_else(|| {
            let (process, _) = self.process_of(model, thread);
            let track = packets.task_track(process, Some(self.machine(key.0).placement.pid(key.1)));
            self.add(key.0, [key.1]);
            *self.thread_tracks.entry(key).or_insert(track)
        })
    }

    /// For a part of a flow that is in no thread.
    pub(super) fn other_track(
        &mut self,
        packets: &mut PacketWriter,
        machine: MachineIndex,
        what: &'static str,
    ) -> PerfettoTrack {
        self.other_tracks.get(&(machine, what)).copied().unwrap_or_else(|| {
            let own = self.machine(machine);
            let track =
                packets.track(&format!("{what} of {}", own.placement.name), Some((own.group, 0)));
            *self.other_tracks.entry((machine, what)).or_insert(track)
        })
    }

    /// At the end, when each process has its last name.
    pub(super) fn write_processes(&self, packets: &mut PacketWriter, model: &HostModel<'_>) {
        let mut named = HashSet::default();
        for (index, machine) in MachineIndex::enumerate(&self.machines) {
            let Some(machine) = machine else { continue };
            for &pid in BTreeSet::from_iter(&machine.pids) {
                let task = model.machines[index].tasks.current(pid);
                let (process, name) = self.process_of(model, (index, task));
                packets.packet(|out| {
                    out.nested(packet::PROCESS_TREE, |out| {
                        if named.insert(process) {
                            out.nested(tree::PROCESS, |out| {
                                out.int(tree::PID, process);
                                out.bytes(tree::CMDLINE, name.as_bytes());
                            });
                        }
                        out.nested(tree::THREAD, |out| {
                            out.int(tree::TID, machine.placement.pid(pid));
                            out.int(tree::TGID, process);
                        });
                    });
                });
                packets.send_if_full();
            }
        }
    }
}
