//! Changing an instance's settings so that the journal can put them back.

use std::path::Path;

use anyhow::{Result, anyhow};

use super::{Control, Instance, Journal, read_file};

/// An event of our own, at the entry of a kernel function.
pub(crate) struct Kprobe {
    pub(crate) event: &'static str,
    /// The first of these that the kernel has is probed.
    pub(crate) functions: &'static [&'static str],
    /// In the syntax of `kprobe_events`.
    pub(crate) fields: String,
    pub(crate) filter: Option<&'static str>,
}

/// An instance, changed through a journal.
pub(crate) struct Settings<'a> {
    pub(crate) instance: &'a Instance,
    pub(crate) journal: &'a mut Journal,
}

impl Settings<'_> {
    /// Gives a file this value or these lines. A file that has them already is left alone.
    pub(crate) fn set(&mut self, file: &Control, value: &str) -> Result<()> {
        self.change(file, &self.instance.setting(file)?, value)
    }

    fn change(&mut self, file: &Control, old: &str, value: &str) -> Result<()> {
        if old == value {
            return Ok(());
        }
        self.remember_as(file, old)?;
        self.instance.write(file, value)?;
        // The kernel may have rounded it.
        self.journal.note_left(self.instance.setting(file)?)
    }

    /// As [`Self::set`], for a file that not every kernel has. One that forbids function
    /// tracing has its files, but does not let them be opened.
    pub(crate) fn set_if_present(&mut self, file: &Control, value: &str) -> Result<()> {
        let Ok(old) = self.instance.setting(file) else { return Ok(()) };
        self.change(file, &old, value)
    }

    /// Has a file put back at the end, whoever changes it until then.
    pub(crate) fn remember(&mut self, file: &Control) -> Result<()> {
        self.remember_as(file, &self.instance.setting(file)?)
    }

    fn remember_as(&mut self, file: &Control, old: &str) -> Result<()> {
        if *file != Control::SIZE_KB || old != "X" {
            return self.journal.later_write(self.instance, file, old);
        }
        // The CPUs' sizes differ.
        for cpu in self.instance.cpus()? {
            let file = file.of_cpu(cpu);
            self.journal.later_write(self.instance, &file, &self.instance.setting(&file)?)?;
        }
        Ok(())
    }

    /// Adds a trigger or a function command, which only a `!` takes back.
    pub(crate) fn add_command(&mut self, file: &Control, command: &str) -> Result<()> {
        self.add_line(file, command, &format!("!{command}"))
    }

    /// Defines a kprobe, on the top-level instance. `event` is `system/name`.
    pub(crate) fn add_kprobe(&mut self, event: &str, definition: &str) -> Result<()> {
        self.add_line(
            &Control::KPROBES,
            &format!("p:{event} {definition}\n"),
            &format!("-:{event}\n"),
        )
    }

    fn add_line(&mut self, file: &Control, command: &str, undo: &str) -> Result<()> {
        let path = self.instance.path(file);
        let before = commands_at(&path);
        self.journal.later_append(self.instance, file, undo)?;
        // If it is refused for being there already, it is not ours to remove.
        self.instance.append(file, command).inspect_err(|_| self.journal.forget_last())?;
        let mut added = commands_at(&path);
        added.retain(|command| !before.contains(command));
        self.journal.note_left(added.join("\n"))
    }

    /// Sets an event's filter. The error is the kernel's own message, which the file keeps until it
    /// is put back. Meanwhile the event has no filter.
    pub(crate) fn set_filter(&mut self, file: &Control, filter: &str) -> Result<()> {
        self.set(file, filter).map_err(|error| {
            let answer = self.instance.read(file).unwrap_or_default();
            let why = answer.lines().find_map(|line| line.strip_prefix("parse_error: "));
            why.map_or(error, |why| anyhow!("{}", why.to_lowercase()))
        })
    }

    pub(crate) fn clear_filters(&mut self, files: impl Iterator<Item = Control>) -> Result<()> {
        let mut set = Vec::new();
        for file in files {
            let old = self.instance.setting(&file)?;
            if old != "0" {
                self.remember_as(&file, &old)?;
                self.journal.note_left("0".into())?;
                set.push(file);
            }
        }
        self.instance.clear_filters(&set)
    }
}

impl Instance {
    /// A file's content, in the form that would set it to that again.
    pub(crate) fn setting(&self, file: &Control) -> Result<String> {
        setting_at(&self.path(file))
    }
}

pub(super) fn setting_at(path: &Path) -> Result<String> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    Ok(as_written(&name, &String::from_utf8_lossy(&read_file(path)?)))
}

/// The triggers or function commands in a file, without what changes as they fire.
pub(super) fn commands_at(path: &Path) -> Vec<String> {
    let bytes = read_file(path).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let commands = text.lines().filter(|line| !line.starts_with('#') && line.contains(':'));
    commands.map(without_state).collect()
}

fn without_state(command: &str) -> String {
    let command = command.trim_end_matches(" [active]").trim_end_matches(" [paused]");
    match command.split_once(":count=") {
        Some((name, rest)) => {
            name.to_owned() + rest.trim_start_matches(|c: char| c.is_ascii_digit())
        }
        None => command.into(),
    }
}

fn as_written(file: &str, text: &str) -> String {
    let between = |open, close| text.split_once(open)?.1.split_once(close).map(|(inner, _)| inner);
    let text = text.trim();
    match file {
        "trace_clock" => between("[", "]").unwrap_or(text).into(),
        // A buffer that was never used shows the size that it will get.
        "buffer_size_kb" => between("expanded: ", ")").unwrap_or(text).into(),
        "filter" if text == "none" || text.contains("parse_error:") => "0".into(),
        // That of a whole system explains itself while it is empty.
        "filter" if text.starts_with('#') => "0".into(),
        "set_ftrace_filter" | "set_ftrace_notrace" | "set_graph_function" | "set_graph_notrace" => {
            // Commands are not part of the list: emptying it leaves them.
            let names = text.lines().filter(|line| !line.starts_with('#') && !line.contains(':'));
            names.filter_map(|line| line.split(' ').next()).collect::<Vec<_>>().join("\n")
        }
        _ if text == "no pid" => String::new(),
        _ => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::as_written;

    #[test]
    fn what_is_read_becomes_what_can_be_written() {
        assert_eq!(as_written("trace_clock", "local [mono] boot\n"), "mono");
        assert_eq!(as_written("buffer_size_kb", "7 (expanded: 1408)\n"), "1408");
        assert_eq!(super::without_state("traceoff:count=10 if a > 1"), "traceoff if a > 1");
        assert_eq!(as_written("filter", "none\n"), "0");
        assert_eq!(as_written("set_ftrace_pid", "no pid\n"), "");
        assert_eq!(as_written("set_ftrace_filter", "#### all functions enabled ####\n"), "");
        assert_eq!(as_written("set_ftrace_filter", "a\nb [kvm]\nc:traceoff:unlimited\n"), "a\nb");
    }
}
