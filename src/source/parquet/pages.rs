//! Cuts a column chunk into pages, and inflates those that the device does not.

use std::iter::once;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{DataFusionError, Result};
use datafusion::parquet::basic::Compression;
use datafusion::parquet::file::metadata::ColumnChunkMetaData;
use datafusion::parquet::file::serialized_reader::SerializedPageReader;

use super::format::Format;
use super::header::{DICTIONARY, Header, PLAIN, PLAIN_DICTIONARY, PageKind};
use super::index::Excerpt;
use super::inflate::{Codec, Time};
use crate::pipeline::HarmfulInput;

/// Larger pages are left to DataFusion's reader. Places in a page must fit in 31 bits.
const MOST_PAGE_BYTES: usize = 1 << 30;
/// DataFusion's reader allocates all that a page claims, so it gets no page that falsely claims more.
const MOST_FALSE_BYTES: usize = 64 << 20;
/// The host takes Zstd from the device only to save more nanoseconds than this, which the estimates are good for.
const LEAST_GAIN: f64 = 200e3;

pub(super) struct Page {
    pub kind: PageKind,
    pub values: u32,
    pub encoding: u32,
    /// Where in the page's body those of a V2 page lie, and where its data does, which ends the body.
    pub levels: Range<usize>,
    pub data: Range<usize>,
    /// Where the data ends once it is inflated.
    inflated_end: usize,
    /// How the device inflates the data, if it does.
    pub codec: Option<Codec>,
}

/// The pages of one column chunk.
pub(super) struct Pages {
    pub list: Vec<Page>,
    /// Which of their rows are wanted.
    pub kept: Vec<Range<usize>>,
    /// The body of each, unless the host inflates them.
    stored: Option<Vec<Bytes>>,
    /// The whole chunk, what it is, and its rows.
    chunk: (Bytes, Box<ColumnChunkMetaData>, usize),
}

pub(super) fn is_inflated_on_host(chunk: &ColumnChunkMetaData) -> bool {
    !Codec::takes(chunk.compression()) && chunk.compression() != Compression::UNCOMPRESSED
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

/// The pages in the `bytes` of a `chunk` of so many `rows`, unless anything in them is out of the ordinary. In a list, those are its levels.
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
                    has_values
                        && (has_rle_levels[0] || !format.has_levels())
                        && (has_rle_levels[1] || format.repetitions == 0)
                }
                PageKind::V2 {
                    rows,
                    repetition_bytes,
                    definition_bytes,
                    ..
                } => {
                    has_values
                        && (rows == header.values || format.repetitions > 0)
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
    let mut needs_host = is_inflated_on_host(chunk);
    let page = |(header, mut body, is_compressed): (Header, Bytes, bool)| {
        let levels = match header.kind {
            PageKind::V2 {
                repetition_bytes,
                definition_bytes,
                ..
            } => 0..repetition_bytes + definition_bytes,
            _ => 0..0,
        };
        let (mut inflated_end, mut codec) = (body.len(), None);
        if is_compressed && compression != Compression::UNCOMPRESSED {
            inflated_end = header.inflated_bytes;
            if inflated_end == levels.end {
                body.truncate(levels.end);
            } else {
                codec = Codec::of(compression, &body[levels.end..], inflated_end - levels.end);
                needs_host |= codec.is_none();
            }
        }
        let page = Page {
            kind: header.kind,
            values: header.values,
            encoding: match (header.kind, header.encoding) {
                (PageKind::Dictionary, _) => PLAIN,
                (_, PLAIN_DICTIONARY) => DICTIONARY,
                (_, encoding) => encoding,
            },
            data: levels.end..body.len(),
            levels,
            inflated_end,
            codec,
        };
        (page, body)
    };
    let (list, stored) = stored.into_iter().map(page).unzip();
    let mut pages = Pages {
        list,
        kept: Vec::from_iter(once(0..rows)),
        stored: Some(stored),
        chunk: (bytes.clone(), Box::new(chunk.clone()), rows),
    };
    if needs_host {
        pages.inflate_on_host();
    }
    Ok(Some(pages))
}

/// The same for an `excerpt` of a chunk, whose bytes are the next of `stored`.
pub(super) fn excerpt_pages(
    stored: &mut impl Iterator<Item = Bytes>,
    chunk: &ColumnChunkMetaData,
    format: Format,
    excerpt: &Excerpt,
) -> Result<Option<Pages>> {
    let bytes = Vec::from_iter(stored.take(excerpt.bytes.len())).concat();
    let pages = pages(&bytes.into(), chunk, format, excerpt.rows)?;
    Ok(pages.map(|pages| Pages {
        kept: excerpt.kept.clone(),
        ..pages
    }))
}

