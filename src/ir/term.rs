//! Terms, and the conversions between their kinds.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use super::Kind;
use super::operations::{Op, Operation};

/// A value of a row program, or one of its statements. Terms are equal if they are made in the same way.
#[derive(Clone)]
pub(crate) struct Term(Arc<Node>);

struct Node {
    form: Form,
    kind: Kind,
    operands: Vec<Term>,
    depth: usize,
    /// Stands for all the rest, so that comparing terms takes no walk through them.
    fingerprint: [u64; 2],
}

#[derive(Clone, Copy, Debug, Hash)]
pub(super) enum Form {
    /// An integer, or the bits of a float. Only 0 has any other kind.
    Constant(i128),
    Argument(usize),
    Operation(Operation),
}

/// `call!(MonthOf, &day)` applies an operation. The operands are converted to the kinds that it takes.
macro_rules! call {
    ($op:ident $(, $operand:expr)* $(,)?) => {
        $crate::ir::Term::apply($crate::ir::Op::$op, vec![$($crate::ir::Term::from($operand)),*])
    };
}
pub(crate) use call;

impl Term {
    fn new(form: Form, kind: Kind, operands: Vec<Term>) -> Self {
        let mut hasher = DefaultHasher::new();
        (form, kind).hash(&mut hasher);
        let fingerprints = operands.iter().map(|operand| operand.0.fingerprint);
        fingerprints
            .flatten()
            .for_each(|word| hasher.write_u64(word));
        let mut other = hasher.clone();
        other.write_u8(1);
        Self(Arc::new(Node {
            form,
            kind,
            depth: operands.iter().map(|of| of.depth() + 1).max().unwrap_or(0),
            operands,
            fingerprint: [hasher.finish(), other.finish()],
        }))
    }

    /// The number of the row, as a `U64`.
    pub fn row() -> Self {
        call!(Row)
    }

    /// A word of the program's arguments.
    pub fn argument(index: usize) -> Self {
        Self::new(Form::Argument(index), Kind::U64, Vec::new())
    }

    /// A number that is part of the program: a unit, a scale or a limit, and never a literal's own value.
    pub fn number(kind: Kind, number: i128) -> Self {
        let unused = 128 - 8 * kind.bytes().min(16);
        let bits = match kind {
            Kind::Bool => (number != 0).into(),
            Kind::F32 => (number as f32).to_bits().into(),
            Kind::F64 => (number as f64).to_bits().into(),
            _ if kind.is_unsigned() => ((number as u128) << unused >> unused) as i128,
            _ => number << unused >> unused,
        };
        Self::new(Form::Constant(bits), kind.held(), Vec::new())
    }

    /// The value whose bytes are all 0.
    pub fn zero(kind: Kind) -> Self {
        Self::number(kind, 0)
    }

    /// Applies `op`, for the kind that its operands have in common.
    pub fn apply(op: Op, operands: Vec<Term>) -> Self {
        let definition = op.definition();
        let open = definition.operands.iter().zip(&operands);
        let kinds = open.filter(|of| of.0.is_none()).map(|of| of.1.kind());
        let kind = match kinds.reduce(Kind::common) {
            Some(Kind::Bool) if !definition.kinds.contains(&Kind::Bool) => Kind::I32,
            common => common.unwrap_or(definition.kinds[0]),
        };
        Self::apply_for(op, kind, operands)
    }

    /// Applies `op`, for `kind`.
    pub fn apply_for(op: Op, kind: Kind, mut operands: Vec<Term>) -> Self {
        let (operation, definition) = (Operation { op, kind }, op.definition());
        assert!(
            definition.kinds.contains(&kind) && definition.operands.len() == operands.len(),
            "there is no {operation:?} of {operands:?}"
        );
        for (operand, kind) in operands.iter_mut().zip(operation.operands()) {
            *operand = operand.to(kind);
        }
        simplified(operation, &operands)
            .unwrap_or_else(|| Self::new(Form::Operation(operation), operation.result(), operands))
    }

    /// Element `index` of the array of `kind` at the address `self`.
    pub fn load(&self, kind: Kind, index: impl Into<Term>) -> Self {
        Self::apply_for(Op::Load, kind, vec![self.clone(), index.into()])
    }

    /// The statement that sets such an element.
    pub fn store(&self, kind: Kind, index: impl Into<Term>, value: impl Into<Term>) -> Self {
        Self::apply_for(
            Op::Store,
            kind,
            vec![self.clone(), index.into(), value.into()],
        )
    }

    /// `self` as a cast of C++ converts it. An integer wraps.
    pub fn to(&self, kind: Kind) -> Self {
        let from = self.kind();
        if from == kind {
            return self.clone();
        } else if let Some(number) = self.constant() {
            return Self::number(kind, number);
        } else if let Some(narrower) = self.before_widening() {
            return narrower.to(kind);
        }
        let op = match kind {
            Kind::Bool => return self.is_not(0),
            Kind::I32 => Op::ToI32,
            Kind::U32 => Op::ToU32,
            Kind::I64 => Op::ToI64,
            Kind::U64 => Op::ToU64,
            Kind::I128 => Op::ToI128,
            Kind::F32 => Op::ToF32,
            Kind::F64 => Op::ToF64,
            _ if self.operation() == Some(Operation { op: Op::Wrap, kind }) => return self.clone(),
            _ => return Self::apply_for(Op::Wrap, kind, vec![self.clone()]),
        };
        Self::apply_for(op, from, vec![self.clone()])
    }

