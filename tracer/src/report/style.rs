//! The choices about how lines look.

use crate::base::text::printable;
use crate::format::filter::NamePattern;

/// How lines look. The default is a plain `trace-cmd report`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Style {
    /// Nine decimal places.
    pub(crate) nanoseconds: bool,
    /// The narrow layout of the latency tracers.
    pub(crate) latency: bool,
    /// Raw fields for all events.
    pub(crate) raw: bool,
    /// Raw fields for the events and systems of these names.
    pub(crate) raw_events: Vec<NamePattern>,
    pub(crate) no_plugins: bool,
    /// No plugin but for function graphs, which is built into trace-cmd.
    pub(crate) only_graphs: bool,
    /// No plugin for the events and systems of these names.
    pub(crate) plain_events: Vec<NamePattern>,
    pub(crate) options: PluginOptions,
    /// The time since the line before.
    pub(crate) differences: bool,
    /// Wake-up latencies, and their summary.
    pub(crate) wakeups: bool,
    /// In a container's instance, the pid that the task had inside the container.
    pub(crate) container_pids: bool,
    /// A JSON object in place of each line.
    pub(crate) json: bool,
    /// The output is a terminal, so control characters are spelled out.
    pub(crate) terminal: bool,
}

/// What trace-cmd's `-O` sets.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PluginOptions {
    pub(super) parent: bool,
    pub(super) no_indent: bool,
    pub(super) offset: bool,
    pub(super) tail: bool,
    pub(super) depth: bool,
    pub(super) no_result: bool,
    pub(super) decimal_result: bool,
    pub(super) hex_result: bool,
}

impl PluginOptions {
    /// Applies `[plugin:]name[=value]`. Without a value, the option is toggled.
    pub(crate) fn set(&mut self, option: &str) -> Result<(), String> {
        let option = option.trim().to_ascii_lowercase();
        let (name, value) = option.split_once('=').unwrap_or((&option, ""));
        let (plugin, name) = name.split_once(':').unwrap_or(("", name));
        let function = matches!(plugin, "" | "ftrace" | "function" | "plugin_function");
        let graph = matches!(plugin, "" | "ftrace" | "fgraph");
        let flag = match name.trim() {
            "parent" if function => &mut self.parent,
            "indent" if function => &mut self.no_indent,
            "offset" if function => &mut self.offset,
            "tailprint" if graph => &mut self.tail,
            "depth" if graph => &mut self.depth,
            "retval-skip" if graph => &mut self.no_result,
            "retval-dec" if graph => &mut self.decimal_result,
            "retval-hex" if graph => &mut self.hex_result,
            _ => {
                return Err("the options are parent, indent and offset for ftrace, and \
                            tailprint, depth, retval-skip, retval-dec and retval-hex for fgraph"
                    .into());
            }
        };
        let inverted = name.trim() == "indent";
        *flag = match value.trim() {
            "" => !*flag,
            "1" | "true" => !inverted,
            "0" | "false" => inverted,
            _ => return Err("the value is 0, 1, false or true".into()),
        };
        Ok(())
    }
}

/// Spells out, from `start` on, all that could steer a terminal. Newlines and tabs stay.
pub(crate) fn escape_for_terminal(text: &mut Vec<u8>, start: usize) {
    if text[start..].iter().all(|byte| matches!(byte, b' '..=b'~' | b'\n' | b'\t')) {
        return;
    }
    for chunk in text.split_off(start).utf8_chunks() {
        for piece in chunk.valid().split_inclusive(['\n', '\t']) {
            let words = piece.trim_end_matches(['\n', '\t']);
            text.extend(printable(words).bytes().chain(piece[words.len()..].bytes()));
        }
        text.extend(chunk.invalid().escape_ascii());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_layout_survives_on_a_terminal() {
        let mut text = b"\x1bkept \x1b[2J\r\t\xc3\xa9\x9b\n".to_vec();
        escape_for_terminal(&mut text, 1);
        assert_eq!(text, b"\x1bkept \\x1b[2J\\x0d\t\xc3\xa9\\x9b\n");
    }
}
