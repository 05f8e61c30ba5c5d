//! Tells when a task enters or leaves a cgroup, and the pid that each new member has inside.
//!
//! An ordinary fork wakes nobody: ftrace follows it by itself, and the pid waits in a queue.
#![no_std]
#![no_main]

use aya_ebpf::Global;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Queue;
use aya_ebpf::programs::RawTracePointContext;
use tracer_common::container::{Arrival, Crossing, Offsets, Watched};
use tracer_ebpf::{Rings, current_task, follow, read};

tracer_ebpf::object!();

/// More than there are controllers, with some named hierarchies besides.
const MOST_HIERARCHIES: usize = 24;
/// How far below the watched cgroup a member is recognised.
const DEEPEST: usize = 32;
/// `PF_IO_WORKER` and `PF_USER_WORKER`: threads that are made without `sched_process_fork`.
const WORKER: u32 = 0x10 | 0x4000;
/// `struct upid`: a number, then a pointer to its namespace.
const UPID_SIZE: u32 = 16;

#[unsafe(no_mangle)]
static WATCHED: Global<Watched> = Global::new(Watched { cgroup: 0, hierarchy: 0, pid_level: 0 });
#[unsafe(no_mangle)]
static OFFSETS: Global<Offsets> = Global::new(Offsets::UNSET);

#[map]
static CROSSINGS: Rings<Crossing> = Rings::new();
/// Emptied ten times a second.
#[map]
static ARRIVALS: Queue<Arrival> = Queue::with_max_entries(1 << 16, 0);

/// `task_newtask(task, clone_flags)`, in the parent, once the child is in its cgroup.
#[raw_tracepoint]
fn born(ctx: RawTracePointContext) {
    let (child, at) = (ctx.arg(0), OFFSETS.load());
    let inside = is_member(child);
    let is_worker = read::<u32>(child, at.task_flags).is_some_and(|flags| flags & WORKER != 0);
    let is_listed = !is_worker && is_member(current_task());
    let pid = read(child, at.task_pid).unwrap_or(0);
    if inside {
        announce(child, pid);
    }
    if inside != is_listed {
        CROSSINGS.send(&ctx, &Crossing { pid, maybe_stranger: 0 });
    }
}

/// `cgroup_attach_task(cgroup, path, task, threadgroup)`, after the move.
#[raw_tracepoint]
fn moved(ctx: RawTracePointContext) {
    let task = ctx.arg(2);
    let inside = is_member(task);
    let pid = read(task, OFFSETS.load().task_pid).unwrap_or(0);
    if inside {
        announce(task, pid);
    }
    CROSSINGS.send(&ctx, &Crossing { pid, maybe_stranger: u32::from(!inside) });
}

#[inline(always)]
fn announce(task: u64, pid: i32) {
    // If the queue is full, user space finds the pid in procfs, provided that the task lives on.
    let _ = ARRIVALS.push(Arrival { pid, inside: pid_inside(task).unwrap_or(0) }, 0);
}

#[inline(always)]
fn pid_inside(task: u64) -> Option<i32> {
    let (at, level) = (OFFSETS.load(), WATCHED.load().pid_level);
    let pid = follow(task, at.task_thread_pid)?;
    if read::<u32>(pid, at.pid_level)? < level {
        return None;
    }
    read(pid, at.pid_numbers + level * UPID_SIZE)
}

#[inline(always)]
fn is_member(task: u64) -> bool {
    cgroup_of(task).and_then(watched_ancestor).is_some()
}

/// The task's cgroup in the watched hierarchy, be that of version 1 or 2.
#[inline(always)]
fn cgroup_of(task: u64) -> Option<u64> {
    let at = OFFSETS.load();
    let head = follow(task, at.task_cgroups)? + u64::from(at.css_set_cgrp_links);
    let mut node = head;
    for _ in 0..MOST_HIERARCHIES {
        node = follow(node, 0).filter(|&next| next != head)?;
        let cgroup = follow(node - u64::from(at.link_cgrp_link), at.link_cgrp)?;
        let root = follow(cgroup, at.cgroup_root)?;
        if read::<u32>(root, at.root_hierarchy_id)? == WATCHED.load().hierarchy {
            return Some(cgroup);
        }
    }
    None
}

#[inline(always)]
fn watched_ancestor(mut cgroup: u64) -> Option<u64> {
    let at = OFFSETS.load();
    for _ in 0..DEEPEST {
        if read::<u64>(follow(cgroup, at.cgroup_kn)?, at.kernfs_id)? == WATCHED.load().cgroup {
            return Some(cgroup);
        }
        // This points to the parent's `self`, which is the first field of a cgroup.
        cgroup = follow(cgroup, at.cgroup_self_parent)?;
    }
    None
}
