//! The tables, in DuckDB, Arrow and Spark.

use std::fs;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xtask::native::Native;
use xtask::{cargo, debian, process};

use super::{HOG, python};
use crate::answers::{ask, items, number};

const DAY: u64 = 86_400;

fn sql(
    native: &Native,
    (engine, folder): (&str, &str),
    queries: &[impl AsRef<str>],
) -> Result<Vec<Value>> {
    let mut python = if engine == "spark" {
        debian::install(&["default-jre-headless"])?;
        xtask::python::with(&["pyspark==4.3.0"])?
    } else {
        python()?
    };
    python.current_dir(native.dir()).env("SPARK_LOCAL_IP", "127.0.0.1");
    python
        .args(["-c", include_str!("sql.py"), engine, folder])
        .args(queries.iter().map(AsRef::as_ref));
    Ok(serde_json::from_str(&process::capture(&mut python)?)?)
}

fn manuals_queries() -> Result<Vec<String>> {
    let page = fs::read_to_string(cargo::workspace().join("docs/tables.md"))?;
    Ok(page
        .split("```sql")
        .skip(1)
        .filter_map(|rest| Some(rest.split_once("```")?.0.into()))
        .collect())
}

fn sorted(rows: impl IntoIterator<Item = Value>) -> Vec<String> {
    let mut rows: Vec<_> = rows.into_iter().map(|row| row.to_string()).collect();
    rows.sort();
    rows
}

/// Queries, each with the rows that the analyses give for it.
fn sums_of(
    native: &Native,
    file: &str,
    commands: &[&str],
) -> Result<Vec<(&'static str, Vec<Value>)>> {
    let mut all = Vec::new();
    for &command in commands {
        let answer = ask(native, &format!("{command} {file}"))?;
        let each = |list: &str| items(&answer[list]);
        let (mut first, mut second) = (Vec::new(), Vec::new());
        let queries = match command {
            "steal" => {
                for vcpu in each("vcpus") {
                    for state in ["guest", "exits", "asleep", "paused", "steal"] {
                        let (name, ns) =
                            (state.trim_end_matches('s'), &vcpu[format!("{state}_ns")]);
                        first.extend((*ns != 0).then(|| json!([vcpu["vm"], vcpu["id"], name, ns])));
                    }
                    second.extend(
                        items(&vcpu["causes"])
                            .map(|it| json!([vcpu["vm"], vcpu["id"], it["cause"], it["ns"]])),
                    );
                }
                [
                    "SELECT vm, vcpu, state, sum(end_ns - start_ns) FROM vcpu_states WHERE state != 'unknown' GROUP BY ALL",
                    "SELECT vm, vcpu, cause, sum(end_ns - start_ns) FROM vcpu_states WHERE cause IS NOT NULL GROUP BY ALL",
                ]
            }
            "exits" => {
                for (vm, kind) in each("vms").flat_map(|vm| [(vm, "exit"), (vm, "halt")]) {
                    for it in items(&vm[format!("{kind}s")]) {
                        first.push(json!([
                            vm["vm"],
                            kind,
                            it["reason"],
                            it["count"],
                            it["on_cpu_ns"],
                            it["off_cpu_ns"],
                            it["max_ns"]
                        ]));
                        second.extend(
                            items(&it["programs"]).map(|one| {
                                json!([vm["vm"], it["reason"], one["comm"], one["count"]])
                            }),
                        );
                    }
                }
                [
                    "SELECT vm, kind, reason, count(*), sum(on_cpu_ns), sum(off_cpu_ns), max(on_cpu_ns) FROM exits GROUP BY ALL",
                    "SELECT vm, reason, task, count(*) FROM exits WHERE task IS NOT NULL GROUP BY ALL",
                ]
            }
            "latency" => {
                first.extend(
                    each("tasks").map(|it| {
                        json!([it["vm"], it["comm"], it["pid"], it["count"], it["max_ns"]])
                    }),
                );
                second.extend(
                    each("worst")
                        .take(1)
                        .map(|it| json!([it["start_ns"], it["end_ns"], it["cpu"]])),
                );
                [
                    "SELECT vm, task, pid, count(*), max(latency_ns) FROM wakeups GROUP BY ALL",
                    "SELECT start_ns, end_ns, cpu FROM wakeups ORDER BY latency_ns DESC LIMIT 1",
                ]
            }
            "io" => {
                for it in each("devices").filter(|it| it["count"] != 0) {
                    first.push(json!([
                        it["vm"],
                        it["device"],
                        it["direction"],
                        it["count"],
                        it["statistical"],
                        it["ns"],
                        it["max_ns"]
                    ]));
                    let step =
                        |part: &Value| format!("{}_ns", part["step"].as_str().unwrap_or_default());
                    second.extend(items(&it["parts"]).map(|part| {
                        json!([it["vm"], it["device"], it["direction"], step(part), part["ns"]])
                    }));
                }
                [
                    "SELECT vm, device, if(kind = 'net', operation, NULL), count(*), count_if(link = 'statistical'),
                     sum(latency_ns), max(latency_ns) FROM io GROUP BY ALL",
                    "SELECT vm, device, if(kind = 'net', operation, NULL), name, sum(value)
                     FROM (UNPIVOT (SELECT * EXCLUDE (start_ns, end_ns, latency_ns) FROM io) ON COLUMNS('_ns$'))
                     WHERE value > 0 GROUP BY ALL",
                ]
            }
            _ => {
                first.extend(each("findings").map(|it| {
                    json!([it["vm"], it["cause"], it["ns"], it["count"], it["worst_at_ns"]])
                }));
                second.push(json!([answer["from_ns"], answer["to_ns"]]));
                [
                    "SELECT vm, cause, ns, count, worst_at_ns FROM findings",
                    "SELECT start_ns, end_ns FROM recordings",
                ]
            }
        };
        all.extend(queries.into_iter().zip([first, second]));
    }
    Ok(all)
}

