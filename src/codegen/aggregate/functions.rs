//! The aggregate functions. To add one, name it in [`Function::of`] and give it its accumulators
//! in [`Function::accumulate`].

use std::sync::{Arc, LazyLock};

use datafusion::arrow::compute::SortOptions;
use datafusion::arrow::datatypes::{DataType, IntervalUnit};
use datafusion::functions_aggregate as stock;
use datafusion::logical_expr::AggregateUDF;
use datafusion::physical_expr::aggregate::AggregateFunctionExpr;

use super::call::{Call, Finish, Group, Total};
use super::statistics::{self, Statistic};
use crate::codegen::program::Binding;
use crate::codegen::value::{Value, kind_of};
use crate::codegen::{Lowered, Unsupported, refuse};
use crate::column::Kind;
use crate::ir::{Term, call};
use crate::primitives::Accumulator;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Function {
    Count,
    Sum,
    Average,
    Min,
    Max,
    And,
    Or,
    Xor,
    First,
    Last,
    Any,
    Median,
    Percentile,
    Statistic(Statistic),
    /// One whose values the device collects in order: for a list or a string, or else for stock DataFusion's own accumulator.
    Stock {
        /// Whether a value that repeats changes nothing.
        is_of_set: bool,
    },
}

impl Function {
    /// The built-in that `call` calls. A function is known by its type, never by its name.
    pub fn of(call: &AggregateFunctionExpr) -> Lowered<Self> {
        static KNOWN: LazyLock<Vec<(Arc<AggregateUDF>, Function)>> = LazyLock::new(|| {
            let mut known = vec![
                (stock::count::count_udaf(), Function::Count),
                (stock::sum::sum_udaf(), Function::Sum),
                (stock::average::avg_udaf(), Function::Average),
                (stock::min_max::min_udaf(), Function::Min),
                (stock::min_max::max_udaf(), Function::Max),
                (stock::bool_and_or::bool_and_udaf(), Function::Min),
                (stock::bool_and_or::bool_or_udaf(), Function::Max),
                (stock::bit_and_or_xor::bit_and_udaf(), Function::And),
                (stock::bit_and_or_xor::bit_or_udaf(), Function::Or),
                (stock::bit_and_or_xor::bit_xor_udaf(), Function::Xor),
                (stock::any_value::any_value_udaf(), Function::Any),
                (stock::median::median_udaf(), Function::Median),
                (
                    stock::percentile_cont::percentile_cont_udaf(),
                    Function::Percentile,
                ),
                (stock::approx_median::approx_median_udaf(), Function::Median),
                (
                    stock::approx_percentile_cont::approx_percentile_cont_udaf(),
                    Function::Percentile,
                ),
                (
                    stock::approx_distinct::approx_distinct_udaf(),
                    Function::Stock { is_of_set: true },
                ),
                (
                    stock::string_agg::string_agg_udaf(),
                    Function::Stock { is_of_set: false },
                ),
                (
                    stock::nth_value::nth_value_udaf(),
                    Function::Stock { is_of_set: false },
                ),
            ];
            known.extend(
                statistics::known().map(|(udaf, statistic)| (udaf, Function::Statistic(statistic))),
            );
            known
        });
        let udaf = call.fun();
        // These three change their fields to suit the order of their input.
        if udaf.inner().is::<stock::array_agg::ArrayAgg>() {
            return Ok(Self::Stock { is_of_set: false });
        }
        if udaf.inner().is::<stock::first_last::FirstValue>() {
            return Ok(Self::First);
        }
        if udaf.inner().is::<stock::first_last::LastValue>() {
            return Ok(Self::Last);
        }
        let known = KNOWN
            .iter()
            .find(|known| *known.0 == *udaf)
            .map(|known| known.1);
        known.ok_or_else(|| {
            Unsupported(format!(
                "the device lacks the aggregate function {}",
                udaf.name()
            ))
        })
    }

    /// Whether `DISTINCT` changes what stock DataFusion computes.
    pub fn heeds_distinct(self) -> Lowered<bool> {
        match self {
            Self::Count
            | Self::Sum
            | Self::Average
            | Self::Xor
            | Self::Median
            | Self::Percentile => Ok(true),
            // `nth_value` does not heed it, and the others' accumulators see to it themselves.
            Self::Stock { .. } => Ok(false),
            Self::Statistic(Statistic::Variance { root: false, .. }) => Ok(true),
            Self::Statistic(_) => refuse("DISTINCT in this statistic"),
            Self::Min | Self::Max | Self::And | Self::Or | Self::First | Self::Last | Self::Any => {
                Ok(false)
            }
        }
    }

