//! What a machine records when it is given no `-e` or `-p`: all that the analyses need.

pub(super) const HOST: &[&str] = &[
    // When each vCPU is in its guest, and how long it polls before it sleeps.
    "kvm:kvm_entry",
    "kvm:kvm_exit",
    "kvm:kvm_vcpu_wakeup",
    // When its VMM calls it out, as for a pause.
    "kvm:kvm_userspace_exit",
    // Which MSR, port or address an exit was about.
    "kvm:kvm_msr",
    "kvm:kvm_pio",
    "kvm:kvm_mmio",
    "kvm:kvm_fast_mmio",
    "kvm:kvm_page_fault",
    // When a vCPU waits, on which CPU, and behind whom.
    "sched:sched_switch",
    "sched:sched_waking",
    "sched:sched_wakeup",
    "sched:sched_migrate_task",
    // Which process and which cgroup a task is in, and when a pid becomes another task's.
    "task:task_newtask",
    "cgroup:cgroup_attach_task",
    "cgroup:cgroup_mkdir",
    // Interrupts that take a vCPU's time.
    "irq:irq_handler_entry",
    "irq:irq_handler_exit",
    "irq:softirq_entry",
    "irq:softirq_exit",
    "irq_vectors:local_timer_entry",
    "irq_vectors:local_timer_exit",
    "irq_vectors:call_function_entry",
    "irq_vectors:call_function_exit",
    "irq_vectors:call_function_single_entry",
    "irq_vectors:call_function_single_exit",
    "irq_vectors:irq_work_entry",
    "irq_vectors:irq_work_exit",
    // The timers that end throttling.
    "timer:hrtimer_expire_entry",
];

pub(super) const GUEST: &[&str] = &[
    "sched:sched_switch",
    "sched:sched_waking",
    "sched:sched_wakeup",
    "sched:sched_wakeup_new",
    "sched:sched_migrate_task",
    "irq:irq_handler_entry",
    "irq:irq_handler_exit",
    "irq:softirq_entry",
    "irq:softirq_exit",
    "irq_vectors:local_timer_entry",
    "irq_vectors:local_timer_exit",
    // When a timer was due, and which wake-ups are its doing.
    "timer:hrtimer_start",
    "timer:hrtimer_expire_entry",
    "timer:hrtimer_expire_exit",
];
