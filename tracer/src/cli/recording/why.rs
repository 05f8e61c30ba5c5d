//! The recording that `tracer why` makes when it is given no file.

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use log::{info, warn};

use super::flags::StatusLine;
use crate::kernel;
use crate::kernel::command::HeldCommand;
use crate::kernel::tracefs::Tracefs;
use crate::plan::{Plan, Target, Until};
use crate::record::{self, Frontend, Recorder, RecordingStatus, Spool};
use crate::vm;

/// What to record.
pub(in crate::cli) struct Request<'a> {
    /// As the user named them.
    pub(in crate::cli) vms: &'a [String],
    pub(in crate::cli) length: Duration,
    /// If there is one, it takes the place of `length`.
    pub(in crate::cli) command: &'a [OsString],
    pub(in crate::cli) output: &'a Path,
    /// The question is about a guest's tasks.
    pub(in crate::cli) needs_agent: bool,
    /// Our standard output is for a program, so the command must keep out of it.
    pub(in crate::cli) is_for_a_program: bool,
}

/// Writes the files. Returns the named VMs, each as `NAME-PID`.
pub(in crate::cli) fn record(request: &Request<'_>) -> Result<Vec<String>> {
    Tracefs::find()?;
    let vms = vm::named(request.vms)?;
    let until = match request.command {
        [] => Until::Elapsed(request.length),
        command => Until::CommandEnds(command.into()),
    };
    let plan_with = |guests: &[Target]| {
        Plan::for_why(request.output, until.clone(), guests, vms.iter().map(|vm| vm.pid).collect())
    };
    let command = hold_command(&plan_with(&[])?, request.is_for_a_program)?;
    let runtime = kernel::runtime()?;
    let plan = plan_with(&runtime.block_on(record::willing_agents(&vms)))?;
    ensure!(
        !request.needs_agent || !plan.guests.is_empty(),
        "--task and --span need a guest's agent: run `tracer agent` there, and name that VM here"
    );
    let recorder = Recorder::new(&plan, command, &runtime)?;
    let spool = Arc::new(Spool::create(&plan)?);
    let mut user = User { plan: &plan, line: StatusLine::new(false) };
    let ending = runtime.block_on(recorder.run(spool.clone(), &mut user));
    drop(runtime);
    let ending = ending.inspect_err(|_| spool.remove())?;
    ending.failures.iter().for_each(|failure| warn!("{failure}"));
    user.line.finish(&spool, &plan)?;
    Ok(vms.iter().map(vm::RunningVm::name_with_pid).collect())
}

/// With `is_diverted`, the command gets our standard error as its standard output.
fn hold_command(plan: &Plan, is_diverted: bool) -> Result<Option<HeldCommand>> {
    if !is_diverted {
        return Recorder::hold_command(plan);
    }
    let ours = std::io::stdout().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdout(std::io::stderr())?;
    let command = Recorder::hold_command(plan);
    rustix::stdio::dup2_stdout(ours)?;
    command
}

struct User<'a> {
    plan: &'a Plan,
    line: StatusLine,
}

impl Frontend for User<'_> {
    fn status(&mut self, status: RecordingStatus) {
        self.line.show(status);
    }

    fn started(&mut self) -> Result<()> {
        if let Some(length) = self.plan.length {
            info!("recording for {length:?}: Ctrl-C ends it sooner");
        }
        Ok(())
    }

    fn is_live(&self) -> bool {
        false
    }

    fn has_left(&self) -> bool {
        false
    }
}
