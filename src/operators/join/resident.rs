//! The join of resident rows: which side builds, and whether its table is made apart, so that its probes can be fused.

use std::sync::Arc;

use datafusion::common::{JoinType, Result};
use futures::future::{try_join, try_join_all};

use super::build::{Built, join_with};
use super::fuse::{Fused, Joining, bound_to};
use super::{BoundJoin, LEFT, RIGHT, Singles};
use crate::codegen::{Input, Materialize, Sample, Step};
use crate::column::DeviceBatch;
use crate::device::Stream;
use crate::pipeline::{
    Dependencies, Morsel, Opened, Pipeline, Query, Resident, SLACK, if_room, unless_failed,
};
use crate::primitives::{JoinIndex, SAMPLED_FROM_ROWS};

/// The side with more rows builds if its filters leave so many times fewer, as its keys are the likelier to repeat.
const SWAPPING_RATIO: f64 = 8.;
/// A table of unique keys is as quick to build and to use as one of so many times fewer rows whose keys repeat.
const RIVAL_RATIO: usize = 6;
/// Building takes at most one part in so many of the device's room, as the table outlasts the join.
const ROOM_SHARE: usize = 4;

/// About how many rows `input` has.
fn rows_of(input: &Resident) -> f64 {
    let share = input.fusion.as_ref().and_then(|fusion| fusion.share);
    input.rows.rows() as f64 * share.unwrap_or(1.)
}

pub(super) async fn join(pipeline: Pipeline, query: Query, inputs: Vec<Opened>) -> Result<Opened> {
    let mut inputs = try_join_all(inputs.into_iter().map(Opened::written_if_sparse)).await?;
    // A fused side is written if it is to build. Its rows are then known, and may change the choice.
    let (join, side, inputs) = loop {
        let (Some(left), Some(right), false) = (
            inputs[LEFT].resident(),
            inputs[RIGHT].resident(),
            query.is_eager,
        ) else {
            return pipeline.run_written(query, inputs).await;
        };
        let (join, both) = (
            bound_to(&pipeline, [&left.layout, &right.layout])?,
            [left, right],
        );
        let side = join.smaller_side(&query, &both).await?;
        if both[side].fusion.is_none() {
            drop(inputs);
            break (join, side, both);
        }
        let written = inputs.remove(side).written().await?;
        inputs.insert(side, written);
    };
    let is_wanted = query.may_fuse || inputs[1 - side].fusion.is_some();
    let built = match is_wanted && join.may_fuse(side) {
        true => join.table(&query, side, &inputs).await?,
        false => None,
    };
    let dependencies = join.dependencies(&inputs, built.as_ref().map(|built| &*built.0));
    let opened = match built {
        Some((built, fused)) => {
            let probe = inputs
                .into_iter()
                .nth(1 - built.side)
                .expect("there are two");
            let joining = Joining {
                pipeline,
                query,
                built,
                probe,
            };
            joining.join(fused).await?
        }
        None => {
            let [left, right] = inputs.map(|input| Opened::from(input).written());
            let (left, right) = try_join(left, right).await?;
            let join = bound_to(&pipeline, [&left.layout, &right.layout])?;
            let rows = join_with(
                Arc::clone(&join),
                query.clone(),
                side,
                [left.rows, right.rows],
            )
            .await?;
            Pipeline::opened(&*join, &query, rows)
        }
    };
    Ok(Opened {
        dependencies,
        ..opened
    })
}

impl BoundJoin {
    /// The input of `side`, for rows that lie as these `rows` do.
    fn input_of(&self, side: usize, rows: &Resident) -> Input {
        Input {
            layout: rows.layout.clone(),
            ..self.sides[side].input.clone()
        }
    }

    /// The side that builds.
    async fn smaller_side(&self, query: &Query, inputs: &[Resident; 2]) -> Result<usize> {
        let rows = inputs.each_ref().map(rows_of);
        let fewer = usize::from(rows[RIGHT] < rows[LEFT]);
        let filters = |side: usize| {
            self.sides[side]
                .input
                .steps
                .iter()
                .any(|step| matches!(step, Step::Filter(_)))
        };
        if self.spec.is_null_aware {
            return Ok(LEFT);
        } else if rows[fewer] < SAMPLED_FROM_ROWS as f64
            || !filters(1 - fewer)
            || self.sides.iter().any(|side| side.program.has_row_passes())
        {
            return Ok(fewer);
        }
        let sides = [LEFT, RIGHT].map(|side| {
            (
                self.input_of(side, &inputs[side]),
                inputs[side].rows.clone(),
            )
        });
        let work = move |stream: &Stream| {
            let left = |(input, all): &(Input, DeviceBatch)| {
                Ok(Sample::of(stream, input, all)?.share * all.rows() as f64)
            };
            sides.iter().map(left).collect::<Result<Vec<_>>>()
        };
        let left = unless_failed(query.worker(0).await?.run(SLACK, work).await)?;
        let swaps = left.is_some_and(|left| SWAPPING_RATIO * left[1 - fewer] < left[fewer]);
        Ok(fewer ^ usize::from(swaps))
    }

