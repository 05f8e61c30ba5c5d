//! What `tracer top` shows, and what its keys do.

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};

use super::columns::{self, Row};
use crate::base::ids::{Pid, VcpuId};
use crate::map::{self, SortKey, VcpuRates, VmRates};

/// The longest of these that fits is shown.
const KEYS: [&str; 2] = [
    "Enter why | sort: n name  p pid  r run  w wait  e exits | v vCPUs | q quit",
    "Enter why | n p r w e sort | q quit",
];

#[derive(Debug, PartialEq)]
pub(super) enum Flow {
    Go,
    /// Explain the VM of this VMM.
    Why(Pid),
    Quit,
}

/// What a row is of: a VM, by its VMM and its index there, or one of its vCPUs.
type RowId = (Pid, u32, Option<VcpuId>);

pub(super) struct Screen {
    vms: Vec<VmRates>,
    source: &'static str,
    key: SortKey,
    reversed: bool,
    shows_vcpus: bool,
    /// It stays with its VM when the order changes. Without one, the first row is chosen.
    cursor: Option<RowId>,
    /// The first row in sight, and how many are.
    top: usize,
    height: usize,
}

impl Screen {
    pub(super) fn new(key: SortKey) -> Self {
        let (vms, source, reversed, cursor, top, height) = Default::default();
        Self { vms, source, key, reversed, shows_vcpus: true, cursor, top, height }
    }

    pub(super) fn show(&mut self, vms: Vec<VmRates>, source: &'static str) {
        (self.vms, self.source) = (vms, source);
        map::sort(&mut self.vms, self.key, self.reversed);
    }

    fn rows(&self) -> impl Iterator<Item = (&VmRates, Option<&VcpuRates>)> {
        self.vms.iter().flat_map(|vm| {
            let vcpus = vm.vcpus.iter().filter(|_| self.shows_vcpus).map(Some);
            [None].into_iter().chain(vcpus).map(move |vcpu| (vm, vcpu))
        })
    }

    fn ids(&self) -> impl Iterator<Item = RowId> {
        self.rows().map(|(vm, vcpu)| (vm.identity.pid, vm.identity.index, vcpu.map(|vcpu| vcpu.id)))
    }

    fn chosen_row(&self) -> usize {
        self.ids().position(|id| Some(id) == self.cursor).unwrap_or(0)
    }

