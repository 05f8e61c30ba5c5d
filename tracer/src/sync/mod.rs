//! The clock-sync exchanges, each with its host and guest half.

// PLACEHOLDER: the bodies.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::format::dat::{TimeShift, Tsc2Nsec};
use crate::format::ids::{Pid, TraceId};
use crate::format::private::sync::{Method, SyncReport};
use crate::plan::SyncChoice;
use crate::transport::Link;

pub(crate) fn offer(_choice: SyncChoice, _clock: &str) -> Vec<String> {
    Vec::new()
}

pub(crate) fn choose(_offered: &[String], _clock: &str) -> Option<String> {
    None
}

pub(crate) fn serve(_link: Link, protocol: &str, _clock: &str) -> Result<()> {
    bail!("unknown sync protocol {protocol}")
}

pub(crate) fn expected(_clock: &str) -> (Method, Option<String>) {
    (Method::Ptp, None)
}

pub(crate) struct Probes;

impl Probes {
    pub(crate) fn load() -> Arc<Self> {
        Arc::new(Self)
    }
}

pub(crate) struct Setup {
    pub(crate) probes: Arc<Probes>,
    pub(crate) name: String,
    pub(crate) protocol: Option<String>,
    pub(crate) choice: SyncChoice,
    pub(crate) clock: String,
    pub(crate) tsc: Option<Tsc2Nsec>,
    pub(crate) guest_cpus: u32,
    pub(crate) vmm: Option<Pid>,
    pub(crate) host_id: TraceId,
    pub(crate) interval: Option<Duration>,
    pub(crate) patience: Duration,
    pub(crate) on_update: Box<dyn FnMut(&Outcome) + Send>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) vmm: Option<Pid>,
    pub(crate) threads: Vec<Option<Pid>>,
    pub(crate) mapped_by: Option<&'static str>,
    pub(crate) time_shift: Option<TimeShift>,
    pub(crate) report: Option<SyncReport>,
}

impl Outcome {
    pub(crate) fn describe(&self) -> String {
        "not synced".into()
    }
}

pub(crate) struct Session(Outcome);

impl Session {
    pub(crate) fn start(_link: Option<Link>, setup: Setup) -> Result<Self> {
        Ok(Self(Outcome { threads: vec![None; setup.guest_cpus as usize], ..Outcome::default() }))
    }

    pub(crate) fn finish(self) -> Outcome {
        self.0
    }

    pub(crate) fn abandon(self) -> Outcome {
        self.0
    }
}
