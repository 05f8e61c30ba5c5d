//! Lays out lanes of coloured bars as SVG, with a time axis and a legend.

use std::fmt::Write;

use crate::base::text::printable;
use crate::base::time::{Nanos, Ticks};

const WIDTH: f64 = 1000.0;
const MARGIN: f64 = 16.0;
/// Where the lanes begin, and how wide they are.
const LEFT: f64 = 184.0;
const PLOT: f64 = WIDTH - LEFT - MARGIN;
const LANE: f64 = 24.0;
const BAR: f64 = 18.0;
/// A little more than the average width of a character.
const CHARACTER: f64 = 6.8;

const INK: &str = "#1f2328";
const FAINT_INK: &str = "#59636e";
const RULE: &str = "#d8dee4";

/// A lane is divided into this many columns, each of which shows the moment at its middle.
pub(super) const COLUMNS: u32 = 4 * PLOT as u32;

/// A colour and what it means.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Paint {
    pub(super) meaning: &'static str,
    pub(super) fill: &'static str,
    pub(super) dark: bool,
}

pub(super) struct Bar {
    pub(super) columns: (u32, u32),
    pub(super) paint: Paint,
    pub(super) text: String,
}

pub(super) struct Group {
    pub(super) title: String,
    pub(super) lanes: Vec<(String, Vec<Bar>)>,
}

pub(super) struct Drawing {
    pub(super) title: String,
    pub(super) subtitle: String,
    pub(super) from: Ticks,
    pub(super) to: Ticks,
    /// The time that the axis counts from.
    pub(super) zero: Ticks,
    /// Moments that get a line across all lanes.
    pub(super) marks: Vec<(Ticks, &'static str)>,
    pub(super) groups: Vec<Group>,
}

/// The elements so far.
#[derive(Default)]
struct Canvas(String);

impl Canvas {
    fn add(&mut self, element: std::fmt::Arguments<'_>) {
        writeln!(self.0, "{element}").expect("a string takes any text");
    }

    /// Cuts `text` to `room`.
    fn text(&mut self, (x, y): (f64, f64), room: f64, fill: &str, style: &str, text: &str) {
        let (text, most) = (printable(text), (room / CHARACTER) as usize);
        let text: String = if text.chars().count() > most {
            text.chars().take(most.saturating_sub(1)).chain(['…']).collect()
        } else {
            text.into()
        };
        self.add(format_args!(
            r#"<text x="{x:.1}" y="{y}" fill="{fill}"{style}>{}</text>"#,
            escaped(&text)
        ));
    }

