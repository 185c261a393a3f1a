//! Stores a column as narrowly as its values allow: each morsel by itself, and then all together.

use std::ops;
use std::sync::{Arc, LazyLock};

use datafusion::arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;

use crate::codegen::{Aggregation, AggregationSpec, Expr, Input, Ranking, RankingSpec};
use crate::column::{
    DeviceBatch, DeviceColumn, Dictionary, Encoding, Kind, Layout, Range, StoredColumn, Stretch,
    relocate_text,
};
use crate::device::{Buffer, Stream};
use crate::operators::aggregate::Accumulation;
use crate::operators::top_k::keep_best;
use crate::pipeline::{SLACK, if_room};

/// Text gets a dictionary if each distinct value is in at least so many rows, on average.
const ROWS_PER_CODE: usize = 4;
/// The most entries of a dictionary that costs next to nothing to make, and of one that is kept.
pub(crate) const FEW_CODES: usize = 4096;
pub(crate) const MANY_CODES: usize = 1 << 22;
/// Distinct values are counted in slices that grow so many times, to give up early on too many.
const GROWTH: usize = 4;
/// Counting them takes about so many bytes for each.
const COUNTING_BYTES: usize = 256;

/// The programs that find the distinct values of any text, and that sort them.
static DISTINCT: LazyLock<(Arc<Aggregation>, Ranking)> = LazyLock::new(|| {
    let schema = Arc::new(Schema::new(vec![Field::new(
        "",
        DataType::BinaryView,
        false,
    )]));
    // A null's text is as harmless in the dictionary as in the column.
    let (input, column) = (
        Input::of_layouts(Arc::clone(&schema), Layout::of_schema(&schema)),
        Arc::new(Column::new("", 0)) as Expr,
    );
    let distinct = AggregationSpec {
        group_by: PhysicalGroupBy::new_single(vec![(Arc::clone(&column), String::new())]),
        calls: Vec::new(),
        filters: Vec::new(),
        reads_state: false,
        writes_state: false,
        repeatable_sums: false,
        schema,
    };
    let ascending = RankingSpec {
        order: vec![PhysicalSortExpr::new_default(column)],
        k: MANY_CODES,
        window: None,
    };
    let both = Aggregation::new(&distinct, &input)
        .and_then(|code| Ok((Arc::new(code), Ranking::new(&ascending, &input)?)));
    both.expect("text can be grouped and sorted")
});

/// Some rows of a stored column.
#[derive(Clone)]
pub(crate) struct Part {
    pub stored: StoredColumn,
    pub rows: ops::Range<usize>,
}

/// What is known of a whole column before its parts are merged.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// A range to cover as well, so that any part of one table has the same layout.
    pub range: Option<Range>,
    pub most_codes: usize,
    /// Whether it is a part of a scan that is too large for the card.
    pub is_packed: bool,
}

/// The device memory that [`merge`] should have.
pub(super) fn merging_bytes(parts: &[Part], shape: Shape) -> usize {
    let rows: usize = parts.iter().map(|part| part.rows.len()).sum();
    let plain = parts
        .iter()
        .filter(|part| part.layout().stored() == Kind::Text);
    let texts: usize = plain.map(|part| part.rows.len()).sum();
    let widest = parts
        .iter()
        .map(|part| part.layout().stored().bytes())
        .max();
    rows * (widest.unwrap_or(0).max(size_of::<u64>()) + 1)
        + texts.min(2 * shape.most_codes) * COUNTING_BYTES
        + 8 * SLACK
}

impl Part {
    fn layout(&self) -> &Layout {
        &self.stored.column.layout
    }

    pub fn is_whole(&self) -> bool {
        self.rows.start == 0 && self.stored.column.ends_at(self.rows.end)
    }

    fn stretch(&self) -> Stretch<'_> {
        Stretch {
            column: &self.stored.column,
            rows: self.rows.clone(),
            codes: None,
        }
    }
}

