//! `tracer stat`. Its headings are trace-cmd's, which scripts look for.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::buffers::Buffers;
use crate::base::text::printable;
use crate::kernel::tracefs::{Instance, Tracefs, cpu_mask};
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
        let mut page = Page(Vec::from_iter((index > 0).then(|| "-".repeat(15))));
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
struct Page(Vec<String>);

impl Page {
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
        let unless =
            |file, default: &str| instance.setting(file).ok().filter(|value| value != default);
        if !instance.is_top() {
            self.0.push(format!("Instance: {}", instance.name()));
        }
        if let Some(tracer) = unless("current_tracer", "nop") {
            self.line(format!("Tracer: {tracer}"));
        }
        self.section("Events", " ", events(&instance.enabled_events()?, known));
        let quoted = |(event, text): (&EventName, String)| format!("{event} \"{text}\"");
        self.section("Filters", "  ", instance.filters(known).into_iter().map(quoted));
        self.section("Triggers", "  ", instance.triggers(known).into_iter().map(quoted));
        for (heading, file) in [
            ("Function Graph Filter", "set_graph_function"),
            ("Function Graph No Trace", "set_graph_notrace"),
            ("Function Filter", "set_ftrace_filter"),
            ("Function No Trace", "set_ftrace_notrace"),
        ] {
            self.section(heading, "   ", instance.lines(file));
        }
        // A buffer that has never been used has no size yet.
        if !instance.read("buffer_size_kb")?.contains("expanded") {
            self.section(
                "Buffer size in kilobytes (per cpu)",
                "   ",
                instance.lines("buffer_size_kb"),
            );
            self.section(
                "Buffer total size in kilobytes",
                "   ",
                instance.lines("buffer_total_size_kb"),
            );
        }
        let mask = unless("tracing_cpumask", &cpu_mask("-1", instance.cpus()?.len()));
        let latency = unless("tracing_max_latency", "0");
        for (label, value) in [
            ("Clock", unless("trace_clock", "local")),
            ("CPU mask", mask),
            ("Max Latency", latency),
        ] {
            value.into_iter().for_each(|value| self.line(format!("{label}: {value}")));
        }
        for (heading, file) in [
            ("Kprobe events", "kprobe_events"),
            ("Uprobe events", "uprobe_events"),
            ("Synthetic events", "synthetic_events"),
        ] {
            self.section(heading, "   ", instance.lines(file));
        }
        for (heading, file) in [
            ("Filtered event PIDs", "set_event_pid"),
            ("Filtered function tracer PIDs", "set_ftrace_pid"),
            ("Hidden event PIDs", "set_event_notrace_pid"),
        ] {
            self.section(heading, "", unless(file, "").iter().flat_map(|pids| pids.lines()));
        }
        if with_options {
            self.section("Options", "   ", instance.options());
        }
        self.line(format!("Tracing is {}", if instance.is_on()? { "enabled" } else { "disabled" }));
        self.section("Last error", "", instance.lines("error_log"));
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