fn assert_sums(native: &Native, folder: (&str, &str), sums: &[(&str, Vec<Value>)]) -> Result<()> {
    let queries: Vec<_> = sums.iter().map(|sum| sum.0).collect();
    for (found, (query, truth)) in sql(native, folder, &queries)?.iter().zip(sums) {
        assert_eq!(sorted(items(found).cloned()), sorted(truth.clone()), "{folder:?}: {query}");
    }
    Ok(())
}

pub(super) fn equal_the_analyses(native: &Native) -> Result<()> {
    let all = ["steal", "exits", "latency", "io", "why -i"];
    let mut sums = sums_of(native, "before.dat", &all)?;
    assert!(sums.iter().all(|(_, rows)| !rows.is_empty()), "{sums:?}");
    let by_stock = |file| {
        anyhow::Ok(
            native.run(&format!("trace-cmd report {file}"))?.matches(" sched_switch: ").count(),
        )
    };
    sums.push((
        "SELECT vm, count(*) FROM events WHERE event = 'sched_switch' AND (fields->>'next_pid') IS NOT NULL GROUP BY vm",
        vec![json!([null, by_stock("before.dat")?]), json!(["vm1", by_stock("before-vm1.dat")?])],
    ));
    native.run("tracer export --parquet one --events before.dat; tracer export --csv sheets --events before.dat")?;
    // The same recording once more, in another form and place.
    native.run("mkdir copy; tracer convert --file-version 6 -i before.dat -o copy/x.dat; cp before-vm1.dat copy/guest.dat")?;
    assert_eq!(ask(native, "export --parquet one copy")?["recordings"][0]["replaced"], true);
    assert_eq!(native.run("find one -type f | wc -l; rm -r copy")?.trim(), "7");
    for folder in [("duckdb", "one"), ("pyarrow", "one"), ("csv", "sheets")] {
        assert_sums(native, folder, &sums)?;
    }

    let culprit =
        "SELECT culprit FROM findings WHERE cause = 'cpu.host_task' ORDER BY ns DESC LIMIT 1";
    let times = "SELECT DISTINCT host, epoch(min(time))::BIGINT, epoch(max(time))::BIGINT, min(time)::DATE = day FROM vcpu_states GROUP BY host, day";
    for (folder, guard) in [(("duckdb", "one"), ""), (("csv", "sheets"), "'")] {
        let found = sql(native, folder, &[culprit, times])?;
        assert!(
            found[0][0][0].as_str().is_some_and(|name| name.starts_with(&format!("{guard}{HOG}-"))),
            "{found:?}"
        );
        let [began, ended] = ["began", "ended"].map(|file| native.run(&format!("cat {file}")));
        let (row, within) =
            (&found[1][0], began?.trim().parse()?..=ended?.trim().parse::<u64>()? + 1);
        assert!(
            row[0] == "host"
                && row[3] == true
                && [1, 2].iter().all(|&at| within.contains(&number(&row[at]))),
            "{row}"
        );
    }

    let why = ask(native, "why -i before.dat")?;
    let middle = number(&why["findings"][0]["worst_at_ns"]) + 1000;
    let part = format!(
        "before.dat --vm vm1 --from {}.{:09}",
        middle / 1_000_000_000,
        middle % 1_000_000_000
    );
    native.run(&format!("tracer export --parquet part {part}"))?;
    assert_sums(native, ("duckdb", "part"), &sums_of(native, &part, &all)?)?;

    native.run("tracer export --parquet many before.dat before-vm1.dat after.dat disk.dat")?;
    let answers = sql(native, ("duckdb", "many"), &manuals_queries()?)?;
    assert_eq!(answers.len(), 4);
    assert_eq!(answers[0], json!([]), "nothing was in swap");
    assert!(answers[1][0][0].as_str().is_some_and(|name| name.starts_with(HOG)), "{}", answers[1]);
    assert!(
        number(&answers[2][0][1]) > 0
            && answers[3][0][2] == "vda"
            && number(&answers[3][0][3]) >= 40
    );

    native.run("echo text >text.dat")?;
    for (arguments, words) in [
        ("--parquet sheets before.dat", "holds the tables of --csv"),
        ("--parquet before.dat after.dat", "is no folder"),
        ("--parquet many before-vm1.dat", "give its host's"),
        ("--parquet many text.dat again.dat", "Added 1 recording"),
        ("--events before.dat", "--parquet"),
        ("--parquet a --csv b before.dat", "cannot be used with"),
    ] {
        let output = native.sh(&format!("tracer export {arguments} 2>&1"))?;
        assert!(output.status != 0 && output.stdout.contains(words), "{arguments}: {output:?}");
    }
    native.run("rm text.dat").map(drop)
}

