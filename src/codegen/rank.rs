//! The programs of a top-k: one ranks the rows, and one gathers those that were kept.

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::DataType;
use datafusion::physical_expr::PhysicalSortExpr;

use super::builder::Builder;
use super::packing::Packing;
use super::program::Binding;
use super::value::Value;
use super::{Input, Lowered, Materialize, Program, Unsupported};
use crate::column::Kind;
use crate::ir::Term;
use crate::primitives::OrderCode;

/// Which rows a top-k keeps.
#[derive(Clone, Debug)]
pub(crate) struct RankingSpec {
    pub order: Vec<PhysicalSortExpr>,
    pub k: usize,
    pub window: Option<PerGroup>,
}

/// Makes a top-k keep `k` rows of each group, and append their rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PerGroup {
    /// So many of the sort keys are the group's.
    pub group_keys: usize,
    /// Whether equal rows share a rank, as in `rank()` and not in `row_number()`.
    pub keeps_ties: bool,
}

#[derive(Debug)]
pub(crate) struct Ranking {
    pub order: OrderCode,
    /// Gives each row's sort keys, then its number.
    pub keys: Program,
    /// For a window: reads all keys in order, and stores the rank and number of each row to keep.
    pub ranks: Option<Program>,
    /// Reads the entries of the kept rows. It writes their columns if the input stays on the device,
    /// and else their numbers; then their ranks, for a window.
    pub gather: Materialize,
}

impl Ranking {
    /// The words of an entry that [`Self::ranks`] stores.
    pub const RANK_WORDS: usize = 2;

    pub fn new(spec: &RankingSpec, input: &Input) -> Lowered<Self> {
        let mut builder = Builder::new(input)?;
        let (mut packing, mut values, mut group_words) = (Packing::default(), Vec::new(), 0);
        for (index, key) in spec.order.iter().enumerate() {
            let value = builder.evaluate(&key.expr, None)?;
            packing.push_ordered(&value, key.options);
            values.push(value);
            if spec
                .window
                .is_some_and(|window| window.group_keys == index + 1)
            {
                group_words = packing.close();
            }
        }
        let key_words = packing.close();
        if key_words >= OrderCode::MOST_WORDS {
            return Err(Unsupported(format!(
                "its sort keys take {key_words} words, and {} fit",
                OrderCode::MOST_WORDS - 1
            )));
        }
        let row = Value::new(&DataType::UInt64, Term::row(), None)?;
        packing.push_ordered(&row, SortOptions::default());
        let words = packing.pack(&mut builder, values.iter().chain([&row]).map(Some));

        let ranks = spec.window.map(|window| {
            let peer_words = if window.keeps_ties {
                Some(key_words)
            } else {
                None
            };
            ranks(&packing, group_words, peer_words, spec.k)
        });
        let entry_words = if ranks.is_some() {
            Self::RANK_WORDS
        } else {
            words.len()
        };
        Ok(Self {
            order: OrderCode::new(&packing.key_words()),
            keys: builder.finish_words(words)?,
            gather: gather(
                input.layout.is_resident.then_some(input),
                entry_words,
                ranks.is_some(),
            )?,
            ranks: ranks.transpose()?,
        })
    }
}

/// Entries are in one group if their first `group_words` words agree, and tie if `peer_words` do.
fn ranks(
    packing: &Packing,
    group_words: usize,
    peer_words: Option<usize>,
    k: usize,
) -> Lowered<Program> {
    let mut builder = Builder::over_entries();
    let (words, row) = (packing.words(), Term::row());
    let k = builder.word(k.min(usize::MAX - 1) as u64);
    let first_peer = match peer_words {
        Some(peer_words) => {
            let own = builder.entry_at(words, &row);
            &row + 1 - packing.run_length(&own, -1, &row + 1, peer_words)
        }
        None => row,
    };
    let is_near_start = first_peer.is_below(&k);
    let first = builder.entry_at(words, &first_peer);
    let earlier = builder.entry_at(words, &is_near_start.choose(&first_peer, &first_peer - k));
    builder.keep_if(&(is_near_start | !packing.is_same(&first, &earlier, group_words)));
    let rank = packing.run_length(&first, -1, first_peer + 1, group_words);
    let number = builder
        .binding(Binding::Entries)
        .load(Kind::U64, Term::row() * words + (words - 1));
    builder.finish_stored(vec![rank, number])
}

fn gather(input: Option<&Input>, words: usize, has_rank: bool) -> Lowered<Materialize> {
    let word = |builder: &mut Builder, index| {
        Value::new(&DataType::UInt64, builder.entry_word(words, index), None)
    };
    let (mut builder, mut values);
    if let Some(input) = input {
        builder = Builder::gathering(input, words)?;
        let columns = 0..input.output_schema().fields().len();
        values = columns
            .map(|index| builder.column(index))
            .collect::<Lowered<_>>()?;
    } else {
        builder = Builder::over_entries();
        values = vec![word(&mut builder, words - 1)?];
    }
    if has_rank {
        values.push(word(&mut builder, 0)?);
    }
    Materialize::plain(builder, &values)
}
