//! The uevents that the kernel sends when a VM is created.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::process_of;
use crate::base::ids::Pid;

/// The multicast group of the kernel's own messages.
const FROM_KERNEL: u32 = 1;

/// As a file descriptor, this polls as readable when there may be news.
pub(crate) struct Creations(OwnedFd);

impl Creations {
    pub(crate) fn listen() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(
            AddressFamily::NETLINK,
            SocketType::DGRAM,
            flags,
            Some(KOBJECT_UEVENT),
        )?;
        net::bind(&socket, &SocketAddrNetlink::new(0, FROM_KERNEL))?;
        Ok(Self(socket))
    }

    /// The processes that have created a VM since the last call, and are still there.
    pub(crate) fn take(&self) -> Vec<Pid> {
        let (mut message, mut processes) = ([0; 4096], Vec::new());
        while let Ok((length, _)) = net::recv(&self.0, &mut message, RecvFlags::empty()) {
            processes.extend(creator(&message[..length]).and_then(process_of));
        }
        processes
    }
}

impl AsFd for Creations {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn creator(message: &[u8]) -> Option<Pid> {
    let lines = || str::from_utf8(message).unwrap_or_default().split('\0');
    let has = |wanted: &str| lines().any(|line| line == wanted);
    if !has("DEVPATH=/devices/virtual/misc/kvm") || !has("EVENT=create") {
        return None;
    }
    lines().find_map(|line| line.strip_prefix("PID=")?.parse().ok()).map(Pid)
}
