//! What the subcommands share.

pub(crate) mod answers;
pub(super) mod buffers;
pub(crate) mod input;
pub(crate) mod messages;
pub(super) mod ordered;
pub(crate) mod output;
pub(crate) mod progress;
pub(super) mod recording;
pub(crate) mod table;
