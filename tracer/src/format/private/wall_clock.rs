//! When a recording was made.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::time::Timestamp;

/// In the file of a host whose VMs were recorded: both clocks at one moment.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(crate) struct WallClock {
    pub(crate) clock: Timestamp,
    pub(crate) unix_ns: u64,
}

impl PrivateOption for WallClock {
    const ID: u16 = id::WALL_CLOCK;
}
