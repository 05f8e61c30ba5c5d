//! What the subcommands share.

pub(crate) mod answers;
pub(crate) mod input;
pub(crate) mod messages;
pub(crate) mod progress;
pub(crate) mod table;
