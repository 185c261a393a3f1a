use datafusion_cuda::primitives::{Counter, DeviceVec, Element, Max, Min, Operator, Sum, reduce};
use rand::Rng;

use super::{Cover, Product, Span};
use crate::{seeded, size, stream};

fn reduced<T: Element>(values: &[T], operator: impl Operator<T>) -> T {
    let stream = stream();
    let input = DeviceVec::from_slice(&stream, values).unwrap();
    let total = reduce(&stream, &input, operator).unwrap();
    assert_eq!(stream.count(Counter::Reduce), u64::from(!values.is_empty()));
    assert_eq!(total.len(), 1);
    total.to_vec(&stream).unwrap()[0]
}

#[test]
fn integer_sums_wrap_at_every_length() {
    let mut random = seeded(1);
    for rows in [0, 1, 31, 33, 4095, 4097, size(100_001, 10_000_001)] {
        let values: Vec<i64> = (0..rows).map(|_| random.random()).collect();
        let sum = values.iter().fold(0_i64, |a, b| a.wrapping_add(*b));
        assert_eq!(reduced(&values, Sum), sum, "{rows} rows");
    }
    assert_eq!(reduced(&[-100_i8, -100, 1], Sum), 57);
}

#[test]
fn floats_add_with_one_rounding() {
    let mut values = vec![1.0_f32; 10_001];
    values[0] = 1e8;
    assert_eq!(reduced(&values, Sum), 100_010_000.0);
}

#[test]
fn extremes_are_in_total_order() {
    assert_eq!(reduced::<i32>(&[], Min), i32::MAX);
    assert_eq!(reduced(&[3, i32::MIN, -1], Min), i32::MIN);
    assert_eq!(reduced(&[f64::NEG_INFINITY], Max), f64::NEG_INFINITY);
    assert_eq!(reduced(&[-0.0, 0.0, -1.0_f64], Max).to_bits(), 0);
    assert!(reduced(&[1.0, f64::NAN, f64::INFINITY], Max).is_nan());
}

#[test]
fn any_commutative_operator_works() {
    let mut random = seeded(2);
    let odd: Vec<u32> = (0..20_000).map(|_| random.random::<u32>() | 1).collect();
    let product = odd.iter().fold(1_u32, |a, b| a.wrapping_mul(*b));
    assert_eq!(reduced(&odd, Product), product);
    let spans: Vec<_> = odd.into_iter().map(Span::of).collect();
    let cover = spans.iter().copied().fold(Span::EMPTY, Span::cover);
    assert_eq!(reduced(&spans, Cover), cover);
    assert_eq!(reduced(&[], Cover), Span::EMPTY);
}
