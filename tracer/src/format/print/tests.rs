//! Formats with the text that trace-cmd 3.4, or else the kernel, gives for them.
