//! The smallest VMM that can put the map to the test. Its threads have no names of their own.
//!
//! `tiny-vm COMMAND...` carries out its commands in order, and then waits to be killed. Each vCPU
//! starts in real mode. For each vCPU that gets a thread, it prints `vcpu ID TID`.
//!
//! | Command | What it does |
//! |---|---|
//! | `vm` | Makes a VM, which later commands are about |
//! | `cid=CID` | Takes a vhost-vsock device with this CID |
//! | `vcpu=ID` | Makes a vCPU, and does not run it |
//! | `run=ID` | Runs it to its first halt on a new thread, which then sleeps |
//! | `vcpus=N` | Makes and runs the vCPUs 0 to N - 1 |
//! | `spin=ID` | Runs it for ever on a new thread, exiting all the while |
//! | `storm=ID:N` | Has it exit N times within the kernel, with a halt after each 8, and prints `storm NANOSECONDS` |
//! | `tsc=ID:N` | Writes its TSC N times, with another value each time |
//! | `fork` | Starts a child that keeps the VM's files open, and prints `child PID` |
//! | `close` | Destroys the VM |
//! | `churn=N` | Starts N processes, one after another, that each run a VM and end |
//! | `wait=FILE` | Prints `waiting FILE`, and waits until that exists |
//! | `exit` | Ends the process |
//!
//! `-name NAME` is skipped: it is there for the map to read.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, bail, ensure};

const KVM_CREATE_VM: u64 = 0xae01;
const KVM_CREATE_VCPU: u64 = 0xae41;
const KVM_SET_USER_MEMORY_REGION: u64 = 0x4020_ae46;
const KVM_SET_TSS_ADDR: u64 = 0xae47;
const KVM_RUN: u64 = 0xae80;
const KVM_SET_MSRS: u64 = 0x4008_ae89;
const VHOST_SET_OWNER: u64 = 0xaf01;
const VHOST_VSOCK_SET_GUEST_CID: u64 = 0x4008_af60;
const MSR_TSC: u64 = 0x10;

const CPUIDS_PER_HALT: u64 = 8;
/// At the reset vector: `mov si, 8; again: cpuid; dec si; jnz again; hlt; jmp` to the start.
const CODE: [u8; 11] =
    [0xbe, CPUIDS_PER_HALT as u8, 0, 0x0f, 0xa2, 0x4e, 0x75, 0xfb, 0xf4, 0xeb, 0xf5];

/// The last page below 4 GiB, where a CPU starts.
#[repr(C, align(4096))]
struct Rom([u8; 4096]);

/// Makes a request whose argument is a number, or the address of all that it reads.
fn ioctl(file: &File, request: u64, argument: u64) -> Result<i32> {
    // SAFETY: none of our requests writes to this process's memory.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), request, argument) };
    ensure!(result >= 0, "ioctl {request:#x}: {}", io::Error::last_os_error());
    Ok(result)
}

fn create(file: &File, request: u64, argument: u64) -> Result<File> {
    let descriptor = ioctl(file, request, argument)?;
    // SAFETY: the request has just made this descriptor.
    Ok(unsafe { File::from_raw_fd(descriptor) })
}

fn open(path: &str) -> Result<File> {
    File::options().read(true).write(true).open(path).with_context(|| format!("cannot open {path}"))
}

struct Vm {
    file: File,
    vcpus: BTreeMap<u64, Arc<File>>,
}

impl Vm {
    fn new() -> Result<Self> {
        let file = create(&open("/dev/kvm")?, KVM_CREATE_VM, 0)?;
        let rom = Box::leak(Box::new(Rom([0; 4096])));
        rom.0[0xff0..][..CODE.len()].copy_from_slice(&CODE);
        // The slot and flags, the guest's address, the size, and our address.
        let region: [u64; 4] = [0, 0xffff_f000, 4096, rom.0.as_ptr() as u64];
        ioctl(&file, KVM_SET_TSS_ADDR, 0xfffb_d000)?;
        ioctl(&file, KVM_SET_USER_MEMORY_REGION, region.as_ptr() as u64)?;
        Ok(Self { file, vcpus: BTreeMap::new() })
    }

    fn add_vcpu(&mut self, id: u64) -> Result<()> {
        self.vcpus.insert(id, Arc::new(create(&self.file, KVM_CREATE_VCPU, id)?));
        Ok(())
    }

    fn vcpu(&self, id: u64) -> Result<&Arc<File>> {
        self.vcpus.get(&id).with_context(|| format!("there is no vCPU {id}"))
    }

