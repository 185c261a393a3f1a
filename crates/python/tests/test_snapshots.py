"""A NumPy array that changes later changes no answer, cached or not."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

ROWS = 100_000


def batch(values):
    return pa.record_batch({"v": values})


WAYS = {
    "from_pandas": lambda ctx, v: ctx.from_pandas(pd.DataFrame({"v": v}, copy=False), "t"),
    "from_polars": lambda ctx, v: ctx.from_polars(pl.DataFrame({"v": v}), "t"),
    "from_pydict": lambda ctx, v: ctx.from_pydict({"v": v}, "t"),
    "from_arrow": lambda ctx, v: ctx.from_arrow(batch(v), "t"),
    "create_dataframe": lambda ctx, v: ctx.create_dataframe([[batch(v)]], "t"),
    "register_batch": lambda ctx, v: ctx.register_batch("t", batch(v)),
    "register_record_batches": lambda ctx, v: ctx.register_record_batches("t", [[batch(v)]]),
    "read_batch": lambda ctx, v: ctx.register_view("t", ctx.read_batch(batch(v))),
}


@pytest.mark.parametrize("way", WAYS)
def test_later_writes_are_not_seen(ctx, way):
    values = np.arange(ROWS)
    expected = {"s": [values.sum()]}
    WAYS[way](ctx, values)
    sql = "SELECT sum(v) AS s FROM t"
    assert ctx.sql(sql).to_pydict() == expected
    assert [cached.source for cached in ctx.cuda_cache()] == ["memory"]
    values[:] = 1
    assert ctx.sql(sql).to_pydict() == expected
    ctx.sql("SET cuda.mode = 'off'")
    assert ctx.sql(sql).to_pydict() == expected


def test_nested_and_dictionary_values_are_copied(ctx):
    values = np.arange(4)
    table = pa.table(
        {
            "list": pa.ListArray.from_arrays([0, 1, 4], values),
            "struct": pa.StructArray.from_arrays([values[:2]], ["a"]),
            "codes": pa.DictionaryArray.from_arrays(values[:2], values[2:]),
        }
    )
    expected, df = table.to_pydict(), ctx.from_arrow(table)
    values[:] = 0
    assert df.to_pydict() == expected != table.to_pydict()


COLUMNS = [
    pa.nulls(3),
    pa.array([True, None, False]),
    pa.array(["a", None, "long enough for a heap"], pa.string_view()),
    pa.array([b"a", None, b"bc"], pa.large_binary()),
    pa.array([b"ab", None, b"cd"], pa.binary(2)),
    pa.array(["a", None, "b"]).dictionary_encode(),
    pa.array([decimal.Decimal("1.5"), None, decimal.Decimal(2)], pa.decimal256(50, 1)),
    pa.array([datetime.timedelta(1), None, datetime.timedelta(2)]),
    pa.array([[1], None, [2, 3]], pa.list_view(pa.int8())),
    pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
    pa.array([[("k", 1)], None, [("l", 2)]], pa.map_(pa.string(), pa.int8())),
    pa.array([{"a": "x"}, None, {"a": "y"}]),
    pa.RunEndEncodedArray.from_arrays([2, 3], ["a", None]),
    pa.UnionArray.from_sparse(pa.array([0, 1, 0], "int8"), [pa.array([1, 2, 3]), pa.array("abc")]),
    pa.DictionaryArray.from_arrays(pa.array([0, 127, 1], "int8"), [str(n) for n in range(128)]),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_a_copy_equals_its_original(ctx, column):
    for part in (column, column[1:], column[:0]):
        table = pa.table({"c": part})
        copy = ctx.from_arrow(table).to_arrow_table()
        assert (copy.schema, copy.to_pydict()) == (table.schema, table.to_pydict())
