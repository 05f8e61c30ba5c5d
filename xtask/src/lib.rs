//! Development tasks: the eBPF build, the lab, the demo and the benchmarks.

pub mod arch;
pub mod bench;
pub mod cargo;
pub mod debian;
pub mod demo;
pub mod dist;
pub mod ebpf;
pub mod lab;
pub mod large_host;
pub mod licences;
pub mod native;
pub mod pair;
pub mod plants;
pub mod process;
pub mod python;
pub mod test;
