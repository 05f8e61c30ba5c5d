//! What a machine records when it is given no `-e` or `-p`: all that the analyses need.

pub(super) const HOST: &[&str] = &[
    "kvm:kvm_entry",
    "kvm:kvm_exit",
    "kvm:kvm_vcpu_wakeup",
    "sched:sched_switch",
    "sched:sched_waking",
    "sched:sched_wakeup",
];

pub(super) const GUEST: &[&str] = &[
    "sched:sched_switch",
    "sched:sched_waking",
    "sched:sched_wakeup",
    "sched:sched_wakeup_new",
    "irq:irq_handler_entry",
    "irq:irq_handler_exit",
    "irq:softirq_entry",
    "irq:softirq_exit",
    "irq_vectors:local_timer_entry",
    "irq_vectors:local_timer_exit",
    "timer:hrtimer_start",
    "timer:hrtimer_expire_entry",
    "timer:hrtimer_expire_exit",
];
