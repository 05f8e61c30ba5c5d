//! A file's options: `u16` id, `u32` length, payload.

use super::input::{Error, Input, limit};
use crate::base::ids::{Cpu, Pid, TraceId};
use crate::base::time::Timestamp;
use crate::format::bytes::{Endian, c_integer, until_nul};
use crate::format::private::PrivateOption;

/// Ids of options, and of the sections that some of them point to.
pub(crate) mod id {
    pub(crate) const DONE: u16 = 0;
    pub(crate) const DATE: u16 = 1;
    pub(crate) const CPUSTAT: u16 = 2;
    pub(crate) const BUFFER: u16 = 3;
    pub(crate) const TRACECLOCK: u16 = 4;
    pub(crate) const UNAME: u16 = 5;
    pub(crate) const HOOK: u16 = 6;
    pub(crate) const OFFSET: u16 = 7;
    pub(crate) const CPUCOUNT: u16 = 8;
    pub(crate) const VERSION: u16 = 9;
    pub(crate) const PROCMAPS: u16 = 10;
    pub(crate) const TRACEID: u16 = 11;
    pub(crate) const TIME_SHIFT: u16 = 12;
    pub(crate) const GUEST: u16 = 13;
    pub(crate) const TSC2NSEC: u16 = 14;
    pub(crate) const STRINGS: u16 = 15;
    pub(crate) const HEADER_INFO: u16 = 16;
    pub(crate) const FTRACE_EVENTS: u16 = 17;
    pub(crate) const EVENT_FORMATS: u16 = 18;
    pub(crate) const KALLSYMS: u16 = 19;
    pub(crate) const PRINTK: u16 = 20;
    pub(crate) const CMDLINES: u16 = 21;
    pub(crate) const BUFFER_TEXT: u16 = 22;
    pub(crate) const BTF: u16 = 23;
    pub(crate) const LAST_BOOT_INFO: u16 = 24;
    pub(crate) const MODULES: u16 = 25;
    /// A section of our own, to which no option points.
    pub(crate) const INDEX: u16 = 0x7410;

    /// Whether an option describes the file's own layout, so that only the writer may make it.
    pub(crate) fn is_structural(id: u16) -> bool {
        matches!(id, DONE | BUFFER | CPUCOUNT | STRINGS..=BTF | MODULES)
    }
}

/// An option that says something about the recording. Those that hold offsets or the CPU count are
/// the business of the reader and the writer, and never appear here.
#[derive(Clone, Debug, Eq, PartialEq)]
pub(crate) enum FileOption {
    /// Microseconds to add to get wall-clock time.
    Date(i64),
    /// `CPU: <n>\n` and that CPU's `stats` file; or `\nBuffer: <name>\n\n` before an instance's.
    CpuStat(String),
    /// The text of `trace_clock`, with the active clock in brackets.
    TraceClock(String),
    Uname(String),
    Hook(String),
    /// To be added to every time, last of all.
    Offset(i64),
    /// The version of the recording program.
    Version(String),
    ProcMaps(String),
    TraceId(TraceId),
    TimeShift(TimeShift),
    Guest(GuestOption),
    Tsc2Nsec(Tsc2Nsec),
    /// One of our private options, or one that we do not know.
    Other {
        id: u16,
        bytes: Vec<u8>,
    },
}

/// In a guest's file: how its clock maps to its host's.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct TimeShift {
    pub(crate) host: TraceId,
    pub(crate) interpolate: bool,
    /// The samples of each guest CPU. A CPU with none is written with one that changes nothing.
    pub(crate) cpus: Vec<Vec<Sample>>,
}

/// From guest time `time` on, host time is `(guest * scaling >> fraction) + offset`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Sample {
    pub(crate) time: Timestamp,
    pub(crate) offset: i64,
    pub(crate) scaling: u64,
    pub(crate) fraction: u64,
}

impl Sample {
    /// A sample without scaling, which is the only kind that trace-cmd applies correctly.
    pub(crate) fn new(time: Timestamp, offset: i64) -> Self {
        Self { time, offset, scaling: 1, fraction: 0 }
    }

    /// Whether its clock runs at the host's rate.
    pub(crate) fn is_unscaled(&self) -> bool {
        u32::try_from(self.fraction).ok().and_then(|bits| 1u64.checked_shl(bits))
            == Some(self.scaling)
    }
}

/// In a host's file: one of its guests.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub(crate) struct GuestOption {
    pub(crate) name: String,
    pub(crate) trace_id: TraceId,
    /// Each guest CPU with the host thread that runs it, or -1. trace-cmd drops the option unless
    /// every CPU number is below the length of this list.
    pub(crate) vcpus: Vec<(Cpu, Pid)>,
}

/// Cycles to nanoseconds: `cycles * multiplier >> shift`.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Tsc2Nsec {
    /// trace-cmd takes this as signed, so keep it below 2^31.
    pub(crate) multiplier: u32,
    pub(crate) shift: u32,
    /// Stored, but applied by no reader.
    pub(crate) offset: u64,
}

impl Tsc2Nsec {
    #[inline]
    pub(crate) fn nanoseconds(self, cycles: u64) -> u64 {
        ((u128::from(cycles) * u128::from(self.multiplier)) >> self.shift.min(127)) as u64
    }
}

impl FileOption {
    pub(crate) fn private<T: PrivateOption>(value: &T) -> Self {
        Self::Other { id: T::ID, bytes: value.to_payload() }
    }