    /// Whether the device reads and writes DataFusion's partial state of the function.
    pub fn has_state(self) -> bool {
        !matches!(
            self,
            Self::First
                | Self::Last
                | Self::Any
                | Self::Median
                | Self::Percentile
                | Self::Stock { .. }
        )
    }

    /// Whether that state keeps all the digits that the device's accumulator has.
    pub fn has_exact_state(self) -> bool {
        self.has_state() && self != Self::Statistic(Statistic::Correlation)
    }

    pub fn sorts_values(self) -> bool {
        matches!(self, Self::Median | Self::Percentile | Self::Stock { .. })
    }

    /// Sets up the accumulators. `order` is the call's `ORDER BY`.
    pub fn accumulate(
        self,
        call: &mut Call,
        order: Vec<(Value, SortOptions)>,
        skips_nulls: bool,
    ) -> Lowered<Finish> {
        let reverse = |options: SortOptions| {
            if matches!(self, Self::Max | Self::Last) {
                options
            } else {
                !options
            }
        };
        match self {
            Self::Count => count(call),
            Self::Sum => sum(call),
            Self::Average => average(call),
            Self::And | Self::Or | Self::Xor => bitwise(call, self),
            Self::Statistic(statistic) => statistics::accumulate(call, statistic),
            // The collector that sorts the values gives each group one: its result.
            Self::Min | Self::Max | Self::Median | Self::Percentile | Self::Stock { .. } => {
                let value = call.argument(0)?;
                let counts = call.counts([&value]);
                Ok(call.greatest(
                    &[(
                        Value {
                            valid: None,
                            ..value
                        },
                        reverse(SortOptions::default()),
                    )],
                    &counts,
                ))
            }
            Self::First | Self::Last | Self::Any => {
                let value = call.argument(0)?;
                let counts = call.counts((skips_nulls || self == Self::Any).then_some(&value));
                // The row's number breaks ties, so that all calls with one order choose one row.
                let number = call.builder.binding(Binding::FirstRow) + Term::row();
                let rest = [Value::new(&DataType::UInt64, number, None)?, value];
                let tuple = order
                    .into_iter()
                    .chain(rest.map(|value| (value, SortOptions::default())));
                let tuple: Vec<_> = tuple
                    .map(|(value, options)| (value, reverse(options)))
                    .collect();
                Ok(call.greatest(&tuple, &counts))
            }
        }
    }
}

/// Counts the rows where `values` are not null, or adds up such counts from column `state`.
fn counter(call: &mut Call, values: &[Value], state: usize) -> Lowered<usize> {
    if !call.reads_state {
        let counts = call.counts(values);
        return Ok(call.count(&counts));
    }
    let state = call.argument(state)?;
    Ok(call.cell(Accumulator::Add(1), &state.valid, vec![state.term]))
}

fn count(call: &mut Call) -> Lowered<Finish> {
    let at = counter(call, &call.arguments.clone(), 0)?;
    Ok(Box::new(move |group| {
        Ok(vec![Value::new(&DataType::Int64, group.word(at), None)?])
    }))
}

fn sum(call: &mut Call) -> Lowered<Finish> {
    let (value, data_type) = (call.argument(0)?, call.outputs[0].clone());
    let kind = kind_of(&data_type)?;
    if kind != value.kind || data_type == DataType::Interval(IntervalUnit::YearMonth) {
        return refuse(format!("a sum of {}", value.data_type));
    }
    let counts = call.counts([&value]);
    let (total, presence) = (
        call.total(&value, &counts, kind.bytes().div_ceil(8)),
        call.presence(&counts),
    );
    Ok(Box::new(move |group| {
        let valid = group.is_present(presence);
        Ok(vec![total.value(group, &data_type, valid)?])
    }))
}

