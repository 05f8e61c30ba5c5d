//! `tracer exits`.

use std::process::ExitCode;

use anyhow::Result;

use super::answers::{ScopeFlags, and_more, observe};
use crate::analysis::causes::in_words;
use crate::analysis::exits::{ExitCosts, ReasonReport, VmReport};
use crate::analysis::profile::{Profile, VmProfile};
use crate::base::time::{Nanos, percent};
use crate::cli::support::prose::{clipped, indented, paragraph};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::{Table, or_dash};
use crate::model::stats::grouped;

/// Show why guests exit, what that costs, and what they were doing
///
/// An exit lasts from a kvm_exit to the next kvm_entry. Its time on a host CPU is what it costs;
/// time asleep or preempted is shown apart, and so are halts, which are idleness.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer exits trace.dat
  tracer exits trace.dat --vm web --top 30
  tracer exits why.dat --profile")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    flags: ScopeFlags,
    /// How many of the costliest programs and places in each guest to name
    #[arg(long, value_name = "N", default_value_t = 10, conflicts_with = "json")]
    top: usize,
    /// Show where each guest spends its time, as the host's interrupts sample it
    #[arg(long)]
    profile: bool,
}

pub(super) fn run(Args { flags, top, profile }: Args) -> Result<ExitCode> {
    let files = flags.open()?;
    let scope = flags.scope(&files)?;
    if profile {
        let mut profile = Profile::default();
        let model = observe(&scope, &mut profile);
        let report = profile.report(&model)?;
        let text =
            || report.vms.iter().map(|vm| hot_places(vm, top)).collect::<Vec<_>>().join("\n");
        return flags.answer(model, (&report, &report.quality), text);
    }
    let mut exits = ExitCosts::new(&scope);
    let model = observe(&scope, &mut exits);
    let report = exits.report(&model)?;
    let text = || report.vms.iter().map(|vm| text(vm, top)).collect::<Vec<_>>().join("\n");
    flags.answer(model, (&report, &report.quality), text)
}

fn text(vm: &VmReport, top: usize) -> String {
    let count = |rows: &[ReasonReport]| rows.iter().map(|row| row.count).sum::<u64>();
    let name = vm.vm.as_deref().unwrap_or("vCPUs of unnamed VMs");
    let summary = format!("{name}: {} exits and {} halts", count(&vm.exits), count(&vm.halts));
    let mut blocks = Vec::new();
    if !vm.exits.is_empty() {
        blocks.push(indented(&reasons(&vm.exits)));
    }
    if !vm.halts.is_empty() {
        blocks.push(indented(&halts(&vm.halts)));
    }
    let explained = vm.exits.iter().chain(&vm.halts).filter(|row| !row.causes.is_empty());
    let causes = explained.map(|row| {
        paragraph("  ", format!("Time in {} went to: {}", row.reason, in_words(&row.causes)))
    });
    blocks.extend(Some(causes.take(top).collect::<String>()).filter(|lines| !lines.is_empty()));
    if !vm.exits.is_empty() && top > 0 {
        blocks.extend(programs(&vm.exits, top).map(|programs| indented(&programs)));
        blocks.push(indented(&sites(&vm.exits, top)));
    }
    let paused: Nanos = vm.exits.iter().chain(&vm.halts).filter_map(|row| row.paused_ns).sum();
    let paused = if paused > Nanos::ZERO {
        format!(", and {paused} of its vCPUs' time paused")
    } else {
        String::new()
    };
    paragraph("", summary + &paused) + &blocks.join("\n")
}

