//! The block devices of a machine, which its events know only by number.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::DiskId;
use crate::format::dat::Head;

/// In the file of any machine whose block events were recorded.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Disks {
    pub(crate) disks: Vec<Disk>,
}

/// A whole device, never a partition.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct Disk {
    pub(crate) id: DiskId,
    /// Such as `sda`, or the name that the device mapper has for it.
    pub(crate) name: String,
    /// All that it is built on, as a logical volume or a RAID is.
    pub(crate) below: Vec<DiskId>,
}

impl Disks {
    pub(crate) fn of(head: &Head) -> Self {
        head.private().flatten().next().unwrap_or_default()
    }

    pub(crate) fn find(&self, id: DiskId) -> Option<&Disk> {
        self.disks.iter().find(|disk| disk.id == id)
    }

    /// A disk that is not listed has its number, such as `8:0`.
    pub(crate) fn name(&self, id: DiskId) -> String {
        self.find(id).map_or(format!("{}:{}", id.major(), id.minor()), |disk| disk.name.clone())
    }
}

impl PrivateOption for Disks {
    const ID: u16 = id::DISKS;
}
