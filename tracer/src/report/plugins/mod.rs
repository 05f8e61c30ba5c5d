//! The events that trace-cmd prints its own way, and not by their formats.
//!
//! Each function here prepares a [`Body`] for one format. It returns `None` if the format lacks a
//! field that it needs, and the kernel's own format then serves.

mod arch;
mod arguments;
mod function;
mod graph;

mod others;
mod sched;

pub(super) use function::CallStack;
pub(super) use others::trace_printk;

use arch::x86;

use super::Style;
use super::body::Body;
use super::names::MachineNames;
use crate::format::bytes::{Endian, sign_extend};
use crate::format::event::{Format, Integer};
use crate::timeline::Event;

pub(super) fn find<'a>(
    format: &'a Format,
    names: &MachineNames<'a>,
    style: &Style,
) -> Option<Body<'a>> {
    let options = style.options;
    match (format.system.as_str(), format.name.as_str()) {
        _ if style.no_plugins => None,
        // A graph joins two events in one line, which JSON does not.
        ("ftrace", "funcgraph_entry" | "fgraph_retaddr_entry") if !style.json => {
            graph::entry(format, names, options)
        }
        ("ftrace", "funcgraph_exit") if !style.json => graph::exit(format, options),
        _ if style.only_graphs => None,
        ("ftrace", "function") => function::call(format, options),
        ("ftrace", "func_repeats") => function::repeats(format, style),
        ("ftrace", "kernel_stack") => function::stack(format, options),
        ("ftrace", "raw_data") => others::raw_data(format),
        ("sched", "sched_switch") => sched::switch(format),
        ("sched", "sched_wakeup" | "sched_wakeup_new") => sched::wakeup(format),
        ("kvm", "kvm_entry") => x86::entry(format),
        ("kvm", "kvm_exit") => x86::exit(format, names),
        ("kvm", "kvm_emulate_insn") => x86::instruction(format),
        ("kvm", "kvm_nested_vmexit") => x86::nested_exit(format, names, true),
        ("kvm", "kvm_nested_vmexit_inject") => x86::nested_exit(format, names, false),
        (
            "kvmmmu",
            "kvm_mmu_get_page"
            | "kvm_mmu_sync_page"
            | "kvm_mmu_unsync_page"
            | "kvm_mmu_zap_page"
            | "kvm_mmu_prepare_zap_page",
        ) => x86::shadow_page(format),
        ("timer", "hrtimer_start") => others::timer_start(format),
        ("timer", "hrtimer_expire_entry") => others::timer_expiry(format),
        (
            "kmem",
            "kmalloc"
            | "kmalloc_node"
            | "kfree"
            | "kmem_cache_alloc"
            | "kmem_cache_alloc_node"
            | "kmem_cache_free",
        ) => others::allocation(format, names),
        ("syscalls", "sys_enter_futex") => others::futex(format, names),
        ("tlb", "tlb_flush") => others::tlb_flush(format, names),
        ("mac80211", "drv_bss_info_changed") => others::bss_change(format),
        _ => None,
    }
}

/// Whether a plugin may go by other events of the CPU to print this kind.
pub(super) fn has_context(format: &Format) -> bool {
    format.system == "ftrace"
        && ["func", "fgraph"].iter().any(|start| format.name.starts_with(start))
}

/// The fields with the pids of the tasks that a plugin may learn the names of.
pub(super) fn named_tasks(format: &Format) -> Vec<Integer> {
    let fields: &[&str] = match (format.system.as_str(), format.name.as_str()) {
        ("sched", "sched_switch") => &["prev_pid", "next_pid"],
        ("sched", "sched_wakeup" | "sched_wakeup_new") => &["pid"],
        _ => &[],
    };
    fields.iter().filter_map(|name| Integer::new(format.field(name)?)).collect()
}

/// Where an integer field lies.
#[derive(Clone, Copy)]
struct NumberField {
    offset: usize,
    size: usize,
    endian: Endian,
}

impl NumberField {
    fn of(format: &Format, name: &str) -> Option<Self> {
        let field = format.field(name).filter(|field| matches!(field.size, 1 | 2 | 4 | 8))?;
        Some(Self { offset: field.offset, size: field.size, endian: field.endian })
    }

    fn all<const N: usize>(format: &Format, names: [&str; N]) -> Option<[Self; N]> {
        let found: Option<Vec<_>> = names.iter().map(|name| Self::of(format, name)).collect();
        found?.try_into().ok()
    }

    /// Without sign extension. What lies beyond the payload is 0.
    #[inline]
    fn get(self, event: &Event<'_>) -> u64 {
        self.endian.uint(event.payload(), self.offset, self.size).unwrap_or(0)
    }

    #[inline]
    fn signed(self, event: &Event<'_>) -> i64 {
        sign_extend(self.get(event), self.size)
    }
}
