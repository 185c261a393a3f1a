use crate::primitives::Element;

/// An order of `T`, for sorting, selection and the priority queue.
///
/// # Safety
/// `NAME` must be a C++ struct with `static bool less(T a, T b)`, which says whether `a` comes
/// before `b`. It must be a strict weak order, and touch no memory that it does not own.
pub unsafe trait Comparator<T: Element> {
    /// The struct's name in CUDA C++.
    const NAME: &'static str;
    /// CUDA C++ that defines the struct.
    const DEFINITION: &'static str;
    /// Whether the struct also has `static u64 word(T value)`, which lets the radix sort use it. That
    /// must give a number of no more bytes than `T`, whose order is the value's.
    const HAS_WORD: bool = false;
}

/// The least number first. Floats are in total order, as by [`f64::total_cmp`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Ascending;

/// The greatest number first. Floats are in total order, as by [`f64::total_cmp`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Descending;

macro_rules! comparators {
    ($($element:ident)*) => {$(
        comparators!(@one Ascending $element);
        comparators!(@one Descending $element);
    )*};
    (@one $name:ident $element:ident) => {
        // SAFETY: `kernels/order/comparators.cuh` defines the template for every number.
        unsafe impl Comparator<$element> for $name {
            const NAME: &'static str = concat!(stringify!($name), "<", stringify!($element), ">");
            const DEFINITION: &'static str = "#include \"comparators.cuh\"\n";
            const HAS_WORD: bool = true;
        }
    };
}

comparators!(i8 i16 i32 i64 u8 u16 u32 u64 f32 f64);
