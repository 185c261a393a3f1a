//! The rows of a CSV file, or of a range of its bytes. It blocks.

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read};

use ::csv::{ByteRecord, Reader};
use datafusion::common::config::CsvOptions;
use datafusion::common::{DataFusionError, Result, exec_datafusion_err};
use regex::Regex;

use super::dialect::{Dialect, reader};
use crate::files::text::{Decoded, Part};

/// The first cell of a row of totals.
const TOTALS: [&str; 5] = ["total", "totals", "total:", "sum", "grand total"];

pub struct Records {
    pub dialect: Dialect,
    reader: Reader<Decoded>,
    /// The text before the range, and the records after it. Each is read only if need be.
    before: Decoded,
    after: Reader<Decoded>,
    allows_short_rows: bool,
    nulls: Option<Regex>,
    /// The next that has a value, and the rows of bare delimiters that come first.
    record: ByteRecord,
    is_held: bool,
    blanks: usize,
    is_at_blank: bool,
    /// The line of the last record, if that looks like a row of totals.
    totals: Option<u64>,
}

pub fn is_blank(record: &ByteRecord) -> bool {
    record.as_slice().trim_ascii().is_empty()
}

pub fn looks_like_totals(record: &ByteRecord) -> bool {
    let first = record[0].trim_ascii();
    TOTALS
        .iter()
        .any(|word| word.as_bytes().eq_ignore_ascii_case(first))
        && record.iter().any(<[u8]>::is_empty)
}

fn advance(reader: &mut Reader<impl Read>, record: &mut ByteRecord) -> Result<bool> {
    Ok(reader
        .read_byte_record(record)
        .map_err(std::io::Error::from)?)
}

impl Records {
    pub fn new(
        part: Part,
        dialect: Dialect,
        options: &CsvOptions,
        nulls: Option<Regex>,
    ) -> Result<Self> {
        let (mut own, mut record) = (
            reader(options, dialect.delimiter, part.text),
            ByteRecord::new(),
        );
        for _ in 0..dialect.skipped * usize::from(part.is_first) {
            advance(&mut own, &mut record)?;
        }
        Ok(Self {
            reader: own,
            before: part.before,
            after: reader(options, dialect.delimiter, part.after),
            dialect,
            allows_short_rows: options.truncated_rows == Some(true),
            nulls,
            record,
            is_held: false,
            blanks: 0,
            is_at_blank: false,
            totals: None,
        })
    }

    /// Goes to the next row, and says whether there is one.
    pub fn next_row(&mut self) -> Result<bool> {
        if self.blanks == 0 && !self.is_held {
            self.read()?;
        }
        self.is_at_blank = self.blanks > 0;
        self.blanks = self.blanks.saturating_sub(1);
        Ok(self.is_at_blank || std::mem::take(&mut self.is_held))
    }

    /// A row of bare delimiters is a row of nulls, unless no value follows it in the file: a spreadsheet leaves those.
    fn read(&mut self) -> Result<()> {
        let (width, named) = (self.dialect.width, self.dialect.names.len());
        while advance(&mut self.reader, &mut self.record)? {
            let fields = self.record.len();
            if width > 1 && is_blank(&self.record) {
                self.blanks += usize::from(fields > 1);
                continue;
            }
            if fields > width || (fields < width && !self.allows_short_rows) {
                return Err(self.fault(
                    self.line(),
                    format!("it has {fields} fields, and the table's first line has {width}"),
                ));
            }
            if (named..fields).any(|column| !self.record[column].trim_ascii().is_empty()) {
                return Err(self.fault(
                    self.line(),
                    "it has a value in a column with no name. State the schema",
                ));
            }
            self.totals = looks_like_totals(&self.record).then(|| self.line());
            self.is_held = true;
            return Ok(());
        }
        let totals = self.totals.take();
        if self.blanks == 0 && totals.is_none() {
            return Ok(());
        }
        while advance(&mut self.after, &mut self.record)? {
            if !is_blank(&self.record) {
                return Ok(());
            }
        }
        self.blanks = 0;
        totals.map_or(Ok(()), |line| {
            Err(self.fault(
                line,
                "it looks like a row of totals. Remove it, or state the schema to keep it",
            ))
        })
    }

    /// The text of the row's cell at `position`, unless that is null, or why it is none.
    pub fn cell(&self, position: usize) -> std::result::Result<Option<&str>, &'static str> {
        let bytes = self
            .record
            .get(position)
            .filter(|_| !self.is_at_blank)
            .unwrap_or_default();
        let text =
            str::from_utf8(bytes).map_err(|_| "its text is not UTF-8. Save the file as that")?;
        let text = match self.dialect.is_padded && position > 0 {
            true => text.strip_prefix(' ').unwrap_or(text),
            false => text,
        };
        let is_null = text.is_empty()
            || self
                .nulls
                .as_ref()
                .is_some_and(|nulls| nulls.is_match(text));
        Ok((!is_null).then_some(text))
    }

    /// That of the row, within the range. The reader has passed the `\n` of a line that ends in just that.
    pub fn line(&self) -> u64 {
        let (start, end) = (self.record.position(), self.reader.position());
        let line = end.line() - u64::from(!self.dialect.ends_in_crlf);
        line.max(end.record())
            .max(start.map_or(1, |start| start.line()))
    }

    /// The error for a `line` of the range.
    pub fn fault(&mut self, line: u64, cause: impl Display) -> DataFusionError {
        let before = BufReader::new(&mut self.before)
            .split(b'\n')
            .map_while(|line| line.ok());
        exec_datafusion_err!("Line {}: {cause}", before.count() as u64 + line)
    }
}
