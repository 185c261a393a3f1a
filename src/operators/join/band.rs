//! Narrows the pairs of a join with no keys, by the comparisons in its condition.

use std::sync::Arc;

use datafusion::arrow::datatypes::{Field, Schema};
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use datafusion::physical_expr::split_conjunction;

use super::{BoundSide, Join, LEFT, RIGHT};
use crate::codegen::{Band, Compared, Expr, Input, Lowered};
use crate::column::{DeviceBatch, DeviceColumn};
use crate::device::{Counter, Stream};
use crate::primitives::JoinIndex;

/// What probes search: the table's sorted words, and the running maxima.
pub(super) struct SortedTable([Arc<DeviceColumn>; 2]);

/// The side and the column of the lesser operand of `term`, then the greater's, if it orders one side against the other.
fn comparison(term: &Expr, sides: &[BoundSide; 2]) -> Option<[(usize, usize); 2]> {
    let (term, left) = (term.downcast_ref::<BinaryExpr>()?, sides[LEFT].word());
    let operand = |expr: &Expr| {
        let index = expr.downcast_ref::<Column>()?.index();
        let (side, column) = index
            .checked_sub(left)
            .map_or((LEFT, index), |it| (RIGHT, it));
        Band::orders(sides[side].layouts[column].kind).then_some((side, column))
    };
    let (a, b) = (operand(term.left())?, operand(term.right())?);
    match term.op() {
        _ if a.0 == b.0 => None,
        Operator::Lt | Operator::LtEq => Some([a, b]),
        Operator::Gt | Operator::GtEq => Some([b, a]),
        _ => None,
    }
}

/// What the program of `side` writes.
fn written(side: &BoundSide) -> Input {
    let fields = side
        .layouts
        .iter()
        .map(|layout| Field::new("", layout.data_type.clone(), true));
    let layouts = side.layouts.iter().cloned().map(Some).collect();
    Input::of_layouts(Arc::new(Schema::new(Vec::from_iter(fields))), layouts)
}

/// The programs for each side that may build, if `join` is one of those.
pub(super) fn bands(join: &Join, sides: &[BoundSide; 2]) -> Lowered<Option<[Band; 2]>> {
    let terms = join.filter.iter().flat_map(split_conjunction);
    let comparisons = Vec::from_iter(terms.filter_map(|term| comparison(term, sides)));
    if !join.keys[LEFT].is_empty() || comparisons.is_empty() {
        return Ok(None);
    }
    let inputs = sides.each_ref().map(written);
    let band = |side: usize| {
        let [lower, upper] = [0, 1].map(|own| {
            let found = comparisons
                .iter()
                .find(|operands| operands[own].0 == side)?;
            Some(Compared {
                table: found[own].1,
                probe: found[1 - own].1,
            })
        });
        Band::new([&inputs[side], &inputs[1 - side]], lower, upper)
    };
    Ok(Some([band(LEFT)?, band(RIGHT)?]))
}

impl SortedTable {
    /// That of the table's `rows`, and an index whose values are their numbers in its order.
    pub fn new(stream: &Stream, band: &Band, rows: &DeviceBatch) -> Result<(JoinIndex, Self)> {
        let mut words = band.table.run(stream, rows, None)?;
        let rest = DeviceBatch {
            columns: words.columns.split_off(1),
            ..words.clone()
        };
        let (Some(order), Some(sorted)) = words.order(stream, None)? else {
            return internal_err!("a band has no word to sort by");
        };
        drop(words);
        let maxima =
            DeviceBatch::of(&order.take(stream, &rest, 0)?, order.count).running_maxima(stream)?;
        let numbers = Arc::into_inner(order.take(stream, &rest, 1)?).expect("the column is new");
        stream.note(Counter::BandJoin);
        let index = JoinIndex::of_one_key(stream, numbers.values, order.count)?;
        Ok((index, Self([sorted, maxima])))
    }

    /// Replaces the word of each of the probe's `rows`, which stands for the whole table, by that of its candidates.
    pub fn narrow(&self, stream: &Stream, band: &Band, rows: &mut DeviceBatch) -> Result<()> {
        let mut all = rows.clone();
        all.columns.extend(self.0.iter().cloned().map(Some));
        rows.columns.pop();
        rows.columns
            .extend(band.probe.run(stream, &all, None)?.columns);
        Ok(())
    }
}
