//! Stores a plain column in another encoding.

use super::builder::Builder;
use super::{Input, Lowered, Materialize};
use crate::column::{Encoding, Layout};

/// A program that writes the first column of `input` in `layout`, which must hold all its values.
pub(crate) fn encoder(input: &Input, layout: &Layout) -> Lowered<Materialize> {
    let mut builder = Builder::new(input)?;
    let value = builder.column(0)?;
    let stored = match &layout.encoding {
        Encoding::Plain => value.code,
        Encoding::Narrow(range) => {
            format!("(u64){} - {}", value.code, builder.word(range.least as u64))
        }
        Encoding::Dictionary(dictionary) => {
            let (views, len) = (
                builder.buffer(&dictionary.views),
                builder.word(dictionary.len as u64),
            );
            format!(
                "sql::place_of({}, sql::array<sql::Text>({views}), {len})",
                value.code
            )
        }
    };
    Materialize::new(builder, vec![(layout.clone(), stored, value.valid)])
}
