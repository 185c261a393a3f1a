//! Variance, covariance, correlation and regression, all read from one accumulator of moments.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::functions_aggregate::{correlation, covariance, regr, stddev, variance};
use datafusion::logical_expr::AggregateUDF;

use super::call::{Call, Finish, Group};
use super::cells::Operation;
use crate::codegen::Lowered;
use crate::codegen::program::Binding;
use crate::codegen::value::Value;
use crate::column::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Statistic {
    Variance {
        sample: bool,
        root: bool,
    },
    Covariance {
        sample: bool,
    },
    Correlation,
    Slope,
    Intercept,
    R2,
    Count,
    /// One of the moments of a regression. Its y is variable 0.
    Moment(Moment),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Moment {
    Mean(usize),
    /// Of variables 0 and 0, 0 and 1, or 1 and 1, by the sum of the two.
    Comoment(usize),
}

pub(super) fn known() -> impl Iterator<Item = (Arc<AggregateUDF>, Statistic)> {
    use Statistic::*;
    [
        (
            variance::var_samp_udaf(),
            Variance {
                sample: true,
                root: false,
            },
        ),
        (
            variance::var_pop_udaf(),
            Variance {
                sample: false,
                root: false,
            },
        ),
        (
            stddev::stddev_udaf(),
            Variance {
                sample: true,
                root: true,
            },
        ),
        (
            stddev::stddev_pop_udaf(),
            Variance {
                sample: false,
                root: true,
            },
        ),
        (covariance::covar_samp_udaf(), Covariance { sample: true }),
        (covariance::covar_pop_udaf(), Covariance { sample: false }),
        (correlation::corr_udaf(), Correlation),
        (regr::regr_slope_udaf(), Slope),
        (regr::regr_intercept_udaf(), Intercept),
        (regr::regr_r2_udaf(), R2),
        (regr::regr_count_udaf(), Count),
        (regr::regr_avgy_udaf(), Moment(self::Moment::Mean(0))),
        (regr::regr_avgx_udaf(), Moment(self::Moment::Mean(1))),
        (regr::regr_syy_udaf(), Moment(self::Moment::Comoment(0))),
        (regr::regr_sxy_udaf(), Moment(self::Moment::Comoment(1))),
        (regr::regr_sxx_udaf(), Moment(self::Moment::Comoment(2))),
    ]
    .into_iter()
}

impl Moment {
    /// The two variables of a co-moment.
    fn variables(sum: usize) -> [usize; 2] {
        [sum / 2, sum.div_ceil(2)]
    }
}

impl Statistic {
    /// Whether DataFusion's state holds sums of values and of products, in place of each moment.
    fn has_plain_sums(self, is_scalar: bool) -> bool {
        self == Self::Correlation && !is_scalar
    }

    /// The columns of DataFusion's state that follow the count.
    fn state(self, is_scalar: bool) -> &'static [Moment] {
        use Moment::*;
        match self {
            _ if self.has_plain_sums(is_scalar) => {
                &[Mean(0), Mean(1), Comoment(1), Comoment(0), Comoment(2)]
            }
            Self::Variance { .. } => &[Mean(0), Comoment(0)],
            Self::Covariance { .. } => &[Mean(0), Mean(1), Comoment(1)],
            Self::Correlation => &[Mean(0), Comoment(0), Mean(1), Comoment(2), Comoment(1)],
            _ => &[Mean(1), Mean(0), Comoment(2), Comoment(0), Comoment(1)],
        }
    }
}

pub(super) fn accumulate(call: &mut Call, statistic: Statistic) -> Lowered<Finish> {
    let variables = if matches!(statistic, Statistic::Variance { .. }) {
        1
    } else {
        2
    };
    let (arguments, is_scalar) = (call.arguments.clone(), call.is_scalar);
    let (state, has_plain_sums) = (
        statistic.state(is_scalar),
        statistic.has_plain_sums(is_scalar),
    );
    let (count, counts) = match call.reads_state {
        true => (call.argument(0)?.code, call.counts(&arguments[..1])),
        false => ("1".to_owned(), call.counts(&arguments)),
    };
    let column = |moment: Moment| {
        let index = match moment {
            _ if call.reads_state => 1 + state.iter().position(|other| *other == moment)?,
            Moment::Mean(variable) => variable,
            Moment::Comoment(_) => return None,
        };
        arguments
            .get(index)
            .map(|value| format!("(f64){}", value.code))
    };
    let column = |moment| column(moment).unwrap_or_else(|| "0.0".into());
    let float = |moment| match moment {
        _ if !(call.reads_state && has_plain_sums) => column(moment),
        Moment::Mean(_) => format!("{} / (f64){count}", column(moment)),
        Moment::Comoment(sum) => {
            let [a, b] = Moment::variables(sum).map(|variable| column(Moment::Mean(variable)));
            format!("{} - {a} * ({b} / (f64){count})", column(moment))
        }
    };
    let is_vast = arguments.iter().any(|value| value.kind == Kind::F64);
    let operation = Operation::Moments { variables, is_vast };
    let name = format!("sql::{}", operation.name(0));
    let mut words = vec![count.clone()];
    for word in ["origin_word", "sum_word"] {
        words.extend((0..variables).map(|i| format!("{name}::{word}({})", float(Moment::Mean(i)))));
    }
    let products = 0..2 * variables - 1;
    words.extend(products.map(|i| format!("bit_cast<u64>({})", float(Moment::Comoment(i)))));
    words.resize(words.len() + operation.spare_words(), "0".into());
    let at = call.cell(operation, &counts, words);

    let writes_state = call.writes_state;
    Ok(Box::new(move |group| {
        let mut moments = Moments::read(group, at, &name, variables);
        if !writes_state {
            return Ok(vec![moments.finish(statistic, is_scalar)?]);
        }
        let mut columns = vec![Value::new(&DataType::UInt64, moments.count.clone(), None)?];
        for &moment in state {
            let code = if has_plain_sums {
                moments.plain_sum(moment)
            } else {
                moments.get(moment)
            };
            columns.push(Value::new(&DataType::Float64, code, None)?);
        }
        Ok(columns)
    }))
}

