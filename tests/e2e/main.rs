//! End-to-end tests. `cargo xtask test` runs them.

mod access;
mod answers;
mod container;
mod doctor;
mod export;
mod faults;
mod files;
mod flags;
mod harness;
mod hotplug;
mod install;
mod io;
mod journal;
mod lab;
mod large;
mod managers;
mod map;
mod peers;
mod ports;
mod reader;
mod real_time;
mod record;
mod releases;
mod starved;
mod stock_reading;
mod stock_recording;
mod strangers;
mod support;
mod sync;
mod task_names;
mod unstable_tsc;
mod watch;
mod why;

fn main() -> anyhow::Result<std::process::ExitCode> {
    harness::run([
        ("lab", lab::cases()),
        ("record", record::cases()),
        ("faults", faults::cases()),
        ("hotplug", hotplug::cases()),
        ("files", files::cases()),
        ("journal", journal::cases()),
        ("real_time", real_time::cases()),
        ("starved", starved::cases()),
        ("peers", peers::cases()),
        ("strangers", strangers::cases()),
        ("access", access::cases()),
        ("flags", flags::cases()),
        ("task_names", task_names::cases()),
        ("doctor", doctor::cases()),
        ("reader", reader::cases()),
        ("container", container::cases()),
        ("map", map::cases()),
        ("sync", sync::cases()),
        ("unstable_tsc", unstable_tsc::cases()),
        ("answers", answers::cases()),
        ("why", why::cases()),
        ("export", export::cases()),
        ("io", io::cases()),
        ("watch", watch::cases()),
        ("large", large::cases()),
        ("ports", ports::cases()),
        ("managers", managers::cases()),
        ("stock_reading", stock_reading::cases()),
        ("stock_recording", stock_recording::cases()),
        ("releases", releases::cases()),
        ("install", install::cases()),
    ])
}
