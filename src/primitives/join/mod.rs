//! The join table. `docs/joins.md` explains it.

mod index;
mod table;

pub use table::JoinTable;

pub(crate) use index::{BuildRows, JoinIndex, Matches};
