//! Joins. One input builds a table, and the other probes it.
//!
//! 1. **Sides** (`build.rs`, `resident.rs`). The side with fewer rows builds, by real sizes and samples where rows
//!    are on the device, and else by DataFusion's estimates.
//! 2. **Keys go down.** Their bounds go to DataFusion's dynamic filter (`bounds.rs`), a bitmap lets the host drop
//!    rows before it uploads them (`bitmap.rs`), and a small table sieves large scans (`sieve.rs`).
//! 3. **Probe** (`probe.rs`). One kernel runs the steps, looks each row up, and writes the rows that count.
//! 4. **Pairs** (`pairs.rs`). A scan numbers the matches, and each thread takes one, so a hot key is no one
//!    thread's work. A row program keeps the pairs that pass the join's condition.
//! 5. **Output.** Columns are gathered as they are stored. Flags note which rows matched, and the stream that ends
//!    last gives the table's own rows for an outer, semi, anti or mark join.
//!
//! Where each resident row gives at most one, the probe becomes a step of the next operator's row program
//! (`fuse.rs`, `fused_probes`), so a star join into an aggregate is one kernel. A sample orders such probes and
//! filters, with those that drop most first. Joins that are not fused keep DataFusion's order. A fused program may
//! meet a row that stock's order would have dropped, so after an error the joins run again, apart.
//!
//! A join with no keys gives all rows the same one, unless its condition is a band (`band.rs`,
//! `strategy_band_join`). A table that may not stay on the device is split (`split.rs`), or left to DataFusion
//! (`host_join.rs`).

mod band;
mod bitmap;
mod bounds;
mod build;
mod fuse;
mod host_join;
mod open;
mod pairs;
mod probe;
mod resident;
mod sieve;
mod split;

use std::any::Any;
use std::collections::BTreeSet;
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::{JoinType, Result};
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::conjunction_opt;
use datafusion::physical_expr::expressions::{BinaryExpr, Column};
use futures::FutureExt;
use futures::future::BoxFuture;

use self::bounds::Bounds;
use self::split::Whole;
use crate::codegen::{
    Band, Decode, Expr, Input, InputLayout, JoinKeys, Lowered, Materialize, Step, Unsupported,
    fit_in_a_word, join_input,
};
use crate::column::{Kind, Layout};
use crate::pipeline::{BoundOperator, DeviceOperator, Opened, Opening, Pipeline, Query, Rows};

pub(crate) use bounds::KeyFilter;
pub(crate) use sieve::sieved;

/// Sides are numbered as the children of a plan are.
pub(crate) const LEFT: usize = 0;
pub(crate) const RIGHT: usize = 1;

#[derive(Clone, Debug)]
pub(crate) struct Join {
    pub join_type: JoinType,
    /// For each side, the projection that gives the columns that the join needs, and its keys among them.
    pub projections: [Step; 2],
    pub keys: [Vec<usize>; 2],
    /// Over the left side's columns, then the right side's.
    pub filter: Option<Expr>,
    /// The side and the column of each output column, or nothing for the mark.
    pub output: Vec<Option<(usize, usize)>>,
    pub schema: SchemaRef,
    pub nulls_are_equal: bool,
    /// Whether it is a `NOT IN`: a null on the right leaves no row, and one on the left stays only if the right is empty.
    pub is_null_aware: bool,
    pub key_filter: Option<KeyFilter>,
    /// Whether only steps keep each side from a scan, and an estimate of the left one's rows if so.
    pub is_scan: [bool; 2],
    pub left_rows: Option<usize>,
    pub description: Vec<(&'static str, String)>,
}

/// What a join gives for the rows of one side, beside any pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Singles {
    None,
    Matched,
    Unmatched,
    /// All of them, each with whether it matched.
    Marked,
}

impl Join {
    /// The place of each output column in a pair whose left row has so many columns.
    fn output_of_pair(&self, left_width: usize) -> Vec<Option<usize>> {
        let place = |(side, column)| side * left_width + column;
        Vec::from_iter(self.output.iter().map(|column| column.map(place)))
    }

    fn gives_pairs(&self) -> bool {
        use JoinType::*;
        matches!(self.join_type, Inner | Left | Right | Full)
    }

    fn singles(&self, side: usize) -> Singles {
        use JoinType::*;
        match (self.join_type, side) {
            (Full, _) | (Left | LeftAnti, LEFT) | (Right | RightAnti, RIGHT) => Singles::Unmatched,
            (LeftSemi, LEFT) | (RightSemi, RIGHT) => Singles::Matched,
            (LeftMark, LEFT) | (RightMark, RIGHT) => Singles::Marked,
            _ => Singles::None,
        }
    }

    /// Whether the rows of `side` that match nothing count.
    fn needs_unmatched(&self, side: usize) -> bool {
        matches!(self.singles(side), Singles::Unmatched | Singles::Marked)
    }

