//! Runs a program over the open files of processes, and reads the records that it writes.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::programs::{Iter, ProgramFd};
use bytemuck::Pod;

use super::{Object, refusal};
use crate::base::ids::Pid;
use crate::format::btf::{self, Btf};

const TARGET: &str = "bpf_iter_task_file";
const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_ITER_CREATE: libc::c_int = 33;
const BPF_TRACE_ITER: u32 = 28;

/// A loaded `iter/task_file` program.
pub(crate) struct FileIterator {
    program: ProgramFd,
}

/// The start of `bpf_attr` for `BPF_LINK_CREATE`. aya cannot pass the process to look at.
#[repr(C)]
struct LinkCreate {
    program: u32,
    target: u32,
    attach_type: u32,
    flags: u32,
    info: u64,
    info_size: u64,
}

impl FileIterator {
    /// The number by which the kernel knows this kind of iterator.
    pub(crate) fn target(kernel: &Btf) -> Result<u32> {
        kernel.function_id(TARGET).context("this kernel has no eBPF iterators, which came in 5.8")
    }

    pub(crate) fn load(object: &mut Object, program: &str, target: u32) -> Result<Self> {
        // aya wants BTF only to look that number up, and the real one is costly to decode.
        let types = aya::Btf::parse(&btf::lone_function(TARGET, target), Default::default())?;
        let program: &mut Iter = object.program(program)?.try_into()?;
        program.load("task_file", &types).map_err(refusal)?;
        Ok(Self { program: program.fd()?.try_clone()? })
    }

    /// Visits the files of one process, or of all. Before Linux 6.1 it is always all.
    pub(crate) fn run<T: Pod>(&self, only: Option<Pid>) -> Result<Vec<T>> {
        let link = self.link(only).or_else(|_| self.link(None));
        // SAFETY: the attributes are the link and no flags, and the command returns a descriptor.
        let output = link.and_then(|link| unsafe { bpf(BPF_ITER_CREATE, &[link.as_raw_fd(), 0]) });
        let mut output = File::from(output.context("cannot start an eBPF iterator")?);
        let mut bytes = Vec::new();
        // The kernel takes a break after a million files without output.
        while let Err(error) = output.read_to_end(&mut bytes) {
            if error.kind() != ErrorKind::WouldBlock {
                return Err(error).context("cannot read an eBPF iterator");
            }
        }
        Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect())
    }

    /// Whether the kernel can visit one process alone.
    pub(crate) fn can_choose(&self) -> bool {
        self.link(Some(Pid(1))).is_ok()
    }

    fn link(&self, only: Option<Pid>) -> io::Result<OwnedFd> {
        // `bpf_iter_link_info.task`: a thread, a process and a pidfd, of which one may be set.
        let task = only.map(|pid| [0, pid.0, 0]);
        let attributes = LinkCreate {
            program: self.program.as_fd().as_raw_fd() as u32,
            target: 0,
            attach_type: BPF_TRACE_ITER,
            flags: 0,
            info: task.as_ref().map_or(0, |task| task.as_ptr() as u64),
            info_size: task.as_ref().map_or(0, |task| size_of_val(task) as u64),
        };
        // SAFETY: `task` outlives the call, and the command returns a descriptor.
        unsafe { bpf(BPF_LINK_CREATE, &attributes) }
    }
}

/// # Safety
///
/// `attributes` must be valid for `command`, which must only read them and return a new descriptor.
unsafe fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and for a result that nobody else owns.
    unsafe {
        match libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>())
        {
            ..0 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd as i32)),
        }
    }
}
