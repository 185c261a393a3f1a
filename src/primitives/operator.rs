//! Associative operations, for reductions, scans and the hash map.

use super::vec::Element;

/// An associative operation on `T`.
///
/// # Safety
/// `NAME` must be a C++ struct with `static T identity()` and `static T combine(T earlier, T later)`,
/// neither of which touches memory that it does not own.
pub unsafe trait Operator<T: Element> {
    /// The struct's name in CUDA C++.
    const NAME: &'static str;
    /// CUDA C++ that defines the struct.
    const DEFINITION: &'static str;
}

macro_rules! operators {
    ($($(#[$doc:meta])* $name:ident)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default)]
        pub struct $name;
        operators!(@for $name: i8 i16 i32 i64 u8 u16 u32 u64 f32 f64);
    )*};
    (@for $name:ident: $($element:ident)*) => {$(
        // SAFETY: `kernels/common/operators.cuh` defines the template for every number.
        unsafe impl Operator<$element> for $name {
            const NAME: &'static str = concat!(stringify!($name), "<", stringify!($element), ">");
            const DEFINITION: &'static str = "#include \"operators.cuh\"\n";
        }
    )*};
}

operators! {
    /// Addition. Integers wrap.
    Sum
    /// The least value. Floats are in total order, as by [`f64::total_cmp`].
    Min
    /// The greatest value. Floats are in total order, as by [`f64::total_cmp`].
    Max
}
