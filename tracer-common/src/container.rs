//! Records of the `container` programs.
