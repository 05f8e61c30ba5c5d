//! The flags that choose buffers, for the subcommands that act on them as they are.

use anyhow::Result;

use crate::kernel::tracefs::{Instance, Tracefs};

#[derive(clap::Args)]
pub(in crate::cli) struct Buffers {
    /// This instance in place of the top level; it repeats
    #[arg(short = 'B', value_name = "NAME")]
    names: Vec<String>,
    /// All instances too
    #[arg(short)]
    all: bool,
    /// With -B, the top level too
    #[arg(short)]
    top: bool,
}

impl Buffers {
    /// The top level first, if it is among them.
    pub(in crate::cli) fn find(&self, tracefs: &Tracefs) -> Result<Vec<Instance>> {
        let with_top = self.top || self.names.is_empty();
        let mut found = Vec::from_iter(with_top.then(|| tracefs.top()));
        let named = self.names.iter().map(|name| tracefs.existing(name)).collect::<Result<_>>()?;
        found.extend(if self.all { tracefs.instances()? } else { named });
        Ok(found)
    }
}
