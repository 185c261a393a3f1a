mod map;
mod reduce;

use bytemuck::{Pod, Zeroable};
use datafusion_cuda::primitives::{Element, Operator};

/// A value of more than one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
struct Span {
    low: u32,
    high: u32,
    count: u32,
}

// SAFETY: the C++ struct has the same fields.
unsafe impl Element for Span {
    const NAME: &'static str = "Span";
    const DEFINITION: &'static str = "struct Span { u32 low, high, count; };";
}

impl Span {
    const EMPTY: Self = Self {
        low: u32::MAX,
        high: 0,
        count: 0,
    };

    fn of(value: u32) -> Self {
        Self {
            low: value,
            high: value,
            count: 1,
        }
    }

    fn cover(self, other: Self) -> Self {
        Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            count: self.count + other.count,
        }
    }
}

/// An operator with no atomic of its own, and an identity that is not zero.
struct Cover;

// SAFETY: the struct has both functions, and they touch no memory.
unsafe impl Operator<Span> for Cover {
    const NAME: &'static str = "Cover";
    const DEFINITION: &'static str = "struct Cover {
        static INLINE Span identity() { return {~0u, 0, 0}; }
        static INLINE Span combine(Span a, Span b) {
          return {lesser(a.low, b.low), greater(a.high, b.high), a.count + b.count};
        }
    };";
}

/// The same, within one word.
struct Product;

// SAFETY: as above.
unsafe impl Operator<u32> for Product {
    const NAME: &'static str = "Product";
    const DEFINITION: &'static str = "struct Product {
        static INLINE u32 identity() { return 1; }
        static INLINE u32 combine(u32 a, u32 b) { return a * b; }
    };";
}
