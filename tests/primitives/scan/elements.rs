//! Structs of awkward sizes, with an operation that does not commute and an order that has ties.

use std::fmt::Debug;

use bytemuck::{Pod, Zeroable};
use datafusion_cuda::primitives::{Comparator, Element, Operator};
use rand::Rng;

use crate::seeded;

/// The map from `x` to `x * fields[0] + fields[1..]`.
pub trait Affine: Element + PartialEq + Debug {
    fn identity() -> Self;
    fn then(self, later: Self) -> Self;
    fn random(len: usize) -> Vec<Self>;
    /// What [`ByLastField`] compares.
    fn rank(&self) -> u64;
}

/// Applies one map after another.
#[derive(Clone, Copy)]
pub struct Compose;

/// Orders by the low byte of the last field.
#[derive(Clone, Copy)]
pub struct ByLastField;

const DEFINITION: &str = "
template <class F, int N> struct Fields { F at[N]; };
template <class F, int N> struct Compose {
  typedef Fields<F, N> T;
  static INLINE T identity() { return {{1}}; }
  static INLINE T combine(T a, T b) {
    for (int i = 0; i < N; i++) a.at[i] = a.at[i] * b.at[0] + (i > 0 ? b.at[i] : 0);
    return a;
  }
  static INLINE bool less(T a, T b) { return (u8)a.at[N - 1] < (u8)b.at[N - 1]; }
};";

macro_rules! affine {
    ($($name:ident: [$field:ident; $count:literal]),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name([$field; $count]);

        impl Affine for $name {
            fn identity() -> Self {
                Self(std::array::from_fn(|i| (i == 0).into()))
            }

            fn then(self, later: Self) -> Self {
                Self(std::array::from_fn(|i| {
                    let shift = if i > 0 { later.0[i] } else { 0 };
                    self.0[i].wrapping_mul(later.0[0]).wrapping_add(shift)
                }))
            }

            fn random(len: usize) -> Vec<Self> {
                let mut random = seeded(len as u64);
                // An even factor would soon erase all that came before.
                let mut field = |i| random.random::<$field>() | <$field>::from(i == 0);
                (0..len).map(|_| Self(std::array::from_fn(&mut field))).collect()
            }

            fn rank(&self) -> u64 {
                self.0[$count - 1].to_le_bytes()[0].into()
            }
        }

        // SAFETY: both sides are one array of the same integers.
        unsafe impl Element for $name {
            const NAME: &'static str = concat!("Fields<", stringify!($field), ", ", $count, ">");
            const DEFINITION: &'static str = DEFINITION;
        }

        // SAFETY: the definition has both functions, which touch only their arguments.
        unsafe impl Operator<$name> for Compose {
            const NAME: &'static str = concat!("Compose<", stringify!($field), ", ", $count, ">");
            const DEFINITION: &'static str = DEFINITION;
        }

        // SAFETY: comparing one byte is a strict weak order.
        unsafe impl Comparator<$name> for ByLastField {
            const NAME: &'static str = <Compose as Operator<$name>>::NAME;
            const DEFINITION: &'static str = DEFINITION;
        }
    )*};
}

affine!(Bytes: [u8; 3], Triple: [u32; 3], Wide: [u64; 5]);
