//! The kernel's symbols, compressed. Reading them is the slowest part of starting a recording, so
//! an agent does it ahead of time and keeps them until a module comes or goes.

use std::io::{self, Read};
use std::sync::{Arc, Mutex, PoisonError};

use crate::format::dat::{limit, zstd_compressor};
use crate::kernel::system;

/// A file holds no more, and a distribution's kernel has a tenth of this.
const LARGEST: u64 = limit::BLOCK - 4;

/// `/proc/kallsyms` as one zstd frame.
pub(crate) fn packed_symbols() -> io::Result<Arc<[u8]>> {
    static KEPT: Mutex<Option<(String, Arc<[u8]>)>> = Mutex::new(None);
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    let stamp = system::symbols_stamp();
    if let Some((_, packed)) = kept.as_ref().filter(|(old, _)| *old == stamp) {
        return Ok(packed.clone());
    }
    let packed = pack_symbols(&system::symbols())?;
    *kept = Some((stamp, packed.clone()));
    Ok(packed)
}

pub(crate) fn pack_symbols(symbols: &[u8]) -> io::Result<Arc<[u8]>> {
    Ok(zstd_compressor()?.compress(symbols)?.into())
}

/// The reverse, for a frame that may be a stranger's.
pub(crate) fn unpack_symbols(packed: &[u8]) -> io::Result<Vec<u8>> {
    let mut symbols = Vec::new();
    zstd::Decoder::with_buffer(packed)?.take(LARGEST + 1).read_to_end(&mut symbols)?;
    if symbols.len() as u64 > LARGEST {
        return Err(io::Error::other(format!("they are larger than {} MiB", limit::BLOCK >> 20)));
    }
    Ok(symbols)
}
