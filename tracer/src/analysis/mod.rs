//! Questions about a recording, answered from the model.

pub(crate) mod blocked;
pub(crate) mod causes;
pub(crate) mod check;
mod choice;
pub(crate) mod diff;
pub(crate) mod engine;
pub(crate) mod exits;
pub(crate) mod io;
pub(crate) mod latency;
pub(crate) mod measures;
pub(crate) mod overview;
pub(crate) mod profile;
pub(crate) mod requests;
pub(crate) mod steal;
#[cfg(test)]
mod tests;
pub(crate) mod why;

pub(crate) use choice::TaskChoice;
