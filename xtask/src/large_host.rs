//! A made-up recording of a host that no lab could run, with a truth that is known by construction.
//!
//! Each CPU goes through one round after another. In a round, each of its vCPUs is woken, makes some
//! exits and halts. For a tenth of the time a task holds CPU 0, and keeps its vCPUs waiting. The last
//! VM halts in the first round, and is never woken again.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::json;

/// The name of the task that holds CPU 0.
pub const CULPRIT: &str = "backup";
/// How many each VM has.
pub const VCPUS: u32 = 4;

/// These are nanoseconds.
const START: u64 = 1_000_000_000_000;
const ROUND: u64 = 2_500_000;
const SLOT: u64 = 600_000;

const PAGE: usize = 4096;
const EXITS: u64 = 20;
const EVENTS_IN_SLOT: u64 = 9 + 3 * EXITS;
/// So many rounds differ from each other, which is more than a compressor sees at once.
const VARIANTS: u64 = 16;
const CULPRIT_PID: u32 = 77;
const IN_INTERRUPT: u8 = 0x09;

/// The system and the name of each event, its fields with their sizes, and its text.
#[rustfmt::skip]
const FORMATS: [(&str, &str, &str, &str); 9] = [
    ("kvm", "kvm_entry", "vcpu_id:4 immediate_exit:4 rip:8", r#""vcpu %u, rip 0x%lx", REC->vcpu_id, REC->rip"#),
    ("kvm", "kvm_exit", "exit_reason:4 isa:4 guest_rip:8 info1:8 info2:8 intr_info:4 error_code:4 vcpu_id:4",
        r#""reason %s", __print_symbolic(REC->exit_reason, { 12, "HLT" }, { 32, "MSR_WRITE" })"#),
    ("kvm", "kvm_msr", "write:4 ecx:4 data:8 exception:4", r#""msr_write %x", REC->ecx"#),
    ("kvm", "kvm_vcpu_wakeup", "ns:8 waited:4", r#""wait time %lld ns", REC->ns"#),
    ("sched", "sched_switch", "prev_comm:16 prev_pid:4 prev_prio:4 prev_state:8 next_comm:16 next_pid:4 next_prio:4",
        r#""%s ==> %s", REC->prev_comm, REC->next_comm"#),
    ("sched", "sched_waking", "comm:16 pid:4 prio:4 target_cpu:4", r#""pid=%d", REC->pid"#),
    ("sched", "sched_wakeup", "comm:16 pid:4 prio:4 target_cpu:4", r#""pid=%d", REC->pid"#),
    ("irq_vectors", "local_timer_entry", "vector:4", r#""vector=%d", REC->vector"#),
    ("irq_vectors", "local_timer_exit", "vector:4", r#""vector=%d", REC->vector"#),
];

/// Its size.
#[derive(Clone, Copy, Debug)]
pub struct LargeHost {
    /// At least as many as VMs, since each has room for four vCPUs.
    pub cpus: u32,
    /// They are called `vm0` and so on.
    pub vms: u32,
    /// About so many.
    pub events: u64,
}

/// What goes on in one round of one CPU.
#[derive(Clone, Copy, PartialEq)]
enum Round {
    First,
    Ordinary,
    /// The culprit comes, and the vCPUs are woken.
    StallBegins,
    Stalled,
    /// They run in their usual slots, and the culprit goes.
    StallEnds,
}

impl LargeHost {
    /// The times of all its events, in nanoseconds.
    pub fn span(self) -> Range<u64> {
        START..START + self.rounds() * ROUND
    }

    /// A time in which all vCPUs of CPU 0 wait. Each waits for one round longer than that.
    pub fn stall(self) -> Range<u64> {
        let Range { start, end } = self.stalled_rounds();
        START + (start + 1) * ROUND..START + end * ROUND
    }

    /// The VM of each vCPU that runs on CPU 0.
    pub fn victims(self) -> Vec<String> {
        self.vcpus_on(0)
            .filter(|&vcpu| !self.sleeps(vcpu))
            .map(|vcpu| format!("vm{}", vcpu / VCPUS))
            .collect()
    }

    /// The VM that never wakes.
    pub fn sleeper(self) -> String {
        format!("vm{}", self.vms - 1)
    }

    fn rounds(self) -> u64 {
        self.events / (u64::from((self.vms - 1) * VCPUS) * EVENTS_IN_SLOT)
    }

    fn stalled_rounds(self) -> Range<u64> {
        self.rounds() * 4 / 10..self.rounds() * 5 / 10
    }

    fn vcpus_on(self, cpu: u32) -> impl Iterator<Item = u32> {
        (cpu..self.vms * VCPUS).step_by(self.cpus as usize)
    }

    fn sleeps(self, vcpu: u32) -> bool {
        vcpu / VCPUS == self.vms - 1
    }

    /// Writes it as a file of version 6, with about 50 bytes for each event.
    pub fn write(self, path: &Path) -> Result<()> {
        ensure!(self.vms <= self.cpus && self.rounds() >= 30, "{self:?} cannot be made");
        let mut out = BufWriter::with_capacity(1 << 20, File::create(path)?);
        let head = self.head();
        let mut table = Vec::new();
        out.seek(SeekFrom::Start(
            (head.len() + 16 * self.cpus as usize).next_multiple_of(PAGE) as u64
        ))?;
        for cpu in 0..self.cpus {
            let start = out.stream_position()?;
            let usual: Vec<_> =
                (0..VARIANTS).map(|at| self.round(cpu, Round::Ordinary, at)).collect();
            let Range { start: stall_begins, end: stall_ends } = self.stalled_rounds();
            for number in 0..self.rounds() {
                let unusual = match number {
                    0 => Some(Round::First),
                    _ if cpu > 0 || !(stall_begins..=stall_ends).contains(&number) => None,
                    _ if number == stall_begins => Some(Round::StallBegins),
                    _ if number == stall_ends => Some(Round::StallEnds),
                    _ => Some(Round::Stalled),
                };
                let unusual = unusual.map(|kind| self.round(cpu, kind, number));
                for (time, rest) in unusual.as_ref().unwrap_or(&usual[(number % VARIANTS) as usize])
                {
                    out.write_all(&(START + number * ROUND + time).to_le_bytes())?;
                    out.write_all(rest)?;
                }
            }
            table.extend(
                [start, out.stream_position()? - start].map(u64::to_le_bytes).as_flattened(),
            );
        }
        out.rewind()?;
        out.write_all(&[head, table].concat())?;
        Ok(out.flush()?)
    }

    fn round(self, cpu: u32, kind: Round, seed: u64) -> Vec<Page> {
        let mut pages = Pages::default();
        let mut random = fastrand::Rng::with_seed(seed << 32 | u64::from(cpu));
        let has_culprit = !matches!(kind, Round::First | Round::Ordinary);
        let other = if has_culprit { CULPRIT_PID } else { 0 };
        if kind == Round::StallBegins {
            pages.switch(0, (0, 0), other);
        }
        for (slot, vcpu) in (0..).zip(self.vcpus_on(cpu)) {
            let (start, thread) = (10_000 + slot * SLOT, thread_of(vcpu));
            if self.sleeps(vcpu) && kind != Round::First {
                continue;
            }
            pages.add(start, (other, IN_INTERRUPT), "local_timer_entry", &[236]);
            if !matches!(kind, Round::Stalled | Round::StallEnds) {
                for (delay, event) in [(300, "sched_waking"), (900, "sched_wakeup")] {
                    let fields = [thread, thread, 120, cpu].map(u64::from);
                    pages.add(start + delay, (other, IN_INTERRUPT), event, &fields);
                }
            }
            pages.add(start + 1200, (other, IN_INTERRUPT), "local_timer_exit", &[236]);
            if matches!(kind, Round::StallBegins | Round::Stalled) {
                continue;
            }
            let (halt, id) = (start + SLOT - 20_000, u64::from(vcpu % VCPUS));
            let stalled = if has_culprit { self.stalled_rounds().count() as u64 } else { 0 };
            pages.switch(start + 3000, (other, 256), thread);
            let halted = (1 + stalled) * ROUND - (halt + 200 - start - 3500);
            pages.add(start + 3500, (thread, 0), "kvm_vcpu_wakeup", &[halted, 1]);
            pages.add(start + 4000, (thread, 1), "kvm_entry", &[id, 0, 0xffff_ffff_8100_0000]);
            for exit in 0..EXITS {
                let time = start + 10_000 + exit * 25_000 + random.u64(..20_000);
                let address = 0xffff_ffff_8100_0000 + 64 * random.u64(..16);
                pages.add(time, (thread, 1), "kvm_exit", &[32, 1, address, 0, 0, 0, 0, id]);
                pages.add(
                    time + 100,
                    (thread, 0),
                    "kvm_msr",
                    &[1, 0x6e0, random.u64(..1 << 32), 0],
                );
                pages.add(
                    time + 300 + random.u64(..200),
                    (thread, 1),
                    "kvm_entry",
                    &[id, 0, address + 2],
                );
            }
            pages.add(
                halt,
                (thread, 1),
                "kvm_exit",
                &[12, 1, 0xffff_ffff_8100_0000, 0, 0, 0, 0, id],
            );
            pages.switch(halt + 1000, (thread, 1), other);
        }
        if kind == Round::StallEnds {
            pages.switch(ROUND - 1000, (other, 1), 0);
        }
        pages.finish()
    }

    /// All that comes before the table of CPUs.
    fn head(self) -> Vec<u8> {
        let sized = |text: &str, width: usize| {
            [&(text.len() as u64).to_le_bytes()[..width], text.as_bytes()].concat()
        };
        let layout = "\tfield: u64 timestamp;\toffset:0;\tsize:8;\tsigned:0;\n\
                      \tfield: local_t commit;\toffset:8;\tsize:8;\tsigned:1;\n\
                      \tfield: char data;\toffset:16;\tsize:4080;\tsigned:1;\n";
        let mut head =
            [&b"\x17\x08\x44tracing6\0\0\x08"[..], &(PAGE as u32).to_le_bytes()].concat();
        head.extend(
            [b"header_page\0".into(), sized(layout, 8), b"header_event\0".into(), sized("", 8)]
                .concat(),
        );
        head.extend([0, FORMATS.len() as u32].map(u32::to_le_bytes).as_flattened());
        for (id, (system, ..)) in FORMATS.iter().enumerate() {
            head.extend([system.as_bytes(), b"\0\x01\0\0\0", &sized(&format_text(id), 8)].concat());
        }
        let threads = (0..self.vms * VCPUS).map(thread_of).chain([CULPRIT_PID]);
        let names: String = threads.map(|pid| format!("{pid} {}\n", name_of(pid))).collect();
        head.extend([sized("", 4), sized("", 4), sized(&names, 8)].concat());
        head.extend(self.cpus.to_le_bytes());

        let vm = |vm: u32| {
            let vcpus =
                (0..VCPUS).map(|id| json!({ "id": id, "thread": thread_of(vm * VCPUS + id) }));
            let (pid, vcpus) = (thread_of(vm * VCPUS) - 1, Vec::from_iter(vcpus));
            json!({ "name": format!("vm{vm}"), "pid": pid, "vcpus": vcpus, "other_threads": [pid] })
        };
        let vms = json!({ "vms": Vec::from_iter((0..self.vms).map(vm)) });
        let tasks = json!({ "probed": true, "hierarchy": 0, "cgroups": [], "processes": [], "cookies": [], "cores": [] });
        head.extend(b"options  \0");
        for (id, value) in [(0x7403u16, vms), (0x7408, tasks)] {
            head.extend(
                [&id.to_le_bytes()[..], &sized(&format!("tracer\0\x01{value}"), 4)].concat(),
            );
        }
        [head, b"\0\0flyrecord\0".into()].concat()
    }
}

fn thread_of(vcpu: u32) -> u32 {
    1001 + 10 * (vcpu / VCPUS) + vcpu % VCPUS
}

fn name_of(pid: u32) -> String {
    match pid {
        0 => "swapper".into(),
        CULPRIT_PID => CULPRIT.into(),
        _ => format!("CPU {}/KVM", pid % 10 - 1),
    }
}

/// The name and the size of each field of an event.
fn fields_of(id: usize) -> impl Iterator<Item = (&'static str, usize)> {
    let fields = FORMATS[id].2.split(' ').filter_map(|field| field.split_once(':'));
    fields.filter_map(|(name, size)| Some((name, size.parse().ok()?)))
}

fn format_text(id: usize) -> String {
    let (_, name, _, print) = FORMATS[id];
    let mut text = format!("name: {name}\nID: {}\nformat:\n", id + 1);
    let common =
        [("common_type", 2), ("common_flags", 1), ("common_preempt_count", 1), ("common_pid", 4)];
    let mut offset = 0;
    for (name, size) in common.into_iter().chain(fields_of(id)) {
        let declaration =
            if size == 16 { format!("char {name}[16]") } else { format!("u{} {name}", 8 * size) };
        text += if offset == 8 { "\n" } else { "" };
        text += &format!("\tfield:{declaration};\toffset:{offset};\tsize:{size};\tsigned:0;\n");
        offset += size;
    }
    text + &format!("\nprint fmt: {print}\n")
}

/// A sub-buffer: its time within the round, and the bytes after its time.
type Page = (u64, Vec<u8>);

#[derive(Default)]
struct Pages {
    /// Each still without its length.
    all: Vec<Page>,
    now: u64,
}

impl Pages {
    /// The value of a name is the pid that has it.
    fn add(&mut self, time: u64, (pid, flags): (u32, u8), event: &str, values: &[u64]) {
        let id = FORMATS.iter().position(|format| format.1 == event).expect("it is listed");
        let mut payload = [[id as u8 + 1, 0, flags, 0], pid.to_le_bytes()].concat();
        for ((_, size), &value) in fields_of(id).zip(values) {
            match size {
                16 => payload.extend(format!("{:\0<16}", name_of(value as u32)).bytes()),
                _ => payload.extend_from_slice(&value.to_le_bytes()[..size]),
            }
        }
        if self.all.last().is_none_or(|page| 16 + page.1.len() + 4 + payload.len() > PAGE) {
            self.all.push((time, Vec::new()));
            self.now = time;
        }
        let header = ((time - std::mem::replace(&mut self.now, time)) << 5) as u32
            | (payload.len() / 4) as u32;
        let entries = &mut self.all.last_mut().expect("there is one by now").1;
        entries.extend_from_slice(&header.to_le_bytes());
        entries.extend_from_slice(&payload);
    }

    fn switch(&mut self, time: u64, (prev, state): (u32, u32), next: u32) {
        self.add(
            time,
            (prev, 1),
            "sched_switch",
            &[prev, prev, 120, state, next, next, 120].map(u64::from),
        );
    }

    fn finish(mut self) -> Vec<Page> {
        for (_, entries) in &mut self.all {
            entries.splice(0..0, (entries.len() as u64).to_le_bytes());
            entries.resize(PAGE - 8, 0);
        }
        self.all
    }
}

/// A time as `--from` and `--to` take it.
pub fn seconds(nanos: u64) -> String {
    format!("{}.{:09}", nanos / 1_000_000_000, nanos % 1_000_000_000)
}