    fn move_by(&mut self, rows: isize) {
        let wanted = self.chosen_row().saturating_add_signed(rows);
        self.cursor = self.ids().take(wanted.saturating_add(1)).last();
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> Flow {
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Flow::Quit;
            }
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Flow::Quit,
            KeyCode::Enter | KeyCode::Char('y' | 'Y') => {
                return self.ids().nth(self.chosen_row()).map_or(Flow::Go, |id| Flow::Why(id.0));
            }
            KeyCode::Char('n' | 'N') => self.sort_by(SortKey::Name),
            KeyCode::Char('p' | 'P') => self.sort_by(SortKey::Pid),
            KeyCode::Char('r' | 'R') => self.sort_by(SortKey::Run),
            KeyCode::Char('w' | 'W') => self.sort_by(SortKey::Wait),
            KeyCode::Char('e' | 'E') => self.sort_by(SortKey::Exits),
            KeyCode::Char('v' | 'V') => {
                self.shows_vcpus = !self.shows_vcpus;
                self.cursor = self.cursor.map(|(pid, index, _)| (pid, index, None));
            }
            KeyCode::Up | KeyCode::Char('k') => self.move_by(-1),
            KeyCode::Down | KeyCode::Char('j') => self.move_by(1),
            KeyCode::PageUp => self.move_by(-self.height.cast_signed()),
            KeyCode::PageDown => self.move_by(self.height.cast_signed()),
            KeyCode::Home => self.cursor = None,
            KeyCode::End => self.move_by(isize::MAX),
            _ => {}
        }
        Flow::Go
    }

    fn sort_by(&mut self, key: SortKey) {
        self.reversed = key == self.key && !self.reversed;
        (self.key, self.cursor) = (key, None);
        map::sort(&mut self.vms, self.key, self.reversed);
    }

    pub(super) fn summary(&self) -> String {
        let vcpus: usize = self.vms.iter().map(|vm| vm.vcpus.len()).sum();
        format!("VMs: {}   vCPUs: {vcpus}   source: {}", self.vms.len(), self.source)
    }

    /// With all columns, unless they have to fit a `width`.
    pub(super) fn table(&self, width: Option<usize>) -> String {
        let rows = self.rows().map(|(vm, vcpu)| match vcpu {
            None => Row {
                name: vm.identity.label(),
                pid: Some(vm.identity.pid),
                cid: Some(vm.identity.cid),
                cpu: None,
                rates: vm.rates,
                held: vm.held.as_ref(),
            },
            Some(vcpu) => Row {
                name: format!("  vCPU {}", vcpu.id),
                pid: vcpu.tid,
                cid: None,
                cpu: Some(vcpu.cpu),
                rates: vcpu.rates,
                held: vcpu.held.as_ref(),
            },
        });
        let rises = matches!(self.key, SortKey::Name | SortKey::Pid) != self.reversed;
        let has_stalls = self.vms.is_empty() || self.vms.iter().any(|vm| vm.is_measured);
        columns::text(&rows.collect::<Vec<_>>(), (self.key, rises), width, has_stalls)
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let line = Constraint::Length(1);
        let [summary, headings, body, keys] =
            Layout::vertical([line, line, Constraint::Fill(1), line]).areas(frame.area());
        let width = usize::from(body.width);
        let table = self.table(Some(width));
        let mut lines = table.lines();
        frame.render_widget(Line::raw(self.summary()), summary);
        frame.render_widget(Line::raw(lines.next().unwrap_or_default()).reversed(), headings);
        frame.render_widget(Line::raw(KEYS[usize::from(KEYS[0].len() > width)]).dim(), keys);

        let chosen = self.chosen_row();
        let style = |(row, (_, vcpu)): (usize, (_, Option<_>))| {
            let style = if vcpu.is_none() { Style::new().bold() } else { Style::new() };
            if row == chosen { style.underlined() } else { style }
        };
        let rows = lines.zip(self.rows().enumerate().map(style));
        let rows: Vec<_> = rows.map(|(text, style)| Line::styled(text, style)).collect();
        self.height = body.height.into();
        self.top = self.top.min(rows.len().saturating_sub(self.height));
        self.top = self.top.max((chosen + 1).saturating_sub(self.height)).min(chosen);
        if rows.is_empty() {
            frame.render_widget(
                Line::raw("No VM is running. One that starts will appear here."),
                body,
            );
        }
        frame.render_widget(
            Text::from_iter(rows.into_iter().skip(self.top).take(self.height)),
            body,
        );
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;
    use crate::base::time::Nanos;
    use crate::map::{Held, Rates};

    fn screen() -> Screen {
        let vm = |(pid, (name, run)): (i32, (&str, f64))| {
            let rates = Rates { run: Some(run), ..Rates::default() };
            let held = Held {
                shares: [0.5; 5],
                worst: Nanos::millis(412),
                culprit: Some("backup-4711".into()),
            };
            let mut vm = VmRates {
                identity: Default::default(),
                rates,
                held: Some(held),
                is_measured: true,
                vcpus: Vec::new(),
            };
            (vm.identity.name, vm.identity.pid) = (name.into(), Pid(pid));
            vm
        };
        let mut screen = Screen::new(SortKey::Run);
        screen.show((1..).zip([("a\x1b", 0.2), ("b", 0.3), ("c", 0.1)]).map(vm).collect(), "ebpf");
        screen
    }

    /// The headings and the rows that a terminal with room for two shows.
    fn in_sight(screen: &mut Screen, width: u16) -> [String; 3] {
        let mut terminal = Terminal::new(TestBackend::new(width, 5)).unwrap();
        let frame = terminal.draw(|frame| screen.draw(frame)).unwrap();
        let row = |y: u16| (0..width).map(|x| frame.buffer[(x, y)].symbol()).collect::<String>();
        [1, 2, 3].map(|y| row(y).split_whitespace().collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn keys_sort_choose_and_quit() {
        let mut screen = screen();
        for (key, rows, chosen) in [
            (KeyCode::Home, ["b", "a\\x1b"], 2),
            (KeyCode::Char('n'), ["a\\x1b", "b"], 1),
            (KeyCode::Char('n'), ["c", "b"], 3),
            (KeyCode::End, ["b", "a\\x1b"], 1),
            (KeyCode::Up, ["b", "a\\x1b"], 2),
            (KeyCode::PageUp, ["c", "b"], 3),
        ] {
            assert_eq!(screen.press(key.into()), Flow::Go);
            let [_, shown @ ..] = in_sight(&mut screen, 80);
            assert_eq!(shown.map(|row| row.split(' ').next().unwrap().to_owned()), rows);
            assert_eq!(screen.press(KeyCode::Enter.into()), Flow::Why(Pid(chosen)));
        }
        assert_eq!(screen.press(KeyCode::Char('q').into()), Flow::Quit);
    }

    #[test]
    fn a_narrow_terminal_keeps_the_stalls_and_the_column_that_it_is_sorted_by() {
        let stalls = "READY% LIMIT% MEM% VMM% PAUSE% WORST CULPRIT";
        for (width, headings) in [
            (132, format!("VM PID CID CPU RUN%▼ WAIT% EXITS/s {stalls}")),
            (80, format!("VM RUN%▼ EXITS/s {stalls}")),
            (45, "VM RUN%▼ READY% WORST CULPRIT".into()),
        ] {
            let [shown, row, _] = in_sight(&mut screen(), width);
            assert!(shown == headings && row.ends_with("412ms backup-4711"), "{shown}\n{row}");
        }
        in_sight(&mut screen(), 1);
    }
}