/// The type in which DataFusion sums the values of an average.
fn average_sum_type(data_type: &DataType) -> Lowered<DataType> {
    use DataType::*;
    Ok(match *data_type {
        Decimal32(precision, scale) | Decimal64(precision, scale) if precision <= 5 => {
            Decimal64(18, scale)
        }
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
            if precision <= 25 =>
        {
            Decimal128(38, scale)
        }
        Decimal128(_, scale) => Decimal256(76, scale),
        Decimal256(..) => return Err(Unsupported::of_type(data_type)),
        Duration(_) => data_type.clone(),
        _ => Float64,
    })
}

fn average(call: &mut Call) -> Lowered<Finish> {
    let value = call.argument(usize::from(call.reads_state))?;
    let sum_type = if call.reads_state {
        value.data_type.clone()
    } else {
        average_sum_type(&value.data_type)?
    };
    // Integers that stand for doubles are summed exactly, in two words.
    let words = if sum_type == DataType::Float64 {
        2
    } else {
        kind_of(&sum_type)?.bytes() / 8
    };
    let counts = call.counts([&value]);
    let (total, at) = (
        call.total(&value, &counts, words),
        counter(call, &[value], 0)?,
    );
    let (writes_state, is_scalar, data_type) =
        (call.writes_state, call.is_scalar, call.outputs[0].clone());
    Ok(Box::new(move |group| {
        let (count, valid) = (group.word(at), group.is_present(Some(at)));
        if writes_state {
            // Stock DataFusion takes a group with a valid count to have values.
            let count_valid = valid.clone().filter(|_| !is_scalar);
            return Ok(vec![
                Value::new(&DataType::UInt64, count, count_valid)?,
                total.value(group, &sum_type, valid)?,
            ]);
        }
        let divisor = count.greater(1);
        let mean = match data_type {
            DataType::Float64 => total.value(group, &sum_type, None)?.term / divisor,
            DataType::Duration(_) => {
                total.value(group, &sum_type, None)?.term / divisor.to(Kind::I64)
            }
            _ => decimal_average(group, total, &divisor, &sum_type, &data_type)?,
        };
        Ok(vec![Value::new(&data_type, mean, valid)?])
    }))
}

fn decimal_average(
    group: &mut Group,
    total: Total,
    count: &Term,
    sum_type: &DataType,
    data_type: &DataType,
) -> Lowered<Term> {
    use DataType::*;
    let (
        Decimal64(_, sum_scale @ 0..)
        | Decimal128(_, sum_scale @ 0..)
        | Decimal256(_, sum_scale @ 0..),
        Decimal32(precision, scale) | Decimal64(precision, scale) | Decimal128(precision, scale),
    ) = (sum_type, data_type)
    else {
        return refuse(format!("an average of type {data_type}"));
    };
    let sum = total.value(group, &Decimal256(76, 0), None)?.term;
    let (builder, sum_words) = (&mut *group.builder, kind_of(sum_type)?.bytes() / 8);
    let (scale, limit) = (
        10u64.pow(scale.abs_diff(*sum_scale).into()),
        10i128.pow((*precision).into()),
    );
    let quotient = call!(
        DecimalAverage,
        sum,
        sum_words,
        scale,
        count,
        Term::number(Kind::I128, limit)
    );
    builder.describe_failure("Arithmetic Overflow in AvgAccumulator");
    builder.fail_if(&quotient.word(2).is_not(0));
    Ok(call!(I128OfWords, quotient.word(0), quotient.word(1)))
}

fn bitwise(call: &mut Call, function: Function) -> Lowered<Finish> {
    let (value, data_type) = (call.argument(0)?, call.outputs[0].clone());
    if value.kind != Kind::Bool && !data_type.is_integer() {
        return refuse(format!("bitwise aggregates of {data_type}"));
    }
    // AND is the complement of the OR of complements, whose identity is 0.
    let flip = if function == Function::And {
        u64::MAX
    } else {
        0
    };
    let accumulator = match function {
        Function::Xor => Accumulator::Xor,
        _ => Accumulator::Or,
    };
    let counts = call.counts([&value]);
    let at = call.cell(accumulator, &counts, vec![value.term.word(0) ^ flip]);
    let presence = call.presence(&counts);
    Ok(Box::new(move |group| {
        let (word, valid) = (group.word(at) ^ flip, group.is_present(presence));
        Ok(vec![Value::new(&data_type, word, valid)?])
    }))
}
