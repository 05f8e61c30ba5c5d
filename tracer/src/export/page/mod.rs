//! One HTML file with the findings, which needs no network or server.
//!
//! The file is a script, a style sheet and the data as JSON. The script builds the page, and gives
//! the data's strings to the browser only as text.

mod data;
mod lanes;

use std::io::Write;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::ExportReport;
use super::scene::{self, Resolution};
use super::svg::escaped;
use crate::analysis::measures::Measures;
use crate::analysis::overview::Overview;
use crate::analysis::why::Focus;
use crate::base::text::printable;
use crate::files::Destination;
use crate::model::{AnalysisScope, HostModel};
use crate::timeline::OnProgress;
use data::PageData;
use lanes::SceneData;

/// No page is larger. If one would be, its least important stalls are not drawn.
const MOST_BYTES: usize = 4 << 20;
/// How many bars all scenes have together, and how many one lane has.
const MOST_BARS: usize = 120_000;
const MOST_LANE_BARS: usize = 2000;
/// Longer text is cut, in characters.
const LONGEST_TEXT: usize = 300;
/// How many of the worst wake-ups are drawn, and of the worst requests and spans.
const WORST_SHOWN: usize = 5;

pub(crate) fn write_page<'a>(
    scope: &'a AnalysisScope<'a>,
    focus: Focus,
    output: &Destination,
    progress: OnProgress<'_>,
) -> Result<(HostModel<'a>, ExportReport)> {
    let mut measures = Measures::default();
    let mut overview = Overview::run(scope, (focus, WORST_SHOWN), &mut measures, progress);
    let (why, latency, io) = (overview.why()?, overview.latency().ok(), overview.io().ok());
    let (data, stretches) = PageData::new(&overview, &measures, &why, (latency, io));
    let each = MOST_BARS / stretches.len().max(1);
    let scenes =
        scene::gather(&overview.model, stretches, Resolution::Bars(MOST_LANE_BARS), progress);

    let addresses = scope.is_redacted().then(kernel_addresses);
    let json = |mut value: Value| {
        tame(&mut value, addresses.as_ref());
        value
    };
    let start = why.quality.from_ns;
    let scenes = scenes.into_iter().map(|mut scene| {
        scene.thin_out(each);
        serde_json::to_value(SceneData::new(&scene, start)).map(json)
    });
    let scenes = scenes.collect::<Result<_, _>>()?;
    let html = assemble(&json(serde_json::to_value(&data)?), scenes);
    output.write_for_user(|out| Ok(out.write_all(html.as_bytes())?))?;
    Ok((
        overview.model,
        ExportReport { title: Some(data.title), ..ExportReport::new(output, why.quality) },
    ))
}

/// As a stack has them where the file has no symbols. They are in the upper half on any processor.
fn kernel_addresses() -> Regex {
    Regex::new(r"(?i)\b(0x)?ff[0-9a-f]{14}\b").expect("the pattern is valid")
}

/// Makes all strings printable and short, and takes `addresses` out of them.
fn tame(value: &mut Value, addresses: Option<&Regex>) {
    match value {
        Value::String(text) => {
            let shown =
                addresses.map_or(text.as_str().into(), |it| it.replace_all(text, "(address)"));
            let shown = printable(&shown);
            let mut letters = shown.chars();
            let start: String = letters.by_ref().take(LONGEST_TEXT).collect();
            *text = if letters.next().is_some() { start + "…" } else { start };
        }
        Value::Array(items) => items.iter_mut().for_each(|item| tame(item, addresses)),
        Value::Object(fields) => fields.values_mut().for_each(|field| tame(field, addresses)),
        _ => {}
    }
}

/// `scenes` come in falling order of importance.
fn assemble(data: &Value, scenes: Vec<Value>) -> String {
    // Within a script, nothing but `<` can begin markup.
    let embedded = |value: &Value| value.to_string().replace('<', "\\u003c");
    let text = |value: &Value| escaped(value.as_str().unwrap_or_default());
    let findings = data["findings"].as_array().into_iter().flatten();
    let findings: String = findings
        .map(|one| format!("<li>{}. Try: {}</li>", text(&one["headline"]), text(&one["cure"])))
        .collect();
    let title = text(&data["title"]);
    let mut html = format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
{}</style>
<body>
<noscript><h1>{title}</h1><ol>{findings}</ol><p>The evidence and the charts need JavaScript.</p></noscript>
<script type="application/json" id="data">{}</script>
<script type="application/json" id="scenes">["#,
        include_str!("page.css"),
        embedded(data),
    );
    let scripts = [
        include_str!("shapes.js"),
        include_str!("charts.js"),
        include_str!("lanes.js"),
        include_str!("page.js"),
    ];
    let end = format!(
        "]</script>\n<script>\n\"use strict\";\n{}</script>\n</html>\n",
        scripts.join("\n")
    );
    for (position, scene) in scenes.iter().map(embedded).enumerate() {
        if html.len() + scene.len() + end.len() >= MOST_BYTES {
            break;
        }
        html.extend([if position > 0 { "," } else { "" }, &scene]);
    }
    html + &end
}
