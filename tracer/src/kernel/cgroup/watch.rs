//! Notices tasks that cross a cgroup's border, with eBPF or else with the cgroup tracepoints.

use std::collections::BTreeSet;
use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use aya::maps::{MapData, Queue};
use log::info;
use tracer_common::container::{Arrival, Crossing, Offsets, Watched};

use super::CgroupDir;
use super::tracepoints::{self, Line};
use crate::base::ids::Pid;
use crate::kernel::bpf::{self, BpfLink, FactSource, Hook, Loader, Rings, embedded};
use crate::kernel::tracefs::{Control, PrivateInstance, Tracefs};

/// Records for each CPU. Losing some does no harm, since any one leads to a whole new listing.
const RING_RECORDS: usize = 256;

/// What has happened since the last look.
#[derive(Default)]
pub(crate) struct MemberChanges {
    /// The tasks that were born in the cgroup or moved there, in order, each with its pid inside
    /// if that is known.
    pub(crate) arrivals: Vec<(Pid, Option<Pid>)>,
    /// The tasks that ftrace's own following of forks may now have on the wrong side.
    pub(crate) crossings: Vec<Pid>,
    /// Something has happened that could not be read.
    pub(crate) is_incomplete: bool,
    /// Some task of the machine has changed its cgroup.
    pub(crate) any_moved: bool,
}

/// As a file descriptor, it polls as readable when a task may have crossed.
pub(crate) enum CgroupWatch {
    Ebpf {
        crossings: Rings<Crossing>,
        /// Each is an [`Arrival`].
        arrivals: Queue<MapData, [i32; 2]>,
        _links: [BpfLink; 2],
    },
    Ftrace {
        pipe: File,
        cgroup: CgroupDir,
        _instance: PrivateInstance,
    },
}

impl CgroupWatch {
    /// `pid_level` is the depth of the pid namespace that [`MemberChanges::arrivals`] speaks of.
    pub(crate) fn start(cgroup: &CgroupDir, pid_level: usize) -> Result<Self> {
        Self::with_ebpf(cgroup, pid_level).or_else(|why| {
            info!("following {} with the cgroup tracepoints: {why:#}", cgroup.path);
            Self::with_ftrace(cgroup).context("cannot follow a container's tasks")
        })
    }

    fn with_ebpf(cgroup: &CgroupDir, pid_level: usize) -> Result<Self> {
        bpf::usable()?;
        let watched = Watched {
            cgroup: cgroup.inode,
            hierarchy: cgroup.hierarchy,
            pid_level: pid_level.try_into()?,
        };
        let loader = Loader::new(embedded!("container"));
        let mut object =
            loader.global("WATCHED", &watched).global("OFFSETS", &offsets()?).load()?;
        Ok(Self::Ebpf {
            crossings: object.rings("CROSSINGS", RING_RECORDS)?,
            arrivals: object.map("ARRIVALS")?,
            _links: [
                object.attach("born", Hook::RawTracepoint("task_newtask"))?,
                object.attach("moved", Hook::RawTracepoint("cgroup_attach_task"))?,
            ],
        })
    }

    fn with_ftrace(cgroup: &CgroupDir) -> Result<Self> {
        FactSource::Ftrace.require()?;
        let instance = Tracefs::find()?.private_instance("container")?;
        instance.write(&Control::SIZE_KB, "256")?;
        // A new instance inherits these from the top level.
        for (option, value) in [("context-info", "1"), ("latency-format", "0"), ("raw", "0")] {
            instance.write(&Control::option(option), value)?;
        }
        if instance.has(&Control::WAKE_PERCENT) {
            instance.write(&Control::WAKE_PERCENT, "0")?;
        }
        instance.write(&Control::EVENTS, "task:task_newtask cgroup:cgroup_attach_task\n")?;
        let mut options = OpenOptions::new();
        let pipe = options
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(instance.path(&Control::TEXT_PIPE));
        let pipe = pipe.context("cannot open trace_pipe")?;
        Ok(Self::Ftrace { pipe, cgroup: cgroup.clone(), _instance: instance })
    }

