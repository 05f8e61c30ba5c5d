//! What the eBPF programs share.
#![no_std]