/// Their files overlap, and each stall must count once.
pub(super) fn of_incidents(native: &Native) -> Result<()> {
    native.run("tracer export --parquet watched incidents; tracer export --parquet watched incidents/*.dat")?;
    let is_hog = "culprit LIKE 'cpu-hog-%'";
    let found = sql(
        native,
        ("duckdb", "watched"),
        &[
            format!("SELECT ns, epoch(time) FROM findings WHERE {is_hog} ORDER BY time"),
            format!("SELECT sum(end_ns - start_ns) FROM vcpu_states WHERE {is_hog}"),
        ],
    )?;
    let logged = native.run("cat incidents.json")?;
    let logged = logged.lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
    let logged: Vec<_> =
        logged.iter().filter(|one| one["findings"][0]["culprit"]["comm"] == "cpu-hog").collect();
    assert_eq!((logged.len(), items(&found[0]).count()), (2, 2), "{found:?}");
    for (row, incident) in items(&found[0]).zip(logged) {
        assert_eq!(row[0], incident["findings"][0]["ns"]);
        let apart = row[1].as_f64().zip(incident["time"].as_f64()).map(|(a, b)| (a - b).abs());
        assert!(apart.is_some_and(|seconds| seconds < 0.5), "{row} is not {incident}");
    }
    assert_eq!(number(&found[1][0][0]), items(&found[0]).map(|row| number(&row[0])).sum::<u64>());
    Ok(())
}

/// They do not say what time it was.
pub(super) fn of_released_files(native: &Native) -> Result<()> {
    let file =
        cargo::workspace().join("tests/fixtures/releases/0.1.0/exact.dat").display().to_string();
    let written = ask(native, &format!("export --parquet old {file}"))?;
    assert!(
        items(&written["recordings"][0]["note_codes"])
            .any(|code| code == "time_of_day_not_recorded")
    );
    let mut sums = sums_of(native, &file, &["steal", "exits", "latency", "why -i"])?;
    sums.push(("SELECT DISTINCT time, day FROM vcpu_states", vec![json!([null, null])]));
    assert_sums(native, ("duckdb", "old"), &sums)
}

/// 500 hosts, each with a copy of one recording of the last two weeks. Every seventh is in swap.
pub(super) fn of_a_fleet(native: &Native) -> Result<()> {
    const HOSTS: u64 = 500;
    let today = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() / DAY;
    let mut templates = Vec::new();
    for name in ["disk", "swap"] {
        native.run(&format!("tracer convert --file-version 6 -i {name}.dat -o plain.dat"))?;
        templates.push(fs::read(native.dir().join("plain.dat"))?);
    }
    let overwrite = |bytes: &mut Vec<u8>, before: &str, text: String| {
        let at = bytes.windows(before.len()).position(|found| found == before.as_bytes());
        bytes[at.with_context(|| before.to_owned())? + before.len()..][..text.len()]
            .copy_from_slice(text.as_bytes());
        anyhow::Ok(())
    };
    let (is_in_swap, age) = (|host: u64| host.is_multiple_of(7), |host: u64| host % 13);
    for host in 0..HOSTS {
        let mut bytes = templates[usize::from(is_in_swap(host))].clone();
        overwrite(&mut bytes, "Linux ", format!("h{host:03}"))?;
        overwrite(
            &mut bytes,
            "\"unix_ns\":",
            Duration::from_secs((today - age(host)) * DAY + 60).as_nanos().to_string(),
        )?;
        fs::write(native.dir().join("plain.dat"), bytes)?;
        native.run("tracer export --parquet fleet plain.dat 2>&1")?;
    }
    let why = ask(native, "why -i swap.dat")?;
    let swap: u64 = items(&why["findings"])
        .filter(|it| it["cause"] == "memory.swap")
        .map(|it| number(&it["ns"]))
        .sum();
    let losers = (0..HOSTS).filter(|&host| is_in_swap(host) && age(host) < 7).take(10);
    let losers: Vec<_> =
        losers.map(|host| json!([format!("h{host:03}"), swap as f64 / 1e9])).collect();

    let mut queries = manuals_queries()?;
    queries
        .push("SELECT count(DISTINCT host), count(DISTINCT day), count(*) FROM recordings".into());
    let [by_spark, by_duckdb] =
        ["spark", "duckdb"].map(|engine| sql(native, (engine, "fleet"), &queries));
    let (by_spark, by_duckdb) = (by_spark?, by_duckdb?);
    assert_eq!((&by_spark[0], &by_spark[4]), (&json!(losers), &json!([[HOSTS, 13, HOSTS]])));
    assert!(by_spark.iter().all(|rows| items(rows).count() > 0));
    assert_eq!(by_spark, by_duckdb);
    Ok(())
}
