//! The sections of a version 7 file.

use super::input::{ByteSource, Error, Input, limit};
use super::options::id;
use super::read::{Contents, Extent};
use super::{SECTION_COMPRESSED, SECTION_HEADER_SIZE, Version};
use crate::format::index::Index;

/// The header of a section.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    pub(crate) id: u16,
    pub(crate) flags: u16,
    /// An offset into the string table.
    pub(crate) description: u32,
    pub(crate) body: Extent,
    /// If the body is one compressed block: its size as stored, and decompressed.
    pub(crate) block: Option<(u32, u32)>,
}

impl Section {
    /// Reads the header at `input`. The body may run past the end of the file.
    fn read(mut input: Input<'_>) -> Result<Self, Error> {
        let (id, flags) = (input.u16()?, input.u16()?);
        let (description, size) = (input.u32()?, input.u64()?);
        let body = Extent { offset: input.at, size, compressed: flags & SECTION_COMPRESSED != 0 };
        let is_block = body.compressed && id != id::BUFFER && id != id::BUFFER_TEXT;
        let block = if is_block { input.u32().ok().zip(input.u32().ok()) } else { None };
        Ok(Self { id, flags, description, body, block })
    }

    /// Where the header is.
    pub(crate) fn offset(&self) -> u64 {
        self.body.offset - SECTION_HEADER_SIZE
    }

    pub(crate) fn is_known(&self) -> bool {
        matches!(self.id, id::DONE | id::BUFFER | id::STRINGS..=id::BTF | id::MODULES | id::INDEX)
    }
}

/// Follows a pointer to a section of kind `id`.
pub(super) fn section(input: Input<'_>, id: u16) -> Result<Extent, Error> {
    let found = Section::read(input)?;
    if found.id != id {
        let how = format!("the section for {} has id {}, not {id}", input.what, found.id);
        return Err(input.damaged(how));
    }
    Ok(found.body)
}

impl Contents {
    /// Walks from the first section to the end of the file, or to a fault.
    pub(crate) fn sections(&self, source: &dyn ByteSource) -> (Vec<Section>, Result<(), Error>) {
        let file = Input::new(source, self.head.metadata.endian, "");
        let (mut input, mut sections) = (file.to(self.header_size, "a section"), Vec::new());
        let mut walk = || {
            while self.version != Version::V6 && input.left() > 0 {
                input.within("the number of sections", sections.len() as u64, limit::OPTIONS)?;
                let section = Section::read(input)?;
                sections.push(section);
                input.at = section.body.offset;
                input.skip(section.body.size)?;
            }
            Ok(())
        };
        let outcome = walk();
        (sections, outcome)
    }

    /// `None` if the file has no index that can be used.
    pub(crate) fn index(&self, source: &dyn ByteSource) -> Option<Index> {
        let section = self.sections(source).0.into_iter().find(|it| it.id == id::INDEX)?;
        let file = Input::new(source, self.head.metadata.endian, "");
        Index::decode(&self.body(file, section.body, "the index").ok()?)
    }

    /// The table that describes the `sections`.
    pub(crate) fn strings(
        &self,
        source: &dyn ByteSource,
        sections: &[Section],
    ) -> Result<Vec<u8>, Error> {
        let (file, mut table) = (Input::new(source, self.head.metadata.endian, ""), Vec::new());
        for section in sections.iter().filter(|section| section.id == id::STRINGS) {
            table.extend(self.body(file, section.body, "the strings")?);
            let size = table.len() as u64;
            file.to(section.body.offset, "").within(
                "the size of the strings",
                size,
                limit::BLOCK,
            )?;
        }
        Ok(table)
    }
}
