//! A table as a Parquet file, with a row group for each batch.

use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::data_type::{ByteArray, ByteArrayType, Int64Type};
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::ColumnDescPtr;

use super::table::{BATCH_ROWS, Batch, Column, Kind, NULL, Name, Values};

const ZSTD_LEVEL: i32 = 1;

pub(super) struct ParquetFile<'a> {
    writer: SerializedFileWriter<&'a mut File>,
    /// By name, its position in the dictionary that is being made, plus one.
    entries: Vec<u32>,
}

impl<'a> ParquetFile<'a> {
    pub(super) fn new(file: &'a mut File, columns: &[Column]) -> Result<Self> {
        let (mut fields, mut properties) = (String::new(), WriterProperties::builder());
        for &(name, kind) in columns {
            fields += &match kind {
                Kind::Name => format!("optional binary {name} (STRING);"),
                Kind::Json => format!("required binary {name} (STRING);"),
                Kind::Number => format!("required int64 {name};"),
                Kind::MaybeNumber => format!("optional int64 {name};"),
                // Spark does not read nanoseconds.
                Kind::Time => format!("optional int64 {name} (TIMESTAMP(MICROS,true));"),
            };
            properties = match kind {
                Kind::Name | Kind::Json => {
                    properties.set_column_encoding(name.into(), Encoding::PLAIN)
                }
                _ => properties.set_column_encoding(name.into(), Encoding::DELTA_BINARY_PACKED),
            };
        }
        let properties = properties
            .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_column_statistics_enabled("time".into(), EnabledStatistics::Chunk)
            .set_offset_index_disabled(true)
            .set_data_page_row_count_limit(BATCH_ROWS);
        let schema = Arc::new(parse_message_type(&format!("message tracer {{ {fields} }}"))?);
        let writer = SerializedFileWriter::new(file, schema, Arc::new(properties.build()))?;
        Ok(Self { writer, entries: Vec::new() })
    }

    pub(super) fn write(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.entries.resize(batch.names.len(), 0);
        let schema = self.writer.schema_descr().columns().to_vec();
        let mut group = self.writer.next_row_group()?;
        for (values, column) in batch.columns.iter().zip(schema) {
            if let Values::Names(names) = values {
                let (pages, summary) = name_chunk(column, names, batch.names, &mut self.entries)?;
                group.append_column(&pages, summary)?;
                continue;
            }
            let mut writer = group.next_column()?.context("a batch has a column too many")?;
            match *values {
                Values::Numbers(all) | Values::Times(all) if column.max_def_level() > 0 => {
                    let levels: Vec<_> =
                        all.iter().map(|&number| i16::from(number != NULL)).collect();
                    let known: Vec<_> =
                        all.iter().copied().filter(|&number| number != NULL).collect();
                    writer.typed::<Int64Type>().write_batch(&known, Some(&levels), None)?
                }
                Values::Numbers(all) | Values::Times(all) => {
                    writer.typed::<Int64Type>().write_batch(all, None, None)?
                }
                Values::Json(texts, ends) => {
                    let (texts, starts) =
                        (Bytes::copy_from_slice(texts), [&0].into_iter().chain(ends));
                    let each = starts
                        .zip(ends)
                        .map(|(&start, &end)| ByteArray::from(texts.slice(start..end)));
                    writer.typed::<ByteArrayType>().write_batch(
                        &each.collect::<Vec<_>>(),
                        None,
                        None,
                    )?
                }
                Values::Names(_) => 0,
            };
            writer.close()?;
        }
        group.close()?;
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.writer.close()?;
        Ok(())
    }
}

/// A column of names as a dictionary page and a data page. The library's own column writer would
/// hash each row's text again, though the rows are numbered already.
fn name_chunk(
    column: ColumnDescPtr,
    rows: &[Name],
    names: &[Rc<str>],
    entries: &mut [u32],
) -> Result<(Bytes, ColumnCloseResult)> {
    let (mut used, mut positions) = (Vec::new(), Vec::with_capacity(rows.len()));
    for &Name(name) in rows.iter().filter(|&&name| name != Name::default()) {
        let entry = &mut entries[name as usize];
        if *entry == 0 {
            used.push(name as usize);
            *entry = used.len() as u32;
        }
        positions.push((*entry - 1) as u16);
    }
    // Not every reader takes an empty dictionary.
    used.extend(used.is_empty().then_some(0));
    let mut dictionary = Vec::new();
    for &name in &used {
        entries[name] = 0;
        dictionary.extend((names[name].len() as u32).to_le_bytes());
        dictionary.extend(names[name].bytes());
    }

    let is_there = |eight: &[Name]| {
        eight.iter().rev().fold(0, |bits, &name| bits << 1 | u8::from(name != Name::default()))
    };
    let mut levels = bit_packed_header(rows.len());
    levels.extend(rows.chunks(8).map(is_there));
    let width = if used.len() <= 256 { 8 } else { 16 };
    let mut data = [
        &(levels.len() as u32).to_le_bytes()[..],
        &levels,
        &[width],
        &bit_packed_header(positions.len()),
    ]
    .concat();
    positions.resize(positions.len().next_multiple_of(8), 0);
    match width {
        8 => data.extend(positions.iter().map(|&position| position as u8)),
        _ => data.extend(positions.iter().flat_map(|position| position.to_le_bytes())),
    }

    let compressed = |bytes: &[u8]| zstd::bulk::compress(bytes, ZSTD_LEVEL).map(Bytes::from);
    let dictionary_page = Page::DictionaryPage {
        buf: compressed(&dictionary)?,
        num_values: used.len() as u32,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    };
    let data_page = Page::DataPage {
        buf: compressed(&data)?,
        num_values: rows.len() as u32,
        encoding: Encoding::RLE_DICTIONARY,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    };
    let mut chunk = TrackedWrite::new(Vec::new());
    let mut pages = SerializedPageWriter::new(&mut chunk);
    let first = pages.write_page(CompressedPage::new(dictionary_page, dictionary.len()))?;
    let second = pages.write_page(CompressedPage::new(data_page, data.len()))?;
    let chunk = Bytes::from(chunk.into_inner()?);
    let metadata = ColumnChunkMetaData::builder(column)
        .set_compression(Compression::ZSTD(ZstdLevel::default()))
        .set_encodings(vec![Encoding::PLAIN, Encoding::RLE, Encoding::RLE_DICTIONARY])
        .set_num_values(rows.len() as i64)
        .set_total_compressed_size(chunk.len() as i64)
        .set_total_uncompressed_size((first.uncompressed_size + second.uncompressed_size) as i64)
        .set_dictionary_page_offset(Some(0))
        .set_data_page_offset(second.offset as i64)
        .build()?;
    let (bytes_written, rows_written) = (chunk.len() as u64, rows.len() as u64);
    let (bloom_filter, column_index, offset_index) = (None, None, None);
    Ok((
        chunk,
        ColumnCloseResult {
            bytes_written,
            rows_written,
            metadata,
            bloom_filter,
            column_index,
            offset_index,
        },
    ))
}

/// What comes before so many values that are packed in groups of eight: a varint.
fn bit_packed_header(values: usize) -> Vec<u8> {
    let (mut header, mut rest) = (Vec::new(), values.div_ceil(8) << 1 | 1);
    while rest >= 0x80 {
        header.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    header.push(rest as u8);
    header
}