    /// Whether each row of the other side can be done by itself if `side` builds, and with no pass before it.
    fn may_fuse(&self, side: usize) -> bool {
        let mut programs = self.condition.iter().chain([&self.sides[1 - side].program]);
        self.spec.singles(side) == Singles::None
            && !self.spec.is_null_aware
            && self.bands.is_none()
            && !programs.any(Materialize::has_row_passes)
    }

    /// The table of `side` if there is ample room for it, and the probe of the other side if that can be fused. Where
    /// its keys repeat, the table is that of the other side, if that is not much larger and its keys do not.
    async fn table(
        self: &Arc<Self>,
        query: &Query,
        side: usize,
        inputs: &[Resident; 2],
    ) -> Result<Option<(Arc<Built>, Option<Fused>)>> {
        let (most, rows) = (
            query.gpu.room() / ROOM_SHARE,
            inputs.each_ref().map(|input| input.rows.clone()),
        );
        let bytes_of = |side: usize| {
            SLACK + rows[side].rows() * (2 * self.sides[side].row_bytes() + JoinIndex::ROW_BYTES)
        };
        let has_rival = (SAMPLED_FROM_ROWS..=rows[1 - side].rows()).contains(&rows[side].rows())
            && rows[1 - side].rows() <= RIVAL_RATIO * rows[side].rows()
            && inputs[1 - side].fusion.is_none()
            && self.spec.gives_pairs()
            && self.may_fuse(1 - side)
            && bytes_of(side) + bytes_of(1 - side) <= most;
        let bytes = bytes_of(side) + usize::from(has_rival) * bytes_of(1 - side);
        if bytes > most {
            return Ok(None);
        }
        let (join, inputs) = (
            Arc::clone(self),
            [LEFT, RIGHT].map(|side| self.input_of(side, &inputs[side])),
        );
        let work = move |stream: &Stream| {
            let read =
                |side: usize| join.read_to_build(stream, side, &Morsel::Device(rows[side].clone()));
            let (own, mut built) = (read(side)?, None);
            if has_rival {
                built = Built::if_unique(stream, &join, side, own.clone())?;
            }
            if has_rival && built.is_none() {
                built = Built::if_unique(stream, &join, 1 - side, read(1 - side)?)?;
            }
            let built = built.map_or_else(move || Built::new(stream, join, side, &[own]), Ok)?;
            let (input, probe) = (inputs[1 - built.side].clone(), rows[1 - built.side].clone());
            let fused = unless_failed(built.fused(stream, input, probe))?.flatten();
            Ok(stream
                .account()
                .try_keep()
                .then(|| (Arc::new(built), fused)))
        };
        Ok(if_room(query.worker(0).await?.run(bytes, work).await)?.flatten())
    }

    /// Those of its rows, given the table if that was `built` beforehand.
    fn dependencies(&self, inputs: &[Resident; 2], built: Option<&Built>) -> Dependencies {
        let (spec, widths) = (&self.spec, self.sides.each_ref().map(|side| side.word()));
        let of_sides = [LEFT, RIGHT].map(|side| {
            let sources = (0..widths[side])
                .map(|column| Step::source_of(&self.sides[side].input.steps, column));
            // The nulls of rows with no match are none of the side's own.
            let sources = sources.map(|source| source.filter(|_| !spec.needs_unmatched(1 - side)));
            inputs[side]
                .dependencies
                .of_copies(&Vec::from_iter(sources))
        });
        let is_unique =
            |built: &&Built| spec.join_type == JoinType::Inner && !built.index.has_repeats();
        let (unique, split) = (
            built.filter(is_unique).map(|built| built.side),
            |column: usize| {
                column
                    .checked_sub(widths[LEFT])
                    .map_or((LEFT, column), |column| (RIGHT, column))
            },
        );
        let of_pairs = Dependencies::new(widths[LEFT] + widths[RIGHT], |column, other| {
            let ((side, column), (other_side, other)) = (split(column), split(other));
            (unique == Some(other_side) && spec.keys[side] == [column])
                || (side == other_side && of_sides[side].determines(column, other))
        });
        of_pairs.of_copies(&spec.output_of_pair(widths[LEFT]))
    }
}
