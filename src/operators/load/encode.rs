//! Stores a column as narrowly as its values allow.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::aggregates::PhysicalGroupBy;

use crate::cache::PinnedColumn;
use crate::codegen::{Aggregation, AggregationSpec, Expr, Input, Ranking, RankingSpec, encoder};
use crate::column::{
    DeviceBatch, DeviceColumn, Dictionary, Encoding, Kind, Layout, Range, relocate_text,
};
use crate::device::{Buffer, Stream};
use crate::operators::aggregate::Accumulation;
use crate::operators::top_k::keep_best;
use crate::pipeline::{SLACK, if_room};

/// Text gets a dictionary if each distinct value is in at least so many rows, on average.
const ROWS_PER_CODE: usize = 4;
/// Storing a column holds it whole, and encoded. For text it also holds a table of the values.
const STORED_COPIES: usize = 2;
const STORED_TEXT_COPIES: usize = 12;

/// One column of one morsel.
pub(super) struct Piece {
    pub pinned: PinnedColumn,
    pub rows: usize,
    pub range: Option<Range>,
}

pub(super) fn only_column(mut batch: DeviceBatch) -> Result<PinnedColumn> {
    let column = batch.columns.drain(..).flatten().next();
    Ok(PinnedColumn {
        column: column.ok_or_else(|| internal_datafusion_err!("a batch lacks its column"))?,
        heaps: batch.heaps,
    })
}

/// `plain` as the input of a program.
fn as_input(plain: &PinnedColumn, rows: usize) -> (Input, DeviceBatch) {
    let field = Field::new("", plain.column.layout.data_type.clone(), true);
    let batch = DeviceBatch {
        columns: vec![Some(Arc::clone(&plain.column))],
        range: 0..rows,
        heaps: plain.heaps.clone(),
    };
    (
        Input::of_layouts(Arc::new(Schema::new(vec![field])), batch.layouts()),
        batch,
    )
}

/// The device memory that [`store`] should have. A byte a row is for nulls.
pub(super) fn storing_bytes(field: &Field, pieces: &[Piece], rows: usize) -> usize {
    let copies = match Kind::of(field.data_type()) {
        Some(Kind::Text) => STORED_TEXT_COPIES,
        _ => STORED_COPIES,
    };
    let bytes: usize = pieces.iter().map(|piece| piece.pinned.bytes()).sum();
    copies * (bytes + rows) + 8 * SLACK
}

pub(super) fn store(
    stream: &Stream,
    field: &Field,
    pieces: Vec<Piece>,
    rows: usize,
) -> Result<PinnedColumn> {
    let range = pieces
        .iter()
        .filter_map(|piece| piece.range)
        .reduce(Range::union);
    let plain = concatenate(stream, field, pieces)?;
    let narrowed = match range {
        Some(range) if range.bits() <= 64 => {
            encode(stream, &plain, rows, Encoding::Narrow(range), Vec::new()).map(Some)
        }
        _ if plain.column.layout.kind == Kind::Text => with_dictionary(stream, &plain, rows),
        _ => Ok(None),
    };
    Ok(if_room(narrowed)?.flatten().unwrap_or(plain))
}

fn concatenate(stream: &Stream, field: &Field, pieces: Vec<Piece>) -> Result<PinnedColumn> {
    let layout =
        Layout::plain(field).ok_or_else(|| internal_datafusion_err!("{field} cannot be pinned"))?;
    let ranges = Vec::from_iter(
        pieces
            .iter()
            .map(|piece| (&*piece.pinned.column, 0..piece.rows)),
    );
    let column = DeviceColumn::concatenate(stream, &layout, &ranges)?;
    let heaps = pieces.into_iter().flat_map(|piece| piece.pinned.heaps);
    Ok(PinnedColumn {
        column,
        heaps: heaps.collect(),
    })
}

fn encode(
    stream: &Stream,
    plain: &PinnedColumn,
    rows: usize,
    encoding: Encoding,
    heaps: Vec<Arc<Buffer>>,
) -> Result<PinnedColumn> {
    let (input, batch) = as_input(plain, rows);
    let layout = Layout {
        encoding,
        ..plain.column.layout.clone()
    };
    Ok(PinnedColumn {
        heaps,
        ..only_column(encoder(&input, &layout)?.run(stream, &batch, None)?)?
    })
}

fn with_dictionary(
    stream: &Stream,
    plain: &PinnedColumn,
    rows: usize,
) -> Result<Option<PinnedColumn>> {
    let (mut input, batch) = as_input(plain, rows);
    // A null's text is as harmless in the dictionary as in the column.
    input.supply.layouts = vec![Some(Layout {
        nullable: false,
        ..plain.column.layout.clone()
    })];
    let column: Expr = Arc::new(Column::new("", 0));
    let distinct = AggregationSpec {
        group_by: PhysicalGroupBy::new_single(vec![(Arc::clone(&column), String::new())]),
        calls: Vec::new(),
        filters: Vec::new(),
        reads_state: false,
        writes_state: false,
        repeatable_sums: false,
        schema: Arc::clone(&input.schema),
    };
    let mut accumulation = Accumulation::new(&Arc::new(Aggregation::new(&distinct, &input)?));
    accumulation.add(stream, &batch, 0)?;
    let values = accumulation.finish(stream)?;
    let len = values.rows();
    if len == 0 || len > rows / ROWS_PER_CODE {
        return Ok(None);
    }
    let ascending = RankingSpec {
        order: vec![PhysicalSortExpr::new_default(column)],
        k: len,
        window: None,
    };
    let sorted = only_column(keep_best(
        stream,
        &Ranking::new(&ascending, &input)?,
        len,
        &values,
    )?)?;
    let shared = || internal_datafusion_err!("a new column is shared");
    let mut views = Arc::into_inner(sorted.column).ok_or_else(shared)?.values;
    let heaps = relocate_text(stream, (&mut views, len), (2, &[0]), &sorted.heaps)?;
    let dictionary = Arc::new(Dictionary {
        views: Arc::new(views),
        len,
    });
    encode(stream, plain, rows, Encoding::Dictionary(dictionary), heaps).map(Some)
}
