//! Drives the [`Coordinator`]: does the host's own work, and passes on what the guests' tasks say.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use log::{debug, warn};
use tokio::sync::{oneshot, watch};
use tokio::task::spawn_blocking;

use super::guest::{self, GuestStatus, RecordingContext};
use super::host::HostWriter;
use super::inventory::{Inventory, VmIdentity};
use super::job::Job;
use super::store::{MachineStore, OptionGroup, StorePart};
use super::{Contact, Frontend, Recorder, RecordingStatus};
use crate::base::ids::{MachineIndex, Pid};
use crate::capture::{Capture, Checked, Pace, packed_symbols};
use crate::format::dat::FileOption;
use crate::format::private::recording::RecordingInfo;
use crate::kernel::command::{AddressMaps, HeldCommand, RunningCommand};
use crate::kernel::probes::Probes;
use crate::kernel::system;
use crate::plan::{Detail, ExitsOf};
use crate::protocol::{
    Coordinator, CoordinatorAction, CoordinatorInput, RecordingEnd, RecordingPhase,
};

const OUT_OF_TURN: &str = "the host is not ready for this step";

/// The host, once it is set up. The fields are in the order in which they must go.
struct HostCapture {
    writer: HostWriter,
    capture: Capture,
    inventory: Option<Inventory>,
}

/// What the host's slow work gives.
enum HostJobOutput {
    /// With the kernel's symbols.
    SetUp(Box<HostCapture>, Arc<[u8]>),
    Released(Option<RunningCommand>),
    /// With the recorder's threads.
    Finished(Vec<Pid>),
}

struct HostDriver<'a> {
    coordinator: Coordinator,
    context: Arc<RecordingContext>,
    store: MachineStore,
    frontend: &'a mut dyn Frontend,
    job: Job<Result<HostJobOutput>>,
    /// Waits for the command that runs.
    command_end: Job<Result<()>>,
    /// Each of these four is there until the step that uses it up.
    checked: Option<Checked>,
    command: Option<HeldCommand>,
    packing: Option<oneshot::Receiver<io::Result<Arc<[u8]>>>>,
    symbols: Option<Arc<[u8]>>,
    /// Those whose exits are wanted, or none for all.
    chosen_vms: Vec<VmIdentity>,
    host: Option<HostCapture>,
    /// The host's bytes and losses.
    counts: (u64, u64),
    threads: Vec<Pid>,
    maps: AddressMaps,
}

