//! `tracer show`.

use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Arg, ArgAction, Command};

use super::buffers::existing;
use super::ordered::{Ordered, Spec};
use crate::kernel::tracefs::Tracefs;
use crate::plan;
use crate::report::escape_for_terminal;

/// Each flag that shows a setting, with its file.
const SETTINGS: [(&str, &str); 13] = [
    ("tracing_on", "tracing_on"),
    ("current_tracer", "current_tracer"),
    ("buffer_size", "buffer_size_kb"),
    ("buffer_total_size", "buffer_total_size_kb"),
    ("buffer_subbuf_size", "buffer_subbuf_size_kb"),
    ("buffer_percent", "buffer_percent"),
    ("ftrace_filter", "set_ftrace_filter"),
    ("ftrace_notrace", "set_ftrace_notrace"),
    ("ftrace_pid", "set_ftrace_pid"),
    ("graph_function", "set_graph_function"),
    ("graph_notrace", "set_graph_notrace"),
    ("cpumask", "tracing_cpumask"),
    ("max_latency", "tracing_max_latency"),
];

/// Print the kernel's own text view of a buffer, or one of its settings
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tracer show -B mine\n  tracer show --tracing_on")]
pub(in crate::cli) struct Args {
    /// Take the events out as they come, from trace_pipe
    #[arg(short, group = "file")]
    pipe: bool,
    /// Show the snapshot buffer
    #[arg(short, group = "file")]
    snapshot: bool,
    /// Show only this CPU
    #[arg(short, value_name = "CPU", conflicts_with_all = ["hist", "trigger"])]
    cpu: Option<u32>,
    /// Show this instance
    #[arg(short = 'B', value_name = "NAME")]
    instance: Option<String>,
    /// Print the file's path first
    #[arg(short = 'f')]
    with_path: bool,
    /// Show this event's histogram
    #[arg(long, value_name = "EVENT", group = "file")]
    hist: Option<String>,
    /// Show this event's triggers
    #[arg(long, value_name = "EVENT", group = "file")]
    trigger: Option<String>,
    #[command(flatten)]
    settings: Ordered<Settings>,
}

struct Settings;

impl Spec for Settings {
    fn add(command: Command) -> Command {
        command.args(SETTINGS.map(|(flag, file)| {
            Arg::new(flag)
                .long(flag)
                .action(ArgAction::SetTrue)
                .group("file")
                .help(format!("Show {file}"))
        }))
    }
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let tracefs = Tracefs::find()?;
    let instance = existing(&tracefs, args.instance.as_deref().unwrap_or_default())?;
    let setting = SETTINGS.iter().find(|(flag, _)| args.settings.matches.get_flag(flag));
    let hist = args.hist.as_ref().map(|event| (event, "hist"));
    let of_event = hist.or(args.trigger.as_ref().map(|event| (event, "trigger")));
    let directory = args.cpu.map(|cpu| format!("per_cpu/cpu{cpu}/")).unwrap_or_default();
    let files = match (of_event, setting) {
        (Some((pattern, file)), _) => {
            let known = tracefs.events()?;
            plan::select_some(pattern, &known)?.iter().map(|event| event.file(file)).collect()
        }
        (_, Some((_, file))) => vec![directory + file],
        _ if args.pipe => vec![directory + "trace_pipe"],
        _ if args.snapshot => vec![directory + "snapshot"],
        _ => vec![directory + "trace"],
    };
    let mut out = io::stdout().lock();
    let is_terminal = out.is_terminal();
    for file in files {
        let path = instance.path(&file);
        let text =
            instance.open(&file).with_context(|| format!("cannot read {}", path.display()))?;
        if args.with_path {
            writeln!(out, "{}", path.display())?;
        }
        let mut text = BufReader::with_capacity(64 << 10, text);
        while let mut piece @ [_, ..] = text.fill_buf()? {
            let (length, mut escaped) = (piece.len(), Vec::new());
            if is_terminal {
                escaped.extend_from_slice(piece);
                escape_for_terminal(&mut escaped, 0);
                piece = &escaped;
            }
            out.write_all(piece)?;
            out.flush()?;
            text.consume(length);
        }
        if of_event.is_some() {
            writeln!(out)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
