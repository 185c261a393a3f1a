//! Random lists, structs and maps, with nulls and empty ones at each level, and the grammar's rules for them.

use std::sync::Arc;

use datafusion::arrow::array::*;
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::compute::cast;
use datafusion::arrow::datatypes::{DataType, Field, FieldRef, Float64Type};
use rand::Rng;
use rand::rngs::StdRng;

use super::{data, pick};
use crate::harness::Result;

const KEYS: [&str; 4] = ["a", "ab5", "", "a key that is not inline"];

pub fn choices(rule: &str) -> Option<&'static [&'static str]> {
    Some(match rule {
        "nested" => &[
            "SELECT id, {carried}, {part_of} AS e FROM t{among} ORDER BY {order}, id",
            "SELECT id, {carried}, n_deep FROM t{among} ORDER BY {part_of}{direction}, id LIMIT {limit}",
            "SELECT {part_of} AS g, count(*), count({carried}), count(DISTINCT {part_of}) FROM t{among} GROUP BY 1",
            "SELECT {part_of} AS g, {part_of} AS h, min(id) FROM t{among} GROUP BY 1, 2",
            "SELECT a.id, a.n_struct, b.n_items, b.n_struct['a'] FROM t a {outer} JOIN (SELECT * FROM t{among}) b ON a.id = b.id + 48271",
            "SELECT id, lag({carried}) OVER w AS a, first_value({inner}) OVER w AS b, n_map FROM t{among} WINDOW w AS ({by}ORDER BY id)",
            "SELECT id, {carried} FROM t QUALIFY row_number() OVER (PARTITION BY {part_of} ORDER BY id) <= {#}",
            "SELECT e, count(*), sum(id) FROM (SELECT id, unnest({flat_list}) AS e FROM t{among}) GROUP BY 1",
            "SELECT count(*), count(e), max(f), sum(id) FROM (SELECT id, unnest(n_numbers) AS e, unnest({texts}) AS f FROM t{among})",
            "SELECT e['n'], count(e), max(e['s']), sum(array_length(e['l'])) FROM (SELECT unnest(n_items) AS e FROM t{among}) GROUP BY 1",
            "SELECT id, e, n_struct FROM (SELECT id, n_struct, unnest(n_deep) AS e FROM t{among}) ORDER BY id",
            "SELECT count(*), sum(id) FROM (SELECT unnest(n_struct), id FROM t{among}) GROUP BY id % {#}",
            "SELECT flag, array_agg({inner} ORDER BY id){filter}, {end}_value({carried} ORDER BY id) FROM t{among} GROUP BY 1",
            "SELECT n, count(*), max(s) FROM (SELECT array_length(array_agg(k1)) AS n, length(string_agg(words, {text})) AS s FROM t GROUP BY small) GROUP BY 1",
            "SELECT id, {distance}(n_vector, {vector}) AS d FROM t{among} ORDER BY d{direction}, id LIMIT {limit}",
            "SELECT id, {inner} AS e, {texts} AS f FROM t ORDER BY id",
        ],
        "among" => &["", " WHERE {holds}", " WHERE {holds} OR flag"],
        "carried" => &[
            "n_numbers",
            "n_texts",
            "n_struct",
            "n_map",
            "n_items",
            "n_deep",
            "n_any",
            "n_vector",
        ],
        "inner" => &[
            "n_items[{place}]",
            "n_deep[{place}]",
            "n_struct['l']",
            "n_struct['in']",
            "{carried}",
            "array_reverse(n_numbers)",
        ],
        "texts" => &[
            "n_texts",
            "string_to_array(words, {text})",
            "string_to_array({string}, '1')",
            "regexp_match({string}, '(\\d)(7)?(\\D*)')",
            "regexp_match(words, 'A[a-z]*', 'i')",
        ],
        "flat_list" => &[
            "n_numbers",
            "{texts}",
            "n_any",
            "n_struct['l']",
            "n_deep[1]",
        ],
        "place" => &["1", "2", "-1", "{#} - 5", "small % 4"],
        "part_of" => &[
            "n_numbers[{place}]",
            "({texts})[{place}]",
            "n_any[{place}]",
            "n_deep[{place}][{place}]",
            "n_struct['a']",
            "n_struct['s']",
            "n_struct['in']['b']",
            "n_items[{place}]['s']",
            "n_items[1]['l'][{place}]",
            "n_map[{key_of_map}]",
            "array_length({flat_list})",
            "cardinality(n_map)",
            "cardinality(n_numbers)",
            "cardinality(n_deep)",
            "array_position(n_numbers, 1)",
            "({holds})",
        ],
        "key_of_map" => &["'a'", "'ab5'", "''", "'a key that is not inline'", "'none'"],
        "holds" => &[
            "array_has(n_numbers, {#} % 3)",
            "array_has(n_numbers, n_numbers[-1])",
            "array_has({texts}, {text})",
            "array_has(n_texts, words)",
            "array_has_{some}(n_numbers, [0, 1])",
            "array_has_{some}(n_texts, ['a', NULL])",
            "array_has_{some}([0, 1, -1, NULL], [n_numbers[1], 1])",
            "{inner} IS NOT NULL",
            "empty(n_texts)",
        ],
        "some" => &["any", "all"],
        "distance" => &["array_distance", "cosine_distance", "inner_product"],
        "vector" => &[
            "[0.5, -{#}.0, 3.25]",
            "n_vector",
            "(SELECT n_vector FROM t WHERE id = 0)",
        ],
        _ => return None,
    })
}

