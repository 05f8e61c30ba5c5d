//! Records of the `sync` programs.
