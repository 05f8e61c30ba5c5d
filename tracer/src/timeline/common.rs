//! Reads the fields that every event begins with.

use super::Machine;
use crate::format::bytes::Endian;
use crate::format::event::Field;

/// The fields that all of one kernel's events have in the same place.
#[derive(Default)]
pub(super) struct CommonFields {
    id: Option<Field>,
    pid: Option<Field>,
    flags: Option<Field>,
    preempt_count: Option<Field>,
    /// Whether these fill the first eight bytes in the usual order, and are little-endian.
    usual: bool,
}

impl CommonFields {
    pub(super) fn new(machine: &Machine) -> Self {
        let field = |name| machine.common_field(name).cloned();
        let fields =
            ["common_type", "common_flags", "common_preempt_count", "common_pid"].map(field);
        let places = fields.each_ref().map(|field| field.as_ref().map(|f| (f.offset, f.size)));
        let usual = places == [(0, 2), (2, 1), (3, 1), (4, 4)].map(Some)
            && machine.layout().endian == Endian::Little;
        let [id, flags, preempt_count, pid] = fields;
        Self { id, pid, flags, preempt_count, usual }
    }

    /// The fields of a payload, put in the usual order. A missing pid is -1.
    #[inline]
    pub(super) fn read(&self, payload: &[u8]) -> u64 {
        match payload.first_chunk() {
            Some(word) if self.usual => u64::from_le_bytes(*word),
            _ => self.gather(payload),
        }
    }

    fn gather(&self, payload: &[u8]) -> u64 {
        let read = |field: &Option<Field>| field.as_ref()?.unsigned(payload);
        let [id, flags, count] =
            [&self.id, &self.flags, &self.preempt_count].map(|field| read(field).unwrap_or(0));
        id & 0xffff
            | (flags & 0xff) << 16
            | (count & 0xff) << 24
            | read(&self.pid).unwrap_or(u64::MAX) << 32
    }
}