/// A morsel's plain columns of so many `rows`, as narrow as they can quickly be made.
pub(crate) fn pack(
    stream: &Stream,
    plain: Vec<StoredColumn>,
    rows: usize,
) -> Result<Vec<StoredColumn>> {
    let ranges = DeviceBatch::of_columns(plain.iter().cloned().map(Some), rows).ranges(stream)?;
    let pack = |(stored, range): (_, Option<Range>)| {
        let part = [Part {
            stored,
            rows: 0..rows,
        }];
        let packed = match (part[0].layout().kind, range) {
            (Kind::Text, _) => with_dictionary(stream, &part, FEW_CODES)?,
            (kind, Some(range)) if kind != Kind::Bool && range.bits() <= 64 => {
                Some(joined(stream, &part, Encoding::Narrow(range))?)
            }
            _ => None,
        };
        let [part] = part;
        Ok(packed.unwrap_or(part.stored))
    };
    plain.into_iter().zip(ranges).map(pack).collect()
}

/// One column of all `parts`, of which there is one at least.
pub(super) fn merge(stream: &Stream, parts: &[Part], shape: Shape) -> Result<StoredColumn> {
    let merged = in_one_encoding(stream, parts, shape)?;
    Ok(match shape.is_packed {
        true => merged.packed(stream, parts.iter().map(|part| part.rows.len()).sum())?,
        false => merged,
    })
}

fn in_one_encoding(stream: &Stream, parts: &[Part], shape: Shape) -> Result<StoredColumn> {
    let first = parts[0].layout();
    let ranges = parts.iter().map(|part| match part.layout().encoding {
        Encoding::Narrow(range) => Some(range),
        _ => None,
    });
    let encoding = if let Some(ranges) = ranges.collect::<Option<Vec<_>>>() {
        let own = ranges.into_iter().reduce(Range::union);
        let fits = |range: &Range| {
            range.bits() <= 64 && first.kind.range().is_some_and(|all| range.is_within(all))
        };
        let wider = own.zip(shape.range).map(|(own, other)| own.union(other));
        wider
            .filter(fits)
            .or(own.filter(fits))
            .map_or(Encoding::Plain, Encoding::Narrow)
    } else if first.kind != Kind::Text {
        Encoding::Plain
    } else if first.encoding != Encoding::Plain
        && parts
            .iter()
            .all(|part| part.layout().encoding == first.encoding)
    {
        first.encoding.clone()
    } else if let Some(coded) = if_room(with_dictionary(stream, parts, shape.most_codes))?.flatten()
    {
        return Ok(coded);
    } else {
        Encoding::Plain
    };
    match parts {
        [only]
            if only.is_whole()
                && first.encoding == encoding
                && (shape.is_packed || !first.is_packed)
                && first.nullable == only.stored.column.validity.is_some() =>
        {
            Ok(only.stored.clone())
        }
        _ => joined(stream, parts, encoding),
    }
}

/// One column of all `parts`, which `encoding` holds. It is a dictionary only if it is theirs.
pub(super) fn joined(stream: &Stream, parts: &[Part], encoding: Encoding) -> Result<StoredColumn> {
    let layout = Layout {
        encoding,
        ..parts[0].layout().clone()
    };
    let mut heaps = Vec::from_iter(
        parts
            .iter()
            .flat_map(|part| part.stored.heaps.iter().cloned()),
    );
    heaps.sort_by_key(Arc::as_ptr);
    heaps.dedup_by_key(|heap| Arc::as_ptr(heap));
    // SAFETY: parts lie in their columns, and the caller chose the encoding for their values.
    let column = unsafe {
        DeviceColumn::recode(
            stream,
            &layout,
            &Vec::from_iter(parts.iter().map(Part::stretch)),
        )?
    };
    Ok(StoredColumn { column, heaps })
}

