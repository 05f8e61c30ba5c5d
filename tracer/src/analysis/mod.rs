//! Questions about a recording, answered from the model.

pub(crate) mod check;
pub(crate) mod exits;
pub(crate) mod latency;
pub(crate) mod steal;
#[cfg(test)]
mod tests;
