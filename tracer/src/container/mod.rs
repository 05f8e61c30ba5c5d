//! Which containers exist, and which threads are theirs.
//!
//! A container is a cgroup with tasks in it. Its path gives its id ([`layout`]), the runtime's
//! files give its name ([`runtimes`]), and a [`Follower`] keeps an instance on its tasks.

mod find;
mod follower;
mod inner_pids;
mod layout;
mod missed;
mod pid_list;
mod restart;
mod runtimes;

use std::fmt;

pub(crate) use find::{find, running};
pub(crate) use follower::{Follower, seed};
pub(crate) use layout::Runtime;

use crate::base::text::path_component;
use crate::format::private::container::SHORT_ID;
use crate::kernel::cgroup::CgroupDir;

/// A running container. Its texts come from whoever made it.
#[derive(Clone, Debug)]
pub(crate) struct Container {
    /// The runtime's id for it. For a cgroup that is no known runtime's, its path.
    pub(crate) id: String,
    pub(crate) name: Option<String>,
    pub(crate) runtime: Runtime,
    pub(crate) cgroup: CgroupDir,
    /// How many threads it had when it was found.
    pub(crate) threads: usize,
}

impl Container {
    /// The id, cut to the length that the runtimes show if it is a hash.
    pub(crate) fn short_id(&self) -> &str {
        if layout::is_hash(&self.id) { &self.id[..SHORT_ID] } else { &self.id }
    }

    /// A name for its instance that is safe in tracefs, and differs from other containers'.
    pub(crate) fn instance_name(&self) -> String {
        if layout::is_hash(&self.id) {
            let last_part = self.name.as_deref().and_then(|name| name.rsplit('/').next());
            return format!(
                "{}-{}",
                path_component(last_part.unwrap_or("container")),
                self.short_id()
            );
        }
        let id = self.id.trim_start_matches('/');
        match path_component(id) {
            safe if safe == id => format!("container-{safe}"),
            // Other ids have the same safe form.
            safe => {
                let mut checksum = flate2::Crc::new();
                checksum.update(id.as_bytes());
                format!("container-{safe}-{:08x}", checksum.sum())
            }
        }
    }
}

impl fmt::Display for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.name {
            Some(name) if *name != self.id => write!(f, "{name} ({})", self.short_id()),
            _ => f.write_str(self.short_id()),
        }
    }
}
