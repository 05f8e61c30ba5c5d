//! The inventory of a rolling recording: a look at the host while a VM stalls, and one afterwards.
//!
//! Reading a stalled process's files in procfs can block for as long as its stall lasts. So this has
//! a thread of its own, which nobody waits for long.

use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::time::{Duration, Instant};

use super::settings::SettingsInventory;
use super::tasks::TaskInventory;
use crate::base::ids::Pid;
use crate::format::dat::FileOption;
use crate::format::private::vms::{HostVm, HostVms};

/// The VMs that stall within this time share one look at the host's tasks.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// A first look that no second has followed for this long is dropped.
const KEPT_FOR: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(10);
const MOST_REQUESTS: usize = 64;

enum Request {
    Begin(Vec<HostVm>),
    Finish(Vec<HostVm>, Sender<Vec<FileOption>>),
}

#[derive(Clone)]
pub(crate) struct Census(SyncSender<Request>);

/// The options that a census will give.
pub(crate) struct PendingCensus(Receiver<Vec<FileOption>>);

struct FirstLook {
    taken: Instant,
    tasks: Rc<TaskInventory>,
    settings: SettingsInventory,
}

impl Census {
    /// `probed` says whether the recording reports throttling.
    pub(crate) fn start(probed: bool) -> io::Result<Self> {
        let (census, requests) = mpsc::sync_channel(MOST_REQUESTS);
        std::thread::Builder::new()
            .name("tracer-vms".into())
            .spawn(move || serve(&requests, probed))?;
        Ok(Self(census))
    }

    /// These VMs have begun to stall. The limit that holds them may be gone in a moment.
    pub(crate) fn begin(&self, vms: Vec<HostVm>) {
        // Without a first look, the second serves as both.
        let _ = self.0.try_send(Request::Begin(vms));
    }

    pub(crate) fn finish(&self, vms: Vec<HostVm>) -> PendingCensus {
        let (tell, told) = mpsc::channel();
        let _ = self.0.try_send(Request::Finish(vms, tell));
        PendingCensus(told)
    }
}

impl PendingCensus {
    /// None at all, if the census is stuck.
    pub(crate) fn wait(self) -> Vec<FileOption> {
        self.0.recv_timeout(PATIENCE).unwrap_or_default()
    }
}

fn serve(requests: &Receiver<Request>, probed: bool) {
    let mut looks = BTreeMap::<Pid, FirstLook>::new();
    let mut shared: Option<(Instant, Rc<TaskInventory>)> = None;
    let mut look = |vm: &HostVm| {
        let settings = SettingsInventory::start(&HostVms { vms: vec![vm.clone()] });
        shared.take_if(|(taken, _)| taken.elapsed() >= SHARED_FOR);
        let new = || (Instant::now(), Rc::new(TaskInventory::start(probed)));
        FirstLook {
            taken: Instant::now(),
            tasks: shared.get_or_insert_with(new).1.clone(),
            settings,
        }
    };
    for request in requests {
        looks.retain(|_, first| first.taken.elapsed() < KEPT_FOR);
        match request {
            Request::Begin(vms) => looks.extend(vms.iter().map(|vm| (vm.pid, look(vm)))),
            Request::Finish(vms, tell) => {
                let first = |vm: HostVm| (looks.remove(&vm.pid).unwrap_or_else(|| look(&vm)), vm);
                let _ = tell.send(finish(vms.into_iter().map(first).collect()));
            }
        }
    }
}

fn finish(looks: Vec<(FirstLook, HostVm)>) -> Vec<FileOption> {
    let Some((earliest, _)) = looks.iter().min_by_key(|(first, _)| first.taken) else {
        return Vec::new();
    };
    let mut tasks = TaskInventory::clone(&earliest.tasks);
    tasks.finish();
    let settings = looks.into_iter().map(|(FirstLook { mut settings, .. }, vm)| {
        settings.look_at_all(&HostVms { vms: vec![vm] });
        settings.found
    });
    let settings = settings.reduce(|mut all, one| {
        all.vms.extend(one.vms);
        all
    });
    settings.iter().map(FileOption::private).chain([FileOption::private(&tasks.found)]).collect()
}
