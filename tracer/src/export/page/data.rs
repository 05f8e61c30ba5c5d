//! What a page says beside its scenes. `page.js` and `charts.js` have the same types.

use std::cmp::Reverse;

use serde::Serialize;

use super::WORST_SHOWN;
use crate::analysis::engine::Cause;
use crate::analysis::io::IoReport;
use crate::analysis::latency::LatencyReport;
use crate::analysis::measures::Measures;
use crate::analysis::overview::Overview;
use crate::analysis::why::{Finding, TIME_CELLS, WhyReport, vm_name};
use crate::base::ids::VcpuIndex;
use crate::base::time::Nanos;
use crate::export::scene::Stretch;
use crate::model::HostModel;
use crate::model::notes::AnswerNote;
use crate::model::origin::Origin;
use crate::model::series::Grid;
use crate::model::state::StateKind;
use crate::model::stats::Histogram;

/// Of each of these, a page has the largest.
const MOST_FINDINGS: usize = 40;
const MOST_VCPUS: usize = 256;
const MOST_HEAT_ROWS: usize = 40;
const MOST_HISTOGRAMS: usize = 48;
/// How many stalls of a finding are drawn. Beyond the first few findings, only the longest is.
const STALLS_SHOWN: usize = 4;
const FIRST_FINDINGS: usize = 8;
/// Further notes, and further lines of the summary, are left out.
const MOST_LINES: usize = 20;

