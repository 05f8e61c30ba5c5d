//! Notices tasks that cross a cgroup's border, with eBPF or else with the cgroup tracepoints.

use std::fs::{File, OpenOptions};
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use aya::maps::{MapData, Queue};
use log::info;
use tracer_common::container::{Arrival, Crossing, Offsets, Watched};

use super::Cgroup;
use crate::format::ids::Pid;
use crate::kernel::bpf::{self, Hook, Link, Loader, Rings, Source, embedded};
use crate::kernel::tracefs::{PrivateInstance, Tracefs};

/// Records for each CPU. Losing some does no harm, since any one leads to a whole new listing.
const RING_RECORDS: usize = 256;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// As a file descriptor, it polls as readable when a task may have crossed.
#[expect(clippy::large_enum_variant, reason = "there is one for each container")]
pub(crate) enum Watch {
    Ebpf {
        crossings: Rings<Crossing>,
        /// Each is an [`Arrival`].
        arrivals: Queue<MapData, [i32; 2]>,
        _links: [Link; 2],
    },
    Ftrace {
        pipe: File,
        _instance: PrivateInstance,
    },
}

impl Watch {
    /// `pid_level` is the depth of the pid namespace that [`arrivals`](Self::arrivals) speaks of.
    pub(crate) fn start(cgroup: &Cgroup, pid_level: usize) -> Result<Self> {
        Self::with_ebpf(cgroup, pid_level).or_else(|why| {
            info!("following {} with the cgroup tracepoints: {why:#}", cgroup.path);
            Self::with_ftrace().context("cannot follow a container's tasks")
        })
    }

    fn with_ebpf(cgroup: &Cgroup, pid_level: usize) -> Result<Self> {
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

    fn with_ftrace() -> Result<Self> {
        Source::Ftrace.require()?;
        let instance = Tracefs::find()?.private_instance("container")?;
        instance.write("buffer_size_kb", "16")?;
        if instance.has("buffer_percent") {
            instance.write("buffer_percent", "0")?;
        }
        let filter = format!("clone_flags & {CLONE_INTO_CGROUP}");
        instance.write("events/task/task_newtask/filter", &filter)?;
        instance.write("set_event", "task:task_newtask cgroup:cgroup_attach_task\n")?;
        let mut options = OpenOptions::new();
        let pipe =
            options.read(true).custom_flags(libc::O_NONBLOCK).open(instance.path("trace_pipe"));
        Ok(Self::Ftrace { pipe: pipe.context("cannot open trace_pipe")?, _instance: instance })
    }

    /// Whether [`arrivals`](Self::arrivals) reports anything.
    pub(crate) fn sees_arrivals(&self) -> bool {
        matches!(self, Self::Ebpf { .. })
    }

    /// The tasks that were born in the cgroup or moved there since the last call, in order, each
    /// with its pid inside if it has one.
    pub(crate) fn arrivals(&mut self) -> Vec<(Pid, Option<Pid>)> {
        let Self::Ebpf { arrivals, .. } = self else { return Vec::new() };
        // No more than fit, or a storm of forks could keep us here.
        let most = arrivals.capacity() as usize;
        let records = std::iter::from_fn(|| arrivals.pop(0).ok()).take(most).map(bytemuck::cast);
        records
            .map(|Arrival { pid, inside }| (Pid(pid), (inside > 0).then_some(Pid(inside))))
            .collect()
    }

    /// Whether a task may have crossed since the last call.
    pub(crate) fn has_news(&mut self, was_member: impl Fn(Pid) -> bool) -> bool {
        match self {
            Self::Ebpf { crossings, .. } => {
                let matters = |c: &Crossing| c.maybe_stranger == 0 || was_member(Pid(c.pid));
                crossings.drain().iter().any(matters)
            }
            Self::Ftrace { pipe, .. } => {
                let mut text = Vec::new();
                // This ends with the error that there is no more for now.
                let _ = pipe.take(1 << 20).read_to_end(&mut text);
                !text.is_empty()
            }
        }
    }
}

impl AsFd for Watch {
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
