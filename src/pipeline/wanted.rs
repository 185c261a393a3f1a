//! What the nodes above will drop of a node's rows. It may drop it first, and need not.

use std::sync::Arc;

use futures::future::{BoxFuture, Shared};

use crate::codegen::Step;
use crate::primitives::JoinIndex;

#[derive(Clone, Default)]
pub(crate) struct Wanted {
    /// What the next node does first.
    pub steps: Vec<Step>,
    pub keys: Vec<WantedKeys>,
    /// Whether the next node can make the probes of joins itself.
    pub may_fuse: bool,
}

/// The keys of a join's table. A row of its other side counts only if these `columns` are one of them.
#[derive(Clone)]
pub(crate) struct WantedKeys {
    pub columns: Vec<usize>,
    /// It is built when it is first asked for, unless the keys are too many.
    pub index: Shared<BoxFuture<'static, Option<Arc<JoinIndex>>>>,
    /// Whether a node between would hold the rows that do not count. If not, the join drops them as quickly.
    pub is_held: bool,
}

impl WantedKeys {
    /// The same, of the columns that `source_of` finds for all of them.
    pub fn below(&self, source_of: impl FnMut(usize) -> Option<usize>) -> Option<Self> {
        Some(Self {
            columns: self
                .columns
                .iter()
                .copied()
                .map(source_of)
                .collect::<Option<_>>()?,
            ..self.clone()
        })
    }
}