pub(super) async fn run(
    recorder: Recorder,
    store: MachineStore,
    frontend: &mut dyn Frontend,
) -> Result<RecordingEnd> {
    let Recorder { plan, command, checked, timing, contacts, mut signals } = recorder;
    let names = plan.guests.iter().map(|guest| guest.name.clone()).collect();
    let coordinator = Coordinator::new(Instant::now(), names, plan.flight, plan.is_triggered());
    let context = Arc::new(RecordingContext {
        plan,
        timing,
        host_id: system::new_trace_id(),
        live: frontend.is_live(),
        probes: Arc::default(),
        phase: watch::Sender::new(RecordingPhase::Begin),
        guests: watch::Sender::new(vec![GuestStatus::default(); contacts.len()]),
    });
    let chosen_vms = match &context.plan.exits_of {
        ExitsOf::All => Vec::new(),
        ExitsOf::Guests => {
            contacts.iter().map(Contact::vm_identity).collect::<Option<_>>().unwrap_or_default()
        }
        ExitsOf::Vmms(vmms) => vmms.iter().copied().map(VmIdentity::Vmm).collect(),
    };
    let mut guests = context.guests.subscribe();
    for (index, contact) in contacts.into_iter().enumerate() {
        tokio::spawn(guest::run(
            context.clone(),
            index,
            contact,
            store.of(MachineIndex(index + 1)),
        ));
    }
    let mut driver = HostDriver {
        coordinator,
        context,
        store,
        frontend,
        job: Job::none(),
        command_end: Job::none(),
        checked: Some(checked),
        maps: command.as_ref().map(HeldCommand::maps).unwrap_or_default(),
        command,
        packing: None,
        symbols: None,
        chosen_vms,
        host: None,
        counts: (0, 0),
        threads: Vec::new(),
    };
    loop {
        while let Some(action) = driver.poll() {
            if let CoordinatorAction::Return(end) = action {
                return end;
            }
            driver
                .perform(action)
                .unwrap_or_else(|error| driver.tell(CoordinatorInput::Done(Err(error))));
        }
        let deadline = driver.coordinator.deadline();
        tokio::select! {
            biased;
            () = signals.next() => driver.tell(CoordinatorInput::Signal),
            outcome = driver.command_end.done() => driver.tell(CoordinatorInput::Ended(outcome)),
            output = driver.job.done() => {
                let outcome = output.and_then(|output| driver.complete(output));
                driver.tell(CoordinatorInput::Done(outcome));
            }
            _ = guests.changed() => {}
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
        let progress =
            guests.borrow_and_update().iter().map(|guest| guest.progress.clone()).collect();
        driver.tell(CoordinatorInput::Guests(progress));
    }
}

impl HostDriver<'_> {
    fn tell(&mut self, input: CoordinatorInput) {
        self.coordinator.handle(Instant::now(), input);
    }

    fn poll(&mut self) -> Option<CoordinatorAction> {
        if let Some(why) = self.store.failure() {
            self.tell(CoordinatorInput::StoreFailed(why.into()));
        }
        self.coordinator.poll(Instant::now())
    }

    /// Tells the coordinator when the action is done, unless it fails at once.
    fn perform(&mut self, action: CoordinatorAction) -> Result<()> {
        match action {
            CoordinatorAction::Enter(phase) => drop(self.context.phase.send_replace(phase)),
            CoordinatorAction::Show(phase) => self.show(phase),
            CoordinatorAction::StoreEndings { trigger, failures } => {
                self.put_endings(trigger, failures)
            }
            CoordinatorAction::Return(_) => {}
            CoordinatorAction::SetUp => self.job = self.set_up()?,
            CoordinatorAction::Release => self.job = release(self.command.take()),
            CoordinatorAction::Finish => self.job = self.finish()?,
            CoordinatorAction::Preload => self.at_once(Self::preload),
            CoordinatorAction::SwitchOn => self.at_once(Self::switch_on),
            CoordinatorAction::CheckTrigger => self.at_once(Self::check_trigger),
            CoordinatorAction::UpdateStore => self.at_once(Self::update_store),
            CoordinatorAction::Undo => self.at_once(Self::undo),
        }
        Ok(())
    }

    fn at_once(&mut self, work: fn(&mut Self) -> Result<()>) {
        let outcome = work(self);
        self.tell(CoordinatorInput::Done(outcome));
    }

    fn complete(&mut self, output: HostJobOutput) -> Result<()> {
        match output {
            HostJobOutput::SetUp(host, symbols) => {
                (self.host, self.symbols) = (Some(*host), Some(symbols))
            }
            HostJobOutput::Released(command) => {
                if let Some(command) = command {
                    self.command_end = Job::new(async {
                        let status = command.ended().await?;
                        debug!("the command has ended: {status}");
                        Ok(())
                    });
                } else if let Some(length) = self.context.plan.length {
                    self.command_end = Job::new(async move {
                        tokio::time::sleep(length).await;
                        Ok(())
                    });
                }
                self.frontend.started()?;
            }
            HostJobOutput::Finished(threads) => self.threads = threads,
        }
        Ok(())
    }

    fn capture(&self) -> Result<&Capture> {
        Ok(&self.host.as_ref().context(OUT_OF_TURN)?.capture)
    }

    fn preload(&mut self) -> Result<()> {
        self.packing = Some(in_background(packed_symbols)?);
        if !self.context.plan.guests.is_empty() {
            let context = self.context.clone();
            drop(in_background(move || context.probes.get_or_init(Probes::load).clone())?);
        }
        Ok(())
    }

    /// A set-up that is called off still runs to its end, and then undoes itself.
    fn set_up(&mut self) -> Result<Job<Result<HostJobOutput>>> {
        let (mut checked, symbols) =
            self.checked.take().zip(self.packing.take()).context(OUT_OF_TURN)?;
        let (context, store) = (self.context.clone(), self.store.clone());
        let chosen_vms = self.chosen_vms.clone();
        let only =
            self.command.as_ref().filter(|_| context.plan.command_only).map(HeldCommand::pid);
        let host = spawn_blocking(move || {
            let plan = &context.plan;
            let mut options = context.timing.options.clone();
            options.push(FileOption::TraceId(context.host_id));
            let has_vms = plan.kvm || !plan.guests.is_empty();
            options.extend(has_vms.then(|| context.timing.wall_clock()).flatten());
            if plan.flight {
                checked.room = store.room() / 2;
            }
            let mut capture = checked.apply(only)?;
            capture.warnings.iter().for_each(|text| warn!("{text}"));
            let mut writer = HostWriter::new(&mut capture, options, store.clone())?;
            if !plan.flight {
                writer.read(&mut capture, Pace::streaming(context.live))?;
            }
            let mut inventory = None;
            if has_vms {
                let stacks = (plan.host.detail == Detail::Causes).then_some(&context.timing.clock);
                inventory =
                    Some(Inventory::start(store, &mut capture, plan.kvm, stacks, &chosen_vms)?);
            }
            anyhow::Ok(Box::new(HostCapture { writer, capture, inventory }))
        });
        Ok(Job::new(async { Ok(HostJobOutput::SetUp(host.await??, symbols.await??)) }))
    }

    fn switch_on(&mut self) -> Result<()> {
        self.store.put(StorePart::Symbols(self.symbols.take().context(OUT_OF_TURN)?));
        self.read_maps();
        let capture = self.capture()?;
        // The rings of a flight recording are all stored at its end.
        self.store.ensure_room(if self.context.plan.flight {
            capture.ring_capacity()
        } else {
            0
        })?;
        capture.switch(true)
    }

    /// For `--proc-map`: those of the `-P` tasks, and of the command's processes that still run.
    fn read_maps(&self) {
        let plan = &self.context.plan;
        if plan.address_maps {
            let tasks = plan.host.buffers.iter().flat_map(|buffer| &buffer.pids);
            tasks.for_each(|&task| self.maps.follow(task));
            self.maps.refresh();
            let options = self.maps.texts().into_iter().map(FileOption::ProcMaps).collect();
            self.store.put(StorePart::Options(OptionGroup::AddressMaps, options));
        }
    }

    fn check_trigger(&mut self) -> Result<()> {
        if let Some(cause) = self.capture()?.fired() {
            self.tell(CoordinatorInput::Fired(cause));
        }
        Ok(())
    }

    fn update_store(&mut self) -> Result<()> {
        let HostCapture { writer, capture, .. } = self.host.as_mut().context(OUT_OF_TURN)?;
        writer.tend(capture);
        capture.renew_filter().unwrap_or_else(|error| warn!("{error:#}"));
        self.store.watch_room();
        self.counts = writer.counts();
        let has_command = !self.context.plan.command.is_empty();
        if self.frontend.has_left() || (!has_command && capture.tasks_have_ended()) {
            self.tell(CoordinatorInput::Ended(Ok(())));
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Job<Result<HostJobOutput>>> {
        let mut host = self.host.take().context(OUT_OF_TURN)?;
        let switched = host.capture.switch(false);
        self.read_maps();
        let inventory = host.inventory.take().map(|it| spawn_blocking(|| it.finish()));
        let threads = spawn_blocking(move || {
            let HostCapture { writer, mut capture, .. } = host;
            capture.stop_following();
            let threads = writer.finish(&mut capture);
            if threads.is_ok() {
                capture.close();
            }
            switched.and(threads)
        });
        Ok(Job::new(async {
            let threads = threads.await;
            if let Some(inventory) = inventory
                && let Err(error) = inventory.await.map_err(Into::into).flatten()
            {
                warn!("{error:#}");
            }
            Ok(HostJobOutput::Finished(threads??))
        }))
    }

    fn undo(&mut self) -> Result<()> {
        (self.job, self.checked, self.command) = (Job::none(), None, None);
        match self.host.take() {
            Some(host) => host.capture.switch(false),
            None => Ok(()),
        }
    }

    fn put_endings(&self, trigger: Option<String>, failures: Vec<Option<String>>) {
        let plan = &self.context.plan;
        for (machine, failure) in MachineIndex::all(failures.len()).zip(failures) {
            let recording = RecordingInfo {
                recorder: if machine == self.store.machine {
                    self.threads.clone()
                } else {
                    Vec::new()
                },
                newest_only: plan.flight || plan.cap.is_some(),
                trigger: trigger.clone(),
                failure,
            };
            let options = vec![FileOption::private(&recording)];
            self.store.of(machine).put(StorePart::Options(OptionGroup::Recording, options));
        }
    }

    fn show(&mut self, phase: &'static str) {
        let (mut bytes, mut lost) = self.counts;
        for guest in self.context.guests.borrow().iter() {
            bytes += guest.bytes;
            lost = lost.saturating_add(guest.lost);
        }
        self.frontend.status(RecordingStatus { phase, bytes, lost });
    }
}

fn release(command: Option<HeldCommand>) -> Job<Result<HostJobOutput>> {
    Job::new(async {
        match command {
            Some(command) => Ok(HostJobOutput::Released(Some(command.release().await?))),
            None => Ok(HostJobOutput::Released(None)),
        }
    })
}

/// Unlike tokio's blocking tasks, this does not hold up the end of the process.
fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<oneshot::Receiver<T>> {
    let (tell, told) = oneshot::channel();
    std::thread::Builder::new()
        .name("tracer-work".into())
        .spawn(move || drop(tell.send(work())))?;
    Ok(told)
}
