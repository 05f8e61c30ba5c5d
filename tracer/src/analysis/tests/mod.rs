//! The analyses of a KVM host, on recordings whose every nanosecond is known.

mod check;
mod contradictions;
mod culprits;
mod exits;
mod latency;
mod limits;
mod pauses;
mod random;
mod simulation;
mod steal;

use serde_json::Value;

use super::exits::Exits;
use super::latency::{Latency, TaskChoice};
use super::steal::Steal;
use crate::format::dat::FileOption;
use crate::model::{Scope, fixture};

fn json(report: anyhow::Result<impl serde::Serialize>) -> Result<Value, String> {
    report.map(|report| serde_json::to_value(report).unwrap()).map_err(|error| error.to_string())
}

fn steal(scope: &Scope<'_>) -> Result<Value, String> {
    let mut steal = Steal::default();
    let model = fixture::run(scope, &mut steal);
    json(steal.report(&model))
}

fn exits(scope: &Scope<'_>) -> Result<Value, String> {
    let mut exits = Exits::default();
    let model = fixture::run(scope, &mut exits);
    json(exits.report(&model))
}

fn latency(scope: &Scope<'_>, tasks: Vec<TaskChoice>) -> Result<Value, String> {
    let mut latency = Latency::new(tasks, 3);
    let model = fixture::run(scope, &mut latency);
    json(latency.report(&model))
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

fn has_note(report: &Value, words: &str) -> bool {
    report["notes"].as_array().unwrap().iter().any(|note| note.as_str().unwrap().contains(words))
}