    fn line(&mut self, x: f64, (top, bottom): (f64, f64), stroke: &str, style: &str) {
        self.add(format_args!(r#"<path d="M{x:.1} {top}V{bottom}" stroke="{stroke}"{style}/>"#));
    }

    fn bar(&mut self, y: f64, bar: &Bar) {
        let [x, end] =
            [bar.columns.0, bar.columns.1].map(|c| LEFT + PLOT * f64::from(c) / f64::from(COLUMNS));
        let (width, Paint { meaning, fill, dark }) = (end - x, bar.paint);
        let tip = escaped(&printable(if bar.text.is_empty() { meaning } else { &bar.text }));
        self.add(format_args!(
            r#"<rect x="{x}" y="{y}" width="{width}" height="{BAR}" fill="{fill}"><title>{tip}</title></rect>"#
        ));
        let fits = (bar.text.chars().count().min(12) as f64 + 1.0) * CHARACTER < width;
        if fits && !bar.text.is_empty() {
            self.text(
                (x + 4.0, y + 13.0),
                width - 6.0,
                if dark { "#fff" } else { INK },
                "",
                &bar.text,
            );
        }
    }

    /// Returns where it ends.
    fn legend(&mut self, mut y: f64, groups: &[Group]) -> f64 {
        for group in groups {
            let mut paints: Vec<Paint> = Vec::new();
            for bar in group.lanes.iter().flat_map(|lane| &lane.1) {
                if !paints.contains(&bar.paint) {
                    paints.push(bar.paint);
                }
            }
            paints.sort_by_key(|paint| paint.meaning);
            self.text((MARGIN, y), LEFT - MARGIN, FAINT_INK, "", &group.title);
            let mut x = LEFT;
            for Paint { meaning, fill, .. } in paints {
                let top = y - 10.0;
                self.add(format_args!(
                    r#"<rect x="{x:.1}" y="{top}" width="12" height="12" fill="{fill}"/>"#
                ));
                self.text((x + 17.0, y), PLOT, INK, "", meaning);
                x += 30.0 + meaning.len() as f64 * CHARACTER;
            }
            y += 19.0;
        }
        y
    }
}

impl Drawing {
    fn x(&self, time: i128) -> f64 {
        let length = Nanos::between(self.from, self.to).0.max(1);
        LEFT + PLOT * (time - i128::from(self.from.0)) as f64 / length as f64
    }

    /// Round times since `zero`, with their places.
    fn axis(&self) -> Vec<(f64, String)> {
        const MOST_TICKS: i128 = 10;
        let [from, to, zero] = [self.from, self.to, self.zero].map(|time| i128::from(time.0));
        let mut steps = (0..20).flat_map(|power| [1, 2, 5].map(|digit| digit * 10i128.pow(power)));
        let step = steps.find(|step| (to - from) / step < MOST_TICKS).unwrap_or(1);
        let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1000, "µs")];
        let (size, unit) = units.into_iter().find(|unit| step >= unit.0).unwrap_or((1, "ns"));
        let counts = (from - zero) / step..=(to - zero) / step;
        counts.map(|n| (self.x(zero + n * step), format!("{} {unit}", n * step / size))).collect()
    }

    pub(super) fn render(&self) -> String {
        const TOP: f64 = 78.0;
        const BOLD: &str = r#" font-weight="bold""#;
        const CENTRED: &str = r#" text-anchor="middle""#;

        let mut canvas = Canvas::default();
        let room = WIDTH - 2.0 * MARGIN;
        canvas.text(
            (MARGIN, 26.0),
            room * 0.8,
            INK,
            r#" font-size="15" font-weight="bold""#,
            &self.title,
        );
        canvas.text((MARGIN, 46.0), room, FAINT_INK, "", &self.subtitle);
        let rows: usize = self.groups.iter().map(|group| group.lanes.len() + 1).sum();
        let bottom = TOP + rows as f64 * LANE;
        for (x, label) in self.axis() {
            canvas.line(x, (TOP, bottom + 4.0), RULE, "");
            canvas.text((x.min(WIDTH - 24.0), bottom + 18.0), PLOT, FAINT_INK, CENTRED, &label);
        }
        let mut y = TOP;
        for group in &self.groups {
            canvas.text((MARGIN, y + 16.0), room, INK, BOLD, &group.title);
            y += LANE;
            for (name, bars) in &group.lanes {
                canvas.text((MARGIN + 8.0, y + 13.0), LEFT - MARGIN - 8.0, INK, "", name);
                bars.iter().for_each(|bar| canvas.bar(y, bar));
                y += LANE;
            }
        }
        for &(time, label) in &self.marks {
            let x = self.x(time.0.into());
            canvas.line(x, (TOP - 2.0, bottom), INK, r#" stroke-dasharray="4 3""#);
            canvas.text((x, TOP - 7.0), PLOT, INK, CENTRED, label);
        }
        let height = canvas.legend(bottom + 48.0, &self.groups);
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
             viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"12\">\n\
             <title>{}</title>\n<rect width=\"{WIDTH}\" height=\"{height}\" fill=\"#fff\"/>\n{}</svg>\n",
            escaped(&printable(&self.title)),
            canvas.0
        )
    }
}

/// Text without control characters, made fit for XML.
fn escaped(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