struct Moments<'a, 'b> {
    group: &'a mut Group<'b>,
    /// The C++ struct.
    name: &'a str,
    variables: usize,
    words: String,
    count: String,
}

impl<'a, 'b> Moments<'a, 'b> {
    fn read(group: &'a mut Group<'b>, at: usize, name: &'a str, variables: usize) -> Self {
        group.builder.include("accumulators.cuh");
        let entries = group.builder.binding(Binding::Entries);
        let words = format!(
            "sql::array<u64>({entries}) + row * {} + {}",
            group.entry_words,
            group.key_words + at
        );
        Self {
            count: group.word(at),
            group,
            name,
            variables,
            words,
        }
    }

    fn get(&mut self, moment: Moment) -> String {
        let call = match moment {
            Moment::Mean(i) => format!("mean({}, {i})", self.words),
            Moment::Comoment(sum) => {
                let [i, j] = Moment::variables(sum);
                format!("comoment({}, {i}, {j})", self.words)
            }
        };
        self.group
            .builder
            .variable(Kind::F64, format!("{}::{call}", self.name))
    }

    fn plain_sum(&mut self, moment: Moment) -> String {
        let (own, count) = (self.get(moment), self.count.clone());
        let code = match moment {
            Moment::Mean(_) => format!("{own} * (f64){count}"),
            Moment::Comoment(sum) => {
                let [a, b] =
                    Moment::variables(sum).map(|variable| self.get(Moment::Mean(variable)));
                format!("{own} + {a} * {b} * (f64){count}")
            }
        };
        self.group.builder.variable(Kind::F64, code)
    }

    fn finish(&mut self, statistic: Statistic, is_scalar: bool) -> Lowered<Value> {
        let n = self.count.clone();
        let (y, yy) = (self.get(Moment::Mean(0)), self.get(Moment::Comoment(0)));
        let last = self.variables - 1;
        let x = self.get(Moment::Mean(last));
        let (xy, xx) = (
            self.get(Moment::Comoment(last)),
            self.get(Moment::Comoment(2 * last)),
        );
        let (code, valid) = match statistic {
            Statistic::Count => return Value::new(&DataType::UInt64, n, None),
            Statistic::Moment(moment) => (self.get(moment), format!("{n} > 0")),
            Statistic::Variance { sample, root } => {
                let (lost, root) = (u8::from(sample), if root { "sqrt" } else { "" });
                // Without groups, stock DataFusion gives one row a variance of 0 even if it is NaN.
                (
                    format!("{is_scalar} && {n} == 1 ? 0 : {root}({yy} / (f64)({n} - {lost}))"),
                    format!("{n} > {lost}"),
                )
            }
            Statistic::Covariance { sample } => {
                let lost = u8::from(sample);
                (
                    format!("{xy} / (f64)({n} - {lost})"),
                    format!("{n} > {lost}"),
                )
            }
            Statistic::Correlation => (
                format!("{xy} / (sqrt({xx}) * sqrt({yy}))"),
                format!(
                    "({x} != {x} && {y} != {y}) || ({x} == {x} && {y} == {y} && {n} > 1 && {xx} != 0 && {yy} != 0)"
                ),
            ),
            Statistic::Slope => (format!("{xy} / {xx}"), format!("{n} > 1 && {xx} != 0")),
            Statistic::Intercept => (
                format!("{y} - {xy} / {xx} * {x}"),
                format!("{n} > 1 && {xx} != 0"),
            ),
            Statistic::R2 => (
                format!("{xy} / {xx} * ({xy} / {yy})"),
                format!("{n} > 1 && {xx} != 0 && {yy} != 0"),
            ),
        };
        let valid = self.group.builder.variable(Kind::Bool, valid);
        self.group
            .builder
            .value(&DataType::Float64, code, Some(valid))
    }
}
