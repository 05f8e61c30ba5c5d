//! Task names, gathered as a recording goes on, because the kernel forgets the older ones.

use std::collections::{BTreeMap, HashSet};

use crate::kernel::tracefs::Instance;

/// Follows the kernel's `saved_cmdlines`.
pub(crate) struct Names {
    top: Instance,
    /// The lines of the last reading.
    seen: HashSet<Vec<u8>>,
}

impl Names {
    pub(super) fn new(top: Instance) -> Self {
        Self { top, seen: HashSet::new() }
    }

    /// The lines that are new since the last call.
    pub(crate) fn news(&mut self) -> Vec<u8> {
        let text = self.top.read_bytes("saved_cmdlines").unwrap_or_default();
        let lines = || text.split_inclusive(|&byte| byte == b'\n');
        let news = lines().filter(|line| !self.seen.contains(*line)).flatten().copied().collect();
        self.seen = lines().map(<[u8]>::to_vec).collect();
        news
    }
}

/// One line for each pid, with the last name that `lines` gives it.
pub(crate) fn merge_names(lines: &[u8]) -> Vec<u8> {
    let mut names = BTreeMap::new();
    for line in lines.split_inclusive(|&byte| byte == b'\n') {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        let pid = parts.next().and_then(|pid| str::from_utf8(pid).ok()?.parse::<u32>().ok());
        // trace-cmd stops reading at a line without a name.
        let is_name = |name: &[u8]| {
            name.ends_with(b"\n") && !name.trim_ascii().is_empty() && name != b"<...>\n"
        };
        if let Some(pid) = pid.filter(|_| parts.next().is_some_and(is_name)) {
            names.insert(pid, line);
        }
    }
    names.into_values().flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_last_whole_name_wins() {
        let lines = b"7 sh\n2 a b\n7 ls\n7 <...>\nrest of a name\n3 \n2 tor";
        assert_eq!(super::merge_names(lines), b"2 a b\n7 ls\n");
    }
}
