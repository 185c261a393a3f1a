//! Cuts a column chunk into pages, and inflates those that the device does not.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result};
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;

use super::format::Format;
use super::header::{DICTIONARY, Header, PLAIN, PLAIN_DICTIONARY, PageKind};
use crate::pipeline::HarmfulInput;

/// Larger pages are left to DataFusion's reader. Places in a page must fit in 31 bits.
const MOST_PAGE_BYTES: usize = 1 << 30;
/// DataFusion's reader allocates all that a page claims, so it gets no page that falsely claims more.
const MOST_FALSE_BYTES: usize = 64 << 20;

/// The codecs that the device inflates.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Codec {
    Snappy,
    Lz4,
}

pub(super) struct Page {
    pub kind: PageKind,
    pub values: u32,
    pub encoding: u32,
    /// Where in the page's body those of a V2 page lie, and where its data does, which ends the body.
    pub levels: Range<usize>,
    pub data: Range<usize>,
    /// How the device inflates the data, and to how many bytes.
    pub deflated: Option<(Codec, usize)>,
}

/// The pages of one column chunk.
pub(super) struct Pages {
    pub list: Vec<Page>,
    bodies: Bodies,
}

enum Bodies {
    Stored(Vec<Bytes>),
    /// The whole chunk, what it is, and its rows.
    Deflated(Bytes, Box<ColumnChunkMetaData>, usize),
}

impl Codec {
    pub fn of(compression: Compression) -> Option<Self> {
        match compression {
            Compression::SNAPPY => Some(Self::Snappy),
            Compression::LZ4_RAW => Some(Self::Lz4),
            _ => None,
        }
    }
}

pub(super) fn is_inflated_on_host(chunk: &ColumnChunkMetaData) -> bool {
    Codec::of(chunk.compression()).is_none() && chunk.compression() != Compression::UNCOMPRESSED
}

/// The most bytes that one stored byte can become. Brotli has no bound of any use.
fn most_growth(compression: Compression) -> usize {
    match compression {
        Compression::SNAPPY => 22,
        Compression::LZ4 | Compression::LZ4_RAW => 255,
        Compression::GZIP(_) => 1032,
        Compression::ZSTD(_) => 1 << 15,
        _ => usize::MAX,
    }
}

/// The pages in the `bytes` of a `chunk` of so many `rows`, unless anything in them is out of the ordinary.
pub(super) fn pages(
    bytes: &Bytes,
    chunk: &ColumnChunkMetaData,
    format: Format,
    rows: usize,
) -> Result<Option<Pages>> {
    let (mut rest, mut stored, compression) = (&bytes[..], Vec::new(), chunk.compression());
    while !rest.is_empty() {
        let Some((body, header)) = Header::parse(&mut rest)
            .and_then(|header| Some((rest.split_off(..header.stored_bytes)?, header)))
        else {
            return Ok(None);
        };
        let is_compressed = !matches!(
            header.kind,
            PageKind::V2 {
                is_compressed: false,
                ..
            }
        );
        if is_compressed && header.inflated_bytes / most_growth(compression) > body.len() {
            if header.inflated_bytes <= MOST_FALSE_BYTES {
                return Ok(None);
            }
            let (column, claimed, stored) =
                (chunk.column_path(), header.inflated_bytes, body.len());
            let damage = format!(
                "a page of the column {column} is damaged: its {stored} bytes cannot inflate to the {claimed} that it claims"
            );
            return Err(DataFusionError::External(HarmfulInput(damage).into()));
        }
        stored.push((header, bytes.slice_ref(body), is_compressed));
    }
    let has_dictionary = stored
        .first()
        .is_some_and(|page| page.0.kind == PageKind::Dictionary);
    let is_ordinary = |(index, (header, ..)): (usize, &(Header, Bytes, bool))| {
        let encoding = if header.encoding == PLAIN_DICTIONARY {
            DICTIONARY
        } else {
            header.encoding
        };
        let has_values = header.values > 0
            && format.allows(encoding)
            && (has_dictionary || encoding != DICTIONARY);
        header.inflated_bytes.max(header.stored_bytes) <= MOST_PAGE_BYTES
            && match header.kind {
                PageKind::Dictionary => {
                    let is_plain = [PLAIN, PLAIN_DICTIONARY].contains(&header.encoding);
                    index == 0
                        && is_plain
                        && format.allows(DICTIONARY)
                        && header.values as usize <= header.inflated_bytes
                }
                PageKind::V1 { has_rle_levels } => {
                    has_values && (has_rle_levels || !format.has_levels)
                }
                PageKind::V2 {
                    repetition_bytes,
                    definition_bytes,
                    ..
                } => {
                    has_values
                        && repetition_bytes + definition_bytes
                            <= header.inflated_bytes.min(header.stored_bytes)
                }
            }
    };
    let values = stored
        .iter()
        .skip(has_dictionary.into())
        .map(|page| page.0.values as usize);
    if values.sum::<usize>() != rows || !stored.iter().enumerate().all(is_ordinary) {
        return Ok(None);
    }
    let codec = Codec::of(compression);
    let page = |(header, _, is_compressed): &(Header, Bytes, bool)| {
        let levels = match header.kind {
            PageKind::V2 {
                repetition_bytes,
                definition_bytes,
                ..
            } => repetition_bytes..repetition_bytes + definition_bytes,
            _ => 0..0,
        };
        let end = match *is_compressed && is_inflated_on_host(chunk) {
            true => header.inflated_bytes,
            false => header.stored_bytes,
        };
        let deflated = codec
            .filter(|_| *is_compressed)
            .map(|codec| (codec, header.inflated_bytes - levels.end));
        let is_empty = deflated.is_some_and(|(_, bytes)| bytes == 0);
        Page {
            kind: header.kind,
            values: header.values,
            encoding: match (header.kind, header.encoding) {
                (PageKind::Dictionary, _) => PLAIN,
                (_, PLAIN_DICTIONARY) => DICTIONARY,
                (_, encoding) => encoding,
            },
            data: if is_empty { end } else { levels.end }..end,
            levels,
            deflated: deflated.filter(|_| !is_empty),
        }
    };
    let list = stored.iter().map(page).collect();
    let bodies = match is_inflated_on_host(chunk) {
        true => Bodies::Deflated(bytes.clone(), Box::new(chunk.clone()), rows),
        false => Bodies::Stored(stored.into_iter().map(|page| page.1).collect()),
    };
    Ok(Some(Pages { list, bodies }))
}

impl Pages {
    /// The body of each page in turn. They end early, or have other sizes than the pages say, if the chunk is damaged.
    ///
    /// The host inflates a page only when it is asked for, so that it is uploaded from the core's cache, and the next
    /// reuses its memory.
    pub fn bodies(&self) -> Box<dyn Iterator<Item = Bytes> + '_> {
        match &self.bodies {
            Bodies::Stored(bodies) => Box::new(bodies.iter().cloned()),
            Bodies::Deflated(bytes, chunk, rows) => {
                let alone = chunk
                    .clone()
                    .into_builder()
                    .set_dictionary_page_offset(None)
                    .set_data_page_offset(0);
                let reader = alone.build().and_then(|alone| {
                    SerializedPageReader::new(Arc::new(bytes.clone()), &alone, *rows, None)
                });
                Box::new(
                    reader
                        .into_iter()
                        .flatten()
                        .map_while(|page| Some(page.ok()?.buffer().clone())),
                )
            }
        }
    }
}
