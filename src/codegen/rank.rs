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
use crate::primitives::{OrderCode, compact_source, order_sources};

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
        let row = Value::new(&DataType::UInt64, "row".into(), None)?;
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
            order: packing.order_code(),
            keys: builder.finish_words(&format!("Ranked<{}>", words.len()), &words, "")?,
            gather: gather(
                input.supply.is_resident.then_some(input),
                entry_words,
                ranks.is_some(),
            )?,
            ranks: ranks.transpose()?,
        })
    }

    /// The kernels that keep `k` rows.
    pub fn sources(&self, k: usize) -> Vec<String> {
        let k = self.ranks.is_none().then_some(k);
        let mut sources = order_sources(&self.order, self.keys.code(), k);
        sources.extend(self.ranks.iter().map(|ranks| compact_source(ranks.code())));
        sources.extend(self.keys.derived_sources().chain(self.gather.sources()));
        sources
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
    let words = packing.words();
    let (entries, k) = (
        builder.binding(Binding::Entries),
        builder.word(k.min(usize::MAX - 1) as u64),
    );
    let at = |row: &str| format!("sql::array<u64>({entries}) + {row} * {words}");
    let mut members = packing.equal_function("same_group", group_words);
    let first_peer = match peer_words {
        Some(peer_words) => {
            members += &packing.equal_function("ties", peer_words);
            builder.variable(
                Kind::U64,
                format!(
                    "row + 1 - sql::run_length({}, -{words}, row + 1, ties)",
                    at("row")
                ),
            )
        }
        None => "row".to_owned(),
    };
    let first = at(&first_peer);
    builder.keep_if(&format!(
        "{first_peer} < {k} || !same_group({first}, {first} - {k} * {words})"
    ));
    let rank = format!("sql::run_length({first}, -{words}, {first_peer} + 1, same_group)");
    let number = format!("({})[{}]", at("row"), words - 1);
    builder.finish_stored(&[rank, number], &members)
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
