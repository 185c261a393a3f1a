//! The join table, which maps a 64-bit key to a word. Its kernels do not depend on the query.
//!
//! | Keys | Table | Metric |
//! |---|---|---|
//! | Their range takes at most 64 bytes a row | An array | `strategy_dense_join` |
//! | Any others | 16-byte slots, with linear probing | `strategy_hashed_join` |
//! | Some key repeats | Either, and each word points to a stretch of values | `strategy_repeated_keys` |
//! | Hashed, with a small range | A bitmap ends most probes that have no match | `strategy_key_bitmap` |
//! | Over 64 MB of slots, which miss the cache | Rows are first put in 256 regions by hash | `strategy_partitioned` |
//!
//! In SQL a value is a row's number. One key of up to 8 bytes, or two of up to 4, are the table's key. Other keys,
//! and those whose nulls match, are hashed to 64 bits, and each pair is then compared in full.

mod index;
mod table;

pub use table::JoinTable;

pub(crate) use index::{BuildRows, JoinIndex, Matches};
