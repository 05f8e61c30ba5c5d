//! `tracer steal`.

use std::cmp::Reverse;
use std::process::ExitCode;

use anyhow::Result;

use super::answers::{ScopeFlags, and_more, moment, observe};
use crate::analysis::causes::in_words;
use crate::analysis::steal::{Steal, StealReport, VcpuReport};
use crate::base::time::{Nanos, percent};
use crate::cli::support::prose::{indented, paragraph, shortened};
use crate::cli::support::table::Column::{Left, Right};
use crate::cli::support::table::{Table, or_dash};

/// Show where each vCPU's time went, and who took it
///
/// Steal is the time that a vCPU was runnable but had to wait for a host CPU. This needs only a
/// host's file, as from `tracer record --kvm`. With its guests' files it also names tasks in them.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer record --kvm sleep 5 && tracer steal
  tracer steal trace.dat --vm web --from 5012.2 --to 5012.4")]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    flags: ScopeFlags,
    /// How many vCPUs to go into, and how many programs, cgroups and threads to name for each
    #[arg(long, value_name = "N", default_value_t = 5, conflicts_with = "json")]
    top: usize,
}

pub(super) fn run(Args { flags, top }: Args) -> Result<ExitCode> {
    let files = flags.open()?;
    let scope = flags.scope(&files)?;
    let mut steal = Steal::new(&scope);
    let model = observe(&scope, &mut steal);
    let report = steal.report(&model)?;
    flags.answer(model, (&report, &report.quality), || text(&report, top))
}

fn text(report: &StealReport, top: usize) -> String {
    let mut robbed: Vec<_> = report.vcpus.iter().filter(|vcpu| vcpu.waits > 0).collect();
    robbed.sort_by_key(|vcpu| Reverse(vcpu.steal_ns));
    let mut out = overview(&report.vcpus).to_string();
    out.extend(robbed.iter().take(top).map(|vcpu| details(vcpu, top)));
    out + &and_more(robbed.len(), top, "vCPUs")
}

