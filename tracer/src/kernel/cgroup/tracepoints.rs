//! Reads the lines that `trace_pipe` gives for forks and for moves between cgroups.

use std::path::Path;

use crate::base::ids::Pid;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// A line starts with its task's name, padded to 16 bytes, and a dash.
const PID_COLUMN: usize = 17;

#[derive(Debug, Eq, PartialEq)]
pub(super) enum Line {
    Fork { parent: Pid, child: Pid, into_other_cgroup: bool },
    Move { task: Pid, is_inside: bool },
}

/// `None` for the line about lost events, and for a line that a newline in a task's name has cut.
/// `is_inside` is about the cgroup at `path` in `hierarchy`.
pub(super) fn parse(line: &[u8], hierarchy: u32, path: &str) -> Option<Line> {
    let text = String::from_utf8_lossy(line.get(PID_COLUMN..)?);
    let number = |text: &str| text.split(' ').next()?.parse().ok();
    let (start, fields) = text.split_once(": ")?.1.split_once(": ")?;
    if start == "task_newtask" {
        let flags = fields.rsplit_once(" clone_flags=")?.1.split(' ').next()?;
        return Some(Line::Fork {
            parent: Pid(number(&text)?),
            child: Pid(number(fields.strip_prefix("pid=")?)?),
            into_other_cgroup: u64::from_str_radix(flags, 16).ok()? & CLONE_INTO_CGROUP != 0,
        });
    }
    let root: i32 = number(fields.strip_prefix("dst_root=")?)?;
    let (destination, task) = fields.split_once(" dst_path=")?.1.split_once(" pid=")?;
    let is_inside = root.unsigned_abs() == hierarchy && Path::new(destination).starts_with(path);
    Some(Line::Move { task: Pid(number(task)?), is_inside })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forks_and_moves_are_read_whatever_a_task_is_called() {
        let read = |name: &str, rest: &str| {
            parse(format!("{name:>16}-70      [001] ..... 9.5: {rest}").as_bytes(), 0, "/web")
        };
        let fork = "task_newtask: pid=71 comm=a: b-9 clone_flags=200000011 oom_score_adj=0";
        let forked = Line::Fork { parent: Pid(70), child: Pid(71), into_other_cgroup: true };
        assert_eq!(read("a: b-9", fork), Some(forked));
        for (path, is_inside) in [("/web/a b", true), ("/web2", false)] {
            let fields = format!("dst_root=0 dst_id=5 dst_level=1 dst_path={path} pid=8 comm=sh");
            let moved = read("sh", &format!("cgroup_attach_task: {fields}"));
            assert_eq!(moved, Some(Line::Move { task: Pid(8), is_inside }));
        }
        assert_eq!(parse(b"CPU:1 [LOST 12 EVENTS]", 0, "/web"), None);
    }
}
