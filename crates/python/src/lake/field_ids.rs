//! Iceberg knows a field by its id, and DataFusion by its name. This finds where the two would differ.

use std::collections::HashSet;

use datafusion::parquet::schema::types::{Type, TypePtr};
use pyo3::prelude::*;

/// The class `Field` of `_lake.py`.
#[derive(Clone, Debug, FromPyObject)]
pub struct TableField {
    id: i32,
    name: Option<String>,
    has_default: bool,
    children: Vec<TableField>,
}

/// The places of those of a table's `columns` that the file with this `schema` does not have under their names.
pub fn misnamed_columns(columns: &[TableField], schema: &Type) -> HashSet<usize> {
    let places = 0..columns.len();
    places
        .filter(|place| !agrees(&columns[*place], schema.get_fields()))
        .collect()
}

/// Whether a search of the `stored` fields by name finds what one by id does, for `field` and all below it.
fn agrees(field: &TableField, stored: &[TypePtr]) -> bool {
    let id_of = |stored: &Type| {
        let info = stored.get_basic_info();
        info.has_id().then(|| info.id())
    };
    let stored = match (&field.name, stored) {
        // The repeated group of a list or a map.
        (None, [group]) if group.is_group() && id_of(group).is_none() => group.get_fields(),
        _ => stored,
    };
    let has_name = |stored: &Type| field.name.as_ref().map(|name| name == stored.name());
    match stored.iter().find(|it| id_of(it) == Some(field.id)) {
        Some(found) => {
            let below = if found.is_group() {
                found.get_fields()
            } else {
                &[]
            };
            has_name(found) != Some(false) && field.children.iter().all(|it| agrees(it, below))
        }
        // It is null, unless the table gives it a value, or maps it to a field that has no id.
        None => {
            let is_other = |it: &TypePtr| id_of(it).is_some() && has_name(it) == Some(false);
            !field.has_default && stored.iter().all(is_other)
        }
    }
}
