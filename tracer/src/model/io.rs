//! What the events of disks, network devices and their interrupts say.

use serde::Serialize;

use crate::base::ids::{DiskId, VcpuId};
use crate::format::catalog::KnownEvent;

pub(crate) const SECTOR_BYTES: u64 = 512;
/// A packet that a device has received is counted without this.
const ETHERNET_HEADER: u32 = 14;

/// What a request is for.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Operation {
    Read,
    Write,
    Flush,
    Discard,
    /// Any other of a disk, such as writing zeros.
    Other,
    Send,
    Receive,
}

/// A piece of work for a disk.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Transfer {
    pub(crate) disk: DiskId,
    pub(crate) operation: Operation,
    pub(crate) sector: u64,
    pub(crate) sectors: u32,
}

impl Transfer {
    /// `None` for what moves no data and is no flush. `rwbs` is the kernel's spelling of its kind,
    /// in which a leading `F` asks for a flush first.
    #[inline]
    fn new(disk: DiskId, sector: u64, sectors: u32, rwbs: &[u8]) -> Option<Self> {
        let operation = match rwbs.strip_prefix(b"F").unwrap_or(rwbs) {
            _ if sectors == 0 => rwbs.starts_with(b"F").then_some(Operation::Flush)?,
            [b'R', ..] => Operation::Read,
            [b'W', ..] => Operation::Write,
            [b'D', ..] => Operation::Discard,
            _ => Operation::Other,
        };
        Some(Self { disk, operation, sector: if sectors == 0 { 0 } else { sector }, sectors })
    }

    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.sectors) * SECTOR_BYTES
    }

    /// The sector after its last.
    pub(crate) fn end(&self) -> u64 {
        self.sector.saturating_add(self.sectors.into())
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet<'a> {
    pub(crate) device: &'a [u8],
    /// Its address in the kernel.
    pub(crate) buffer: u64,
    /// With its Ethernet header.
    pub(crate) bytes: u32,
    /// One that is received counts from 1, and has 0 if the event does not say.
    pub(crate) queue: u16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum IoEvent<'a> {
    /// It enters the block layer, where it may be merged with others, or split.
    Queued(Transfer),
    /// The limit of a cgroup holds it back. `cgroup` is the last part of that one's path.
    Held {
        transfer: Transfer,
        cgroup: &'a [u8],
    },
    /// It goes to the driver.
    Issued(Transfer),
    Completed(Transfer),
    /// One is over that was never issued, since its device is built on others, or on memory.
    Ended(Transfer),
    /// The thread asks io_uring to read or write a file.
    FileAccess,
    PacketQueued(Packet<'a>),
    PacketSent(Packet<'a>),
    /// `is_merged` if it may have been put together from several.
    PacketReceived {
        packet: Packet<'a>,
        is_merged: bool,
    },
    /// A thread passes a guest's packet on without vhost.
    TapWritten,
    /// Kernels before 5.17 give no reason. `location` is the address of the code that drops it.
    PacketDropped {
        buffer: u64,
        reason: Option<u64>,
        location: u64,
    },
    /// A vCPU is given an interrupt of any kind.
    Interrupt {
        target: VcpuId,
        vector: u8,
    },
}

impl<'a> IoEvent<'a> {
    /// `number` and `text` give the fields that the catalog lists for `kind`.
    #[inline]
    pub(super) fn read(
        kind: KnownEvent,
        number: impl Fn(usize) -> Option<u64>,
        text: impl Fn(usize) -> Option<&'a [u8]>,
    ) -> Option<Self> {
        let transfer =
            || Transfer::new(DiskId(number(0)? as u32), number(1)?, number(2)? as u32, text(3)?);
        let packet = |header: u32| {
            Some(Packet {
                device: text(0)?,
                buffer: number(1)?,
                bytes: (number(2)? as u32).saturating_add(header),
                queue: number(3).unwrap_or(0) as u16,
            })
        };
        Some(match kind {
            KnownEvent::BioQueued => Self::Queued(transfer()?),
            KnownEvent::BioHeld => {
                let disk = DiskId::new(number(0)? as u32, number(1)? as u32);
                // The low byte of the flags is the kernel's `enum req_op`.
                let rwbs: &[u8] = match number(4)? & 0xff {
                    0 => b"R",
                    1 => b"FW",
                    3 => b"D",
                    _ => b"N",
                };
                let sectors = (number(3)? / SECTOR_BYTES) as u32;
                Self::Held {
                    transfer: Transfer::new(disk, number(2)?, sectors, rwbs)?,
                    cgroup: text(5)?,
                }
            }
            KnownEvent::RequestIssued => Self::Issued(transfer()?),
            KnownEvent::RequestCompleted => Self::Completed(transfer()?),
            KnownEvent::BioEnded => Self::Ended(transfer()?),
            // READV, WRITEV, FSYNC, their fixed forms, READ and WRITE.
            KnownEvent::RingSubmit if matches!(number(0)?, 1..=5 | 22 | 23) => Self::FileAccess,
            KnownEvent::TapWritten => Self::TapWritten,
            KnownEvent::PacketQueued => Self::PacketQueued(packet(0)?),
            KnownEvent::PacketSent => Self::PacketSent(packet(0)?),
            KnownEvent::PacketPolled | KnownEvent::PacketReceived => Self::PacketReceived {
                packet: packet(ETHERNET_HEADER)?,
                is_merged: kind == KnownEvent::PacketReceived,
            },
            KnownEvent::PacketDropped => Self::PacketDropped {
                buffer: number(0)?,
                reason: number(1),
                location: number(2).unwrap_or(0),
            },
            KnownEvent::InterruptAccepted => {
                Self::Interrupt { target: VcpuId(number(0)? as u32), vector: number(1)? as u8 }
            }
            _ => return None,
        })
    }
}