fn overview(vcpus: &[VcpuReport]) -> Table {
    type ShareColumn = (&'static str, fn(&VcpuReport) -> Option<Nanos>);
    let mut parts: Vec<ShareColumn> = if vcpus.iter().all(|vcpu| vcpu.guest_ns.is_some()) {
        vec![("GUEST", |vcpu| vcpu.guest_ns), ("EXITS", |vcpu| vcpu.exits_ns)]
    } else {
        vec![("RUNNING", |vcpu| Some(vcpu.running_ns))]
    };
    parts.push(("ASLEEP", |vcpu| Some(vcpu.asleep_ns)));
    if vcpus.iter().any(|vcpu| vcpu.paused_ns > Nanos::ZERO) {
        parts.push(("PAUSED", |vcpu| Some(vcpu.paused_ns)));
    }
    if vcpus.iter().any(|vcpu| vcpu.unknown_ns > Nanos::ZERO) {
        parts.push(("UNKNOWN", |vcpu| Some(vcpu.unknown_ns)));
    }
    parts.push(("STEAL", |vcpu| Some(vcpu.steal_ns)));

    let shares = parts.iter().map(|part| Right(part.0));
    let waits = ["STOLEN", "WAITS", "WORST", "AT"].map(Right);
    let mut table = Table::new([Left("VCPU")].into_iter().chain(shares).chain(waits));
    for vcpu in vcpus {
        let share =
            |part: &ShareColumn| or_dash(part.1(vcpu).map(|ns| percent(ns.0, vcpu.total_ns.0)));
        let waits = [
            vcpu.steal_ns.to_string(),
            vcpu.waits.to_string(),
            or_dash(vcpu.worst_ns),
            or_dash(vcpu.worst_at_ns.map(moment)),
        ];
        table.row(
            [shortened(&vcpu.label, 24)].into_iter().chain(parts.iter().map(share)).chain(waits),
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

    let mut out = format!("\n{}", paragraph("", summary));
    let tables = if vcpu.by_program.len() == vcpu.by.len() {
        vec![Some(takers(vcpu, threads(vcpu), top)), cgroups(vcpu, top)]
    } else {
        let threads = shares(vcpu, ["THREAD", "threads"], threads(vcpu), top);
        vec![Some(takers(vcpu, programs(vcpu), top)), cgroups(vcpu, top), Some(threads)]
    };
    out += &tables.iter().flatten().map(indented).collect::<Vec<_>>().join("\n");
    if !vcpu.causes.is_empty() {
        out += &paragraph(
            "  All that it lost: ",
            in_words(&vcpu.causes[..top.clamp(1, vcpu.causes.len())]),
        );
    }
    let suffered = vcpu.suffered.iter().flatten().take(top);
    let suffered: Vec<_> = suffered.map(|share| format!("{} ({})", share.task, share.ns)).collect();
    if !suffered.is_empty() {
        out += &paragraph("  Suffered by: ", suffered.join(", "));
    }
    out
}

/// A time, a name and a role.
type Row = (Nanos, String, String);

/// A table of the largest of `rows`.
fn shares(vcpu: &VcpuReport, [heading, what]: [&str; 2], mut rows: Vec<Row>, top: usize) -> String {
    rows.retain(|row| row.0 > Nanos::ZERO);
    rows.sort_by_key(|row| Reverse(row.0));
    let has_roles = rows.iter().any(|row| !row.2.is_empty());
    let role = has_roles.then_some(Left("ROLE"));
    let mut table =
        Table::new([Left(heading), Right("TIME"), Right("SHARE")].into_iter().chain(role));
    for (ns, name, role) in rows.iter().take(top) {
        let name = shortened(name, if has_roles { 24 } else { 78 });
        table.row([name, ns.to_string(), percent(ns.0, vcpu.steal_ns.0), shortened(role, 56)]);
    }
    table.to_string() + &and_more(rows.len(), top, what)
}

/// All of the steal: what `tasks` took, and the rest.
fn takers(vcpu: &VcpuReport, mut tasks: Vec<Row>, top: usize) -> String {
    tasks.extend(
        vcpu.limits.iter().map(|one| (one.ns, "(throttled)".into(), one.limit.to_string())),
    );
    tasks.push((vcpu.unattributed_ns, "(unknown)".into(), String::new()));
    shares(vcpu, ["TAKEN BY", "takers"], tasks, top)
}

fn programs(vcpu: &VcpuReport) -> Vec<Row> {
    let rows = vcpu.by_program.iter().map(|by| {
        let threads = if by.threads > 1 { format!(" ×{}", by.threads) } else { String::new() };
        let inside = by.inside.first().map(|most| (most.comm.clone(), most.ns));
        (by.ns, format!("{}{threads}", by.program), role(by.role_text.clone(), inside, by.ns))
    });
    rows.collect()
}

/// Nothing if the takers are all in the topmost cgroup, or in unknown ones.
fn cgroups(vcpu: &VcpuReport, top: usize) -> Option<String> {
    let all = vcpu.by_cgroup.as_ref()?;
    all.iter().find(|by| by.cgroup.as_ref().is_some_and(|path| path != "/"))?;
    let rows = all
        .iter()
        .map(|by| (by.ns, by.cgroup.clone().unwrap_or_else(|| "(unknown)".into()), String::new()));
    Some(shares(vcpu, ["CGROUP", "cgroups"], rows.collect(), top))
}

fn threads(vcpu: &VcpuReport) -> Vec<Row> {
    let rows = vcpu.by.iter().map(|by| {
        let inside = by.inside.first().map(|most| (most.task.to_string(), most.ns));
        (by.ns, by.task.to_string(), role(by.task.about(), inside, by.ns))
    });
    rows.collect()
}

/// `inside` is what ran most in a guest during `whole`.
fn role(role: Option<String>, inside: Option<(String, Nanos)>, whole: Nanos) -> String {
    let role = role.unwrap_or_default();
    match inside {
        Some((name, ns)) => format!("{role}, running {name} ({})", percent(ns.0, whole.0)),
        None => role,
    }
}
