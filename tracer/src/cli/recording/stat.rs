//! `tracer stat`. Its headings are trace-cmd's, which scripts look for.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::buffers::Buffers;
use crate::base::text::printable;
use crate::kernel::tracefs::{Control, Instance, Tracefs};
use crate::plan::EventName;

/// Show how tracing is set up, leaving out what is at its default
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tracer stat -B mine -t")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    buffers: Buffers,
    /// Show all trace options too
    #[arg(short)]
    options: bool,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let tracefs = Tracefs::find()?;
    let known = tracefs.events()?;
    for (index, instance) in args.buffers.find(&tracefs)?.into_iter().enumerate() {
        let mut page = StatText(Vec::from_iter((index > 0).then(|| "-".repeat(15))));
        page.describe(&instance, &known, args.options)?;
        page.0.push(String::new());
        if instance.is_top() {
            page.section("Instances", " ", tracefs.instances()?.iter().map(Instance::name));
        }
        let text: String = page
            .0
            .iter()
            .map(|line| printable(&line.replace('\t', " ")).into_owned() + "\n")
            .collect();
        std::io::stdout().write_all(text.as_bytes())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The lines about one buffer.
struct StatText(Vec<String>);

impl StatText {
    fn line(&mut self, text: String) {
        self.0.extend([String::new(), text]);
    }

    /// Nothing, if there are no `items`.
    fn section(
        &mut self,
        heading: &str,
        indent: &str,
        items: impl IntoIterator<Item = impl AsRef<str>>,
    ) {
        let mut items = items.into_iter().peekable();
        if items.peek().is_some() {
            self.line(format!("{heading}:"));
            self.0.extend(items.map(|item| format!("{indent}{}", item.as_ref())));
        }
    }

    fn describe(
        &mut self,
        instance: &Instance,
        known: &[EventName],
        with_options: bool,
    ) -> Result<()> {
        if !instance.is_top() {
            self.0.push(format!("Instance: {}", instance.name()));
        }
        if let Some(tracer) = instance.unless_default(&Control::TRACER)? {
            self.line(format!("Tracer: {tracer}"));
        }
        self.section("Events", " ", events(&instance.enabled_events()?, known));
        let quoted = |(event, text): (&EventName, String)| format!("{event} \"{text}\"");
        self.section("Filters", "  ", instance.filters(known).into_iter().map(quoted));
        self.section("Triggers", "  ", instance.triggers(known).into_iter().map(quoted));
        for (heading, file) in [
            ("Function Graph Filter", &Control::GRAPH_FUNCTIONS),
            ("Function Graph No Trace", &Control::SKIPPED_GRAPH_FUNCTIONS),
            ("Function Filter", &Control::FUNCTIONS),
            ("Function No Trace", &Control::SKIPPED_FUNCTIONS),
        ] {
            self.section(heading, "   ", instance.lines(file));
        }
        // A buffer that has never been used has no size yet.
        if !instance.read(&Control::SIZE_KB)?.contains("expanded") {
            self.section(
                "Buffer size in kilobytes (per cpu)",
                "   ",
                instance.lines(&Control::SIZE_KB),
            );
            self.section(
                "Buffer total size in kilobytes",
                "   ",
                instance.lines(&Control::TOTAL_SIZE_KB),
            );
        }
        for (label, file) in [
            ("Clock", &Control::CLOCK),
            ("CPU mask", &Control::CPU_MASK),
            ("Max Latency", &Control::MAX_LATENCY),
        ] {
            if let Some(value) = instance.unless_default(file)? {
                self.line(format!("{label}: {value}"));
            }
        }
        for (heading, file) in [
            ("Kprobe events", &Control::KPROBES),
            ("Uprobe events", &Control::UPROBES),
            ("Synthetic events", &Control::SYNTHETIC_EVENTS),
        ] {
            self.section(heading, "   ", instance.lines(file));
        }
        for (heading, file) in [
            ("Filtered event PIDs", &Control::EVENT_PIDS),
            ("Filtered function tracer PIDs", &Control::FUNCTION_PIDS),
            ("Hidden event PIDs", &Control::HIDDEN_EVENT_PIDS),
        ] {
            self.section(heading, "", instance.unless_default(file)?.unwrap_or_default().lines());
        }
        if with_options {
            self.section("Options", "   ", instance.options());
        }
        self.line(format!("Tracing is {}", if instance.is_on()? { "enabled" } else { "disabled" }));
        self.section("Last error", "", instance.lines(&Control::ERROR_LOG));
        Ok(())
    }
}

/// Whole systems, then the single events of the others.
fn events(enabled: &[EventName], known: &[EventName]) -> Vec<String> {
    let enabled: BTreeSet<_> = enabled.iter().collect();
    let partial: BTreeSet<_> =
        known.iter().filter(|event| !enabled.contains(event)).map(|event| &event.system).collect();
    if enabled.is_empty() || partial.is_empty() {
        return vec![format!("All {}", if enabled.is_empty() { "disabled" } else { "enabled" })];
    }
    let (mut systems, mut singles) =
        (vec!["Individual systems:".into()], vec!["Individual events:".into()]);
    let enabled = Vec::from_iter(enabled);
    for events in enabled.chunk_by(|a, b| a.system == b.system) {
        let system = &events[0].system;
        if partial.contains(system) {
            singles.push(format!("   {system}"));
            singles.extend(events.iter().map(|name| format!("       {}", name.event)));
        } else {
            systems.push(format!("  {system}"));
        }
    }
    [systems, singles].into_iter().filter(|lines| lines.len() > 1).flatten().collect()
}
