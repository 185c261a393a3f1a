"""DataFusion's API, against the official package in the same process."""

import asyncio
import importlib
import pickle
import pkgutil
from pathlib import Path

import datafusion
import datafusion_cuda
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pytest

SUMS = "SELECT driver, sum(fare) AS total FROM t GROUP BY driver ORDER BY driver"


def official(table, sql=SUMS):
    ctx = datafusion.SessionContext()
    ctx.from_arrow(table, "t")
    return ctx.sql(sql).to_arrow_table()


def test_has_every_official_name_and_module():
    assert set(datafusion.__all__) < set(datafusion_cuda.__all__)
    assert all(hasattr(datafusion_cuda, name) for name in datafusion_cuda.__all__)
    for found in pkgutil.walk_packages(datafusion.__path__, "datafusion."):
        theirs = importlib.import_module(found.name)
        ours = importlib.import_module(found.name.replace("datafusion", "datafusion_cuda", 1))
        assert set(vars(theirs)) <= set(vars(ours)), found.name


def test_leaves_the_official_package_alone(ctx):
    stock = datafusion.SessionContext()
    assert not hasattr(stock, "cuda_pin")
    with pytest.raises(Exception, match="cuda"):
        stock.sql("SET cuda.mode = 'off'")
    with pytest.raises(TypeError):
        ctx.sql("SELECT 1 AS a").filter(datafusion.col("a") > 0)


def test_sql_over_parquet(ctx, folder, on_device):
    sql = """SELECT borough, sum(fare), count(DISTINCT driver) FROM trips JOIN zones USING (zone)
             WHERE fare > $least GROUP BY borough ORDER BY borough"""
    stock = datafusion.SessionContext()
    for each in (ctx, stock):
        each.register_parquet("trips", folder / "trips.parquet")
        each.register_parquet("zones", folder / "zones.parquet")
    ours, theirs = (each.sql(sql, param_values={"least": 100}) for each in (ctx, stock))
    assert on_device(ours) == theirs.to_arrow_table()
    plan = ours.execution_plan().display_indent()
    assert "CudaJoinExec" in plan and "CudaParquetExec" in plan


def test_dataframes(ctx, folder, on_device):
    def query(package, ctx):
        col, f = package.col, package.functions
        zones = ctx.read_parquet(folder / "zones.parquet").alias("zones")
        return (
            ctx.read_parquet(folder / "trips.parquet")
            .filter(col("fare") > 100)
            .join(zones, on="zone")
            .aggregate([f.upper(col("borough")).alias("b")], [f.sum(col("fare")).alias("total")])
            .with_column("place", f.rank(order_by=[col("total")]))
            .sort(col("place"))
            .limit(3)
        )

    expected = query(datafusion, datafusion.SessionContext()).to_arrow_table()
    assert on_device(query(datafusion_cuda, ctx)) == expected


@pytest.mark.parametrize("volatility", ["immutable", "stable", "volatile"])
def test_python_functions(ctx, trips, on_device, volatility):
    def double(fares):
        return pc.multiply(fares, 2)

    ctx.from_arrow(trips, "t")
    ctx.register_udf(datafusion_cuda.udf(double, [pa.int64()], pa.int64(), volatility, "twice"))
    answer = on_device(ctx.sql(SUMS.replace("fare", "twice(fare)")))
    assert answer.to_pydict() == official(trips, SUMS.replace("fare", "fare * 2")).to_pydict()


def test_a_python_aggregate_named_as_a_built_in_is_not_replaced(trips):
    class Seven(datafusion_cuda.Accumulator):
        def update(self, values):
            pass

        def merge(self, states):
            pass

        def state(self):
            return [self.evaluate()]

        def evaluate(self):
            return pa.scalar(7)

    ctx = datafusion_cuda.SessionContext(datafusion_cuda.SessionConfig({"cuda.mode": "always"}))
    ctx.from_arrow(trips, "t")
    int64 = pa.int64()
    ctx.register_udaf(datafusion_cuda.udaf(Seven, int64, int64, [int64], "immutable", name="sum"))
    assert ctx.sql(SUMS).to_pydict()["total"] == [7] * 7


def test_spark_functions_keep_their_meaning(ctx, on_device):
    sql = """SELECT concat(s, 'x') AS c, substring(s, 0, 2) AS p, ascii(s) AS a, ceil(x) AS up,
             round(x, 0) AS r, abs(x) AS m, count(*) AS n FROM t GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 1, 4"""
    stock = datafusion.SessionContext()
    for each in (ctx, stock):
        each.enable_spark_functions()
        each.from_pydict({"s": ["abc", None, "é", ""], "x": [2.5, -0.5, None, 1e300]}, "t")
    assert on_device(ctx.sql(sql)) == stock.sql(sql).to_arrow_table()


