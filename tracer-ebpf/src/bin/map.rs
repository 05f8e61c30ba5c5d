//! PLACEHOLDER
#![no_std]
#![no_main]

use aya_ebpf::{
    Global,
    macros::{map, raw_tracepoint},
    programs::RawTracePointContext,
};
use tracer_ebpf::{Rings, read};

tracer_ebpf::object!();

#[unsafe(no_mangle)]
static VCPU_ID: Global<u32> = Global::new(0);
#[map]
static EVENTS: Rings<u64> = Rings::new();

#[raw_tracepoint]
fn entry(ctx: RawTracePointContext) {
    let id: u32 = read(ctx.arg(0), VCPU_ID.load()).unwrap_or(0);
    aya_log_ebpf::debug!(&ctx, "vCPU {}", id);
    EVENTS.send(&ctx, &u64::from(id));
}
