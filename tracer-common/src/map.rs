//! Records of the `map` programs.
