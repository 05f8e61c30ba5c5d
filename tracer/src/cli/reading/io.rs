//! `tracer io`.

use std::cmp::Reverse;
use std::process::ExitCode;

use anyhow::Result;
use indicatif::HumanBytes;

use super::answers::{ScopeFlags, and_more, moment, observe};
use crate::analysis::TaskChoice;
use crate::analysis::io::{DeviceRow, Io, IoReport, Link, RequestStory};
use crate::base::time::percent;
use crate::cli::support::prose::{indented, paragraph, shortened};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::{Table, or_dash};
use crate::model::io::Operation;

/// A step with a smaller share of its device's time, in percent, is not listed.
const SMALLEST_SHARE: u64 = 1;

/// Show how long disks and networks took, step by step
///
/// It reads what `tracer why` or `tracer record --io` has recorded.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer io why.dat
  tracer io trace.dat --vm db1 --task postgres --worst 10")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    flags: ScopeFlags,
    /// Only the requests of this task, by its name or pid in the guest, or as NAME-PID. May be repeated
    #[arg(long, value_name = "NAME|PID")]
    task: Vec<TaskChoice>,
    /// How many of the worst requests to explain, up to 1000
    #[arg(long, value_name = "N", default_value_t = 3,
          value_parser = clap::value_parser!(u16).range(..=1000))]
    worst: u16,
    /// How many devices to list
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "json")]
    top: usize,
}

pub(super) fn run(Args { flags, task, worst, top }: Args) -> Result<ExitCode> {
    let files = flags.open()?;
    let scope = flags.scope(&files)?;
    let mut io = Io::new(&scope, task, worst.into());
    let model = observe(&scope, &mut io);
    let report = io.report(&model)?;
    flags.answer(model, (&report, &report.quality), || text(&report, top))
}

fn text(report: &IoReport, top: usize) -> String {
    let shown = &report.devices[..top.min(report.devices.len())];
    let mut out = if report.devices.is_empty() {
        "No request or packet was finished in this time.\n".into()
    } else {
        let figures = ["COUNT", "MEDIAN", "P99", "MAX"].map(Right);
        let mut table =
            Table::new([Left("VM"), Left("DEVICE"), Left("ON HOST")].into_iter().chain(figures));
        for row in shown {
            let host_device = or_dash(row.host_device.as_ref().map(|name| shortened(name, 24)));
            let start = [shortened(&row.vm, 20), label(row), host_device, row.count.to_string()];
            table
                .row(start.into_iter().chain([row.median_ns, row.p99_ns, row.max_ns].map(or_dash)));
        }
        format!("{table}{}\n", and_more(report.devices.len(), top, "devices"))
    };
    out.extend(shown.iter().map(division));
    out.extend(report.worst.iter().map(story));
    if report.worst.iter().any(RequestStory::has_guesses) {
        out += "\n~ Statistical: this went on meanwhile, and may have been for another request.\n";
    }
    out
}

fn label(row: &DeviceRow) -> String {
    let device = shortened(&row.device, 20);
    row.direction.map_or(device.clone(), |direction| format!("{device} {}", verb(direction)))
}

fn verb(operation: Operation) -> &'static str {
    match operation {
        Operation::Read => "read",
        Operation::Write => "write",
        Operation::Flush => "flush",
        Operation::Discard => "discard",
        Operation::Other => "request",
        Operation::Send => "send",
        Operation::Receive => "receive",
    }
}

/// How a device's time divides, and what else there is to say of it.
fn division(row: &DeviceRow) -> String {
    let mut parts: Vec<_> =
        row.parts.iter().filter(|part| part.ns.0 >= row.ns.0 / 100 * SMALLEST_SHARE).collect();
    parts.sort_by_key(|part| Reverse(part.ns));
    let shares =
        parts.iter().map(|part| format!("{} {}", part.step.words(), percent(part.ns.0, row.ns.0)));
    let drops = row.dropped.iter().map(|drops| {
        format!("{} ({})", drops.count, drops.reason.as_deref().unwrap_or("no reason given"))
    });
    let (shares, drops) =
        (shares.collect::<Vec<_>>().join(", "), drops.collect::<Vec<_>>().join(", "));
    let sentences = [
        (!shares.is_empty()).then(|| format!("{shares}.")),
        (row.statistical > 0)
            .then(|| format!("{} had statistical steps.", percent(row.statistical, row.count))),
        row.outside.as_ref().map(|outside| format!("Not followed: {outside}.")),
        (!drops.is_empty()).then(|| format!("Packets that the tap dropped: {drops}.")),
    ];
    let sentences: Vec<_> = sentences.into_iter().flatten().collect();
    paragraph("", format!("{} {}: {}", row.vm, label(row), sentences.join(" ")))
}

fn story(request: &RequestStory) -> String {
    let RequestStory { vm, device, ns, .. } = request;
    let size = request.bytes.map(|bytes| format!(" of {}", HumanBytes(bytes))).unwrap_or_default();
    let task = request.task.as_ref().map(|task| format!(" by {task}")).unwrap_or_default();
    let summary = format!(
        "{vm} {device} {}{size}{task}: {ns}{}, at {}",
        verb(request.operation.unwrap_or(Operation::Other)),
        if request.finished { "" } else { " and not finished" },
        moment(request.start_ns)
    );
    let mut table = Table::new([Right("TIME"), Left("WHERE"), Left("STEP")]);
    for step in &request.steps {
        let mark = if step.link == Link::Statistical { "~ " } else { "" };
        table.row([&format!("{mark}{}", step.ns), step.side, &shortened(&step.text, 78)]);
        for delay in
            step.delays.iter().filter(|delay| !step.names_delays && delay.ns.0 >= ns.0 / 20)
        {
            let culprit =
                delay.culprit.in_short().map(|name| format!(": {name}")).unwrap_or_default();
            let text = format!("  for {}, {}{culprit}", delay.ns, delay.cause.words());
            table.row(["", "", &shortened(&text, 78)]);
        }
    }
    format!("\n{}{}", paragraph("", summary), indented(&table))
}
