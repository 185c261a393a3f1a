//! Variance, covariance, correlation and regression, all read from one accumulator of moments.

use std::sync::Arc;

use datafusion::arrow::datatypes::DataType;
use datafusion::functions_aggregate::{correlation, covariance, regr, stddev, variance};
use datafusion::logical_expr::AggregateUDF;

use super::call::{Call, Finish, Group};
use super::cells::spare_words;
use crate::codegen::Lowered;
use crate::codegen::value::Value;
use crate::column::Kind;
use crate::ir::{Term, call};
use crate::primitives::Accumulator;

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
        true => (call.argument(0)?.term, call.counts(&arguments[..1])),
        false => (Term::from(1_u64), call.counts(&arguments)),
    };
    let column = |moment: Moment| {
        let index = match moment {
            _ if call.reads_state => 1 + state.iter().position(|other| *other == moment)?,
            Moment::Mean(variable) => variable,
            Moment::Comoment(_) => return None,
        };
        arguments.get(index).map(|value| value.term.to(Kind::F64))
    };
    let column = |moment| column(moment).unwrap_or_else(|| Term::zero(Kind::F64));
    let float = |moment| match moment {
        _ if !(call.reads_state && has_plain_sums) => column(moment),
        Moment::Mean(_) => column(moment) / &count,
        Moment::Comoment(sum) => {
            let [a, b] = Moment::variables(sum).map(|variable| column(Moment::Mean(variable)));
            column(moment) - a * (b / &count)
        }
    };
    let is_vast = arguments.iter().any(|value| value.kind == Kind::F64);
    let accumulator = Accumulator::Moments { variables, is_vast };
    let means = || (0..variables).map(|i| float(Moment::Mean(i)));
    let mut words = vec![count.clone()];
    words.extend(means().map(|mean| call!(OriginWord, mean)));
    words.extend(means().map(|mean| call!(SumWord, mean)));
    words.extend((0..2 * variables - 1).map(|i| float(Moment::Comoment(i)).word(0)));
    words.resize(words.len() + spare_words(&accumulator), 0.into());
    let at = call.cell(accumulator, &counts, words);

    let writes_state = call.writes_state;
    Ok(Box::new(move |group: &mut Group| {
        let moments = Moments {
            address: group.builder.entry_at(group.entry_words, &Term::row())
                + 8 * (group.key_words + at),
            variables,
            is_vast,
            count: group.word(at),
        };
        if !writes_state {
            return Ok(vec![moments.finish(statistic, is_scalar)?]);
        }
        let mut columns = vec![Value::new(&DataType::UInt64, &moments.count, None)?];
        for &moment in state {
            let term = match has_plain_sums {
                true => moments.plain_sum(moment),
                false => moments.get(moment),
            };
            columns.push(Value::new(&DataType::Float64, term, None)?);
        }
        Ok(columns)
    }))
}

/// The accumulator of one group.
struct Moments {
    address: Term,
    variables: usize,
    is_vast: bool,
    count: Term,
}

impl Moments {
    fn get(&self, moment: Moment) -> Term {
        match moment {
            Moment::Mean(i) => call!(Mean, &self.address, self.variables, self.is_vast, i),
            Moment::Comoment(sum) => {
                let [i, j] = Moment::variables(sum);
                call!(Comoment, &self.address, self.variables, self.is_vast, i, j)
            }
        }
    }

    fn plain_sum(&self, moment: Moment) -> Term {
        match moment {
            Moment::Mean(_) => self.get(moment) * &self.count,
            Moment::Comoment(sum) => {
                let [a, b] =
                    Moment::variables(sum).map(|variable| self.get(Moment::Mean(variable)));
                self.get(moment) + a * b * &self.count
            }
        }
    }

    fn finish(&self, statistic: Statistic, is_scalar: bool) -> Lowered<Value> {
        let (n, last) = (&self.count, self.variables - 1);
        let [y, x] = &[0, last].map(|variable| self.get(Moment::Mean(variable)));
        let [yy, xy, xx] = &[0, last, 2 * last].map(|sum| self.get(Moment::Comoment(sum)));
        let has_slope = n.is_above(1) & xx.is_not(0);
        let (term, valid) = match statistic {
            Statistic::Count => return Value::new(&DataType::UInt64, n, None),
            Statistic::Moment(moment) => (self.get(moment), n.is_above(0)),
            Statistic::Variance { sample, root } => {
                let variance = yy / (n - sample);
                let result = if root {
                    call!(Sqrt, variance)
                } else {
                    variance
                };
                // Without groups, stock DataFusion gives one row a variance of 0 even if it is NaN.
                ((n.is(1) & is_scalar).choose(0, result), n.is_above(sample))
            }
            Statistic::Covariance { sample } => (xy / (n - sample), n.is_above(sample)),
            Statistic::Correlation => (
                xy / (call!(Sqrt, xx) * call!(Sqrt, yy)),
                (x.is_not(x) & y.is_not(y)) | (x.is(x) & y.is(y) & has_slope & yy.is_not(0)),
            ),
            Statistic::Slope => (xy / xx, has_slope),
            Statistic::Intercept => (y - xy / xx * x, has_slope),
            Statistic::R2 => (xy / xx * (xy / yy), has_slope & yy.is_not(0)),
        };
        Value::new(&DataType::Float64, term, Some(valid))
    }
}
