//! Memory for a VM whose pages are slow to come. Each function returns its address.

use std::fs::File;
use std::io::Read;
use std::time::Duration;
use std::{ptr, thread};

use anyhow::Result;
use rustix::mm::{
    Advice, MapFlags, ProtFlags, UserfaultfdFlags, madvise, mmap, mmap_anonymous, userfaultfd,
};

use super::{ioctl, open};

/// More than a thread's stack, so that it is the process's largest mapping.
pub(super) const SIZE: usize = 16 << 20;
const PAGE: u64 = 4096;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

const UFFDIO_API: u64 = 0xc018_aa3f;
const UFFDIO_REGISTER: u64 = 0xc020_aa00;
const UFFDIO_ZEROPAGE: u64 = 0xc020_aa04;
const UFFD_API: u64 = 0xaa;
const MODE_MISSING: u64 = 1;

/// Each page is read by itself.
pub(super) fn of_file(path: &str) -> Result<u64> {
    // SAFETY: the mapping is new, and only the guest uses it.
    unsafe {
        let start = mmap(ptr::null_mut(), SIZE, READ_WRITE, MapFlags::PRIVATE, open(path)?, 0)?;
        madvise(start, SIZE, Advice::Random)?;
        Ok(start as u64)
    }
}

pub(super) fn with_handler(delay: Duration) -> Result<u64> {
    // SAFETY: the mapping is new, only the guest uses it, and the handler gives it pages of zeros.
    let (start, mut faults) = unsafe {
        let start = mmap_anonymous(ptr::null_mut(), SIZE, READ_WRITE, MapFlags::PRIVATE)?;
        (start as u64, File::from(userfaultfd(UserfaultfdFlags::empty())?))
    };
    ioctl(&faults, UFFDIO_API, [UFFD_API, 0, 0].as_mut_ptr() as u64)?;
    ioctl(&faults, UFFDIO_REGISTER, [start, SIZE as u64, MODE_MISSING, 0].as_mut_ptr() as u64)?;
    thread::Builder::new().name("handler".into()).spawn(move || -> Result<()> {
        loop {
            let mut message = [[0; 8]; 4];
            faults.read_exact(message.as_flattened_mut())?;
            thread::sleep(delay);
            let page = u64::from_ne_bytes(message[2]) & !(PAGE - 1);
            ioctl(&faults, UFFDIO_ZEROPAGE, [page, PAGE, 0, 0].as_mut_ptr() as u64)?;
        }
    })?;
    Ok(start)
}
