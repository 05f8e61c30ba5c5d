//! The page, `diff`, the tables and the Perfetto trace, each read by what its users would use.

mod diff;
mod page;
mod perfetto;
mod tables;

use std::process::Command;

use anyhow::Result;
use xtask::lab::Lab;
use xtask::plants;

use crate::harness::Case;

/// What the planted host task is called.
const HOG: &str = "=1+<img src=x>";

pub(crate) fn cases() -> Vec<Case> {
    vec![
        Case::lab("planted", |lab| {
            record(lab, "record_all")?;
            diff::finds_the_fix(&lab.native)?;
            page::in_a_browser(&lab.native)?;
            tables::equal_the_analyses(&lab.native)?;
            tables::of_incidents(&lab.native)?;
            perfetto::in_its_trace_processor(&lab.native)
        })
        .all_kernels()
        .full(),
        Case::lab("fleet", |lab| {
            record(lab, "record_swap")?;
            tables::of_a_fleet(&lab.native)
        })
        .full(),
        Case::native("page", page::of_a_released_pair),
        Case::native("released_files", tables::of_released_files),
    ]
}

fn record(lab: &Lab, function: &str) -> Result<()> {
    plants::install(lab)?;
    lab.put("/tmp/record.sh", include_str!("record.sh"))?;
    lab.run(&format!(". /tmp/record.sh; {function}")).map(drop)
}

/// A Python that has Perfetto's schema, DuckDB, Arrow, and a driver for Chromium.
pub(crate) fn python() -> Result<Command> {
    xtask::python::with(&[
        "perfetto==0.59.1",
        "protobuf==7.37.1",
        "duckdb==2.0.1",
        "pyarrow==27.0.0",
        "playwright==1.66.1",
    ])
}