    /// The option's id and payload.
    pub(crate) fn encode(&self, endian: Endian) -> (u16, Vec<u8>) {
        let text = |id, text: &str| (id, [text.as_bytes(), b"\0"].concat());
        let mut out = Vec::new();
        match self {
            Self::Date(micros) if *micros < 0 => text(id::DATE, &micros.to_string()),
            Self::Date(micros) => text(id::DATE, &format!("{micros:#x}")),
            Self::CpuStat(stat) => text(id::CPUSTAT, stat),
            Self::TraceClock(clocks) => text(id::TRACECLOCK, clocks),
            Self::Uname(uname) => text(id::UNAME, uname),
            Self::Hook(hook) => text(id::HOOK, hook),
            Self::Offset(offset) => text(id::OFFSET, &offset.to_string()),
            Self::Version(version) => text(id::VERSION, version),
            Self::ProcMaps(maps) => text(id::PROCMAPS, maps),
            Self::TraceId(trace) => {
                endian.put_u64(&mut out, trace.0);
                (id::TRACEID, out)
            }
            Self::TimeShift(shift) => (id::TIME_SHIFT, shift.encode(endian)),
            Self::Guest(guest) => {
                (_, out) = text(id::GUEST, &guest.name);
                endian.put_u64(&mut out, guest.trace_id.0);
                endian.put_u32(&mut out, guest.vcpus.len() as u32);
                for (cpu, thread) in &guest.vcpus {
                    endian.put_u32(&mut out, cpu.0);
                    endian.put_u32(&mut out, thread.0 as u32);
                }
                (id::GUEST, out)
            }
            Self::Tsc2Nsec(scale) => {
                endian.put_u32(&mut out, scale.multiplier);
                endian.put_u32(&mut out, scale.shift);
                endian.put_u64(&mut out, scale.offset);
                (id::TSC2NSEC, out)
            }
            Self::Other { id, bytes } => (*id, bytes.clone()),
        }
    }

    /// Returns `None` if the payload is not what the id calls for.
    pub(crate) fn decode(id: u16, bytes: &[u8], endian: Endian) -> Option<Self> {
        let text = || String::from_utf8_lossy(until_nul(bytes)).into_owned();
        let number = || c_integer(&text()).unwrap_or(0) as i64;
        let input = &mut Input::new(&bytes, endian, "an option");
        Some(match id {
            id::DATE => Self::Date(number()),
            id::CPUSTAT => Self::CpuStat(text()),
            id::TRACECLOCK => Self::TraceClock(text()),
            id::UNAME => Self::Uname(text()),
            id::HOOK => Self::Hook(text()),
            id::OFFSET => Self::Offset(number()),
            id::VERSION => Self::Version(text()),
            id::PROCMAPS => Self::ProcMaps(text()),
            id::TRACEID => Self::TraceId(TraceId(input.u64().ok()?)),
            // A trace-cmd host writes a stub when it has no samples.
            id::TIME_SHIFT if bytes.len() >= 16 => Self::TimeShift(TimeShift::decode(input).ok()?),
            id::GUEST => Self::Guest(GuestOption::decode(input).ok()?),
            id::TSC2NSEC => Self::Tsc2Nsec(Tsc2Nsec {
                multiplier: input.u32().ok()?,
                shift: input.u32().ok()?,
                offset: input.u64().ok()?,
            }),
            _ => Self::Other { id, bytes: bytes.to_vec() },
        })
    }
}

impl GuestOption {
    fn decode(input: &mut Input<'_>) -> Result<Self, Error> {
        let (name, trace_id) = (input.name()?, TraceId(input.u64()?));
        let count =
            if input.left() == 0 { 0 } else { input.count("the vCPU count", limit::CPUS)? };
        let vcpus = (0..count).map(|_| Ok((Cpu(input.u32()?), Pid(input.u32()? as i32))));
        Ok(Self { name, trace_id, vcpus: vcpus.collect::<Result<_, Error>>()? })
    }
}

impl TimeShift {
    fn encode(&self, endian: Endian) -> Vec<u8> {
        let (mut out, mut fractions) = (Vec::new(), Vec::new());
        endian.put_u64(&mut out, self.host.0);
        endian.put_u32(&mut out, self.interpolate.into());
        endian.put_u32(&mut out, self.cpus.len() as u32);
        let unchanged = [Sample::new(Timestamp(0), 0)];
        for samples in &self.cpus {
            // trace-cmd reads out of bounds on an empty list.
            let samples = if samples.is_empty() { &unchanged } else { samples.as_slice() };
            endian.put_u32(&mut out, samples.len() as u32);
            samples.iter().for_each(|sample| endian.put_u64(&mut out, sample.time.0));
            samples.iter().for_each(|sample| endian.put_u64(&mut out, sample.offset as u64));
            samples.iter().for_each(|sample| endian.put_u64(&mut out, sample.scaling));
            samples.iter().for_each(|sample| endian.put_u64(&mut fractions, sample.fraction));
        }
        out.append(&mut fractions);
        out
    }

    fn decode(input: &mut Input<'_>) -> Result<Self, Error> {
        let (host, interpolate) = (TraceId(input.u64()?), input.u32()? & 1 != 0);
        let mut cpus = Vec::new();
        for _ in 0..input.count("the CPU count", limit::CPUS)? {
            let count = input.count("the sample count", input.left() / 24)?;
            let mut samples = vec![Sample::new(Timestamp(0), 0); count as usize];
            for sample in &mut samples {
                sample.time = Timestamp(input.u64()?);
            }
            for sample in &mut samples {
                sample.offset = input.u64()? as i64;
            }
            for sample in &mut samples {
                sample.scaling = input.u64()?;
            }
            cpus.push(samples);
        }
        // trace-cmd 2.9 wrote no fractions.
        if input.left() > 0 {
            for sample in cpus.iter_mut().flatten() {
                sample.fraction = input.u64()?;
            }
        }
        Ok(Self { host, interpolate, cpus })
    }
}