    /// Whether [`MemberChanges::arrivals`] has the pids inside.
    pub(crate) fn sees_pids_inside(&self) -> bool {
        matches!(self, Self::Ebpf { .. })
    }

    /// `members` are those that the caller knows of.
    pub(crate) fn news(&mut self, members: &BTreeSet<Pid>) -> MemberChanges {
        let (mut news, mut arrived) = (MemberChanges::default(), BTreeSet::new());
        match self {
            Self::Ebpf { crossings, arrivals, .. } => {
                // In this order, a task that has entered is never in the crossings alone.
                let crossings = crossings.drain();
                // No more than fit, or a storm of forks could keep us here.
                let most = arrivals.capacity() as usize;
                for record in std::iter::from_fn(|| arrivals.pop(0).ok()).take(most) {
                    let Arrival { pid, inside } = bytemuck::cast(record);
                    news.arrivals.push((Pid(pid), (inside > 0).then_some(Pid(inside))));
                    arrived.insert(Pid(pid));
                }
                news.any_moved = !crossings.is_empty();
                for Crossing { pid, maybe_stranger } in crossings {
                    let pid = Pid(pid);
                    if maybe_stranger == 0 || members.contains(&pid) || arrived.contains(&pid) {
                        news.crossings.push(pid);
                    }
                }
            }
            Self::Ftrace { pipe, cgroup, .. } => {
                let mut text = Vec::new();
                // This ends with the error that there is no more for now.
                let _ = pipe.take(4 << 20).read_to_end(&mut text);
                for line in text.split_inclusive(|&byte| byte == b'\n') {
                    let parsed = tracepoints::parse(line, cgroup.hierarchy, &cgroup.path);
                    let (task, is_inside, has_moved) = match parsed {
                        Some(Line::Fork { parent, child, into_other_cgroup }) => {
                            let of_member = members.contains(&parent) || arrived.contains(&parent);
                            (child, of_member && !into_other_cgroup, into_other_cgroup)
                        }
                        Some(Line::Move { task, is_inside }) => (task, is_inside, true),
                        None => {
                            news.is_incomplete = true;
                            continue;
                        }
                    };
                    if is_inside {
                        news.arrivals.push((task, None));
                        arrived.insert(task);
                    }
                    news.crossings.extend(has_moved.then_some(task));
                    news.any_moved |= has_moved;
                }
            }
        }
        news
    }
}

impl AsFd for CgroupWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Ebpf { crossings, .. } => crossings.as_fd(),
            Self::Ftrace { pipe, .. } => pipe.as_fd(),
        }
    }
}

fn offsets() -> Result<Offsets> {
    let types = bpf::kernel_types()?;
    Ok(Offsets {
        task_flags: types.offset("task_struct", "flags")?,
        task_pid: types.offset("task_struct", "pid")?,
        task_thread_pid: types.offset("task_struct", "thread_pid")?,
        task_cgroups: types.offset("task_struct", "cgroups")?,
        pid_level: types.offset("pid", "level")?,
        pid_numbers: types.offset("pid", "numbers")?,
        css_set_cgrp_links: types.offset("css_set", "cgrp_links")?,
        link_cgrp: types.offset("cgrp_cset_link", "cgrp")?,
        link_cgrp_link: types.offset("cgrp_cset_link", "cgrp_link")?,
        cgroup_root: types.offset("cgroup", "root")?,
        cgroup_kn: types.offset("cgroup", "kn")?,
        cgroup_self_parent: types.offset("cgroup", "self.parent")?,
        root_hierarchy_id: types.offset("cgroup_root", "hierarchy_id")?,
        kernfs_id: types.offset("kernfs_node", "id")?,
    })
}
