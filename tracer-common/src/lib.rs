//! The records that pass between the eBPF programs and user space.
#![no_std]

pub mod container;
pub mod map;
pub mod stacks;
pub mod stalls;
pub mod sync;
