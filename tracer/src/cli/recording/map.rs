//! `tracer map`.

use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;

use crate::base::json;
use crate::base::text::printable;
use crate::cli::support::messages::Verbosity;
use crate::cli::support::table::{Column, Table, or_dash};
use crate::map::{self, HostScanner, MapEvent, MapEventKind, TscView, View};

/// Show which host thread is which vCPU of which VM
///
/// This needs no agent and no help from the VMM, and stays off the path of guests' exits.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tracer map
  tracer map --follow --json
  tracer map --metrics 9823")]
pub(in crate::cli) struct Args {
    /// Print the present state and then each change, until interrupted
    #[arg(short, long)]
    follow: bool,
    /// Print JSON: one document, or with --follow one object on each line
    #[arg(long)]
    json: bool,
    /// Serve Prometheus metrics until interrupted, at PORT on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDRESS", value_parser = map::parse_address)]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    verbosity: Verbosity,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    args.verbosity.apply();
    let mut out = BufWriter::new(io::stdout().lock());
    if args.follow || args.metrics.is_some() {
        anyhow::ensure!(
            args.follow || !args.json,
            "--metrics alone prints nothing for --json to shape; add --follow to print the changes"
        );
        let listener = args.metrics.map(map::listen).transpose()?;
        map::follow(listener, |events| {
            if !args.follow {
                return Ok(());
            }
            for event in events {
                let line = if args.json { json::line(event)? } else { describe(event) };
                writeln!(out, "{line}")?;
            }
            Ok(out.flush()?)
        })?;
    } else {
        let view = HostScanner::new().view()?;
        if args.json {
            writeln!(out, "{}", json::document(&view)?)?;
        } else if view.vms.is_empty() {
            log::info!("found no KVM VM on this host");
        } else {
            write!(out, "{}", table(&view))?;
        }
        out.flush()?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A row for each vCPU, which names its VM so that `grep` keeps the two together.
fn table(view: &View) -> Table {
    let numbers =
        ["PID", "CID", "VCPU", "THREAD", "CPU", "TSC OFFSET", "TSC RATIO"].map(Column::Right);
    let mut table = Table::new([Column::Left("VM")].into_iter().chain(numbers));
    for vm in &view.vms {
        let identity = &vm.identity;
        let start = [identity.label(), identity.pid.to_string(), or_dash(identity.cid)];
        if vm.vcpus.is_empty() {
            table.row(start.iter().map(String::as_str).chain(["-"; 5]));
        }
        for vcpu in &vm.vcpus {
            let (offset, ratio) = tsc_cells(&vcpu.tsc);
            let rest = [vcpu.id.to_string(), or_dash(vcpu.tid), or_dash(vcpu.cpu), offset, ratio];
            table.row(start.iter().chain(&rest));
        }
    }
    table
}

fn tsc_cells(tsc: &TscView) -> (String, String) {
    (or_dash(tsc.tsc_offset), or_dash(tsc.tsc_ratio.map(|ratio| format!("{ratio:.6}"))))
}

fn describe(event: &MapEvent) -> String {
    let clock = |tsc: &TscView| {
        let (offset, ratio) = tsc_cells(tsc);
        format!("tsc_offset={offset} tsc_ratio={ratio}")
    };
    let (what, details) = match &event.kind {
        MapEventKind::VmStarted => ("vm_started", format!(" cid={}", or_dash(event.vm.cid))),
        MapEventKind::VcpuMapped { id, tid, tsc } => {
            ("vcpu_mapped", format!(" id={id} tid={tid} {}", clock(tsc)))
        }
        MapEventKind::TscChanged { id, tsc } => ("tsc_changed", format!(" id={id} {}", clock(tsc))),
        MapEventKind::VmStopped => ("vm_stopped", String::new()),
    };
    let (seconds, micros, name) =
        (event.time.as_secs(), event.time.subsec_micros(), event.vm.label());
    format!("{seconds}.{micros:06} {what:<11} {} pid={}{details}", printable(&name), event.vm.pid)
}
