//! The one table of causes: what each is called, and which marks and stacks prove it.

use serde::{Serialize, Serializer};

use crate::format::catalog::Mark;
use crate::format::private::stacks::SleepPlace;

/// Why a guest lost time. Its row in [`CAUSES`] is at its own position.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Cause {
    MemoryLimit,
    Reclaim,
    Userfault,
    Swap,
    File,
    Numa,
    Ksm,
    FirstTouch,
    DirtyLog,
    HostTask,
    OtherVm,
    OwnVm,
    CpuLimit,
    Interrupt,
    Wakeup,
    Paused,
    VmmLock,
    VmmSlow,
    Exits,
    DiskDevice,
    DiskLimit,
    DiskBackend,
    NetBackend,
    GuestTask,
    GuestInterrupt,
    LockHolder,
    Unknown,
}

struct Row {
    cause: Cause,
    /// Scripts rely on it, so a released one never changes.
    id: &'static str,
    /// What happened to a VM.
    sentence: &'static str,
    /// The same in a few words, for a table.
    words: &'static str,
    /// An exit that has one of these was for this cause.
    marks: &'static [Mark],
    /// So was a sleep in one of these kernel functions.
    functions: &'static [&'static str],
}

const fn row(cause: Cause, id: &'static str, sentence: &'static str, words: &'static str) -> Row {
    Row { cause, id, sentence, words, marks: &[], functions: &[] }
}

/// Where several rows fit, the first counts: a fault that had to reclaim memory was slow for that.
#[rustfmt::skip]
const CAUSES: [Row; 27] = [
    Row {
        marks: &[Mark::CgroupReclaim],
        functions: &["mem_cgroup_handle_over_high", "__mem_cgroup_handle_over_high",
            "try_to_free_mem_cgroup_pages", "mem_cgroup_oom_synchronize"],
        ..row(Cause::MemoryLimit, "memory.limit", "Its cgroup is over its memory limit", "memory limit")
    },
    Row {
        marks: &[Mark::Reclaim, Mark::Compaction],
        functions: &["try_to_free_pages", "node_reclaim", "try_to_compact_pages"],
        ..row(Cause::Reclaim, "memory.reclaim", "The host had to free memory for it", "host reclaims memory")
    },
    Row {
        marks: &[Mark::Userfault],
        functions: &["handle_userfault"],
        ..row(Cause::Userfault, "memory.userfault", "Its memory came from a user-space handler", "page from a handler")
    },
    Row {
        marks: &[Mark::Swap, Mark::SharedSwap],
        functions: &["do_swap_page", "shmem_swapin_folio"],
        ..row(Cause::Swap, "memory.swap", "Its memory was in the host's swap", "page in host swap")
    },
    Row {
        marks: &[Mark::File, Mark::WroteFile],
        functions: &["filemap_fault"],
        ..row(Cause::File, "memory.file", "Its memory had to be read from a file", "page from a file")
    },
    Row {
        marks: &[Mark::NumaFault, Mark::NumaScan],
        functions: &["do_numa_page", "do_huge_pmd_numa_page", "migrate_misplaced_page",
            "migrate_misplaced_folio", "task_numa_work"],
        ..row(Cause::Numa, "memory.numa", "NUMA balancing unmapped or moved its memory", "NUMA balancing")
    },
    Row {
        marks: &[Mark::WroteMergeable],
        ..row(Cause::Ksm, "memory.ksm", "It wrote to pages that KSM had merged", "page merged by KSM")
    },
    Row {
        marks: &[Mark::NewPage, Mark::NewHugePage, Mark::ZeroedPage, Mark::WroteZeros],
        ..row(Cause::FirstTouch, "memory.first_touch", "It touched memory that the host had yet to give it", "first touch of a page")
    },
    Row {
        marks: &[Mark::Logged, Mark::LogFull],
        ..row(Cause::DirtyLog, "memory.dirty_log", "Its writes to memory were logged, as for a migration", "dirty logging")
    },
    row(Cause::HostTask, "cpu.host_task", "A host task took its CPU", "host task"),
    row(Cause::OtherVm, "cpu.other_vm", "Another VM took its CPU", "another VM"),
    row(Cause::OwnVm, "cpu.own_vm", "Its own threads took each other's CPU", "its own threads"),
    row(Cause::CpuLimit, "cpu.limit", "It used up its CPU limit", "CPU limit"),
    row(Cause::Interrupt, "cpu.interrupt", "The host handled interrupts on its CPU", "host interrupts"),
    row(Cause::Wakeup, "cpu.wakeup", "Its CPU was slow to wake", "slow to wake"),
    row(Cause::Paused, "vm.paused", "It was paused", "paused"),
    row(Cause::VmmLock, "vmm.lock", "A vCPU waited for another thread of its VMM", "lock in the VMM"),
    row(Cause::VmmSlow, "vmm.slow", "Its VMM was slow to handle exits", "slow exit in the VMM"),
    Row {
        functions: &["split_lock_warn"],
        ..row(Cause::Exits, "exits.storm", "It exits to the host very often", "exits")
    },
    row(Cause::DiskDevice, "disk.device", "The host's disk was slow", "slow host disk"),
    row(Cause::DiskLimit, "disk.limit", "Its cgroup's limit held its disk requests back", "I/O limit"),
    row(Cause::DiskBackend, "disk.backend", "The thread that serves its disk was held up", "disk's back end held up"),
    row(Cause::NetBackend, "net.backend", "The thread that serves its network card was held up", "network's back end held up"),
    row(Cause::GuestTask, "guest.task", "A task in the guest kept others waiting", "guest task"),
    row(Cause::GuestInterrupt, "guest.interrupt", "The guest was busy with its own interrupts", "guest interrupts"),
    row(Cause::LockHolder, "guest.lock_holder", "A vCPU waited for another that was off its CPU", "lock holder off its CPU"),
    row(Cause::Unknown, "unknown", "The recording does not show why it stalled", "unknown"),
];