WAYS_IN = {
    "arrow": lambda ctx, table: ctx.from_arrow(table, "t"),
    "batch": lambda ctx, table: ctx.from_arrow(table.to_batches()[0], "t"),
    "struct": lambda ctx, table: ctx.from_arrow(table.to_batches()[0].to_struct_array(), "t"),
    "pandas": lambda ctx, table: ctx.from_pandas(table.to_pandas(types_mapper=pd.ArrowDtype), "t"),
    "polars": lambda ctx, table: ctx.from_polars(pl.from_arrow(table), "t"),
    "dict": lambda ctx, table: ctx.from_pydict(table.to_pydict(), "t"),
    "list": lambda ctx, table: ctx.from_pylist(table.to_pylist(), "t"),
    "slices": lambda ctx, table: ctx.register_record_batches("t", [table.to_batches(333)]),
    "dataset": lambda ctx, table: ctx.register_dataset("t", pyarrow.dataset.dataset(table)),
    "official": lambda ctx, table: ctx.from_arrow(
        datafusion.SessionContext().from_arrow(table), "t"
    ),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_rows_in(ctx, trips, on_device, way):
    WAYS_IN[way](ctx, trips)
    assert on_device(ctx.sql(SUMS)).to_pydict() == official(trips).to_pydict()


async def gather(df):
    return pa.Table.from_batches([batch.to_pyarrow() async for batch in df])


WAYS_OUT = {
    "pandas": lambda df: pa.table(df.to_pandas()),
    "polars": lambda df: df.to_polars().to_arrow(),
    "c stream": pa.table,
    "c stream to polars": lambda df: pl.DataFrame(df).to_arrow(),
    "stream": lambda df: pa.Table.from_batches(batch.to_pyarrow() for batch in df),
    "async": lambda df: asyncio.run(gather(df)),
    "official": lambda df: datafusion.SessionContext().from_arrow(df).to_arrow_table(),
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_rows_out(ctx, trips, way):
    ctx.from_arrow(trips, "t")
    assert WAYS_OUT[way](ctx.sql(SUMS)).to_pydict() == official(trips).to_pydict()


def test_display(ctx, trips):
    ctx.from_arrow(trips, "t")
    df = ctx.sql(SUMS)
    assert "driver number 6" in repr(df) and "<table" in df._repr_html_()
    try:
        datafusion_cuda.configure_formatter(min_rows=2, max_rows=2)
        assert "driver number 2" not in repr(df)
    finally:
        datafusion_cuda.dataframe_formatter.reset_formatter()


def test_every_context_has_the_plugin(ctx, folder, on_device):
    path = folder / "trips.parquet"
    df = ctx.enable_url_table().sql(f"SELECT sum(fare) FROM '{path}'")
    assert on_device(df).num_rows == 1
    assert ctx.with_python_udf_inlining(enabled=False).cuda_tables() == []
    shared = datafusion_cuda.SessionContext.global_ctx()
    shared.sql("SET cuda.mode = 'always'")
    df = datafusion_cuda.read_parquet(path).aggregate(["zone"], [])
    assert on_device(df).num_rows == 50


def test_expressions_pickle(ctx):
    expression = pickle.loads(pickle.dumps(datafusion_cuda.col("a") + 1))
    assert ctx.sql("SELECT 1 AS a").select(expression.alias("b")).to_pydict() == {"b": [2]}


def test_substrait_says_that_it_is_missing(ctx):
    with pytest.raises(NotImplementedError, match="without Substrait"):
        datafusion_cuda.substrait.Serde.serialize_bytes("SELECT 1", ctx)


def test_the_examples_of_the_docs_run(python, folder):
    root = Path(__file__).parents[3]
    for page in ("README.md", "docs/python.md"):
        blocks = [text.partition("```")[0] for text in (root / page).read_text().split("```python")]
        lines = python("".join(blocks[1:]), before=f"import os; os.chdir({str(folder)!r})")
        assert any("b4" in line for line in lines), page


def test_another_version_of_the_official_package_is_named(python):
    before = "import datafusion; datafusion.__version__ = '54.0.0'"
    python("", before=before, status=1, stderr="needs datafusion 55.0, and 54.0.0 is installed")


def test_a_patch_of_the_official_package_is_accepted(python):
    before = "import datafusion; datafusion.__version__ = '55.0.3'"
    assert python("print(sums(context()))", before=before) == ["[249500, 250000]"]
