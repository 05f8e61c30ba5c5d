//! Draws a scene as SVG, with a time axis and a legend.

use std::collections::BTreeSet;
use std::fmt::Write;

use super::scene::{Lane, Look, Paint, Scene};
use crate::base::text::printable;
use crate::base::time::{Nanos, Ticks};
use crate::timeline::Seconds;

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
pub(super) const COLUMNS: u64 = 4 * PLOT as u64;

/// A fill, and whether that is dark.
fn colour(paint: Paint) -> (&'static str, bool) {
    match paint {
        Paint::VcpuThread | Paint::Step => ("#2f6fb3", true),
        Paint::VmmThread => ("#8cc4ec", false),
        Paint::Taker | Paint::Steal | Paint::SlowStep => ("#c8372d", true),
        Paint::OtherTask => ("#9aa5b1", false),
        Paint::InGuest | Paint::Running => ("#1b8a6b", true),
        Paint::InExit => ("#f0b429", false),
        Paint::HeldUp => ("#8a4b14", true),
        Paint::Throttled => ("#7b4fb5", true),
        Paint::Paused => ("#4a5560", true),
        Paint::Stalled => ("#b5e0d2", false),
        Paint::Waiting => ("#ee9d94", false),
        Paint::Late => ("#f6c9c4", false),
        Paint::Asleep => ("#e4e8ec", false),
    }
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

    fn bar(&mut self, [x, end]: [f64; 2], y: f64, (paint, text): &Look) {
        let (width, (fill, is_dark)) = (end - x, colour(*paint));
        let tip = escaped(&printable(if text.is_empty() { paint.meaning() } else { text }));
        self.add(format_args!(
            r#"<rect x="{x:.2}" y="{y}" width="{width:.2}" height="{BAR}" fill="{fill}"><title>{tip}</title></rect>"#
        ));
        let fits = (text.chars().count().min(12) as f64 + 1.0) * CHARACTER < width;
        if fits && !text.is_empty() {
            self.text(
                (x + 4.0, y + 13.0),
                width - 6.0,
                if is_dark { "#fff" } else { INK },
                "",
                text,
            );
        }
    }

    /// Returns where it ends.
    fn legend(&mut self, mut y: f64, groups: &[&[Lane]]) -> f64 {
        for lanes in groups {
            let layers = lanes.iter().flat_map(|lane| &lane.layers);
            let paints: BTreeSet<_> =
                layers.flat_map(|bars| bars.iter().map(|bar| bar.2.0)).collect();
            self.text((MARGIN, y), LEFT - MARGIN, FAINT_INK, "", &lanes[0].group);
            let mut x = LEFT;
            for paint in paints {
                let (top, fill) = (y - 10.0, colour(paint).0);
                self.add(format_args!(
                    r#"<rect x="{x:.1}" y="{top}" width="12" height="12" fill="{fill}"/>"#
                ));
                self.text((x + 17.0, y), PLOT, INK, "", paint.meaning());
                x += 24.0 + paint.meaning().len() as f64 * CHARACTER;
            }
            y += 19.0;
        }
        y
    }
}

/// Round times between two, counted from `zero`, each with its label.
fn axis((from, to): (Ticks, Ticks), zero: Ticks) -> impl Iterator<Item = (Ticks, String)> {
    const MOST_TICKS: i128 = 10;
    let [from, to, zero] = [from, to, zero].map(|time| i128::from(time.0));
    let mut steps = (0..20).flat_map(|power| [1, 2, 5].map(|digit| digit * 10i128.pow(power)));
    let step = steps.find(|step| (to - from) / step < MOST_TICKS).unwrap_or(1);
    let units = [(1_000_000_000, "s"), (1_000_000, "ms"), (1000, "µs")];
    let (size, unit) = units.into_iter().find(|unit| step >= unit.0).unwrap_or((1, "ns"));
    let counts = (from - zero) / step..=(to - zero) / step;
    counts.map(move |n| (Ticks((zero + n * step) as u64), format!("{} {unit}", n * step / size)))
}

pub(super) fn render(Scene { stretch, lanes, chain }: &Scene) -> String {
    const TOP: f64 = 78.0;
    const BOLD: &str = r#" font-weight="bold""#;
    const CENTRED: &str = r#" text-anchor="middle""#;

    let (from, to) = stretch.window();
    let length = Nanos::between(from, to).0.max(1) as f64;
    let x = |time| LEFT + PLOT * Nanos::between(from, time).0 as f64 / length;
    let (mut canvas, room) = (Canvas::default(), WIDTH - 2.0 * MARGIN);
    canvas.text(
        (MARGIN, 26.0),
        room * 0.8,
        INK,
        r#" font-size="15" font-weight="bold""#,
        &stretch.title,
    );
    let zero = format!("The axis counts from {}.", Seconds::from_nanos(stretch.start).to_micros());
    canvas.text(
        (MARGIN, 46.0),
        room,
        FAINT_INK,
        "",
        &[&stretch.details[..], &[zero]].concat().join(" "),
    );
    let groups: Vec<_> = lanes.chunk_by(|a, b| a.group == b.group).collect();
    let bottom = TOP + (groups.len() + lanes.len()) as f64 * LANE;
    for (time, label) in axis((from, to), stretch.start) {
        canvas.line(x(time), (TOP, bottom + 4.0), RULE, "");
        canvas.text((x(time).min(WIDTH - 24.0), bottom + 18.0), PLOT, FAINT_INK, CENTRED, &label);
    }
    let (mut y, mut middles) = (TOP, Vec::new());
    for group in &groups {
        canvas.text((MARGIN, y + 16.0), room, INK, BOLD, &group[0].group);
        y += LANE;
        for lane in *group {
            canvas.text((MARGIN + 8.0, y + 13.0), LEFT - MARGIN - 8.0, INK, "", &lane.name);
            for (from, to, look) in lane.layers.iter().flat_map(|bars| bars.iter()) {
                canvas.bar([x(*from), x(*to)], y, look);
            }
            middles.push(y + BAR / 2.0);
            y += LANE;
        }
    }
    for (time, label) in
        [stretch.start, stretch.end].into_iter().zip(stretch.marks.into_iter().flatten())
    {
        canvas.line(x(time), (TOP - 2.0, bottom), INK, r#" stroke-dasharray="4 3""#);
        canvas.text((x(time), TOP - 7.0), PLOT, INK, CENTRED, label);
    }
    for arrow in chain {
        let [from, to] =
            [arrow.from, arrow.to].map(|(lane, time)| format!("{:.1} {}", x(time), middles[lane]));
        let tip = escaped(&printable(&arrow.text));
        canvas.add(format_args!(
            r#"<path d="M{from}L{to}" stroke="{INK}" marker-end="url(#head)"><title>{tip}</title></path>"#
        ));
    }
    let height = canvas.legend(bottom + 48.0, &groups);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">
<title>{}</title>
<marker id="head" markerWidth="8" markerHeight="6" refX="8" refY="3" orient="auto"><path d="M0 0L8 3L0 6z" fill="{INK}"/></marker>
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
{}</svg>
"##,
        escaped(&printable(&stretch.title)),
        canvas.0
    )
}

/// Text without control characters, made fit for XML or HTML.
pub(super) fn escaped(text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