    /// Whether it would be the same without the rows of `side` whose keys the other side lacks, or are null.
    fn drops_unmatched(&self, side: usize) -> bool {
        !self.needs_unmatched(side) && !self.is_null_aware && !self.nulls_are_equal
    }
}

#[derive(Debug)]
struct BoundJoin {
    spec: Join,
    sides: [BoundSide; 2],
    /// What pairs must pass beside having the same word.
    test: Option<Expr>,
    /// Reads the columns of pairs, then their two rows' numbers, and keeps those numbers where the pair matches.
    condition: Option<Materialize>,
    /// What narrows its pairs, for each side that may build.
    bands: Option<[Band; 2]>,
    layouts: Vec<Layout>,
    /// Makes the output plain, as that of a stream must be, unless it is already.
    decode: Option<Decode>,
    bounds: Option<Bounds>,
    /// There is one if it joins a part of a split.
    whole: Option<Arc<Whole>>,
}

#[derive(Debug)]
struct BoundSide {
    /// With the join's projection as its last step.
    input: Input,
    columns: Arc<[usize]>,
    program: Materialize,
    /// Those of what the program writes. The last is the word.
    layouts: Vec<Layout>,
}

impl BoundSide {
    fn new(join: &Join, side: usize, input: &Input) -> Lowered<Self> {
        let mut input = input.clone();
        input.steps.push(join.projections[side].clone());
        let keys = JoinKeys {
            columns: &join.keys[side],
            nulls_are_equal: join.nulls_are_equal,
        };
        let program = join_input(&input, &keys)?;
        Ok(Self {
            columns: BTreeSet::from_iter(program.columns_read())
                .into_iter()
                .collect(),
            layouts: program.layouts().into_iter().flatten().collect(),
            program,
            input,
        })
    }

    /// The place of the word, which is the number of the other columns.
    fn word(&self) -> usize {
        self.layouts.len() - 1
    }

    fn row_bytes(&self) -> usize {
        self.layouts
            .iter()
            .map(|layout| layout.stored().bytes() + 1)
            .sum()
    }
}

/// The test that pairs must pass beside having the same word, if there is any.
fn test(join: &Join, sides: &[BoundSide; 2]) -> Lowered<Option<Expr>> {
    let kinds = |side: usize| {
        Vec::from_iter(
            join.keys[side]
                .iter()
                .map(|key| sides[side].layouts[*key].kind),
        )
    };
    if kinds(LEFT) != kinds(RIGHT) {
        return Err(Unsupported(
            "its sides hold their keys in different ways".into(),
        ));
    }
    let is_exact = fit_in_a_word(&kinds(LEFT), join.nulls_are_equal);
    if join.is_null_aware && join.filter.is_some() {
        return Err(Unsupported(
            "it is a NOT IN with a further condition".into(),
        ));
    }
    let equals = if join.nulls_are_equal {
        Operator::IsNotDistinctFrom
    } else {
        Operator::Eq
    };
    let keys = join.keys[LEFT]
        .iter()
        .zip(&join.keys[RIGHT])
        .filter(|_| !is_exact)
        .map(|(left, right)| {
            let [left, right] = [*left, sides[LEFT].word() + right]
                .map(|index| Arc::new(Column::new("key", index)));
            Arc::new(BinaryExpr::new(left, equals, right)) as Expr
        });
    Ok(conjunction_opt(keys.chain(join.filter.clone())))
}

fn condition(test: Expr, sides: &[BoundSide; 2]) -> Lowered<Materialize> {
    let number = Field::new("row", DataType::UInt64, false);
    let (mut fields, mut layouts) = (Vec::new(), Vec::new());
    for side in sides {
        fields.extend(
            side.input
                .output_schema()
                .fields()
                .iter()
                .map(|field| Field::clone(field)),
        );
        layouts.extend(side.layouts[..side.word()].iter().cloned().map(Some));
    }
    let numbers = fields.len()..fields.len() + 2;
    layouts.extend([Layout::plain(&number), Layout::plain(&number)]);
    fields.extend([number.clone(), number]);
    let pairs = Input {
        steps: vec![Step::Filter(test)],
        ..Input::of_layouts(Arc::new(Schema::new(fields)), layouts)
    };
    Materialize::columns(&pairs, numbers)
}

impl DeviceOperator for Join {
    fn names(&self) -> (&'static str, &'static str) {
        ("CudaJoinExec", "join")
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        self.description.clone()
    }

    fn expressions(&self) -> Vec<(Expr, Option<Expr>)> {
        let keys = self.projections.iter().flat_map(Step::computations);
        keys.chain(&self.filter)
            .map(|expr| (Arc::clone(expr), None))
            .collect()
    }

