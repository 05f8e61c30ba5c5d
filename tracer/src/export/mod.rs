//! A recording for the eye: as a Perfetto trace, or as a picture.

mod arguments;
mod packets;
pub(crate) mod perfetto;
pub(crate) mod picture;
mod protobuf;
mod schema;
mod svg;
