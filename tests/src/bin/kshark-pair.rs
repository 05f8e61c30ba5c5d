//! `kshark-pair HOST.dat [GUEST.dat...]`: asks KernelShark's library to load and pair the files.
//!
//! It prints each stream and the vCPU map, and succeeds if every guest CPU has a host thread of
//! its own. It is a program because the library keeps global state. The structures are those of
//! libkshark 2.2 and later. Debian 12's build reads zstd but not zlib.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{env, mem, ptr, slice};

use anyhow::{Context, Result, ensure};

type Session = *mut c_void;

/// `kshark_entry`.
#[repr(C)]
struct Entry {
    next: *const Entry,
    visible: u16,
    stream: i16,
    event: i16,
    cpu: i16,
    pid: i32,
    offset: i64,
    time: i64,
}

/// The start of `kshark_data_stream`.
#[repr(C)]
struct Stream {
    id: i16,
    cpus: c_int,
}

/// `kshark_host_guest_map`.
#[repr(C)]
struct Pairing {
    guest: c_int,
    host: c_int,
    name: *const c_char,
    vcpus: c_int,
    threads: *const c_int,
}

struct Library {
    instance: extern "C" fn(&mut Session) -> bool,
    open: unsafe extern "C" fn(Session, *const c_char) -> c_int,
    stream: unsafe extern "C" fn(Session, c_int) -> *const Stream,
    load: unsafe extern "C" fn(Session, &mut *const &'static Entry) -> isize,
    pairings: extern "C" fn(&mut *const Pairing) -> c_int,
}

impl Library {
    fn open() -> Result<Self> {
        // SAFETY: each symbol becomes a pointer to a function of the type that its header gives.
        unsafe {
            let handle = libc::dlopen(c"libkshark.so.2".as_ptr(), libc::RTLD_NOW);
            ensure!(!handle.is_null(), "cannot load libkshark.so.2: install libkshark2");
            let find = |name: &CStr| {
                ptr::NonNull::new(libc::dlsym(handle, name.as_ptr()))
                    .context("a function is missing")
            };
            Ok(Self {
                instance: mem::transmute_copy(&find(c"kshark_instance")?),
                open: mem::transmute_copy(&find(c"kshark_open")?),
                stream: mem::transmute_copy(&find(c"kshark_get_data_stream")?),
                load: mem::transmute_copy(&find(c"kshark_load_all_entries")?),
                pairings: mem::transmute_copy(&find(c"kshark_tracecmd_get_hostguest_mapping")?),
            })
        }
    }
}

/// # Safety
/// Unless it is null, `start` points to `count` values that are never freed.
unsafe fn array<T>(start: *const T, count: isize) -> &'static [T] {
    match usize::try_from(count) {
        // SAFETY: the caller says so.
        Ok(count) if !start.is_null() => unsafe { slice::from_raw_parts(start, count) },
        _ => &[],
    }
}

fn main() -> Result<()> {
    let paths: Vec<_> = env::args().skip(1).collect();
    ensure!(!paths.is_empty(), "usage: kshark-pair HOST.dat [GUEST.dat...]");
    let library = Library::open()?;
    let mut session = ptr::null_mut();
    ensure!((library.instance)(&mut session), "KernelShark does not start");

    let mut streams = Vec::new();
    for path in &paths {
        let name = CString::new(path.as_str())?;
        // SAFETY: the session is live and the name ends in a zero.
        let id = unsafe { (library.open)(session, name.as_ptr()) };
        ensure!(id >= 0, "KernelShark refuses {path} ({id})");
        // SAFETY: the session keeps the stream that it has just opened.
        streams.push((id, unsafe { (*(library.stream)(session, id)).cpus }));
    }
    let mut rows = ptr::null();
    // SAFETY: the session is live.
    let count = unsafe { (library.load)(session, &mut rows) };
    ensure!(count >= 0, "KernelShark cannot load the events ({count})");
    // SAFETY: the library has handed over that many.
    let entries = unsafe { array(rows, count) };
    let of_stream = |id| entries.iter().filter(move |entry| c_int::from(entry.stream) == id);
    for (path, &(id, cpus)) in paths.iter().zip(&streams) {
        let times = || of_stream(id).map(|entry| entry.time);
        let (first, last) = (times().min().unwrap_or(0), times().max().unwrap_or(0));
        let count = times().count();
        println!("stream {id} {path}: cpus={cpus} entries={count} first_ns={first} last_ns={last}");
    }

    let mut pairings = ptr::null();
    let count = (library.pairings)(&mut pairings);
    // SAFETY: the library has handed over that many.
    let pairings = unsafe { array(pairings, count as isize) };
    for (path, &(id, cpus)) in paths.iter().zip(&streams).skip(1) {
        let pairing = pairings.iter().find(|pairing| pairing.guest == id);
        let pairing = pairing.with_context(|| format!("{path} is paired with no host"))?;
        // SAFETY: a pairing has a name, and a thread for each vCPU.
        let (name, threads) = unsafe {
            (CStr::from_ptr(pairing.name), array(pairing.threads, pairing.vcpus as isize))
        };
        println!("guest {name:?}: stream {id} on host stream {}", pairing.host);
        for (vcpu, &pid) in threads.iter().enumerate() {
            let count = of_stream(pairing.host).filter(|entry| entry.pid == pid).count();
            println!("  vcpu {vcpu} -> host pid {pid} host_entries={count}");
        }
        let distinct: BTreeSet<_> = threads.iter().filter(|&&pid| pid > 0).collect();
        let complete = distinct.len() == threads.len() && threads.len() >= cpus.max(1) as usize;
        ensure!(complete, "{path} has {cpus} CPUs, but its host threads are {threads:?}");
    }
    Ok(())
}
