//! Counts the events of each kind on each machine of a recording.
//!
//! `cargo run --example count_events -- trace.dat trace-vm1.dat`

use std::collections::BTreeMap;

use tracer::Recording;

fn main() -> anyhow::Result<()> {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    anyhow::ensure!(!paths.is_empty(), "name one or more trace.dat files");
    let recording = Recording::open(paths)?;
    for warning in recording.warnings() {
        eprintln!("warning: {}", warning.escape_debug());
    }
    let mut counts: BTreeMap<(usize, String), u64> = BTreeMap::new();
    let mut events = recording.events();
    while let Some(event) = events.next_event()? {
        *counts.entry((event.machine_index(), event.name().to_owned())).or_default() += 1;
    }
    for ((machine, event), count) in counts {
        let machine = recording.machines()[machine].name();
        println!("{count:10} {}: {}", machine.escape_debug(), event.escape_debug());
    }
    Ok(())
}
