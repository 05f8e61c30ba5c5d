//! Time, the pairing of hosts with guests, and the merged event stream.

pub(crate) mod estimate;
