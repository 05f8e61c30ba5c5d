//! Task names, gathered as a recording goes on, because the kernel forgets the older ones.

use std::collections::{BTreeMap, HashSet};

use crate::base::ids::Pid;
use crate::kernel::tracefs::{Control, Instance};

/// Follows the kernel's `saved_cmdlines`.
pub(crate) struct TaskNameFeed {
    top: Instance,
    /// The lines of the last reading.
    seen: HashSet<Vec<u8>>,
}

impl TaskNameFeed {
    pub(super) fn new(top: Instance) -> Self {
        Self { top, seen: HashSet::new() }
    }

    /// The lines that are new since the last call.
    pub(crate) fn news(&mut self) -> Vec<u8> {
        let text = self.top.read_bytes(&Control::TASK_NAMES).unwrap_or_default();
        let lines = || text.split_inclusive(|&byte| byte == b'\n');
        let news = lines().filter(|line| !self.seen.contains(*line)).flatten().copied().collect();
        self.seen = lines().map(<[u8]>::to_vec).collect();
        news
    }
}

/// The pid and the name of each whole line of `saved_cmdlines` that has both.
pub(crate) fn parse_names(lines: &[u8]) -> impl Iterator<Item = (Pid, &[u8])> {
    lines.split_inclusive(|&byte| byte == b'\n').filter_map(|line| {
        let mut parts = line.strip_suffix(b"\n")?.splitn(2, |&byte| byte == b' ');
        let pid = str::from_utf8(parts.next()?).ok()?.parse().ok().filter(|&pid| pid >= 0)?;
        let name = parts.next().filter(|name| !name.trim_ascii().is_empty() && name != b"<...>")?;
        Some((Pid(pid), name))
    })
}

/// One line for each pid, with the last name that `lines` gives it. None is without a name, at
/// which trace-cmd would stop reading.
pub(crate) fn merge_names(lines: &[u8]) -> Vec<u8> {
    let mut names = BTreeMap::new();
    names.extend(parse_names(lines));
    let line = |(pid, name): (Pid, &[u8])| [format!("{pid} ").as_bytes(), name, b"\n"].concat();
    names.into_iter().flat_map(line).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_whole_name_wins() {
        let lines = b"7 sh\n2 a b\n7 ls\n7 <...>\nrest of a name\n3 \n2 tor";
        assert_eq!(super::merge_names(lines), b"2 a b\n7 ls\n");
    }
}
