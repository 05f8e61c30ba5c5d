//! How fast the TSC ticks, and whether it can be relied on.

use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;
use std::{fs, io, ptr, thread};

use anyhow::{Result, ensure};
use log::debug;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::time::ClockId;

use super::{Reader, nanoseconds};
use crate::base::clock::Clock;
use crate::format::dat::Tsc2Nsec;
use crate::kernel::{arch, starvation};

/// Why the TSC may differ between CPUs or change its rate, if the kernel gives reason to think so.
/// KVM then gives a vCPU a new TSC offset each time that its thread gets a CPU.
pub(crate) fn tsc_instability() -> Option<String> {
    let read = |name: &str| {
        fs::read_to_string(format!("/sys/devices/system/clocksource/clocksource0/{name}")).ok()
    };
    if !arch::HAS_TSC {
        return None;
    }
    instability(read("current_clocksource")?.trim(), &read("available_clocksource")?)
}

/// The kernel lists its clock sources best first. It leaves an unstable TSC out, or puts it last.
fn instability(current: &str, available: &str) -> Option<String> {
    let mut above_jiffies =
        available.split_whitespace().take_while(|name| !name.contains("jiffies"));
    let is_offered = above_jiffies.any(|name| name == "tsc" || name == "tsc-early");
    let is_stable = match current {
        // Hyper-V's page of TSC corrections is one of these, and KVM relies on it too.
        _ if current.contains("tsc") => true,
        // A machine that is itself a guest may prefer its host's clock to a good TSC.
        "kvm-clock" | "xen" => is_offered,
        _ => false,
    };
    (!is_stable).then(|| format!("the TSC is unstable (the kernel keeps time with {current})"))
}

/// The kernel's own conversion from cycles to nanoseconds, or a measured one where perf gives none.
pub(crate) fn tsc_to_ns() -> Result<Tsc2Nsec> {
    ensure!(arch::HAS_TSC, "only x86 has the x86-tsc clock");
    match from_perf() {
        Ok(Some(conversion)) => return Ok(conversion),
        Ok(None) => debug!("perf does not know the TSC's rate; measuring it"),
        Err(error) => debug!("cannot ask perf for the TSC's rate ({error}); measuring it"),
    }
    // With brackets of some 100 ns, this is good to a few parts in a million.
    let hz = measure(Duration::from_millis(50))?;
    Ok(fit((1e9 / hz * (1u64 << 32) as f64).round() as u64, 32))
}

/// The TSC's ticks in a second, good enough to tell whether it is scaled.
pub(crate) fn tsc_hz() -> Result<f64> {
    match from_perf() {
        Ok(Some(tsc)) => Ok(1e9 * (1u64 << tsc.shift) as f64 / f64::from(tsc.multiplier)),
        _ => measure(Duration::from_millis(20)),
    }
}

fn measure(period: Duration) -> Result<f64> {
    let mut reader = Reader::open(&Clock::Tsc)?;
    let mut pair = || -> Result<(u64, u64)> {
        let (cycles, time) = reader.tightest(|| nanoseconds(ClockId::MonotonicRaw))?;
        Ok((cycles.from.0.midpoint(cycles.to.0), time))
    };
    let start = pair()?;
    thread::sleep(period);
    let end = pair()?;
    ensure!(end.0 > start.0, "the TSC does not run steadily");
    Ok((end.0 - start.0) as f64 * 1e9 / (end.1 - start.1) as f64)
}

/// trace-cmd takes the multiplier as signed.
fn fit(mut multiplier: u64, mut shift: u32) -> Tsc2Nsec {
    while shift > 0 && (multiplier >> 31 != 0 || shift > 32) {
        (multiplier, shift) = (multiplier.div_ceil(2), shift - 1);
    }
    Tsc2Nsec { multiplier: multiplier as u32, shift, offset: 0 }
}

/// The start of `struct perf_event_mmap_page`.
#[repr(C)]
#[derive(Clone, Copy)]
struct PerfPage {
    _counters: [u64; 5],
    capabilities: u64,
    _counter_width: u16,
    time_shift: u16,
    time_mult: u32,
}

fn from_perf() -> io::Result<Option<Tsc2Nsec>> {
    const CAP_USER_TIME: u64 = 1 << 3;
    const FLAG_FD_CLOEXEC: libc::c_ulong = 1 << 3;
    // A machine's first such event waits for a grace period.
    starvation::ensure_none().map_err(io::Error::other)?;
    // The first version of `struct perf_event_attr`: the software event "dummy", disabled and
    // without the kernel or the hypervisor, which needs no privilege.
    let attributes: [u64; 8] = [1 | 64 << 32, 9, 0, 0, 0, 1 | 1 << 5 | 1 << 6, 0, 0];
    // SAFETY: the call only reads `attributes`, and returns a descriptor that nobody else owns.
    let event = unsafe {
        match libc::syscall(libc::SYS_perf_event_open, &attributes, 0, -1, -1, FLAG_FD_CLOEXEC) {
            ..0 => return Err(io::Error::last_os_error()),
            fd => OwnedFd::from_raw_fd(fd as i32),
        }
    };
    let size = rustix::param::page_size();
    // SAFETY: the mapping is new, larger than a `PerfPage`, and not used after it is removed.
    let page = unsafe {
        let mapped = mmap(ptr::null_mut(), size, ProtFlags::READ, MapFlags::SHARED, &event, 0)?;
        let page = mapped.cast::<PerfPage>().read_volatile();
        munmap(mapped, size)?;
        page
    };
    let known = page.capabilities & CAP_USER_TIME != 0 && page.time_mult != 0;
    Ok(known.then(|| fit(page.time_mult.into(), page.time_shift.into())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clock_sources_tell_whether_the_tsc_is_stable() {
        for (current, available, is_stable) in [
            ("tsc", "tsc hpet acpi_pm \n", true),
            ("kvm-clock", "kvm-clock tsc acpi_pm \n", true),
            ("hyperv_clocksource_tsc_page", "hyperv_clocksource_tsc_page acpi_pm \n", true),
            ("hpet", "hpet acpi_pm \n", false),
            ("hpet", "tsc hpet acpi_pm \n", false),
            ("kvm-clock", "kvm-clock acpi_pm \n", false),
            ("kvm-clock", "kvm-clock refined-jiffies jiffies tsc \n", false),
        ] {
            assert_eq!(instability(current, available).is_none(), is_stable, "{available}");
        }
    }

    #[test]
    fn a_slow_tsc_keeps_its_multiplier_positive_for_stock_readers() {
        let gigahertz = fit(1 << 32, 32);
        assert!(gigahertz.multiplier < 1 << 31);
        assert_eq!(gigahertz.nanoseconds(123_456_789), 123_456_789);
    }

    #[test]
    fn a_seconds_cycles_convert_to_a_second() {
        let cycles = measure(Duration::from_millis(20)).unwrap() as u64;
        assert!(tsc_to_ns().unwrap().nanoseconds(cycles).abs_diff(1_000_000_000) < 5_000_000);
    }
}
