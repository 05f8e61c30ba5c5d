//! Debian's Prometheus scrapes the watch, and runs the shipped alert rules and the dashboard's queries.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xtask::debian::promtool;
use xtask::lab::Lab;
use xtask::process::capture;

use super::{begin, end, play, prepare};

const ALERTS: &str = include_str!("../../../tracer/monitoring/alerts.yml");
const DASHBOARD: &str = include_str!("../../../tracer/monitoring/dashboard.json");
const CONFIGURATION: &str = "
global: {scrape_interval: 2s, evaluation_interval: 2s}
rule_files: [alerts.yml]
scrape_configs:
  - {job_name: tracer, static_configs: [{targets: ['127.0.0.1:9824']}]}
";
/// What Grafana would put in.
const VARIABLES: [(&str, &str); 4] =
    [("$host", ".*"), ("$vm", ".*"), ("$__rate_interval", "1m"), ("$__range", "1h")];

fn ask(lab: &Lab, request: &str) -> Result<Value> {
    let answer = lab.run(&format!("wget -qO- 'http://127.0.0.1:9090/api/v1/{request}'"))?;
    Ok(serde_json::from_str::<Value>(&answer)?["data"].take())
}

fn array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The names of the rules that hold, whether or not they have for long enough to fire.
fn alerts(lab: &Lab) -> Result<Vec<String>> {
    let answer = ask(lab, "rules")?;
    let rules = array(&answer["groups"][0]["rules"]);
    ensure!(rules.len() == ALERTS.matches("- alert:").count(), "{answer:#}");
    ensure!(rules.iter().all(|rule| rule["health"] == "ok"), "{answer:#}");
    let holding = rules.iter().filter(|rule| rule["state"] != "inactive");
    Ok(holding.map(|rule| rule["name"].as_str().unwrap_or_default().into()).collect())
}

pub(super) fn prometheus(lab: &Lab) -> Result<()> {
    prepare(lab)?;
    lab.add_prometheus()?;
    lab.put("alerts.yml", ALERTS)?;
    lab.put("prometheus.yml", CONFIGURATION)?;
    capture(promtool()?.args(["check", "rules"]).arg(lab.fetch("alerts.yml")?))?;
    begin(lab, "--threshold 150ms --max-rate 2")?;
    lab.run(
        "spawn prometheus /usr/local/bin/taskset -c 0 prometheus --config.file=prometheus.yml \
           --storage.tsdb.path=data --web.listen-address=127.0.0.1:9090
         has_scraped() { wget -qO- http://127.0.0.1:9090/api/v1/query?query=tracer_vms | grep -q value; }
         PATIENCE=40 wait_for has_scraped 2>/dev/null || { cat prometheus.log; false; }
         sleep 5",
    )?;
    assert_eq!(alerts(lab)?, [] as [&str; 0]);

    play(
        lab,
        "for turn in 1 2 3; do stall signal_stop; sleep 2; done
         MS=70000 cpu_limit_stall; sleep 4; wget -qO page http://127.0.0.1:9824/metrics",
    )?;
    capture(promtool()?.args(["check", "metrics"]).stdin(File::open(lab.fetch("page")?)?))?;
    assert_eq!(alerts(lab)?, ["VmStalled", "VmLosesTime", "TracerSkipsIncidents"]);
    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    for panel in array(&dashboard["panels"]) {
        let query = panel["targets"][0]["expr"].as_str().context("a panel has no query")?;
        let query = VARIABLES
            .iter()
            .fold(query.to_owned(), |query, (name, value)| query.replace(name, value));
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let answer = ask(lab, &format!("query?query={encoded}"))?;
        let value = |series: &Value| series["value"][1].as_str()?.parse::<f64>().ok();
        ensure!(
            array(&answer["result"]).iter().any(|one| value(one) > Some(0.0)),
            "{query}: {answer}"
        );
    }

    end(lab)?;
    lab.run("sleep 6")?;
    assert!(alerts(lab)?.contains(&"TracerDown".into()));
    Ok(())
}
