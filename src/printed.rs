//! Tells the type behind a trait object that cannot be downcast, by the start of its `Debug` output.

use std::fmt::{self, Debug, Write};

/// Enough for a type's name and its first field's.
const MOST_BYTES: usize = 80;

/// Stops whatever writes to it, as the whole output may be long.
struct Start(String);

impl Write for Start {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0
            .push_str(&text[..text.floor_char_boundary(MOST_BYTES)]);
        (self.0.len() < MOST_BYTES).then_some(()).ok_or(fmt::Error)
    }
}

fn start_of(value: &dyn Debug) -> String {
    let mut start = Start(String::new());
    let _ = write!(start, "{value:?}");
    start.0
}

pub(crate) fn type_name_of(value: &dyn Debug) -> String {
    let start = start_of(value);
    start.chars().take_while(|c| c.is_alphanumeric()).collect()
}

/// Whether it starts as one of these does. A user's type may share a library's name, so they should go on to its fields.
pub(crate) fn prints_as(value: &dyn Debug, starts: &[&str]) -> bool {
    let own = start_of(value);
    starts.iter().any(|start| own.starts_with(start))
}