/// Its times count from the start of the recording.
#[derive(Serialize)]
pub(super) struct PageData {
    pub(super) title: String,
    /// Where and when it was recorded.
    origin: Vec<String>,
    length: Nanos,
    summary: Vec<String>,
    findings: Vec<FindingData>,
    /// These three are positions among the scenes.
    spans: Vec<usize>,
    wakeups: Vec<usize>,
    requests: Vec<usize>,
    heat: HeatMap,
    vcpus: Vec<VcpuData>,
    histograms: Vec<HistogramData>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct FindingData {
    headline: String,
    cause: Cause,
    evidence: Vec<String>,
    cure: String,
    scenes: Vec<usize>,
    lengths: HistogramData,
}

#[derive(Serialize)]
struct HeatMap {
    /// Where each cell ends.
    ends: Vec<Nanos>,
    rows: Vec<HeatRow>,
}

#[derive(Serialize)]
struct HeatRow {
    name: String,
    /// The positions of those that it is about.
    findings: Vec<usize>,
    cells: Vec<Nanos>,
}

#[derive(Serialize)]
struct VcpuData {
    name: String,
    states: Vec<(&'static str, Nanos)>,
}

#[derive(Serialize)]
struct HistogramData {
    title: String,
    /// Each power of two that has any, with its count.
    bins: Vec<(u32, u64)>,
    count: u64,
    median: Nanos,
    p99: Nanos,
    max: Nanos,
}

impl HistogramData {
    fn new(title: String, values: &Histogram) -> Self {
        let [median, p99, max] = [50, 99, 100].map(|at| values.percentile(at).unwrap_or_default());
        let (bins, count) = (values.by_power_of_two().into_iter().collect(), values.count());
        Self { title, bins, count, median, p99, max }
    }
}

/// Cuts a list short, and says so among the notes.
fn keep<T>(list: &mut Vec<T>, most: usize, what: &str, notes: &mut Vec<String>) {
    if list.len() > most {
        notes
            .push(format!("The page has {most} of {} {what}. --vm chooses fewer VMs.", list.len()));
        list.truncate(most);
    }
}

impl PageData {
    /// Also returns what its scenes are to show, the most important first.
    pub(super) fn new(
        overview: &Overview<'_>,
        measures: &Measures,
        why: &WhyReport,
        (latency, io): (Option<LatencyReport>, Option<IoReport>),
    ) -> (Self, Vec<Stretch>) {
        let (model, describer, quality) = (&overview.model, overview.describer(), &why.quality);
        // These may name the host's files, or another guest.
        let may_leave = |note: &&AnswerNote| {
            let is_private = matches!(
                note,
                AnswerNote::UnreadableOption { .. } | AnswerNote::HostEndedEarly { .. }
            );
            !(is_private && model.scope.is_redacted())
        };
        let mut notes: Vec<_> = quality
            .notes
            .iter()
            .filter(may_leave)
            .take(MOST_LINES)
            .map(ToString::to_string)
            .collect();
        notes.extend(
            model.damage.as_ref().map(|_| {
                "The files are damaged. This is from the events that could be read.".into()
            }),
        );
        let mut shown: Vec<_> = why.findings.iter().collect();
        keep(&mut shown, MOST_FINDINGS, "findings", &mut notes);

        let mut stretches = Vec::new();
        let mut add = |stretch| {
            stretches.push(stretch);
            stretches.len() - 1
        };
        let mut findings: Vec<_> = shown.iter().map(|one| FindingData::new(one, why)).collect();
        for rank in 0..STALLS_SHOWN {
            let those = shown.iter().zip(&mut findings).take(if rank == 0 {
                MOST_FINDINGS
            } else {
                FIRST_FINDINGS
            });
            for (finding, data) in those {
                let stall = finding.log.worst.get(rank);
                data.scenes
                    .extend(stall.map(|stall| add(Stretch::of_stall(&describer, finding, stall))));
            }
        }
        let spans =
            why.spans.iter().take(WORST_SHOWN).map(|span| add(Stretch::of_span(span))).collect();
        let wakeups = latency.iter().flat_map(|report| &report.worst);
        let wakeups = wakeups.map(|wakeup| add(Stretch::of_wakeup(model, wakeup))).collect();
        let requests = io.iter().flat_map(|report| &report.worst);
        let requests = requests.map(|request| add(Stretch::of_request(model, request))).collect();

        let (mut heat, mut vcpus) = (HeatMap::new(why, &shown), vcpus(model, measures));
        let mut histograms = histograms(overview, measures, why);
        keep(&mut heat.rows, MOST_HEAT_ROWS, "rows of the heat map", &mut notes);
        keep(&mut vcpus, MOST_VCPUS, "vCPUs", &mut notes);
        keep(&mut histograms, MOST_HISTOGRAMS, "histograms", &mut notes);
        let title = match (why.findings.first(), why.vms.as_slice()) {
            (Some(first), _) => {
                format!("{}: {}", vm_name(first.vm.as_ref()), first.cause.sentence())
            }
            (None, [only]) => format!("No finding for {}", vm_name(only.vm.as_ref())),
            (None, _) => "No finding".into(),
        };
        let data = Self {
            title,
            origin: origin(model),
            length: Nanos::between(quality.from_ns, quality.to_ns),
            summary: summary(why),
            findings,
            spans,
            wakeups,
            requests,
            heat,
            vcpus,
            histograms,
            notes,
        };
        (data, stretches)
    }
}

impl FindingData {
    fn new(finding: &Finding, why: &WhyReport) -> Self {
        Self {
            headline: finding.headline(why.vms.len() > 1),
            cause: finding.cause,
            evidence: finding.evidence.iter().take(MOST_LINES).cloned().collect(),
            cure: finding.cure.clone(),
            scenes: Vec::new(),
            lengths: HistogramData::new("Lengths of its stalls".into(), &finding.log.lengths),
        }
    }
}

impl HeatMap {
    fn new(why: &WhyReport, findings: &[&Finding]) -> Self {
        let (from, to) = (why.quality.from_ns, why.quality.to_ns);
        let grid = Grid::new(from, to, TIME_CELLS);
        let mut rows = Vec::new();
        for (vm, loss) in
            why.vms.iter().flat_map(|vm| vm.by_cause.iter().map(move |loss| (vm, loss)))
        {
            let is_its = |&at: &usize| findings[at].vm == vm.vm && findings[at].cause == loss.cause;
            let row = HeatRow {
                name: format!("{}: {}", vm_name(vm.vm.as_ref()), loss.cause.words()),
                findings: (0..findings.len()).filter(is_its).collect(),
                cells: loss.log.over_time.on(grid),
            };
            let first = row.findings.first().copied().unwrap_or(usize::MAX);
            rows.push(((first, Reverse(loss.time)), row));
        }
        rows.sort_by_key(|row| row.0);
        Self {
            ends: grid.cells().map(|(_, end)| Nanos::between(from, end)).collect(),
            rows: rows.into_iter().map(|(_, row)| row).collect(),
        }
    }
}

fn summary(why: &WhyReport) -> Vec<String> {
    let followed = why.spans.iter().chain(&why.tasks).take(MOST_LINES);
    let lines: Vec<_> =
        followed.map(|one| format!("{}: {}.", one.headline(), one.largest_parts())).collect();
    if lines.is_empty() {
        why.summary(MOST_LINES).into_iter().take(3 * MOST_LINES).collect()
    } else {
        lines
    }
}

fn origin(model: &HostModel<'_>) -> Vec<String> {
    let origin = Origin::of(model.scope.host_file());
    let time = origin.wall_clock(model.start).map(|time| time.strftime("%F %T UTC").to_string());
    let host = match model.scope.is_redacted() {
        true => vec![Some("other VMs' names left out".into())],
        false => vec![origin.host, origin.kernel.map(|release| format!("Linux {release}"))],
    };
    let version = concat!("tracer ", env!("CARGO_PKG_VERSION")).into();
    [time].into_iter().chain(host).flatten().chain([version]).collect()
}

/// If there are too many for the page, those that waited longest come first.
fn vcpus(model: &HostModel<'_>, measures: &Measures) -> Vec<VcpuData> {
    let whole = Nanos::between(model.start, model.end());
    let states = |vcpu: VcpuIndex| {
        let mut known =
            measures.states.get(vcpu.get()).map(|own| own.largest_first()).unwrap_or_default();
        known.retain(|(state, _)| *state != StateKind::Unknown);
        known.sort_by_key(|(state, _)| *state);
        known
    };
    let mut chosen = model.chosen();
    if chosen.len() > MOST_VCPUS {
        let steal = |vcpu| states(vcpu).into_iter().find(|(state, _)| *state == StateKind::Steal);
        chosen.sort_by_cached_key(|&vcpu| Reverse(steal(vcpu).map(|(_, amount)| amount.time)));
    }
    let describe = |vcpu| {
        let known =
            states(vcpu).into_iter().map(|(state, sum)| (state.name(model.sees_exits()), sum.time));
        let mut states: Vec<_> = known.collect();
        states.push(("unknown", whole - states.iter().map(|state| state.1).sum()));
        VcpuData { name: model.vcpu_table.label(vcpu), states }
    };
    chosen.into_iter().map(describe).collect()
}

/// The VM that lost most comes first.
fn histograms(overview: &Overview<'_>, measures: &Measures, why: &WhyReport) -> Vec<HistogramData> {
    let (model, mut all) = (&overview.model, Vec::new());
    let mut devices: Vec<_> = overview.requests.names(&overview.describer()).into_iter().collect();
    devices.sort_by_key(|(key, _)| *key);
    for vm in &why.vms {
        let mut add = |what: &str, values: Option<Histogram>| {
            let title = format!("{}: {what}", vm_name(vm.vm.as_ref()));
            all.extend(values.map(|values| HistogramData::new(title, &values)));
        };
        let guest = vm.index.and_then(|vm| model.vcpu_table.vms[vm].machine);
        add("wake-ups", guest.and_then(|guest| Some(measures.wakeups.get(&guest)?.total())));
        add("exits, without halts", measures.exit_lengths.get(&vm.index).cloned());
        for (key, name) in devices.iter().filter(|(key, _)| Some(key.0) == vm.index) {
            add(&name.label(key.2), measures.requests.get(key).map(|series| series.total()));
        }
    }
    all
}