/// Gives the host those of a morsel's `chunks` of Zstd that the device would hold up the morsel with.
///
/// The device inflates all pages side by side, so it takes as long as the slowest. The morsel's core inflates one after
/// another, and wins where the slowest are few.
pub(super) fn share_with_host<'a>(chunks: impl Iterator<Item = &'a mut Pages>) {
    let mut chunks = Vec::from_iter(chunks.map(|chunk| (chunk.zstd_time(), chunk)));
    chunks.retain(|(time, _)| time.device > 0.);
    chunks.sort_by(|a, b| b.0.device.total_cmp(&a.0.device));
    let count = host_share(&Vec::from_iter(chunks.iter().map(|chunk| chunk.0)));
    for (_, chunk) in &mut chunks[..count] {
        chunk.inflate_on_host();
    }
}

/// How many of the first chunks the host should take, if their `times` on the device fall.
fn host_share(times: &[Time]) -> usize {
    let from = |first: usize| times.get(first).map_or(0., |time| time.device);
    let (mut best, mut least, mut on_host) = (0, from(0) - LEAST_GAIN, 0.);
    for (count, time) in (1..).zip(times) {
        on_host += time.host;
        if on_host + from(count) < least {
            (best, least) = (count, on_host + from(count));
        }
    }
    best
}

impl Page {
    /// What the device inflates its data to.
    pub fn inflated_bytes(&self) -> usize {
        usize::from(self.codec.is_some()) * (self.inflated_end - self.data.start)
    }
}

impl Pages {
    pub fn rows(&self) -> usize {
        self.chunk.2
    }

    pub fn is_inflated_on_host(&self) -> bool {
        self.stored.is_none()
    }

    /// The whole chunk, if the device inflates all its pages, so that no value points into them.
    pub fn compressed(&self) -> Option<&[u8]> {
        let is_compressed = self.list.iter().all(|page| page.codec.is_some());
        is_compressed.then_some(&self.chunk.0)
    }

    fn inflate_on_host(&mut self) {
        self.stored = None;
        for page in &mut self.list {
            (page.codec, page.data.end) = (None, page.inflated_end);
        }
    }

    fn zstd_time(&self) -> Time {
        let times = self.list.iter().filter_map(|page| match &page.codec {
            Some(Codec::Zstd(frames)) => Some(frames.time()),
            _ => None,
        });
        times.fold(Time::default(), Time::with)
    }

    /// The body of each page in turn. They end early, or have other sizes than the pages say, if the chunk is damaged.
    ///
    /// The host inflates a page only when it is asked for, so that it is uploaded from the core's cache, and the next
    /// reuses its memory.
    pub fn bodies(&self) -> Box<dyn Iterator<Item = Bytes> + '_> {
        if let Some(bodies) = &self.stored {
            return Box::new(bodies.iter().cloned());
        }
        let (bytes, chunk, rows) = &self.chunk;
        let alone = chunk
            .clone()
            .into_builder()
            .set_dictionary_page_offset(None)
            .set_data_page_offset(0)
            .set_total_compressed_size(bytes.len() as i64);
        let reader = alone.build().and_then(|alone| {
            SerializedPageReader::new(Arc::new(bytes.clone()), &alone, *rows, None)
        });
        let pages = reader.into_iter().flatten();
        Box::new(pages.map_while(|page| Some(page.ok()?.buffer().clone())))
    }
}

#[cfg(test)]
mod tests {
    use super::{Time, host_share};

    /// Chunks that take so many milliseconds on the host, and on the device.
    fn share(times: &[(f64, f64)]) -> usize {
        host_share(&Vec::from_iter(times.iter().map(|(host, device)| Time {
            host: host * 1e6,
            device: device * 1e6,
        })))
    }

    #[test]
    fn the_host_takes_only_chunks_that_would_hold_up_the_rest() {
        assert_eq!(share(&[(0.5, 2.); 30]), 0);
        assert_eq!(share(&[(0.5, 2.); 2]), 2);
        assert_eq!(share(&[(3., 9.), (3., 9.), (2., 1.), (2., 1.)]), 2);
        assert_eq!(share(&[(0.01, 0.1)]), 0);
        assert_eq!(share(&[]), 0);
    }
}
