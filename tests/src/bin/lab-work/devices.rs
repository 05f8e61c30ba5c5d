//! Requests to a disk or through a network card, each timed by itself.

use std::fs::File;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::OFlags;
use rustix::net::{AddressFamily, SocketType, ipproto, socket};

use super::timed;

const BLOCK: u64 = 4096;
/// Those of the first 16 MiB.
const BLOCKS: u64 = 4096;
const FAR: u64 = 32 << 20;
/// Odd, so that no block comes twice, and large, so that no two requests can be merged.
const STRIDE: u64 = 1237;

#[repr(align(4096))]
struct Block([u8; BLOCK as usize]);

fn print(times: impl IntoIterator<Item = (u64, Duration)>) {
    let lines = times.into_iter().map(|(key, time)| format!("{key} {}\n", time.as_nanos()));
    print!("{}", lines.collect::<String>());
}

pub(super) fn use_disk(device: &str, count: u64, words: &[&str]) -> Result<()> {
    let value = |name| words.iter().find_map(|word| word.strip_prefix(name)).map(str::parse::<u64>);
    let (depth, far) = (value("depth=").unwrap_or(Ok(1))?, value("far=").unwrap_or(Ok(u64::MAX))?);
    let direct = OFlags::DIRECT.bits() as i32;
    let disk = File::options().read(true).write(true).custom_flags(direct).open(device)?;
    let (next, start) = (AtomicU64::new(1), Barrier::new(depth as usize));
    let work = || {
        let (mut block, mut times) = (Box::new(Block([1; BLOCK as usize])), Vec::new());
        start.wait();
        loop {
            let number = next.fetch_add(1, Ordering::Relaxed);
            if number > count {
                return anyhow::Ok(times);
            }
            let offset = number * STRIDE % BLOCKS * BLOCK + if number % far == 0 { FAR } else { 0 };
            let time = if words.contains(&"flush") {
                disk.write_all_at(&block.0, offset)?;
                timed(|| Ok(disk.sync_data()?))?
            } else if words.contains(&"write") {
                timed(|| Ok(disk.write_all_at(&block.0, offset)?))?
            } else {
                timed(|| Ok(disk.read_exact_at(&mut block.0, offset)?))?
            };
            times.push((offset / 512, time));
        }
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..depth).map(|_| scope.spawn(work)).collect();
        threads.into_iter().try_for_each(|one| one.join().expect("no thread panics").map(print))
    })
}

pub(super) fn ping(address: Ipv4Addr, count: u64, gap: Duration) -> Result<()> {
    const ECHO_REQUEST: [u8; 16] = [8, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8];

    std::fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0")?;
    // The kernel fills in the rest of the header.
    let echo =
        UdpSocket::from(socket(AddressFamily::INET, SocketType::DGRAM, Some(ipproto::ICMP))?);
    echo.connect((address, 0))?;
    echo.set_read_timeout(Some(Duration::from_secs(20)))?;
    let mut times = Vec::new();
    for number in 0..count {
        let time = timed(|| {
            echo.send(&ECHO_REQUEST)?;
            Ok(echo.recv(&mut [0; 64]).map(drop)?)
        })?;
        times.push((number, time));
        thread::sleep(gap);
    }
    print(times);
    Ok(())
}