pub fn columns(shape: &mut StdRng) -> Vec<Field> {
    let of = |name: &str, data_type: DataType| Arc::new(Field::new(name, data_type, true));
    let mut list = |element: DataType| match shape.random_range(0..4) {
        0 => DataType::LargeList(of("item", element)),
        1 => DataType::List(Arc::new(Field::new("element", element, false))),
        _ => DataType::List(of("item", element)),
    };
    let (numbers, inner) = (
        list(DataType::Int32),
        DataType::Struct(vec![of("b", DataType::Boolean)].into()),
    );
    let item = DataType::Struct(
        vec![
            of("n", DataType::Int8),
            of("s", DataType::Utf8),
            of("l", numbers.clone()),
        ]
        .into(),
    );
    let (items, deep, longs) = (list(item), list(numbers.clone()), list(DataType::Int64));
    let [any, other, text] = [&data::ANY[..], &data::ANY, &[data::TEXT]]
        .map(|families| data::any_type(pick(shape, families), shape));
    let entry = vec![
        Arc::new(Field::new("key", DataType::Utf8, false)),
        of("value", other.clone()),
    ];
    let float = of("item", pick(shape, &[DataType::Float32, DataType::Float64]));
    let plain_text = if matches!(text, DataType::Dictionary(..)) {
        DataType::Utf8
    } else {
        text.clone()
    };
    let types = [
        ("n_numbers", longs),
        ("n_texts", DataType::List(of("item", plain_text))),
        (
            "n_any",
            pick(
                shape,
                &[
                    DataType::List(of("item", any.clone())),
                    DataType::FixedSizeList(of("item", any), 2),
                ],
            ),
        ),
        (
            "n_struct",
            DataType::Struct(
                vec![
                    of("a", other),
                    of("s", text),
                    of("l", numbers),
                    of("in", inner),
                ]
                .into(),
            ),
        ),
        (
            "n_map",
            DataType::Map(
                Arc::new(Field::new("entries", DataType::Struct(entry.into()), false)),
                false,
            ),
        ),
        ("n_items", items),
        ("n_deep", deep),
        (
            "n_vector",
            pick(
                shape,
                &[
                    DataType::List(float.clone()),
                    DataType::FixedSizeList(float, 3),
                ],
            ),
        ),
    ];
    types
        .map(|(name, data_type)| Field::new(name, data_type, shape.random_bool(0.8)))
        .into()
}

/// Values of any type. A null list may have elements, and a null struct has fields that are not null.
pub fn column(field: &Field, rows: usize, random: &mut StdRng) -> Result<ArrayRef> {
    let share = if field.is_nullable() {
        pick(random, &[0.0, 0.1, 0.1, 0.5, 1.0])
    } else {
        0.0
    };
    let nulls =
        (share > 0.).then(|| NullBuffer::from_iter((0..rows).map(|_| !random.random_bool(share))));
    let most = pick(random, &[0, 1, 3, 3, 5, 20]);
    let lengths = (0..rows).map(|_| {
        if field.name() == "n_vector" {
            3
        } else {
            random.random_range(0..=most)
        }
    });
    let offsets = OffsetBuffer::<i32>::from_lengths(Vec::from_iter(lengths));
    let mut inner = |inner: &FieldRef, rows: usize| -> Result<ArrayRef> {
        let values = column(inner, rows, random)?;
        if field.name() != "n_vector" {
            return Ok(values);
        }
        // Infinities make NaNs of one sign. Which of two kinds a sum gives is up to the compiler.
        let floats = cast(&values, &DataType::Float64)?;
        let floats = floats.as_primitive::<Float64Type>();
        let numbers = floats.unary::<_, Float64Type>(|x| if x.is_nan() { 0. } else { x });
        Ok(cast(&numbers, inner.data_type())?)
    };
    Ok(match field.data_type() {
        DataType::Struct(fields) => {
            let columns = fields.iter().map(|field| inner(field, rows));
            Arc::new(StructArray::try_new(
                fields.clone(),
                columns.collect::<Result<_>>()?,
                nulls,
            )?)
        }
        DataType::List(element) | DataType::LargeList(element) => {
            let values = inner(element, offsets[rows] as usize)?;
            cast(
                &ListArray::try_new(element.clone(), offsets, values, nulls)?,
                field.data_type(),
            )?
        }
        DataType::FixedSizeList(element, size) => {
            let values = inner(element, rows * *size as usize)?;
            Arc::new(FixedSizeListArray::try_new(
                element.clone(),
                *size,
                values,
                nulls,
            )?)
        }
        // Stock finds a key in a null map's entries.
        DataType::Map(entry, _) => {
            let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
            let lengths = offsets
                .lengths()
                .enumerate()
                .map(|(row, length)| length * usize::from(is_valid(row)));
            let offsets = OffsetBuffer::<i32>::from_lengths(lengths);
            let entries = inner(entry, offsets[rows] as usize)?.as_struct().clone();
            Arc::new(MapArray::try_new(
                entry.clone(),
                offsets,
                entries,
                nulls,
                false,
            )?)
        }
        _ if field.name() == "key" => Arc::new(StringArray::from_iter_values(
            (0..rows).map(|_| pick(random, &KEYS)),
        )),
        flat => cast(&data::column(field, rows, random)?, flat)?,
    })
}
