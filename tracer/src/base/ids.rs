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

/// Defines a position in one kind of table. It indexes a slice or a `Vec` directly.
macro_rules! index {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
        pub(crate) struct $name(pub(crate) $inner);

        #[allow(dead_code, reason = "not every kind of index needs every method")]
        impl $name {
            #[inline]
            pub(crate) fn get(self) -> usize {
                self.0 as usize
            }

            /// Every position in a table of this length.
            pub(crate) fn all(length: usize) -> impl Iterator<Item = Self> + Clone {
                (0..length as $inner).map(Self)
            }

            /// The entries of a table, each after its position.
            pub(crate) fn enumerate<T>(table: &[T]) -> impl Iterator<Item = (Self, &T)> + Clone {
                (0..).map(Self).zip(table)
            }
        }

        index!($name in [T]);
        index!($name in Vec<T>);
    };
    ($name:ident in $table:ty) => {
        impl<T> std::ops::Index<$name> for $table {
            type Output = T;

            #[inline]
            fn index(&self, position: $name) -> &T {
                &self[position.get()]
            }
        }

        impl<T> std::ops::IndexMut<$name> for $table {
            #[inline]
            fn index_mut(&mut self, position: $name) -> &mut T {
                &mut self[position.get()]
            }
        }
    };
}
pub(crate) use index;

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
    /// A block device, by the kernel's own form of its major and minor numbers.
    DiskId(u32)
}
id! {
    /// The address of a machine on vsock.
    Cid(u32)
}
id! {
    /// Names one machine's part of one recording.
    TraceId(u64)
}

index! {
    /// The position of a machine, which is one file, in a recording.
    MachineIndex(usize)
}
index! {
    /// The position of a buffer in a machine's file.
    BufferIndex(usize)
}
index! {
    /// The position of a VM among those of a host. Not every VM has a file of its own.
    VmIndex(usize)
}
index! {
    /// The position of a vCPU among those of all VMs of a host.
    VcpuIndex(u32)
}

impl BufferIndex {
    /// The top-level buffer. The instances follow it.
    pub(crate) const TOP: Self = Self(0);
}

impl DiskId {
    const MINOR_BITS: u32 = 20;

    pub(crate) fn new(major: u32, minor: u32) -> Self {
        Self(major << Self::MINOR_BITS | minor)
    }

    pub(crate) fn major(self) -> u32 {
        self.0 >> Self::MINOR_BITS
    }

    pub(crate) fn minor(self) -> u32 {
        self.0 & ((1 << Self::MINOR_BITS) - 1)
    }
}

impl Cpu {
    /// The position of this CPU in a table that has an entry for each.
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}
