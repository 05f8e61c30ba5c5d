//! Compressed blocks: `u32` stored size, `u32` original size, then one zstd frame or zlib stream.

use std::io;

use super::input::{Error, Input};
use crate::format::bytes::Endian;

/// The recorder pays for compression, so speed counts for more than size.
const ZSTD_LEVEL: i32 = 1;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Compression {
    None,
    Zstd,
    Zlib,
}

impl Compression {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Zstd => "zstd",
            Self::Zlib => "zlib",
        }
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        [Self::None, Self::Zstd, Self::Zlib].into_iter().find(|known| known.name() == name)
    }

    /// The version that goes into a file's header. trace-cmd refuses a zlib newer than its own.
    pub(crate) fn library_version(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Zstd => zstd::zstd_safe::version_string(),
            Self::Zlib => "1.2.11",
        }
    }
}

/// Its frames end in a checksum, which every zstd reader verifies.
pub(crate) fn zstd_compressor() -> io::Result<zstd::bulk::Compressor<'static>> {
    let mut compressor = zstd::bulk::Compressor::new(ZSTD_LEVEL)?;
    compressor.include_checksum(true)?;
    Ok(compressor)
}

/// Compresses one block after another with the same context.
pub(super) enum Packer {
    Zstd(zstd::bulk::Compressor<'static>),
    Zlib(flate2::Compress),
}

impl Packer {
    pub(super) fn new(compression: Compression) -> io::Result<Option<Self>> {
        Ok(match compression {
            Compression::None => None,
            Compression::Zstd => Some(Self::Zstd(zstd_compressor()?)),
            Compression::Zlib => {
                Some(Self::Zlib(flate2::Compress::new(flate2::Compression::fast(), true)))
            }
        })
    }

    /// Appends `data` to `out` as a block.
    pub(super) fn pack(
        &mut self,
        endian: Endian,
        data: &[u8],
        out: &mut Vec<u8>,
    ) -> io::Result<()> {
        let start = out.len();
        out.extend_from_slice(&[0; 8]);
        out.reserve(data.len() + data.len() / 4 + 1024);
        match self {
            Self::Zstd(context) => {
                let mut tail = io::Cursor::new(&mut *out);
                tail.set_position(start as u64 + 8);
                context.compress_to_buffer(data, &mut tail)?;
            }
            Self::Zlib(context) => {
                context.reset();
                let status = context.compress_vec(data, out, flate2::FlushCompress::Finish)?;
                if status != flate2::Status::StreamEnd {
                    return Err(io::Error::other("zlib did not finish a block"));
                }
            }
        }
        let mut sizes = Vec::with_capacity(8);
        for size in [out.len() - start - 8, data.len()] {
            endian.put_u32(&mut sizes, u32::try_from(size).map_err(io::Error::other)?);
        }
        out[start..start + 8].copy_from_slice(&sizes);
        Ok(())
    }
}

/// Decompresses one block after another with the same context.
#[derive(Default)]
pub(crate) struct Unpacker {
    zstd: Option<zstd::bulk::Decompressor<'static>>,
    stored: Vec<u8>,
}

impl Unpacker {
    /// Replaces the contents of `out` with the block at `input`. If only the compressed bytes are
    /// bad, `input` still moves past them.
    pub(super) fn unpack(
        &mut self,
        compression: Compression,
        input: &mut Input<'_>,
        limit: u64,
        out: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let start = *input;
        let mut ahead = start;
        let stored = ahead.u32()?;
        let size = ahead.count("the size of a decompressed block", limit)? as usize;
        ahead.fill(&mut self.stored, stored.into())?;
        *input = ahead;
        out.clear();
        out.reserve_exact(size.max(1));
        let outcome = match compression {
            _ if stored == 0 => Ok(()),
            Compression::None => Err(io::Error::other("the header names no compression")),
            Compression::Zstd => {
                let context = self.zstd.get_or_insert_default();
                context.decompress_to_buffer(&self.stored, out).map(drop)
            }
            Compression::Zlib => {
                let finish = flate2::FlushDecompress::Finish;
                match flate2::Decompress::new(true).decompress_vec(&self.stored, out, finish) {
                    Ok(flate2::Status::StreamEnd) => Ok(()),
                    Ok(_) => Err(io::Error::other("its stream has no end")),
                    Err(error) => Err(error.into()),
                }
            }
        };
        let how = match outcome {
            Ok(()) if out.len() == size => return Ok(()),
            Ok(()) => format!("it holds {} bytes and claims {size}", out.len()),
            Err(error) => error.to_string(),
        };
        Err(start.damaged(format!("a block of {} does not decompress: {how}", start.what)))
    }
}
