//! Development tasks: the eBPF build, the lab, the demo and the benchmarks.

pub mod ebpf;