    /// The same integer, if `self` only holds it in a wider kind.
    fn before_widening(&self) -> Option<&Self> {
        let Operation { op, kind } = self.operation()?;
        let is_cast = matches!(
            op,
            Op::ToI32 | Op::ToU32 | Op::ToI64 | Op::ToU64 | Op::ToI128
        );
        let keeps_sign = kind.is_unsigned() || (kind.is_signed() && self.kind().is_signed());
        (is_cast && keeps_sign && kind.bytes() < self.kind().bytes()).then(|| &self.operands()[0])
    }

    /// Word `index` of the value, the least significant first. An integer is extended to any width.
    pub fn word(&self, index: usize) -> Self {
        let kind = self.kind();
        if let Some(narrower) = self.before_widening() {
            return narrower.word(index);
        }
        match index {
            0 if kind.is_whole() => self.to(Kind::U64),
            _ if index < kind.words() => {
                let op = [Op::Word0, Op::Word1, Op::Word2, Op::Word3][index];
                Self::apply(op, vec![self.clone()])
            }
            _ if kind.is_signed() => {
                (self.word(kind.words() - 1).to(Kind::I64) >> 63).to(Kind::U64)
            }
            _ => Self::zero(Kind::U64),
        }
    }

    /// The value of `kind` whose bytes are the first ones of `words`.
    pub fn of_words(kind: Kind, words: &[Term]) -> Self {
        let op = match kind {
            Kind::F32 => Op::F32OfBits,
            Kind::F64 => Op::F64OfBits,
            Kind::I128 => Op::I128OfWords,
            Kind::I256 => Op::I256OfWords,
            Kind::Text => Op::TextOfWords,
            _ => return words[0].to(kind),
        };
        Self::apply(op, words[..kind.words()].to_vec())
    }

    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// The number that it always is, if it is a boolean or an integer that is part of the program.
    pub fn constant(&self) -> Option<i128> {
        match self.0.form {
            Form::Constant(number) if self.kind().is_whole() => Some(number),
            _ => None,
        }
    }

    pub(super) fn form(&self) -> Form {
        self.0.form
    }

    pub(super) fn operation(&self) -> Option<Operation> {
        match self.0.form {
            Form::Operation(operation) => Some(operation),
            _ => None,
        }
    }

    pub(super) fn operands(&self) -> &[Term] {
        &self.0.operands
    }

    pub(super) fn depth(&self) -> usize {
        self.0.depth
    }
}

/// The result of `operation`, where a constant operand leaves nothing to compute.
fn simplified(Operation { op, kind }: Operation, operands: &[Term]) -> Option<Term> {
    let constant = |index: usize| operands[index].constant();
    let same = |index: usize| Some(operands[index].clone());
    match op {
        Op::Not => return constant(0).map(|truth| Term::from(truth == 0)),
        Op::Choose if operands[1] == operands[2] => return same(1),
        Op::Choose => return same(if constant(0)? == 0 { 2 } else { 1 }),
        Op::Sub | Op::Shl | Op::Shr if constant(1) == Some(0) => return same(0),
        Op::Add | Op::Mul | Op::BitAnd | Op::BitOr | Op::BitXor => {}
        _ => return None,
    }
    [(0, 1), (1, 0)]
        .into_iter()
        .find_map(|(known, other)| match (op, constant(known)?) {
            (Op::Add | Op::BitOr | Op::BitXor, 0) | (Op::Mul, 1) => same(other),
            (Op::BitAnd | Op::Mul, 0) => same(known),
            (Op::BitAnd, 1) if kind == Kind::Bool => same(other),
            (Op::BitOr, 1) if kind == Kind::Bool => same(known),
            _ => None,
        })
}

impl Drop for Node {
    /// A long chain would otherwise take a frame of the stack for each link.
    fn drop(&mut self) {
        let mut rest = std::mem::take(&mut self.operands);
        while let Some(Term(node)) = rest.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                rest.append(&mut node.operands);
            }
        }
    }
}

impl PartialEq for Term {
    fn eq(&self, other: &Self) -> bool {
        self.0.fingerprint == other.0.fingerprint
    }
}

impl Eq for Term {}

impl Hash for Term {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.fingerprint[0]);
    }
}

impl fmt::Debug for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {:?}", self.0.form, self.kind())
    }
}

impl From<&Term> for Term {
    fn from(term: &Term) -> Self {
        term.clone()
    }
}

macro_rules! constants {
    ($($number:ty => $kind:ident),*) => {$(
        impl From<$number> for Term {
            fn from(number: $number) -> Self {
                Self::number(Kind::$kind, number as i128)
            }
        }
    )*};
}
constants!(bool => Bool, i32 => I32, u32 => U32, i64 => I64, u64 => U64, usize => U64);

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self::new(
            Form::Constant(number.to_bits().into()),
            Kind::F64,
            Vec::new(),
        )
    }
}
