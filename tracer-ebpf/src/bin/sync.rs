//! PLACEHOLDER
#![no_std]
#![no_main]

tracer_ebpf::object!();
