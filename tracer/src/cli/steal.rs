//! `tracer steal`.

use std::cmp::Reverse;
use std::process::ExitCode;

use anyhow::Result;

use super::support::answers::{Question, and_more, clipped, indented, moment, observe, paragraph};
use super::support::table::Column::{Left, Right};
use super::support::table::{Table, or_dash};
use crate::analysis::kvm::{Nanos, percent};
use crate::analysis::steal::{Report, Steal, Taker, VcpuReport};

/// Show where each vCPU's time went, and who took it
///
/// Steal is the time that a vCPU was runnable but had to wait for a host CPU. This needs only a
/// host's file, as from `tracer record --kvm`. With its guests' files it also names tasks in them.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer record --kvm sleep 5 && tracer steal
  tracer steal trace.dat --vm web --from 5012.2 --to 5012.4")]
pub(super) struct Args {
    #[command(flatten)]
    question: Question,
    /// How many vCPUs to go into, and how many tasks to name for each
    #[arg(long, value_name = "N", default_value_t = 5, conflicts_with = "json")]
    top: usize,
}

pub(super) fn run(Args { question, top }: Args) -> Result<ExitCode> {
    let files = question.open()?;
    let scope = question.scope(&files)?;
    let mut steal = Steal::default();
    let model = observe(&scope, &mut steal);
    let report = steal.report(&model)?;
    question.answer(model, (&report, &report.basis), || text(&report, top))
}

fn text(report: &Report, top: usize) -> String {
    let mut robbed: Vec<_> = report.vcpus.iter().filter(|vcpu| vcpu.waits > 0).collect();
    robbed.sort_by_key(|vcpu| Reverse(vcpu.steal_ns));
    let mut out = overview(&report.vcpus).to_string();
    out.extend(robbed.iter().take(top).map(|vcpu| details(vcpu, top)));
    out + &and_more(robbed.len(), top, "vCPUs")
}

fn overview(vcpus: &[VcpuReport]) -> Table {
    type Part = (&'static str, fn(&VcpuReport) -> Option<Nanos>);
    let mut parts: Vec<Part> = if vcpus.iter().all(|vcpu| vcpu.guest_ns.is_some()) {
        vec![("GUEST", |vcpu| vcpu.guest_ns), ("EXITS", |vcpu| vcpu.exits_ns)]
    } else {
        vec![("RUNNING", |vcpu| Some(vcpu.running_ns))]
    };
    parts.push(("ASLEEP", |vcpu| Some(vcpu.asleep_ns)));
    if vcpus.iter().any(|vcpu| vcpu.unknown_ns > Nanos::ZERO) {
        parts.push(("UNKNOWN", |vcpu| Some(vcpu.unknown_ns)));
    }
    parts.push(("STEAL", |vcpu| Some(vcpu.steal_ns)));

    let shares = parts.iter().map(|part| Right(part.0));
    let waits = ["STOLEN", "WAITS", "WORST", "AT"].map(Right);
    let mut table = Table::new([Left("VCPU")].into_iter().chain(shares).chain(waits));
    for vcpu in vcpus {
        let share = |part: &Part| or_dash(part.1(vcpu).map(|ns| percent(ns.0, vcpu.total_ns.0)));
        let waits = [
            vcpu.steal_ns.to_string(),
            vcpu.waits.to_string(),
            or_dash(vcpu.worst_ns),
            or_dash(vcpu.worst_at_ns.map(moment)),
        ];
        table.row(
            [clipped(&vcpu.label, 28)].into_iter().chain(parts.iter().map(share)).chain(waits),
        );
    }
    table
}

fn details(vcpu: &VcpuReport, top: usize) -> String {
    let woken = vcpu.woken_ns.map(|woken| format!(", {woken} after being woken"));
    let thread = vcpu.vm.as_ref().map(|_| format!(" (thread {})", vcpu.tid));
    let summary = format!(
        "{}{} waited {} after being preempted{}",
        vcpu.label,
        thread.unwrap_or_default(),
        vcpu.preempted_ns,
        woken.unwrap_or_default()
    );

    let name = |by: &Taker| format!("{}-{}", by.task.comm, by.task.tid);
    let mut rows: Vec<_> = vcpu.by.iter().map(|by| (by.ns, name(by), role(by))).collect();
    rows.push((vcpu.throttled_ns, "(throttled)".into(), "its cgroup's CPU limit".into()));
    rows.push((vcpu.unattributed_ns, "(unknown)".into(), String::new()));
    rows.retain(|row| row.0 > Nanos::ZERO);
    rows.sort_by_key(|row| Reverse(row.0));
    let mut table = Table::new([Left("TAKEN BY"), Right("TIME"), Right("SHARE"), Left("ROLE")]);
    for (ns, name, role) in rows.iter().take(top) {
        table.row([name, &ns.to_string(), &percent(ns.0, vcpu.steal_ns.0), &clipped(role, 56)]);
    }

    let mut out = format!("\n{}", paragraph("", &summary));
    out += &indented(&(table.to_string() + &and_more(rows.len(), top, "tasks")));
    let suffered = vcpu.suffered.iter().flatten().take(top);
    let suffered: Vec<_> = suffered.map(|share| format!("{} ({})", share.task, share.ns)).collect();
    if !suffered.is_empty() {
        out += &paragraph("  Suffered by: ", &suffered.join(", "));
    }
    out
}

fn role(by: &Taker) -> String {
    let role = by.task.role_text().unwrap_or_default();
    match by.inside.first() {
        Some(most) => format!("{role}, running {} ({})", most.task, percent(most.ns.0, by.ns.0)),
        None => role,
    }
}
