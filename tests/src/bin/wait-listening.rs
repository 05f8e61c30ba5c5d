//! `wait-listening PORT`: waits until something listens on that vsock or TCP port of this machine.
//!
//! It asks the kernel, since a trial connection would count as a client.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, netlink};

const PATIENCE: Duration = Duration::from_secs(60);
/// The state `TCP_LISTEN`, which vsock uses too.
const LISTEN: u32 = 10;

fn main() -> Result<()> {
    let port = env::args().nth(1).context("usage: wait-listening PORT")?.parse()?;
    let start = Instant::now();
    while !on_vsock(port)? && !on_tcp(port) {
        ensure!(start.elapsed() < PATIENCE, "nothing listens on port {port}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

fn on_tcp(port: u32) -> bool {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        fields[1].ends_with(&format!(":{port:04X}")) && fields[3] == format!("{LISTEN:02X}")
    })
}

/// See `linux/vm_sockets_diag.h`.
fn on_vsock(port: u32) -> Result<bool> {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u32;
    let header = [40, SOCK_DIAG_BY_FAMILY | flags << 16, 0, 0];
    let query = [libc::AF_VSOCK as u32, 1 << LISTEN, 0, 0, 0, 0];
    let request: Vec<u8> = header.into_iter().chain(query).flat_map(u32::to_le_bytes).collect();

    let socket = net::socket(AddressFamily::NETLINK, SocketType::RAW, Some(netlink::SOCK_DIAG))?;
    net::send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 8192];
    let (length, _) = net::recv(&socket, &mut reply, RecvFlags::empty())?;
    // Each socket is a header of 16 bytes and a body of 32, whose third word is the local port.
    Ok(reply[..length].chunks_exact(48).any(|message| message[24..28] == port.to_le_bytes()))
}
