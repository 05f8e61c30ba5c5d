//! The user's command, started early and held back just before its `exec`.
//!
//! That gives `-F` a pid to filter on, and leaves next to nothing to do once tracing is on.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Access;
use rustix::process::{Gid, Signal, Uid};
use tokio::sync::oneshot;

use super::daemon;
use crate::format::ids::Pid;

/// A command that never runs unless it is released. It gets `SIGTERM` when tracer ends.
pub(crate) struct HeldCommand {
    pid: Pid,
    name: String,
    gate: PipeWriter,
    ended: oneshot::Receiver<io::Result<ExitStatus>>,
}

impl HeldCommand {
    /// Until it is released, the child has a copy of each file that is open now. `detached` takes
    /// it off the terminal.
    pub(crate) fn new(words: &[OsString], user: Option<&str>, detached: bool) -> Result<Self> {
        let (program, arguments) = words.split_first().context("there is no command")?;
        let name = program.display().to_string();
        ensure!(is_runnable(program), "cannot run \"{name}\": there is no such program");
        let mut command = Command::new(program);
        command.args(arguments);
        let account = user.map(Account::find).transpose()?;
        if let Some(Account { name, home, .. }) = &account {
            command.env("HOME", home).env("USER", name).env("LOGNAME", name);
        }
        let (mut held, gate) = io::pipe()?;
        let (mut told, mut tell) = io::pipe()?;
        let gate_number = gate.as_raw_fd();
        let wait = move || {
            // SAFETY: this is the child's copy of the descriptor, which nothing here uses again.
            unsafe { libc::close(gate_number) };
            account.iter().try_for_each(Account::assume)?;
            // After the change of user, which would clear it.
            rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
            if detached {
                daemon::leave_terminal()?;
            }
            tell.write_all(&std::process::id().to_ne_bytes())?;
            if held.read_exact(&mut [0]).is_err() {
                // SAFETY: it ends this child at once, and runs nothing of the parent's.
                unsafe { libc::_exit(1) };
            }
            Ok(())
        };
        // SAFETY: `wait` makes system calls only. It neither allocates nor takes a lock.
        unsafe { command.pre_exec(wait) };

        let (report, mut ended) = oneshot::channel();
        // The death signal comes when the forking thread ends, so that thread outlives the child.
        let parent =
            std::thread::Builder::new().name("tracer-command".into()).spawn(move || {
                let child = command.spawn();
                drop(command);
                let _ = report.send(child.and_then(|mut child| child.wait()));
            })?;
        let mut pid = [0; 4];
        if told.read_exact(&mut pid).is_err() {
            let _ = parent.join();
            let status = ended.try_recv()?.with_context(|| format!("cannot run \"{name}\""))?;
            bail!("\"{name}\" ended before it could run: {status}");
        }
        Ok(Self { pid: Pid(i32::from_ne_bytes(pid)), name, gate, ended })
    }

    pub(crate) fn pid(&self) -> Pid {
        self.pid
    }

    /// Lets it run. The future gives its end.
    pub(crate) fn release(mut self) -> impl Future<Output = Result<ExitStatus>> {
        // If it has been killed meanwhile, its status says so.
        let _ = self.gate.write_all(&[1]);
        async move { self.ended.await?.with_context(|| format!("cannot run \"{}\"", self.name)) }
    }
}

fn is_runnable(program: &OsStr) -> bool {
    let runs = |path: &Path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    if program.as_bytes().contains(&b'/') {
        return runs(program.as_ref());
    }
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into());
    std::env::split_paths(&path).any(|directory| runs(&directory.join(program)))
}

/// The user of `--user`.
struct Account {
    name: OsString,
    home: OsString,
    user: Uid,
    group: Gid,
    groups: Vec<Gid>,
}

impl Account {
    /// The kernel's `NGROUPS_MAX`.
    const MOST_GROUPS: usize = 65_536;

    fn find(wanted: &str) -> Result<Self> {
        let name = CString::new(wanted)?;
        // SAFETY: the name is a C string. No other thread asks for accounts, so the entry, which is
        // the C library's, stays as it is while it is copied below.
        let entry = unsafe {
            let by_number = || libc::getpwuid(wanted.parse().ok()?).as_ref();
            libc::getpwnam(name.as_ptr()).as_ref().or_else(by_number)
        };
        let entry = entry.with_context(|| format!("--user {wanted}: there is no such user"))?;
        // SAFETY: an entry's name and home are C strings.
        let (name, home) = unsafe { (CStr::from_ptr(entry.pw_name), CStr::from_ptr(entry.pw_dir)) };
        let (name, home) = (name.to_owned(), OsStr::from_bytes(home.to_bytes()).to_owned());
        let (user, group) = (entry.pw_uid, entry.pw_gid);
        let (mut groups, mut count) = (vec![0; Self::MOST_GROUPS], Self::MOST_GROUPS as i32);
        // SAFETY: `groups` has room for `count` ids.
        unsafe { libc::getgrouplist(name.as_ptr(), group, groups.as_mut_ptr(), &mut count) };
        Ok(Self {
            name: OsStr::from_bytes(name.as_bytes()).into(),
            home,
            user: Uid::from_raw(user),
            group: Gid::from_raw(group),
            groups: groups.into_iter().take(count as usize).map(Gid::from_raw).collect(),
        })
    }

    /// For a process of one thread.
    fn assume(&self) -> io::Result<()> {
        rustix::thread::set_thread_groups(&self.groups)?;
        rustix::thread::set_thread_gid(self.group)?;
        Ok(rustix::thread::set_thread_uid(self.user)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn it_runs_only_once_released() {
        let directory = tempfile::tempdir().unwrap();
        let mark = directory.path().join("ran");
        let held = HeldCommand::new(&["touch".into(), mark.clone().into()], None, false).unwrap();
        let program = std::fs::read_link(format!("/proc/{}/exe", held.pid())).unwrap();
        assert_eq!(program, std::env::current_exe().unwrap());
        assert!(held.release().await.unwrap().success());
        assert!(mark.exists());
    }

    #[test]
    fn an_unknown_program_or_user_is_named() {
        let error = |program: &str, user| {
            HeldCommand::new(&[program.into()], user, false).err().unwrap().to_string()
        };
        assert!(error("no-such-program", None).contains("no-such-program"));
        assert!(error("true", Some("no-such-user")).contains("no-such-user"));
    }
}
