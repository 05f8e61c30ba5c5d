//! Where one CPU's sub-buffers go.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::pipe::{SpliceFlags, splice};

use crate::kernel::tracefs::Batch;
use crate::transport::Link;

/// Takes whole sub-buffers.
pub(crate) trait Sink: Send {
    fn put(&mut self, pages: &[u8]) -> io::Result<()>;

    /// Takes them out of a pipe. A sink that is a file or a socket does so without a copy.
    fn put_batch(&mut self, batch: &mut Batch<'_>) -> io::Result<()> {
        self.put(&batch.copy()?)
    }
}

/// Empties a batch into `out`, `most` bytes at a time, by copying if `out` cannot be spliced to.
pub(crate) fn splice_all(
    batch: &mut Batch<'_>,
    out: &mut (impl AsFd + Write),
    most: usize,
) -> io::Result<()> {
    let mut left = batch.length;
    while left > 0 {
        match splice(batch.pipe, None, &*out, None, left.min(most), SpliceFlags::MOVE) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(moved) => left -= moved,
            Err(Errno::INTR) => {}
            Err(Errno::INVAL) => return io::copy(&mut batch.pipe.take(left as u64), out).map(drop),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

impl Sink for Link {
    fn put(&mut self, pages: &[u8]) -> io::Result<()> {
        self.write_all(pages)
    }

    fn put_batch(&mut self, batch: &mut Batch<'_>) -> io::Result<()> {
        let most = self.largest_write();
        splice_all(batch, self, most)
    }
}