    /// Returns when the new thread has run the vCPU once.
    fn run_on_new_thread(&self, id: u64, for_ever: bool) -> Result<()> {
        let vcpu = Arc::clone(self.vcpu(id)?);
        let (report, outcome) = mpsc::channel();
        thread::Builder::new().stack_size(64 << 10).spawn(move || {
            let first = ioctl(&vcpu, KVM_RUN, 0).map(|_| rustix::thread::gettid().as_raw_pid());
            let vcpu = for_ever.then_some(vcpu);
            let _ = report.send(first);
            while vcpu.as_ref().is_some_and(|vcpu| ioctl(vcpu, KVM_RUN, 0).is_ok()) {}
            sleep_for_ever()
        })?;
        println!("vcpu {id} {}", outcome.recv()??);
        Ok(())
    }

    fn storm(&self, id: u64, exits: u64) -> Result<()> {
        let (vcpu, start) = (self.vcpu(id)?, Instant::now());
        for _ in 0..exits / CPUIDS_PER_HALT {
            ioctl(vcpu, KVM_RUN, 0)?;
        }
        println!("storm {}", start.elapsed().as_nanos());
        Ok(())
    }

    fn write_tsc(&self, id: u64, times: u64) -> Result<()> {
        for step in 1..=times {
            // KVM takes values within a second of each other as meant to be the same.
            let one_msr: [u64; 3] = [1, MSR_TSC, step << 40];
            ensure!(
                ioctl(self.vcpu(id)?, KVM_SET_MSRS, one_msr.as_ptr() as u64)? == 1,
                "TSC not set"
            );
        }
        Ok(())
    }
}

fn sleep_for_ever() -> ! {
    loop {
        thread::park();
    }
}

fn take_cid(cid: u64) -> Result<File> {
    let device = open("/dev/vhost-vsock")?;
    ioctl(&device, VHOST_SET_OWNER, 0)?;
    ioctl(&device, VHOST_VSOCK_SET_GUEST_CID, &raw const cid as u64)?;
    Ok(device)
}

fn fork() -> Result<()> {
    // SAFETY: the child calls nothing but `pause`, which is safe after a fork.
    match unsafe { libc::fork() } {
        0 => loop {
            // SAFETY: `pause` has no preconditions.
            unsafe { libc::pause() };
        },
        ..0 => bail!("cannot fork: {}", io::Error::last_os_error()),
        child => println!("child {child}"),
    }
    Ok(())
}

fn churn(count: u64) -> Result<()> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["vm", "vcpus=1", "exit"]).stdout(Stdio::null());
    for _ in 0..count {
        ensure!(command.status()?.success(), "a short-lived VM failed");
    }
    Ok(())
}

fn main() -> Result<()> {
    let (mut vms, mut devices) = (Vec::<Vm>::new(), Vec::new());
    let mut words = env::args().skip(1);
    while let Some(word) = words.next() {
        let (command, value) = word.split_once('=').unwrap_or((&word, ""));
        let numbers: Vec<u64> = value.split(':').flat_map(str::parse).collect();
        match (command, &numbers[..], vms.last_mut()) {
            ("-name", ..) => drop(words.next()),
            ("vm", ..) => vms.push(Vm::new()?),
            ("cid", &[cid], _) => devices.push(take_cid(cid)?),
            ("vcpu", &[id], Some(vm)) => vm.add_vcpu(id)?,
            ("run", &[id], Some(vm)) => vm.run_on_new_thread(id, false)?,
            ("spin", &[id], Some(vm)) => vm.run_on_new_thread(id, true)?,
            ("vcpus", &[count], Some(vm)) => {
                for id in 0..count {
                    vm.add_vcpu(id)?;
                    vm.run_on_new_thread(id, false)?;
                }
            }
            ("storm", &[id, exits], Some(vm)) => vm.storm(id, exits)?,
            ("tsc", &[id, times], Some(vm)) => vm.write_tsc(id, times)?,
            ("fork", ..) => fork()?,
            ("close", ..) => drop(vms.pop()),
            ("churn", &[count], _) => churn(count)?,
            ("wait", ..) => {
                println!("waiting {value}");
                while !Path::new(value).exists() {
                    thread::sleep(Duration::from_millis(50));
                }
            }
            ("exit", ..) => return Ok(()),
            _ => bail!("cannot carry out `{word}`"),
        }
    }
    println!("ready");
    sleep_for_ever()
}
