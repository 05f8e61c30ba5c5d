//! `tracer record`.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use log::info;

use super::flags::{Flags, PARTIAL, StatusLine, exit_status};
use crate::kernel;
use crate::kernel::daemon::{self, Daemon, Fork, PidFile};
use crate::plan::{Mode, Plan};
use crate::record::{Frontend, Recorder, RecordingStatus, Spool};

/// Where trace-cmd keeps it, and so where scripts look.
const PID_FILE: &str = "/var/run/trace-cmd-record.pid";

/// Record this machine, its guests and its containers into files
///
/// Order matters: flags belong to the latest -A, -B or --container, and before any of those to
/// the host's top-level buffer. With -A, a machine that is given no -e or -p records a preset.
/// The recording ends with the command, or else with Ctrl-C.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer record -A vm1 sleep 2
  tracer record -e kvm -A vm1 -e sched -A db@4 -e irq sleep 2
  tracer record --flight -A vm1 --stop-on 'sched_waking if prio < 10'

Exit status: 0 done, 1 no files, 3 files whose data ends early, 4 events lost (with --fail-on-loss)")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    pub(super) flags: Flags<{ Mode::Record as u8 }>,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let plan = args.flags.plan()?;
    let daemon = match plan.daemonize.then(daemon::fork).transpose()? {
        Some(Fork::Parent(status)) => return Ok(status.into()),
        Some(Fork::Child(daemon)) => Some(daemon),
        None => None,
    };
    let command = Recorder::hold_command(&plan)?;
    let runtime = kernel::runtime()?;
    let recorder = Recorder::new(&plan, command, &runtime)?;
    let _pid_file = plan.daemonize.then(|| PidFile::create(Path::new(PID_FILE))).transpose()?;
    let spool = Arc::new(Spool::create(&plan)?);
    let mut user =
        User { plan: &plan, line: StatusLine::new(plan.quiet || plan.daemonize), daemon };
    let ending = runtime.block_on(recorder.run(spool.clone(), &mut user));
    // This waits for a set-up that was cut short, which then undoes itself.
    drop(runtime);
    let ending = ending.inspect_err(|_| spool.remove())?;
    let status = exit_status(&user.line.finish(&spool, &plan)?, &plan);
    // On a full disk the files may not have been told.
    Ok(if ending.failures.is_empty() { status } else { PARTIAL.into() })
}

struct User<'a> {
    plan: &'a Plan,
    line: StatusLine,
    daemon: Option<Daemon>,
}

impl Frontend for User<'_> {
    fn status(&mut self, status: RecordingStatus) {
        self.line.show(status);
    }

    fn started(&mut self) -> Result<()> {
        if let Some(daemon) = self.daemon.take() {
            info!("recording in the background: stop with `kill {}`", std::process::id());
            daemon.ready()?;
        } else if self.plan.command.is_empty() && !self.plan.quiet {
            info!("recording: stop with Ctrl-C");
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
