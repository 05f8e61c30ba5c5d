//! The field numbers and enum values that are used of Perfetto's `perfetto_trace.proto`.

/// `Trace`.
pub(super) mod trace {
    pub(crate) const PACKET: u32 = 1;
}

/// `TracePacket`.
pub(super) mod packet {
    pub(crate) const FTRACE_EVENTS: u32 = 1;
    pub(crate) const PROCESS_TREE: u32 = 2;
    pub(crate) const TIMESTAMP: u32 = 8;
    pub(crate) const SEQUENCE_ID: u32 = 10;
    pub(crate) const TRACK_EVENT: u32 = 11;
    pub(crate) const INTERNED_DATA: u32 = 12;
    pub(crate) const SEQUENCE_FLAGS: u32 = 13;
    pub(crate) const SYSTEM_INFO: u32 = 45;
    pub(crate) const COMPRESSED_PACKETS: u32 = 50;
    pub(crate) const TRACK_DESCRIPTOR: u32 = 60;
    pub(crate) const FIRST_ON_SEQUENCE: u32 = 87;
    pub(crate) const STATE_CLEARED: u64 = 1;
    pub(crate) const NEEDS_STATE: u64 = 2;
}

/// `ProcessTree`, and each of its `Process`es and `Thread`s.
pub(super) mod tree {
    pub(crate) const PROCESS: u32 = 1;
    pub(crate) const THREAD: u32 = 2;
    pub(crate) const PID: u32 = 1;
    pub(crate) const CMDLINE: u32 = 3;
    pub(crate) const TID: u32 = 1;
    pub(crate) const TGID: u32 = 3;
}

/// `SystemInfo`.
pub(super) mod system_info {
    pub(crate) const UTSNAME: u32 = 1;
}

/// `Utsname`.
pub(super) mod utsname {
    pub(crate) const SYSNAME: u32 = 1;
    pub(crate) const RELEASE: u32 = 3;
}

/// `FtraceEventBundle`.
pub(super) mod bundle {
    pub(crate) const CPU: u32 = 1;
    pub(crate) const EVENT: u32 = 2;
    pub(crate) const LOST_EVENTS: u32 = 3;
}

/// `FtraceEvent`.
pub(super) mod ftrace {
    pub(crate) const TIMESTAMP: u32 = 1;
    pub(crate) const PID: u32 = 2;
    pub(crate) const SCHED_SWITCH: u32 = 4;
    pub(crate) const COMMON_FLAGS: u32 = 5;
    pub(crate) const SCHED_WAKING: u32 = 20;
}

/// `SchedSwitchFtraceEvent`.
pub(super) mod switch {
    pub(crate) const PREV_COMM: u32 = 1;
    pub(crate) const PREV_PID: u32 = 2;
    pub(crate) const PREV_PRIO: u32 = 3;
    pub(crate) const PREV_STATE: u32 = 4;
    pub(crate) const NEXT_COMM: u32 = 5;
    pub(crate) const NEXT_PID: u32 = 6;
    pub(crate) const NEXT_PRIO: u32 = 7;
}

/// `SchedWakingFtraceEvent`.
pub(super) mod waking {
    pub(crate) const COMM: u32 = 1;
    pub(crate) const PID: u32 = 2;
    pub(crate) const PRIO: u32 = 3;
    pub(crate) const TARGET_CPU: u32 = 5;
}

/// `TrackDescriptor`, and its `ProcessDescriptor` and `ThreadDescriptor`.
pub(super) mod track {
    pub(crate) const UUID: u32 = 1;
    pub(crate) const NAME: u32 = 2;
    pub(crate) const PROCESS: u32 = 3;
    pub(crate) const THREAD: u32 = 4;
    pub(crate) const PARENT_UUID: u32 = 5;
    pub(crate) const CHILD_ORDERING: u32 = 11;
    pub(crate) const SIBLING_ORDER_RANK: u32 = 12;
    pub(crate) const PID: u32 = 1;
    pub(crate) const TID: u32 = 2;
    pub(crate) const EXPLICIT: u64 = 3;
}

/// `TrackEvent`.
pub(super) mod track_event {
    pub(crate) const ANNOTATION: u32 = 4;
    pub(crate) const TYPE: u32 = 9;
    pub(crate) const NAME_IID: u32 = 10;
    pub(crate) const TRACK_UUID: u32 = 11;
    pub(crate) const NAME: u32 = 23;
    pub(crate) const FLOW_IDS: u32 = 47;
    pub(crate) const SLICE_BEGIN: u64 = 1;
    pub(crate) const SLICE_END: u64 = 2;
    pub(crate) const INSTANT: u64 = 3;
}

/// `DebugAnnotation`.
pub(super) mod annotation {
    pub(crate) const NAME_IID: u32 = 1;
    pub(crate) const UINT: u32 = 3;
    pub(crate) const INT: u32 = 4;
    pub(crate) const STRING: u32 = 6;
    pub(crate) const POINTER: u32 = 7;
    pub(crate) const NAME: u32 = 10;
    pub(crate) const ARRAY_VALUE: u32 = 12;
}

/// `InternedData`, and each of its `EventName`s and `DebugAnnotationName`s.
pub(super) mod interned {
    pub(crate) const EVENT_NAME: u32 = 2;
    pub(crate) const ANNOTATION_NAME: u32 = 3;
    pub(crate) const IID: u32 = 1;
    pub(crate) const NAME: u32 = 2;
}
