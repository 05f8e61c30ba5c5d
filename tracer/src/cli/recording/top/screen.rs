//! What `tracer top` shows, and what its keys do.

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Text};

use crate::cli::support::table::{Column, Table, or_dash};
use crate::map::{self, Rates, SortKey, VmRates};

const KEYS: &str = "sort: n name  p pid  r run  w wait  e exits | v vCPUs | arrows scroll | q quit";
/// The longest name that leaves the figures room in 80 columns.
const NAME_WIDTH: usize = 24;

#[derive(Debug, PartialEq)]
pub(super) enum Flow {
    Go,
    Quit,
}

pub(super) struct Screen {
    vms: Vec<VmRates>,
    source: &'static str,
    key: SortKey,
    reversed: bool,
    shows_vcpus: bool,
    /// The first row in sight, and how many are.
    top: usize,
    height: usize,
}

impl Screen {
    pub(super) fn new(key: SortKey) -> Self {
        Self {
            vms: Vec::new(),
            source: "",
            key,
            reversed: false,
            shows_vcpus: true,
            top: 0,
            height: 0,
        }
    }

    pub(super) fn show(&mut self, vms: Vec<VmRates>, source: &'static str) {
        (self.vms, self.source) = (vms, source);
        map::sort(&mut self.vms, self.key, self.reversed);
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> Flow {
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Flow::Quit;
            }
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return Flow::Quit,
            KeyCode::Char('n' | 'N') => self.sort_by(SortKey::Name),
            KeyCode::Char('p' | 'P') => self.sort_by(SortKey::Pid),
            KeyCode::Char('r' | 'R') => self.sort_by(SortKey::Run),
            KeyCode::Char('w' | 'W') => self.sort_by(SortKey::Wait),
            KeyCode::Char('e' | 'E') => self.sort_by(SortKey::Exits),
            KeyCode::Char('v' | 'V') => self.shows_vcpus = !self.shows_vcpus,
            KeyCode::Up | KeyCode::Char('k') => self.top = self.top.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.top = self.top.saturating_add(1),
            KeyCode::PageUp => self.top = self.top.saturating_sub(self.height),
            KeyCode::PageDown => self.top = self.top.saturating_add(self.height),
            KeyCode::Home => self.top = 0,
            KeyCode::End => self.top = usize::MAX,
            _ => {}
        }
        Flow::Go
    }

    fn sort_by(&mut self, key: SortKey) {
        self.reversed = key == self.key && !self.reversed;
        (self.key, self.top) = (key, 0);
        map::sort(&mut self.vms, self.key, self.reversed);
    }

    pub(super) fn summary(&self) -> String {
        let vcpus: usize = self.vms.iter().map(|vm| vm.vcpus.len()).sum();
        format!("VMs: {}   vCPUs: {vcpus}   source: {}", self.vms.len(), self.source)
    }

    pub(super) fn table(&self) -> Table {
        let heading = |text: &str, key: SortKey| {
            let rises = matches!(key, SortKey::Name | SortKey::Pid) != self.reversed;
            let mark = if rises { "▲" } else { "▼" };
            format!("{text}{}", if key == self.key { mark } else { "" })
        };
        // Headings as wide as the usual figures keep the columns still from one update to the next.
        let numbers = [
            format!("{:>7}", heading("PID", SortKey::Pid)),
            "CID".to_owned(),
            "CPU".to_owned(),
            format!("{:>7}", heading("RUN%", SortKey::Run)),
            format!("{:>7}", heading("WAIT%", SortKey::Wait)),
            format!("{:>9}", heading("EXITS/s", SortKey::Exits)),
        ];
        let name = format!("{:12}", heading("VM", SortKey::Name));
        let numbers = numbers.iter().map(|heading| Column::Right(heading));
        let mut table = Table::new([Column::Left(&name)].into_iter().chain(numbers));
        for vm in &self.vms {
            let identity = &vm.identity;
            let start = [
                shortened(&identity.label()),
                identity.pid.to_string(),
                or_dash(identity.cid),
                String::new(),
            ];
            table.row(start.into_iter().chain(figures(vm.rates)));
            for vcpu in vm.vcpus.iter().filter(|_| self.shows_vcpus) {
                let start = [
                    format!("  vCPU {}", vcpu.id),
                    or_dash(vcpu.tid),
                    String::new(),
                    or_dash(vcpu.cpu),
                ];
                table.row(start.into_iter().chain(figures(vcpu.rates)));
            }
        }
        table
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        let line = Constraint::Length(1);
        let [summary, headings, body, keys] =
            Layout::vertical([line, line, Constraint::Fill(1), line]).areas(frame.area());
        let table = self.table().to_string();
        let mut lines = table.lines();
        frame.render_widget(Line::raw(self.summary()), summary);
        frame.render_widget(Line::raw(lines.next().unwrap_or_default()).reversed(), headings);
        frame.render_widget(Line::raw(KEYS).dim(), keys);

        let styles = self.vms.iter().flat_map(|vm| {
            let vcpus = if self.shows_vcpus { vm.vcpus.len() } else { 0 };
            [Style::new().bold()].into_iter().chain(std::iter::repeat_n(Style::new(), vcpus))
        });
        let rows: Vec<_> =
            lines.zip(styles).map(|(text, style)| Line::styled(text, style)).collect();
        self.height = body.height.into();
        self.top = self.top.min(rows.len().saturating_sub(self.height));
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

fn shortened(name: &str) -> String {
    if name.chars().count() <= NAME_WIDTH {
        return name.to_owned();
    }
    name.chars().take(NAME_WIDTH - 1).chain(['…']).collect()
}

fn figures(rates: Rates) -> [String; 3] {
    let percent = |share: Option<f64>| or_dash(share.map(|share| format!("{:.1}", 100.0 * share)));
    [percent(rates.run), percent(rates.wait), or_dash(rates.exits.map(|rate| format!("{rate:.0}")))]
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    /// The first words of the rows that a terminal with room for two shows.
    fn in_sight(screen: &mut Screen) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(80, 5)).unwrap();
        let frame = terminal.draw(|frame| screen.draw(frame)).unwrap();
        let row = |y: u16| (0..12).map(|x| frame.buffer[(x, y)].symbol()).collect::<String>();
        [2, 3].map(|y| row(y).trim().to_owned()).into()
    }

    #[test]
    fn keys_sort_scroll_and_quit() {
        let vm = |(name, run): (&str, f64)| {
            let rates = Rates { run: Some(run), ..Rates::default() };
            let mut vm = VmRates { identity: Default::default(), rates, vcpus: Vec::new() };
            vm.identity.name = name.into();
            vm
        };
        let mut screen = Screen::new(SortKey::Run);
        screen.show([("a\x1b", 0.2), ("b", 0.3), ("c", 0.1)].map(vm).into(), "ebpf");
        assert_eq!(in_sight(&mut screen), ["b", "a\\x1b"]);
        for (key, rows) in [
            (KeyCode::Char('n'), ["a\\x1b", "b"]),
            (KeyCode::Char('n'), ["c", "b"]),
            (KeyCode::End, ["b", "a\\x1b"]),
            (KeyCode::Up, ["c", "b"]),
        ] {
            assert_eq!(screen.press(key.into()), Flow::Go);
            assert_eq!(in_sight(&mut screen), rows);
        }
        assert_eq!(screen.press(KeyCode::Char('q').into()), Flow::Quit);
    }
}
