//! Finds how a CSV file is laid out, from its first lines.

use std::io::Read;

use ::csv::{ByteRecord, Reader, ReaderBuilder, Terminator};
use csv_nose::Sniffer;
use datafusion::common::config::CsvOptions;

use super::cells::Cells;

/// So many records show the layout.
const RECORDS: usize = 64;
const OTHER_DELIMITERS: &[u8] = b";\t|";

pub struct Dialect {
    pub delimiter: u8,
    /// The records above the rows: a title's, and the header.
    pub skipped: usize,
    /// The fields of each record. Those that have no name are empty.
    pub width: usize,
    pub names: Vec<String>,
    /// Whether a space follows each delimiter.
    pub is_padded: bool,
    pub ends_in_crlf: bool,
    /// Whether the lines of any range of bytes are its rows.
    pub can_split: bool,
    is_uniform: bool,
}

pub fn reader<R: Read>(options: &CsvOptions, delimiter: u8, text: R) -> Reader<R> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter)
        .quote(options.quote)
        .escape(options.escape)
        .comment(options.comment)
        .terminator(options.terminator.map_or(Terminator::CRLF, Terminator::Any))
        .from_reader(text)
}

fn is_empty(cell: &[u8]) -> bool {
    cell.trim_ascii().is_empty()
}

fn filled(record: &ByteRecord) -> usize {
    record.iter().filter(|cell| !is_empty(cell)).count()
}

fn is_text(cell: &[u8], delimiter: u8) -> bool {
    let mut cells = Cells::new(None);
    cells.add(&String::from_utf8_lossy(cell), delimiter, true) && cells.spelling().is_none()
}

/// The number of `records` above the header. They are at most half as full as it is, and it must look like a header:
/// all text, and with a number below it, or a row of bare delimiters above.
fn title(records: &[ByteRecord], delimiter: u8) -> usize {
    let width = records.iter().map(filled).max().unwrap_or(0);
    let is_title = |record: &&ByteRecord| match filled(record) {
        0 => true,
        filled => 2 * filled <= width && !is_empty(&record[0]),
    };
    let title = records.iter().take_while(is_title).count();
    let (Some(above), [header, below, ..]) = (records[..title].last(), &records[title..]) else {
        return 0;
    };
    let is_value = |cell: &[u8]| !is_empty(cell) && !is_text(cell, delimiter);
    let is_header = filled(header) == width
        && !header.iter().any(is_value)
        && (filled(above) == 0 || below.iter().any(is_value));
    if is_header { title } else { 0 }
}

impl Dialect {
    /// That of a file that starts with `head`. A table of commas is one, whatever else it has.
    pub fn find(head: &[u8], options: &CsvOptions, states_delimiter: bool) -> Self {
        let plain = Self::with(head, options, options.delimiter);
        if states_delimiter || (plain.width > 1 && plain.is_uniform && plain.skipped <= 1) {
            return plain;
        }
        let sniffed = head
            .iter()
            .any(|byte| OTHER_DELIMITERS.contains(byte))
            .then(|| Sniffer::new().sniff_bytes(head).ok());
        sniffed
            .flatten()
            .map(|found| found.dialect.delimiter)
            .filter(|delimiter| OTHER_DELIMITERS.contains(delimiter))
            .map(|delimiter| Self::with(head, options, delimiter))
            .filter(|other| {
                other.width > 1 && (other.is_uniform || options.has_header == Some(true))
            })
            .unwrap_or(plain)
    }

    fn with(head: &[u8], options: &CsvOptions, delimiter: u8) -> Self {
        let records = reader(options, delimiter, head)
            .into_byte_records()
            .map_while(Result::ok);
        let (records, has_header) = (
            Vec::from_iter(records.take(RECORDS)),
            options.has_header == Some(true),
        );
        let title = if has_header {
            title(&records, delimiter)
        } else {
            0
        };
        let (table, first) = (
            &records[title..],
            records.get(title).cloned().unwrap_or_default(),
        );
        let is_unused = |column: &usize| {
            table
                .iter()
                .all(|record| record.get(*column).is_none_or(is_empty))
        };
        let unused = (1..first.len()).rev().take_while(is_unused).count();
        let names = match has_header {
            true => first
                .iter()
                .take(first.len() - unused)
                .map(|name| String::from_utf8_lossy(name).trim().to_owned())
                .collect(),
            false => (1..=first.len())
                .map(|number| format!("column_{number}"))
                .collect(),
        };
        let starts_with_record = head
            .first()
            .is_some_and(|byte| !b"\r\n".contains(byte) && Some(*byte) != options.comment);
        Self {
            delimiter,
            skipped: title + usize::from(has_header),
            width: first.len(),
            names,
            is_padded: has_header
                && first.len() > 1
                && first.iter().skip(1).all(|name| name.starts_with(b" ")),
            ends_in_crlf: head.windows(2).any(|pair| pair == b"\r\n"),
            can_split: title == 0
                && starts_with_record
                && !records
                    .iter()
                    .any(|record| record.as_slice().contains(&b'\n')),
            is_uniform: table
                .iter()
                .all(|record| record.len() == first.len() || filled(record) == 0),
        }
    }
}