fn hot_places(vm: &VmProfile, top: usize) -> String {
    let name = vm.vm.as_deref().unwrap_or("vCPUs of unnamed VMs");
    let mut table = Table::new([
        Right("SAMPLES"),
        Right("SHARE"),
        Left("PROGRAM"),
        Left("IN"),
        Left("FUNCTION"),
    ]);
    for place in vm.profile.iter().take(top) {
        table.row([
            place.samples.to_string(),
            percent(place.samples, vm.samples),
            or_dash(place.comm.as_ref()),
            if place.kernel { "kernel" } else { "user" }.into(),
            clipped(&or_dash(place.function.as_ref().or(place.address.as_ref())), 50),
        ]);
    }
    let table = if vm.samples > 0 {
        table.to_string() + &and_more(vm.profile.len(), top, "places")
    } else {
        String::new()
    };
    paragraph("", format!("{name}: {} samples", vm.samples)) + &indented(&table)
}

fn reasons(rows: &[ReasonReport]) -> Table {
    let figures = ["COUNT", "ON CPU", "MEDIAN", "P99", "MAX", "OFF CPU"].map(Right);
    let mut table = Table::new([Left("REASON")].into_iter().chain(figures));
    for row in rows {
        let times = [Some(row.on_cpu_ns), row.median_ns, row.p99_ns, row.max_ns, row.off_cpu_ns];
        let start = [clipped(&row.reason, 28), row.count.to_string()];
        table.row(start.into_iter().chain(times.map(or_dash)));
    }
    table
}

fn halts(rows: &[ReasonReport]) -> Table {
    let figures = ["COUNT", "POLLING", "HANDLING", "ASLEEP", "WAITING"].map(Right);
    let mut table = Table::new([Left("HALT")].into_iter().chain(figures));
    for row in rows {
        let handling = row.off_cpu_ns.map(|_| row.on_cpu_ns - row.polling_ns.unwrap_or_default());
        let times = [row.polling_ns, handling, row.asleep_ns.or(row.off_cpu_ns), row.waiting_ns];
        let start = [clipped(&row.reason, 28), row.count.to_string()];
        table.row(start.into_iter().chain(times.map(or_dash)));
    }
    table
}

/// Sums the exits by task name, since many short-lived tasks would not stand out one by one.
fn programs(rows: &[ReasonReport], top: usize) -> Option<String> {
    let all = rows.iter().flat_map(|row| row.programs.iter().flatten().map(move |one| (row, one)));
    let all = grouped(all, |(_, one)| &one.what.comm, |(_, one)| one.on_cpu_ns);
    let mut table = Table::new([Left("PROGRAM"), Right("COUNT"), Right("ON CPU"), Left("MOSTLY")]);
    for (time, own) in all.iter().take(top) {
        let count: u64 = own.iter().map(|(_, one)| one.count).sum();
        let (row, one) = own.iter().max_by_key(|(_, one)| one.on_cpu_ns)?;
        table.row([
            &one.what.comm,
            &count.to_string(),
            &time.to_string(),
            &clipped(&row.reason, 28),
        ]);
    }
    (!all.is_empty()).then(|| table.to_string() + &and_more(all.len(), top, "programs"))
}

fn sites(rows: &[ReasonReport], top: usize) -> String {
    let all = rows.iter().flat_map(|row| row.sites.iter().map(move |site| (&row.reason, site)));
    let mut all: Vec<_> = all.collect();
    all.sort_by_key(|(_, site)| std::cmp::Reverse(site.on_cpu_ns));
    let columns = [
        Left("REASON"),
        Right("COUNT"),
        Right("ON CPU"),
        Left("TASK"),
        Left("FUNCTION"),
        Left("ABOUT"),
    ];
    let mut table = Table::new(columns);
    for (reason, counted) in all.iter().take(top) {
        let site = &counted.what;
        table.row([
            clipped(reason, 16),
            counted.count.to_string(),
            counted.on_cpu_ns.to_string(),
            or_dash(site.comm.as_ref().zip(site.pid).map(|(comm, pid)| format!("{comm}-{pid}"))),
            clipped(&or_dash(site.function.as_ref().or(site.address.as_ref())), 22),
            site.subject.clone().unwrap_or_default(),
        ]);
    }
    // What is cut from a long line is the name of an MSR, after its number.
    let lines: String = table.to_string().lines().map(|line| clipped(line, 98) + "\n").collect();
    lines + &and_more(all.len(), top, "places")
}
