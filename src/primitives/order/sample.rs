//! Sizes the sample of `kernels/order/select_sample.cuh`, and what its bound will let through.
//!
//! The numbers here decide only speed. Selection checks what came through, and tries again.

use crate::primitives::tuning::tuned;

const SELECT_UNSAMPLED_ROWS: usize = tuned("SELECT_UNSAMPLED_ROWS");
const SAMPLE_GROUPS: usize = tuned("SAMPLE_GROUPS");
const SAMPLE_GROUP_ROWS: usize = tuned("SAMPLE_GROUP_ROWS");

/// A sample has at most one row in this many.
const SPARSENESS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    pub groups: usize,
    pub group_rows: usize,
    /// The bound is the group minimum of this rank, counting from 1.
    pub rank: usize,
    /// The candidates to make room for.
    pub room: usize,
}

/// What a random count with this mean exceeds about once in a million times.
fn rarely_exceeded(mean: f64) -> f64 {
    mean + 5.0 * mean.sqrt() + 3.0
}

impl Sample {
    /// Whether a bound on the least `k` of `rows` saves enough.
    pub fn pays(rows: usize, k: usize) -> bool {
        rows > SELECT_UNSAMPLED_ROWS && (1..=rows / 4).contains(&k)
    }

    /// The sample for them, if it pays.
    pub fn plan(rows: usize, k: usize) -> Option<Self> {
        if !Self::pays(rows, k) {
            return None;
        }
        let groups = SAMPLE_GROUPS.min(rows / SPARSENESS);
        // A minimum hides the rest of its group, so few groups should hold one of the least k.
        let group_rows = (rows / (8 * k))
            .min(rows / (groups * SPARSENESS))
            .clamp(1, SAMPLE_GROUP_ROWS);
        let among_least = (groups * group_rows) as f64 * k as f64 / rows as f64;
        let rank = k.min(rarely_exceeded(among_least).ceil() as usize);
        Some(Self::new(rows, groups, group_rows, rank))
    }

    /// The same sample with a bound that lets more rows through, or none.
    pub fn loosened(self, rows: usize) -> Option<Self> {
        let rank = 4 * self.rank;
        (rank < self.groups).then(|| Self::new(rows, self.groups, self.group_rows, rank))
    }

    /// A row that is filtered out is like one beyond any bound, so the room also suffices where too
    /// few of the sample pass to give a bound.
    fn new(rows: usize, groups: usize, group_rows: usize, rank: usize) -> Self {
        let groups_hit = (rarely_exceeded(rank as f64) + 8.0) / groups as f64;
        let share = -(1.0 - groups_hit.min(1.0)).ln() / group_rows as f64;
        Self {
            groups,
            group_rows,
            rank,
            room: rows.min((share * rows as f64).ceil() as usize),
        }
    }
}
