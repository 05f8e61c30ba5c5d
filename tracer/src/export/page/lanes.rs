//! A scene as the page's script takes it. `lanes.js` has the same types.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::base::time::{Nanos, Ticks};
use crate::export::scene::{Bars, Look, Paint, Scene};
use crate::timeline::Seconds;

/// Its times count from the start of its window.
#[derive(Serialize)]
pub(super) struct SceneData<'a> {
    title: &'a str,
    details: &'a [String],
    /// When the thing that it is about began: since the page's start, and as `report` shows it.
    at: Nanos,
    moment: String,
    length: Nanos,
    start: Nanos,
    end: Nanos,
    marks: Option<[&'static str; 2]>,
    /// Of its coarsest lane.
    grain: Nanos,
    /// Each with its meaning and its own words.
    looks: Vec<(Paint, &'static str, &'a str)>,
    lanes: Vec<LaneData<'a>>,
    chain: Vec<ArrowData<'a>>,
}

#[derive(Serialize)]
struct LaneData<'a> {
    group: &'a str,
    name: &'a str,
    /// The start, the length and the position of the look of each, the lowest layer first.
    bars: Vec<(Nanos, Nanos, usize)>,
}

#[derive(Serialize)]
struct ArrowData<'a> {
    from: (usize, Nanos),
    to: (usize, Nanos),
    text: &'a str,
}

impl<'a> SceneData<'a> {
    pub(super) fn new(Scene { stretch, lanes, chain }: &'a Scene, page_start: Ticks) -> Self {
        let (from, to) = stretch.window();
        let since = |time| Nanos::between(from, time);
        let (mut looks, mut positions) = (Vec::new(), BTreeMap::new());
        let mut bar = |(start, end, look): &'a (Ticks, Ticks, Look)| {
            let position = positions.entry(look).or_insert_with(|| {
                looks.push((look.0, look.0.meaning(), &*look.1));
                looks.len() - 1
            });
            (since(*start), Nanos::between(*start, *end), *position)
        };
        let grain =
            lanes.iter().flat_map(|lane| &lane.layers).map(Bars::grain).max().unwrap_or_default();
        let lanes = lanes.iter().map(|lane| {
            let bars = lane.layers.iter().flat_map(Bars::iter).map(&mut bar).collect();
            LaneData { group: &lane.group, name: &lane.name, bars }
        });
        let chain = chain.iter().map(|arrow| {
            let [from, to] = [arrow.from, arrow.to].map(|(lane, time)| (lane, since(time)));
            ArrowData { from, to, text: &arrow.text }
        });
        Self {
            title: &stretch.title,
            details: &stretch.details,
            at: Nanos::between(page_start, stretch.start),
            moment: Seconds::from_nanos(stretch.start).to_micros(),
            length: since(to),
            start: since(stretch.start),
            end: since(stretch.end),
            marks: stretch.marks,
            grain,
            lanes: lanes.collect(),
            chain: chain.collect(),
            looks,
        }
    }
}
