//! The columns of `tracer top`, and which of them a narrow terminal goes without.

use crate::base::ids::{Cid, Cpu, Pid};
use crate::cli::support::prose::clipped;
use crate::cli::support::table::{Column, Table, or_dash};
use crate::map::{Held, Rates, SortKey};

/// The widest that a name gets, and what it keeps on a narrow terminal.
const NAME_WIDTHS: [usize; 2] = [24, 12];
/// What a culprit keeps there.
const CULPRIT_WIDTH: usize = 10;

/// Each heading, with the key that sorts by it. Headings as wide as the usual figures keep the
/// columns still from one update to the next.
const COLUMNS: [(&str, usize, Option<SortKey>); 14] = [
    ("VM", 12, Some(SortKey::Name)),
    ("PID", 7, Some(SortKey::Pid)),
    ("CID", 3, None),
    ("CPU", 3, None),
    ("RUN%", 5, Some(SortKey::Run)),
    ("WAIT%", 6, Some(SortKey::Wait)),
    ("EXITS/s", 8, Some(SortKey::Exits)),
    ("READY%", 6, None),
    ("LIMIT%", 6, None),
    ("MEM%", 5, None),
    ("VMM%", 5, None),
    ("PAUSE%", 6, None),
    ("WORST", 7, None),
    ("CULPRIT", 0, None),
];
/// The columns from here on need eBPF.
const FIRST_OF_STALLS: usize = 7;
/// The order in which columns make way. `WAIT%` is `READY%` and `LIMIT%` together.
const MAKE_WAY: [&str; 11] =
    ["CID", "CPU", "WAIT%", "PID", "EXITS/s", "RUN%", "VMM%", "MEM%", "PAUSE%", "LIMIT%", "WORST"];

/// A VM's or a vCPU's.
pub(super) struct Row<'a> {
    pub(super) name: String,
    pub(super) pid: Option<Pid>,
    /// Each is `None` in the rows that it is not for.
    pub(super) cid: Option<Option<Cid>>,
    pub(super) cpu: Option<Option<Cpu>>,
    pub(super) rates: Rates,
    pub(super) held: Option<&'a Held>,
}

impl Row<'_> {
    fn cells(&self, name_width: usize) -> Vec<String> {
        let percent =
            |share: Option<f64>| or_dash(share.map(|share| format!("{:.1}", 100.0 * share)));
        let mut cells = vec![
            clipped(&self.name, name_width),
            or_dash(self.pid),
            self.cid.map(or_dash).unwrap_or_default(),
            self.cpu.map(or_dash).unwrap_or_default(),
            percent(self.rates.run),
            percent(self.rates.wait),
            or_dash(self.rates.exits.map(|rate| format!("{rate:.0}"))),
        ];
        cells.extend((0..5).map(|kind| percent(self.held.map(|held| held.shares[kind]))));
        // Without a space, so that a script can count columns.
        cells.push(or_dash(self.held.map(|held| held.worst.to_string().replace(' ', ""))));
        cells.push(or_dash(self.held.and_then(|held| held.culprit.as_ref())));
        cells
    }
}

/// The headings and the rows, sorted by `key`, which `rises` or falls. `width` is the terminal's.
pub(super) fn text(
    rows: &[Row<'_>],
    (key, rises): (SortKey, bool),
    width: Option<usize>,
    has_stalls: bool,
) -> String {
    let table = |shown: &[usize], name_width: usize| {
        let heading = |&at: &usize| {
            let (text, width, own_key) = COLUMNS[at];
            let mark = match (own_key == Some(key), rises) {
                (false, _) => "",
                (true, true) => "▲",
                (true, false) => "▼",
            };
            let text = format!("{text}{mark}");
            (at, if at == 0 { format!("{text:width$}") } else { format!("{text:>width$}") })
        };
        let headings: Vec<_> = shown.iter().map(heading).collect();
        let mut table = Table::new(headings.iter().map(|(at, text)| match *at {
            at if at == 0 || at == COLUMNS.len() - 1 => Column::Left(text),
            _ => Column::Right(text),
        }));
        for cells in rows.iter().map(|row| row.cells(name_width)) {
            table.row(shown.iter().map(|&at| &cells[at]));
        }
        table
    };
    let mut shown: Vec<_> = (0..COLUMNS.len()).collect();
    let Some(width) = width else { return table(&shown, NAME_WIDTHS[0]).to_string() };
    if !has_stalls {
        shown.truncate(FIRST_OF_STALLS);
    }
    // The terminal's edge cuts a long culprit.
    let fits = |widths: &[usize], gap: usize| {
        let (last, others) = widths.split_last().unwrap_or((&0, &[]));
        let last = if has_stalls { CULPRIT_WIDTH } else { *last };
        others.iter().map(|width| width + gap).sum::<usize>() + last <= width
    };
    let roomy = table(&shown, NAME_WIDTHS[0]);
    if fits(&roomy.widths(), 2) {
        return roomy.to_string();
    }
    let mut widths = table(&shown, NAME_WIDTHS[1]).widths();
    for name in MAKE_WAY {
        let can_go = |&at: &usize| COLUMNS[at].0 == name && COLUMNS[at].2 != Some(key);
        if let Some(position) = shown.iter().position(can_go).filter(|_| !fits(&widths, 1)) {
            shown.remove(position);
            widths.remove(position);
        }
    }
    table(&shown, NAME_WIDTHS[1]).tight().to_string()
}
