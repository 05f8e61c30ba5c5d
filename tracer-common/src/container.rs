//! Records of the `container` programs.

use bytemuck::{Pod, Zeroable};

/// The cgroup to watch.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Watched {
    /// Its id, which is the inode number of its directory.
    pub cgroup: u64,
    /// Its hierarchy, as `/proc/self/cgroup` numbers them.
    pub hierarchy: u32,
    /// The depth of the pid namespace whose pids are wanted. The machine's own is at 0.
    pub pid_level: u32,
}

/// Where the kernel keeps what the programs read, each named by its structure and field.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "the names are the kernel's")]
pub struct Offsets {
    pub task_flags: u32,
    pub task_pid: u32,
    pub task_thread_pid: u32,
    pub task_cgroups: u32,
    pub pid_level: u32,
    pub pid_numbers: u32,
    pub css_set_cgrp_links: u32,
    pub link_cgrp: u32,
    pub link_cgrp_link: u32,
    pub cgroup_root: u32,
    pub cgroup_kn: u32,
    pub cgroup_self_parent: u32,
    pub root_hierarchy_id: u32,
    pub kernfs_id: u32,
}

impl Offsets {
    /// For a program to start with, until the loader sets the true ones.
    // SAFETY: every field is an integer.
    pub const UNSET: Self = unsafe { core::mem::zeroed() };
}

/// A task that was born in the cgroup, or moved there.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Arrival {
    /// Its pid on the machine.
    pub pid: i32,
    /// Its pid at [`Watched::pid_level`], or 0 if it has none there.
    pub inside: i32,
}

/// A task that ftrace's own following of forks may now have on the wrong side.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Crossing {
    /// Its pid on the machine.
    pub pid: i32,
    /// Whether it was moved from somewhere unknown to a place outside: 1 if so, or else 0. That
    /// matters only if it was a member.
    pub maybe_stranger: u32,
}