/// A sleep in one of these is a halt.
const HALT_FUNCTIONS: [&str; 2] = ["kvm_vcpu_block", "kvm_vcpu_halt"];
const FREEZER_FUNCTIONS: [&str; 2] = ["do_freezer_trap", "__refrigerator"];
/// A page can be moved for many reasons, and only the thread that moves it shows which.
const MOVED_PAGE_FUNCTIONS: [&str; 2] = ["migration_entry_wait", "migration_entry_wait_on_locked"];
/// A thread that serves devices waits for work in one of these.
const EVENT_LOOP_FUNCTIONS: [&str; 7] = [
    "do_sys_poll",
    "do_select",
    "ep_poll",
    "do_epoll_wait",
    "io_cqring_wait",
    "vhost_task_fn",
    "vhost_worker",
];
/// How the functions begin in which a thread waits for a disk, or for the server of a file system.
const STORAGE_FUNCTIONS: [&str; 6] = [
    "io_schedule",
    "jbd2_log_wait",
    "xlog_wait",
    "rpc_wait_bit",
    "request_wait_answer",
    "ceph_osdc_wait",
];

impl Cause {
    fn row(self) -> &'static Row {
        &CAUSES[self as usize]
    }

    pub(crate) fn ids() -> impl Iterator<Item = &'static str> {
        CAUSES.iter().map(|row| row.id)
    }

    pub(crate) fn id(self) -> &'static str {
        self.row().id
    }

    pub(crate) fn sentence(self) -> &'static str {
        self.row().sentence
    }

    pub(crate) fn words(self) -> &'static str {
        self.row().words
    }

    /// Whether a healthy VM spends some of its time on it too.
    pub(crate) fn is_ordinary(self) -> bool {
        matches!(
            self,
            Self::Interrupt | Self::Wakeup | Self::Exits | Self::GuestTask | Self::GuestInterrupt
        )
    }

    #[inline]
    pub(crate) fn is_interrupt(self) -> bool {
        matches!(self, Self::Interrupt | Self::GuestInterrupt)
    }

    pub(crate) fn is_backend(self) -> bool {
        matches!(self, Self::DiskBackend | Self::NetBackend)
    }

    /// The innermost of a stack's functions that proves this cause.
    pub(crate) fn proof_in(self, stack: &[String]) -> Option<&str> {
        stack.iter().map(String::as_str).find(|function| self.row().functions.contains(function))
    }
}

impl Serialize for Cause {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.id())
    }
}

/// The marks that one exit has left.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Marks(u32);

impl Marks {
    pub(super) fn add(&mut self, mark: Mark) {
        self.0 |= 1 << mark as u32;
    }

    pub(super) fn remove(&mut self, mark: Mark) {
        self.0 &= !(1 << mark as u32);
    }

    pub(super) fn has(self, mark: Mark) -> bool {
        self.0 & 1 << mark as u32 != 0
    }

    #[inline]
    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub(super) fn cause(self) -> Option<Cause> {
        CAUSES.iter().find(|row| row.marks.iter().any(|&mark| self.has(mark))).map(|row| row.cause)
    }
}

/// What the stack of a sleep shows.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum SleepKind {
    Halt,
    Frozen,
    Futex,
    MovedPage,
    Proves(Cause),
    EventLoop,
    Storage,
    Other,
}

impl SleepKind {
    pub(super) fn of(stack: &[String], place: Option<SleepPlace>) -> Self {
        let has = |functions: &[&str]| stack.iter().any(|name| functions.contains(&name.as_str()));
        let is_storage = |name: &str| STORAGE_FUNCTIONS.iter().any(|start| name.starts_with(start));
        match CAUSES.iter().find(|row| has(row.functions)) {
            _ if place == Some(SleepPlace::Halt) => Self::Halt,
            _ if has(&MOVED_PAGE_FUNCTIONS) => Self::MovedPage,
            Some(row) => Self::Proves(row.cause),
            None if has(&HALT_FUNCTIONS) => Self::Halt,
            None if has(&FREEZER_FUNCTIONS) => Self::Frozen,
            None if stack.iter().any(|name| name.starts_with("futex_")) => Self::Futex,
            None if has(&EVENT_LOOP_FUNCTIONS) => Self::EventLoop,
            None if stack.iter().any(|name| is_storage(name)) => Self::Storage,
            None => Self::Other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_has_its_row_and_its_place_in_the_manual() {
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/why.md"))
            .unwrap();
        for (position, row) in CAUSES.iter().enumerate() {
            assert_eq!(row.cause as usize, position, "{}", row.id);
            assert!(page.contains(&format!("`{}`", row.id)), "{}", row.id);
        }
    }
}
