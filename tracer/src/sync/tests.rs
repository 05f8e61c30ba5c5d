//! Both halves, over a socket pair.
