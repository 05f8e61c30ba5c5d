//! `TRACER_DISABLE`, which turns sources of facts off so that each fallback can be tried alone.

use std::sync::LazyLock;

use anyhow::{Result, ensure};

const VARIABLE: &str = "TRACER_DISABLE";

/// A way to learn about VMs and their clocks.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum FactSource {
    Ebpf,
    /// A private ftrace instance.
    Ftrace,
    Debugfs,
    /// What procfs shows of a VMM's threads, such as the name `CPU 0/KVM`.
    Names,
}

impl FactSource {
    const ALL: [Self; 4] = [Self::Ebpf, Self::Ftrace, Self::Debugfs, Self::Names];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ebpf => "ebpf",
            Self::Ftrace => "ftrace",
            Self::Debugfs => "debugfs",
            Self::Names => "names",
        }
    }

    pub(crate) fn enabled(self) -> bool {
        static DISABLED: LazyLock<Vec<FactSource>> = LazyLock::new(|| {
            let list = std::env::var_os(VARIABLE).unwrap_or_default();
            let (disabled, unknown) = parse(&list.to_string_lossy());
            for word in unknown {
                let known = FactSource::ALL.map(FactSource::name).join(", ");
                log::warn!("{VARIABLE} has the unknown source \"{word}\"; there are {known}");
            }
            disabled
        });
        !DISABLED.contains(&self)
    }

    /// Fails, with the reason, if this source is turned off.
    pub(crate) fn require(self) -> Result<()> {
        ensure!(self.enabled(), "{VARIABLE} turns {} off", self.name());
        Ok(())
    }
}

/// The sources in a list, and the words that name none.
fn parse(list: &str) -> (Vec<FactSource>, Vec<String>) {
    let (mut sources, mut unknown) = (Vec::new(), Vec::new());
    for word in list.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty())
    {
        match FactSource::ALL.into_iter().find(|source| source.name().eq_ignore_ascii_case(word)) {
            Some(source) => sources.push(source),
            None => unknown.push(word.to_owned()),
        }
    }
    (sources, unknown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_have_any_case_and_spacing() {
        let expected = (vec![FactSource::Ebpf, FactSource::Names], vec!["bpf".to_owned()]);
        assert_eq!(parse(" eBPF, names,,bpf\r\n"), expected);
    }
}
