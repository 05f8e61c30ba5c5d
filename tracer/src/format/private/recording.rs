//! How a recording went.

use serde::{Deserialize, Serialize};

use super::{PrivateOption, id};
use crate::base::ids::Pid;

/// In the file of each machine.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct RecordingInfo {
    /// The threads of the recorder. Empty in a guest's file.
    pub(crate) recorder: Vec<Pid>,
    /// Only the newest events were wanted (`--flight` or `-m`), so losses before them are no fault.
    pub(crate) newest_only: bool,
    /// What ended the recording, if that was a trigger.
    pub(crate) trigger: Option<String>,
    /// Why this machine's data ends early, if it does.
    pub(crate) failure: Option<String>,
}

impl PrivateOption for RecordingInfo {
    const ID: u16 = id::RECORDING;
}