/// The text of `parts` as codes, unless it has over `most_codes` distinct values, or too few rows for each. Nested values get none.
fn with_dictionary(
    stream: &Stream,
    parts: &[Part],
    most_codes: usize,
) -> Result<Option<StoredColumn>> {
    let rows: usize = parts.iter().map(|part| part.rows.len()).sum();
    let most_codes = most_codes.min(rows / ROWS_PER_CODE);
    if most_codes == 0 || parts[0].layout().data_type.is_nested() {
        return Ok(None);
    }
    // The rows of the plain parts and the entries of each dictionary, and where each part's start among them.
    let (mut sources, mut firsts, mut count) = (Vec::new(), Vec::<usize>::new(), 0);
    for (index, part) in parts.iter().enumerate() {
        let encoding = &part.layout().encoding;
        let (views, range) = match encoding {
            Encoding::Dictionary(_)
                if index > 0 && parts[index - 1].layout().encoding == *encoding =>
            {
                firsts.push(firsts[index - 1]);
                continue;
            }
            Encoding::Dictionary(dictionary) => (&*dictionary.views, 0..dictionary.len),
            _ => (&part.stored.column.values, part.rows.clone()),
        };
        firsts.push(count);
        count += range.len();
        sources.push((views, range));
    }
    let heaps = Vec::from_iter(
        parts
            .iter()
            .flat_map(|part| part.stored.heaps.iter().cloned()),
    );
    let plain = Layout {
        encoding: Encoding::Plain,
        nullable: false,
        is_packed: false,
        ..parts[0].layout().clone()
    };
    let column = match parts {
        [only] if only.rows.start == 0 && only.layout().encoding == Encoding::Plain => {
            Arc::clone(&only.stored.column)
        }
        _ => {
            let (mut all, mut at, bytes) = (
                DeviceColumn::allocate(stream, &plain, count)?,
                0,
                Kind::Text.bytes(),
            );
            for (views, range) in sources {
                stream.copy(
                    (views, range.start * bytes),
                    (&mut all.values, at),
                    range.len() * bytes,
                )?;
                at += range.len() * bytes;
            }
            Arc::new(all)
        }
    };
    let texts = DeviceBatch::of_columns([Some(StoredColumn { column, heaps })], count);
    let Some((dictionary, heaps)) = dictionary_of(stream, &texts, most_codes)? else {
        return Ok(None);
    };
    // SAFETY: counting has read the texts' heaps on this stream, and it made the dictionary's. There
    // is a code for each of a part's rows, or of its dictionary's entries.
    unsafe {
        let codes = dictionary.codes_of(stream, &texts.column(0)?.values, count)?;
        let stretches = parts.iter().zip(firsts).map(|(part, first)| Stretch {
            codes: Some((&codes, first)),
            ..part.stretch()
        });
        let layout = Layout {
            encoding: Encoding::Dictionary(Arc::new(dictionary)),
            ..plain
        };
        let column = DeviceColumn::recode(stream, &layout, &Vec::from_iter(stretches))?;
        Ok(Some(StoredColumn { column, heaps }))
    }
}

type Heaps = Vec<Arc<Buffer>>;

/// The distinct values of `texts`, unless there are over `most`.
fn dictionary_of(
    stream: &Stream,
    texts: &DeviceBatch,
    most: usize,
) -> Result<Option<(Dictionary, Heaps)>> {
    let (distinct, ascending) = &*DISTINCT;
    let (mut accumulation, mut seen) = (Accumulation::new(distinct), 0);
    while seen < texts.rows() {
        // Once the values have stopped growing, few more are to be expected.
        let rows = if accumulation.groups() * GROWTH < seen {
            seen * GROWTH.pow(3)
        } else {
            (seen * GROWTH).min(most).max(GROWTH * FEW_CODES)
        };
        accumulation.add(stream, &texts.slice(seen, rows), 0)?;
        seen += rows;
        if accumulation.groups() > most {
            return Ok(None);
        }
    }
    let values = accumulation.finish(stream)?;
    let len = values.rows();
    let sorted = keep_best(stream, ascending, len, &values)?.into_column()?;
    let shared = || internal_datafusion_err!("a new column is shared");
    let mut views = Arc::into_inner(sorted.column).ok_or_else(shared)?.values;
    let heaps = relocate_text(stream, (&mut views, len), (2, &[0]), &sorted.heaps)?;
    Ok(Some((
        Dictionary {
            views: Arc::new(views),
            len,
        },
        heaps,
    )))
}
