//! A process that is not mistaken for a later one with the same pid.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use procfs::FromRead;
use procfs::process::Stat;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::base::ids::Pid;

/// The most that is read of a command line, or of a file that one names.
const LONGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Process {
    pub(crate) pid: Pid,
    /// In clock ticks since boot.
    pub(crate) started: u64,
}

impl Process {
    pub(super) fn of(stat: &Stat) -> Self {
        Self { pid: Pid(stat.pid), started: stat.starttime }
    }

    fn is_alive(self) -> bool {
        stat(self.pid, self.pid).is_some_and(|stat| Self::of(&stat) == self)
    }

    /// Whether no process has its pid any more. This is cheap enough to ask often.
    pub(crate) fn has_vanished(self) -> bool {
        let pid = rustix::process::Pid::from_raw(self.pid.0);
        pid.is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(Errno::SRCH))
    }

    /// Its command line, or nothing if it has ended.
    pub(crate) fn arguments(self) -> Vec<String> {
        // Once the first thread has exited, only the others show it.
        let read = |tid: Pid| {
            read_small(&task_path(self.pid, tid, "cmdline")).filter(|line| !line.is_empty())
        };
        let line = read(self.pid).or_else(|| self.threads().into_iter().find_map(read));
        let line = line.filter(|_| self.is_alive()).unwrap_or_default();
        line.split_terminator('\0').map(str::to_owned).collect()
    }

    pub(crate) fn threads(self) -> Vec<Pid> {
        numbered(format!("/proc/{}/task", self.pid))
    }

    /// Where we find the file that this process calls `path`.
    pub(crate) fn resolve(self, path: &str) -> PathBuf {
        let start = if path.starts_with('/') { "root" } else { "cwd/" };
        PathBuf::from(format!("/proc/{}/{start}{path}", self.pid))
    }

    /// The text of the regular file that this process calls `path`.
    pub(crate) fn read_file(self, path: &str) -> Option<String> {
        read_small(&self.resolve(path))
    }
}

/// Reads a regular file, and never waits on a pipe that was put in its place.
fn read_small(path: &Path) -> Option<String> {
    path.is_file().then_some(())?;
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    let mut bytes = Vec::with_capacity(4096);
    file.take(LONGEST_FILE).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The process that a thread belongs to.
pub(crate) fn process_of(thread: Pid) -> Option<Pid> {
    let status = task_file(thread, thread, "status")?;
    status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok()).map(Pid)
}

fn task_path(process: Pid, thread: Pid, file: &str) -> PathBuf {
    PathBuf::from(format!("/proc/{process}/task/{thread}/{file}"))
}

/// One of procfs's short files about a thread. A thread's name need not be UTF-8.
pub(super) fn task_file(process: Pid, thread: Pid, file: &str) -> Option<String> {
    let mut bytes = [0; 4096];
    let length = fs::File::open(task_path(process, thread, file)).ok()?.read(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).into_owned())
}

pub(super) fn stat(process: Pid, thread: Pid) -> Option<Stat> {
    Stat::from_read(task_file(process, thread, "stat")?.as_bytes()).ok()
}

pub(super) fn number<T: std::str::FromStr>(name: &OsStr) -> Option<T> {
    str::from_utf8(name.as_bytes()).ok()?.parse().ok()
}

/// The processes or threads in a directory of procfs, in order.
pub(super) fn numbered(directory: impl AsRef<Path>) -> Vec<Pid> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut tasks: Vec<_> =
        entries.filter_map(|entry| number(&entry.file_name()).map(Pid)).collect();
    tasks.sort();
    tasks
}

#[cfg(test)]
mod tests {
    use super::*;

    fn this_process() -> Process {
        let pid = Pid(std::process::id() as i32);
        Process::of(&stat(pid, pid).unwrap())
    }

    #[test]
    fn an_earlier_holder_of_a_pid_does_not_get_the_present_one_s_arguments() {
        let now = this_process();
        assert_eq!(now.arguments(), std::env::args().collect::<Vec<_>>());
        assert!(Process { started: now.started - 1, ..now }.arguments().is_empty());
    }

    #[test]
    fn a_thread_leads_to_its_process() {
        let thread = std::thread::spawn(|| process_of(Pid(rustix::thread::gettid().as_raw_pid())));
        assert_eq!(thread.join().unwrap(), Some(this_process().pid));
    }

    #[test]
    fn only_regular_files_are_read() {
        assert!(this_process().read_file("Cargo.toml").unwrap().contains("[package]"));
        assert_eq!(this_process().read_file("/dev/zero"), None);
    }
}
