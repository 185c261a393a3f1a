//! Lets the nodes of one query that do the same work do it once.
//!
//! Planning finds nodes that are alike. They share a run only if their inputs prove to be the very same columns, so
//! nothing rests on what their scans read or prune. A shared result is such an input for the twins above.

use std::sync::Arc;

use datafusion::common::Result;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use super::{Opened, Pipeline, Query, Resident};

/// A result waits for a twin only while queries hold under one part in so many of the device's room.
const ROOM_SHARE: usize = 8;

/// Streams and errors are for the first that takes them.
type Outcome = Shared<BoxFuture<'static, Arc<Mutex<Option<Result<Opened>>>>>>;

#[derive(Default)]
pub(crate) struct Twins(Mutex<State>);

#[derive(Default)]
struct State {
    nodes: usize,
    /// Those that have run. The last one drops the runs.
    arrived: usize,
    runs: Vec<Run>,
}

struct Run {
    inputs: Vec<Resident>,
    may_fuse: bool,
    outcome: Outcome,
}

fn is_same((a, b): (&Resident, &Resident)) -> bool {
    a.rows.is(&b.rows) && a.layout == b.layout
}

impl Twins {
    /// Counts one more node among them.
    pub fn join(self: &Arc<Self>) -> Arc<Self> {
        self.0.lock().nodes += 1;
        Arc::clone(self)
    }

    /// The run of an earlier twin on these `inputs`, or one that a later twin can take.
    fn outcome(
        &self,
        pipeline: &Pipeline,
        query: &Query,
        inputs: &[Opened],
    ) -> Option<(Outcome, bool)> {
        let mut state = self.0.lock();
        let is_shared = state.nodes > 1 && query.feeds_device;
        let inputs = is_shared
            .then(|| {
                inputs
                    .iter()
                    .map(Opened::resident)
                    .collect::<Option<Vec<_>>>()
            })
            .flatten();
        let known = inputs.as_ref().and_then(|inputs| {
            let is_match = |run: &&Run| {
                run.may_fuse == query.may_fuse && run.inputs.iter().zip(inputs).all(is_same)
            };
            Some((state.runs.iter().find(is_match)?.outcome.clone(), true))
        });
        state.arrived = (state.arrived + 1) % state.nodes;
        if state.arrived == 0 {
            state.runs.clear();
        }
        if known.is_some()
            || state.arrived == 0
            || query.gpu.budget.used() > query.gpu.room() / ROOM_SHARE
        {
            return known;
        }
        let inputs = inputs?;
        let run = pipeline.clone().run_on(
            query.clone(),
            inputs.iter().cloned().map(Into::into).collect(),
        );
        let outcome = run
            .map(|it| Arc::new(Mutex::new(Some(it))))
            .boxed()
            .shared();
        state.runs.push(Run {
            inputs,
            may_fuse: query.may_fuse,
            outcome: outcome.clone(),
        });
        Some((outcome, false))
    }

    pub(super) async fn run(
        &self,
        pipeline: Pipeline,
        query: Query,
        inputs: Vec<Opened>,
    ) -> Result<Opened> {
        if let Some((outcome, is_anothers)) = self.outcome(&pipeline, &query, &inputs) {
            let outcome = outcome.await;
            let mut outcome = outcome.lock();
            let copy = outcome.iter().flatten().find_map(Opened::resident);
            if let Some(taken) = copy.map(|all| Ok(all.into())).or_else(|| outcome.take()) {
                query.count("strategy_shared", is_anothers.into());
                return taken;
            }
        }
        pipeline.run_on(query, inputs).await
    }
}

impl std::fmt::Debug for Twins {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Twins")
    }
}
