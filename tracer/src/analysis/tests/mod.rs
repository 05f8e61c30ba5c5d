//! The analyses of a KVM host, on recordings whose every nanosecond is known.

mod check;
mod contradictions;
mod culprits;
mod diff;
mod exits;
mod incidents;
mod io;
mod latency;
mod limits;
mod pauses;
mod random;
mod seeking;
mod simulation;
mod steal;
mod why;
mod why_guests;

use std::ops::Deref;

use serde::Serialize;
use serde_json::Value;

use super::TaskChoice;
use super::exits::ExitCosts;
use super::latency::Latency;
use super::steal::Steal;
use super::why::{Focus, Why};
use crate::format::catalog::Need;
use crate::format::dat::FileOption;
use crate::model::notes::{AnswerNote, Unanswerable};
use crate::model::quality::DataQuality;
use crate::model::{AnalysisScope, fixture};

/// A report as its JSON, and the values behind its notes.
#[derive(Debug, Default)]
struct Answered {
    json: Value,
    notes: Vec<AnswerNote>,
}

impl Answered {
    fn new<T: Serialize>(report: T, quality: fn(T) -> DataQuality) -> Self {
        Self { json: serde_json::to_value(&report).unwrap(), notes: quality(report).notes }
    }

    fn has_code(&self, code: &str) -> bool {
        self.json["note_codes"].as_array().unwrap().contains(&code.into())
    }

    fn host_lacks(&self, wanted: Need) -> bool {
        let is_it =
            |note: &_| matches!(note, AnswerNote::HostLacks { need, .. } if *need == wanted);
        self.has_code("host_lacks_events") && self.notes.iter().any(is_it)
    }
}

impl Deref for Answered {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

fn steal(scope: &AnalysisScope<'_>) -> Result<Answered, Unanswerable> {
    let mut steal = Steal::new(scope);
    let model = fixture::run(scope, &mut steal);
    Ok(Answered::new(steal.report(&model)?, |report| report.quality))
}

fn exits(scope: &AnalysisScope<'_>) -> Result<Answered, Unanswerable> {
    let mut exits = ExitCosts::new(scope);
    let model = fixture::run(scope, &mut exits);
    Ok(Answered::new(exits.report(&model)?, |report| report.quality))
}

fn latency(scope: &AnalysisScope<'_>, tasks: Vec<TaskChoice>) -> Result<Answered, Unanswerable> {
    let mut latency = Latency::new(scope, tasks, 3);
    let model = fixture::run(scope, &mut latency);
    Ok(Answered::new(latency.report(&model)?, |report| report.quality))
}

fn why(scope: &AnalysisScope<'_>, focus: Focus) -> Result<Answered, Unanswerable> {
    let mut why = Why::new(scope, focus);
    let model = fixture::run(scope, &mut why);
    Ok(Answered::new(why.report(&model)?, |report| report.quality))
}

/// What `steal` says of the first vCPU of a host.
fn first_vcpu(host: &str, options: Vec<FileOption>) -> Value {
    let recording = fixture::open([fixture::file(host, options)]);
    steal(&fixture::scope(&recording)).unwrap()["vcpus"][0].clone()
}

/// The named fields of an object, with nanoseconds as microseconds.
fn show(object: &Value, fields: &str) -> String {
    let one = |field: &str| match &object[field] {
        Value::Number(n) if field.ends_with("ns") => (n.as_f64().unwrap() / 1000.0).to_string(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    fields.split(' ').map(one).collect::<Vec<_>>().join(" ")
}

/// The same for each object of a list.
fn show_all(list: &Value, fields: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|object| show(object, fields)).collect()
}
