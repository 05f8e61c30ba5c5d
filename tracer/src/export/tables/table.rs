//! One table's rows on their way into a file, a batch at a time and column by column.

use std::fs::File;
use std::rc::Rc;

use anyhow::Result;
use foldhash::HashMap;

use super::TableFormat;
use super::csv::CsvFile;
use super::parquet::ParquetFile;
use crate::base::time::Ticks;
use crate::model::origin::Origin;

/// A batch ends after so many rows, or so much JSON.
pub(super) const BATCH_ROWS: usize = 1 << 16;
const BATCH_BYTES: usize = 4 << 20;
/// Stands for a number that is not known.
pub(super) const NULL: i64 = i64::MIN;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Kind {
    /// Text of which there are few different values.
    Name,
    Number,
    /// The same, but it may be [`NULL`].
    MaybeNumber,
    /// Microseconds since 1970, or [`NULL`].
    Time,
    Json,
}

pub(super) type Column = (&'static str, Kind);

/// A name's position in its table's list. The first stands for none.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Name(pub(super) u32);

/// One column of a batch.
pub(super) enum Values<'a> {
    Names(&'a [Name]),
    Numbers(&'a [i64]),
    Times(&'a [i64]),
    /// All texts in a row, and where each ends.
    Json(&'a [u8], &'a [usize]),
}

pub(super) struct Batch<'a> {
    pub(super) rows: usize,
    pub(super) columns: Vec<Values<'a>>,
    pub(super) names: &'a [Rc<str>],
}

/// What all rows of one recording have in common.
pub(super) struct Source {
    pub(super) host: String,
    pub(super) recording: String,
    pub(super) origin: Origin,
}

enum Output<'a> {
    Parquet(Box<ParquetFile<'a>>),
    Csv(Box<CsvFile<'a>>),
}

pub(super) struct Table<'a> {
    output: Output<'a>,
    columns: &'a [Column],
    origin: &'a Origin,
    /// The host and the recording.
    common: [Name; 2],
    names: Vec<Rc<str>>,
    positions: HashMap<Rc<str>, Name>,
    /// Each of these is by column, among those of its kind.
    name_columns: Vec<Vec<Name>>,
    number_columns: Vec<Vec<i64>>,
    times: Vec<i64>,
    /// A row's JSON is added here before the row is.
    pub(super) json: Vec<u8>,
    json_ends: Vec<usize>,
    written: u64,
}

impl<'a> Table<'a> {
    /// The columns `host` and `time` come before the given ones, and `recording` after them.
    pub(super) fn new(
        (file, format): (&'a mut File, TableFormat),
        columns: &'a [Column],
        source: &'a Source,
    ) -> Result<Self> {
        let all =
            [&[("host", Kind::Name), ("time", Kind::Time)], columns, &[("recording", Kind::Name)]]
                .concat();
        let count =
            |kinds: &[Kind]| columns.iter().filter(|column| kinds.contains(&column.1)).count();
        let mut table = Self {
            output: match format {
                TableFormat::Parquet => Output::Parquet(ParquetFile::new(file, &all)?.into()),
                TableFormat::Csv => Output::Csv(CsvFile::new(file, &all).into()),
            },
            columns,
            origin: &source.origin,
            common: Default::default(),
            names: vec!["".into()],
            positions: HashMap::default(),
            name_columns: vec![Vec::new(); count(&[Kind::Name])],
            number_columns: vec![Vec::new(); count(&[Kind::Number, Kind::MaybeNumber])],
            times: Vec::new(),
            json: Vec::new(),
            json_ends: Vec::new(),
            written: 0,
        };
        table.common = [&source.host, &source.recording].map(|text| table.name(Some(text)));
        Ok(table)
    }

    pub(super) fn name(&mut self, text: Option<impl AsRef<str>>) -> Name {
        let Some(text) = text else { return Name::default() };
        self.positions.get(text.as_ref()).copied().unwrap_or_else(|| {
            let (name, text) = (Name(self.names.len() as u32), Rc::<str>::from(text.as_ref()));
            self.positions.insert(text.clone(), name);
            self.names.push(text);
            name
        })
    }

    /// Adds a row. Its names are in the order of their columns, and so are its numbers.
    #[inline]
    pub(super) fn push(&mut self, time: Ticks, names: &[Name], numbers: &[i64]) -> Result<()> {
        debug_assert_eq!(
            (names.len(), numbers.len()),
            (self.name_columns.len(), self.number_columns.len())
        );
        self.name_columns.iter_mut().zip(names).for_each(|(column, &name)| column.push(name));
        self.number_columns
            .iter_mut()
            .zip(numbers)
            .for_each(|(column, &number)| column.push(number));
        self.times.push(self.origin.unix_micros(time).unwrap_or(NULL));
        if !self.json.is_empty() {
            self.json_ends.push(self.json.len());
        }
        if self.times.len() == BATCH_ROWS || self.json.len() >= BATCH_BYTES {
            self.flush()
        } else {
            Ok(())
        }
    }

    fn flush(&mut self) -> Result<()> {
        let rows = self.times.len();
        let [host, recording] = self.common.map(|name| vec![name; rows]);
        let (mut names, mut numbers) = (self.name_columns.iter(), self.number_columns.iter());
        let mut columns = vec![Values::Names(&host), Values::Times(&self.times)];
        for (_, kind) in self.columns {
            columns.extend(match kind {
                Kind::Name => names.next().map(|column| Values::Names(column)),
                Kind::Json => Some(Values::Json(&self.json, &self.json_ends)),
                _ => numbers.next().map(|column| Values::Numbers(column)),
            });
        }
        columns.push(Values::Names(&recording));
        let batch = Batch { rows, columns, names: &self.names };
        match &mut self.output {
            Output::Parquet(file) => file.write(&batch)?,
            Output::Csv(file) => file.write(&batch)?,
        }
        self.written += rows as u64;
        self.name_columns.iter_mut().for_each(Vec::clear);
        self.number_columns.iter_mut().for_each(Vec::clear);
        self.times.clear();
        self.json.clear();
        self.json_ends.clear();
        Ok(())
    }

    /// Returns how many rows it has.
    pub(super) fn finish(mut self) -> Result<u64> {
        if !self.times.is_empty() {
            self.flush()?;
        }
        match self.output {
            Output::Parquet(file) => file.finish()?,
            Output::Csv(mut file) => file.flush()?,
        }
        Ok(self.written)
    }
}

/// Engines have no unsigned integers.
#[inline]
pub(super) fn signed(number: u64) -> i64 {
    number.min(i64::MAX as u64) as i64
}
