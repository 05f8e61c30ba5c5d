//! A change to the map, as `tracer map --follow` prints it.

use std::time::Duration;

use serde::{Serialize, Serializer};

use super::view::{Identity, TscView};
use crate::base::ids::{Pid, VcpuId};
use crate::kernel::kvm::MonoTime;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct MapEvent {
    #[serde(flatten)]
    pub(crate) kind: MapEventKind,
    /// Since the Unix epoch.
    #[serde(serialize_with = "as_seconds")]
    pub(crate) time: Duration,
    #[serde(flatten)]
    pub(crate) vm: Identity,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum MapEventKind {
    VmStarted,
    VcpuMapped {
        id: VcpuId,
        tid: Pid,
        #[serde(flatten)]
        tsc: TscView,
    },
    TscChanged {
        id: VcpuId,
        #[serde(flatten)]
        tsc: TscView,
    },
    VmStopped,
}

impl MapEvent {
    pub(super) fn new(kind: MapEventKind, when: MonoTime, vm: &Identity) -> Self {
        Self { kind, time: when.on_wall_clock(), vm: vm.clone() }
    }
}

fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_micros() as f64 / 1e6)
}
