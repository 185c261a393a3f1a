//! A join that has built its table, and leaves the probes to the next operator if it can.

use std::any::Any;
use std::sync::Arc;

use datafusion::arrow::datatypes::Schema;
use datafusion::common::{Result, internal_err};
use futures::FutureExt;

use super::build::{Built, without_word};
use super::{BoundJoin, LEFT, RIGHT, Singles};
use crate::codegen::{FusedProbe, Input, InputLayout, Keep, Materialize, Sample};
use crate::column::{DeviceBatch, ProbedTable};
use crate::device::Stream;
use crate::pipeline::{Fusion, Opened, Pipeline, Query, Resident, Rows, SLACK, unless_failed};
use crate::primitives::SAMPLED_FROM_ROWS;

/// The most joins in one row program.
const MOST_TABLES: usize = 12;

/// The join, as it is bound to rows of these `layouts` once they are written.
pub(super) fn bound_to(pipeline: &Pipeline, layouts: [&InputLayout; 2]) -> Result<Arc<BoundJoin>> {
    let layouts = layouts.map(InputLayout::unfused);
    let bound: Arc<dyn Any + Send + Sync> = pipeline.over(layouts.into())?.bound;
    bound
        .downcast()
        .or_else(|_| internal_err!("a join is bound as another operator"))
}

/// A probe of some resident rows that is yet to be made.
pub(super) struct Fused {
    layout: InputLayout,
    rows: DeviceBatch,
    share: Option<f64>,
}

impl Built {
    /// Its probe by the `rows` of `input`, unless one of them may give several.
    pub(super) fn fused(
        &self,
        stream: &Stream,
        input: Input,
        mut rows: DeviceBatch,
    ) -> Result<Option<Fused>> {
        let (join, spec) = (&self.join, &self.join.spec);
        let reads_table = spec.gives_pairs() || join.test.is_some();
        if self.rows.rows() == 0
            || (reads_table && self.index.has_repeats())
            || rows.tables.len() == MOST_TABLES
        {
            return Ok(None);
        }
        let mut widths = join.sides.each_ref().map(|side| side.word());
        widths[self.side] *= usize::from(reads_table);
        let schemas = join.sides.each_ref().map(|side| side.input.output_schema());
        let fields = [LEFT, RIGHT].map(|side| &schemas[side].fields()[..widths[side]]);
        let mut probe = FusedProbe {
            input,
            keys: spec.keys[1 - self.side].clone(),
            nulls_are_equal: spec.nulls_are_equal,
            table: join.sides[self.side].layouts[..widths[self.side]].to_vec(),
            is_table_first: self.side == LEFT,
            pair: Arc::new(Schema::new(fields.concat())),
            condition: join.test.clone(),
            keep: match spec.singles(1 - self.side) {
                Singles::None | Singles::Matched => Keep::Matched,
                Singles::Unmatched if !spec.gives_pairs() => Keep::Unmatched,
                Singles::Unmatched | Singles::Marked => Keep::All,
            },
            output: spec.output_of_pair(widths[LEFT]),
            order: Vec::new(),
        };
        rows.heaps.extend_from_slice(&self.rows.heaps);
        rows.tables.push(Arc::new(ProbedTable {
            index: Arc::clone(&self.index),
            rows: without_word(self.rows.clone()),
        }));
        let layout = |probe: &FusedProbe| InputLayout {
            fused: Some(Arc::new(probe.clone())),
            most_rows: Some(rows.rows()),
            ..InputLayout::resident(join.layouts.iter().cloned().map(Some).collect(), None)
        };
        let mut share = None;
        if rows.rows() >= SAMPLED_FROM_ROWS {
            let input = Input::of_layout(Arc::clone(&spec.schema), layout(&probe));
            let sample = Sample::of(stream, &input, &rows)?;
            (share, probe.order) = (Some(sample.share), sample.order);
        }
        let layout = layout(&probe);
        Ok(Some(Fused {
            layout,
            rows,
            share,
        }))
    }
}

/// A join whose table is built.
#[derive(Clone)]
pub(super) struct Joining {
    pub pipeline: Pipeline,
    pub query: Query,
    pub built: Arc<Built>,
    pub probe: Resident,
}

impl Joining {
    pub async fn join(self, fused: Option<Fused>) -> Result<Opened> {
        self.built.join.complete_key_filter();
        let Some(Fused {
            layout,
            rows,
            share,
        }) = fused
        else {
            return self.apart().await;
        };
        let (may_fuse, opened) = (
            self.query.may_fuse,
            Opened::new(layout.clone(), Rows::Resident(rows.clone())),
        );
        let write = move || self.clone().write(layout.clone(), rows.clone()).boxed();
        if !may_fuse {
            return write().await;
        }
        let write = Arc::new(write);
        Ok(Opened {
            fusion: Some(Fusion { share, write }),
            ..opened
        })
    }

    /// The rows that the fused `rows` stand for, from one kernel if that succeeds.
    async fn write(self, layout: InputLayout, rows: DeviceBatch) -> Result<Opened> {
        let (join, query) = (Arc::clone(&self.built.join), self.query.clone());
        let row_bytes: usize = join
            .layouts
            .iter()
            .map(|layout| layout.stored().bytes() + 1)
            .sum();
        let (bytes, tables) = (SLACK + rows.rows() * row_bytes, rows.tables.len());
        let work = move |stream: &Stream| {
            let program =
                Materialize::of_fused(&Input::of_layout(Arc::clone(&join.spec.schema), layout))?;
            let layouts = Vec::from_iter(program.layouts().into_iter().flatten());
            let all =
                DeviceBatch::concatenate(stream, &layouts, &[program.run(stream, &rows, None)?])?;
            stream
                .account()
                .try_keep()
                .then(|| query.deliver(stream, all))
                .transpose()
        };
        match unless_failed(self.query.worker(0).await?.run(bytes, work).await)?.flatten() {
            Some(rows) => {
                self.query.count("fused_probes", tables);
                Ok(Pipeline::opened(&*self.built.join, &self.query, rows))
            }
            None => self.apart().await,
        }
    }

    /// The join's rows, from its own kernels.
    async fn apart(self) -> Result<Opened> {
        let (probe, side) = (Opened::from(self.probe).written().await?, self.built.side);
        let mut layouts = [&self.built.join.sides[side].input.layout, &probe.layout];
        layouts.rotate_left(side);
        let join = bound_to(&self.pipeline, layouts)?;
        let Built { rows, index, .. } = &*self.built;
        let built = Arc::new(Built::plain(
            Arc::clone(&join),
            side,
            rows.clone(),
            Arc::clone(index),
        ));
        let rows = built.probe(self.query.clone(), probe.rows, None).await?;
        Ok(Pipeline::opened(&*join, &self.query, rows))
    }
}
