//! The numbers that are easy to confuse, each with a type of its own.

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
        #[derive(serde::Deserialize, serde::Serialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}
pub(super) use id;

id! {
    /// A logical CPU, as its own kernel numbers it.
    Cpu(u32)
}
id! {
    /// A task: a thread, or a process by way of its first thread.
    Pid(i32)
}
id! {
    /// KVM's id for a vCPU. The VMM chooses it, so it may have gaps and is not the guest's [`Cpu`].
    VcpuId(u32)
}
id! {
    /// The low half of a cgroup's id, which on any kernel is the inode number of its directory.
    CgroupId(u32)
}
id! {
    /// The address of a machine on vsock.
    Cid(u32)
}
id! {
    /// Names one machine's part of one recording.
    TraceId(u64)
}

impl Cpu {
    /// The position of this CPU in a table that has an entry for each.
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}