    fn holds_input(&self) -> bool {
        true
    }

    fn source_of(&self, column: usize) -> Option<(usize, usize, bool)> {
        let (side, index) =
            self.output[column].filter(|(side, _)| !self.needs_unmatched(1 - side))?;
        Some((
            side,
            Step::source_of(&self.projections[side..=side], index)?,
            side == LEFT,
        ))
    }

    /// The filter's bounds would hold for the last run's rows only.
    fn reset(&self) -> Option<Arc<dyn DeviceOperator>> {
        self.key_filter.as_ref().map(|_| {
            Arc::new(Self {
                key_filter: None,
                ..self.clone()
            }) as _
        })
    }

    fn is_same(&self, other: &dyn DeviceOperator) -> bool {
        let kind = |join: &Self| (join.join_type, join.nulls_are_equal, join.is_null_aware);
        (other as &dyn Any)
            .downcast_ref::<Self>()
            .is_some_and(|other| {
                kind(self) == kind(other)
                    && (&self.projections, &self.keys, &self.filter)
                        == (&other.projections, &other.keys, &other.filter)
                    && (&self.output, &self.schema) == (&other.output, &other.schema)
            })
    }

    fn fuses(&self) -> bool {
        true
    }

    fn run(
        &self,
        pipeline: Pipeline,
        query: Query,
        inputs: Vec<Opened>,
    ) -> BoxFuture<'static, Result<Opened>> {
        resident::join(pipeline, query, inputs).boxed()
    }

    fn bind(&self, inputs: &[Input]) -> Lowered<Arc<dyn BoundOperator>> {
        Ok(Arc::new(BoundJoin::new(self, inputs)?))
    }
}

impl BoundJoin {
    fn new(spec: &Join, inputs: &[Input]) -> Lowered<Self> {
        let sides = [
            BoundSide::new(spec, LEFT, &inputs[LEFT])?,
            BoundSide::new(spec, RIGHT, &inputs[RIGHT])?,
        ];
        let layout = |column: &Option<(usize, usize)>| match *column {
            Some((side, index)) => {
                let layout = sides[side].layouts[index].clone();
                Layout {
                    nullable: layout.nullable || spec.needs_unmatched(1 - side),
                    ..layout
                }
            }
            None => Layout::of(&DataType::Boolean, Kind::Bool, false),
        };
        let layouts = Vec::from_iter(spec.output.iter().map(layout));
        let output = Input::of_layouts(
            Arc::clone(&spec.schema),
            layouts.iter().cloned().map(Some).collect(),
        );
        let scans_on_host = !inputs[RIGHT].layout.is_resident;
        let key_filter = spec.key_filter.as_ref().filter(|_| scans_on_host);
        let test = test(spec, &sides)?;
        Ok(Self {
            whole: None,
            condition: test
                .clone()
                .map(|test| condition(test, &sides))
                .transpose()?,
            test,
            bands: band::bands(spec, &sides)?,
            decode: Decode::if_needed(&output)?,
            bounds: key_filter.and_then(|filter| Bounds::new(spec, filter, &sides[LEFT])),
            spec: spec.clone(),
            layouts,
            sides,
        })
    }

    fn is_resident(&self, side: usize) -> bool {
        self.sides[side].input.layout.is_resident
    }

    /// Whether the right side builds, given the rows that each side is known to have. DataFusion chose by estimates.
    fn swaps(&self, rows: [Option<usize>; 2]) -> bool {
        let left = rows[LEFT].or(self.spec.left_rows);
        !self.spec.is_null_aware
            && rows[RIGHT].is_some_and(|right| left.is_some_and(|left| right < left))
    }

    /// Whether the side that probes is expected to be resident, so that the result is too.
    fn may_be_resident(&self) -> bool {
        let swaps = self.swaps([None, self.sides[RIGHT].input.layout.most_rows]);
        self.is_resident(RIGHT) && (self.is_resident(LEFT) || !swaps)
    }
}

impl BoundOperator for BoundJoin {
    fn columns(&self, input: usize) -> &[usize] {
        &self.sides[input].columns
    }

    fn output_layout(&self) -> Option<InputLayout> {
        let layouts = self.layouts.iter().cloned().map(Some).collect();
        let layout = InputLayout::resident(layouts, None);
        Some(if self.may_be_resident() {
            layout
        } else {
            layout.streamed()
        })
    }

    fn open(
        self: Arc<Self>,
        query: Query,
        inputs: Vec<Opening>,
    ) -> BoxFuture<'static, Result<Vec<Opened>>> {
        self.open_inputs(query, inputs).boxed()
    }

    fn run(self: Arc<Self>, query: Query, inputs: Vec<Rows>) -> BoxFuture<'static, Result<Rows>> {
        build::join(self, query, inputs).boxed()
    }
}
