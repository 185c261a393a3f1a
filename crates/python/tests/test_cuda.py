"""The `cuda_*` methods, the settings, and errors."""

import ctypes

import pyarrow as pa
import pyarrow.dataset
import pytest
from datafusion_cuda import PinnedTable, SessionConfig, SessionContext, col, udf
from datafusion_cuda import functions as f


def test_pins(ctx, trips):
    ctx.from_arrow(
        trips.append_column("stops", pa.array([pa.MonthDayNano([1, 2, 3])] * len(trips))), "t"
    )
    pin = ctx.cuda_pin("t")
    assert pin == PinnedTable("t", len(trips), pin.bytes, ["zone", "fare", "driver"], ["stops"])
    assert ctx.cuda_memory_used() == ctx.cuda_device().used_bytes >= pin.bytes > 0
    pin = ctx.cuda_pin("t", "zone", "fare")
    assert ctx.cuda_tables() == [pin] and pin.columns == ["zone", "fare"]
    df = ctx.sql("SELECT zone, sum(fare) FROM t GROUP BY zone")
    assert df.to_arrow_table().num_rows == 50
    assert "CudaScanExec" in df.execution_plan().display_indent()
    assert ctx.cuda_unpin("t") and not ctx.cuda_unpin("t")
    assert (ctx.cuda_tables(), ctx.cuda_memory_used()) == ([], 0)
    assert df.to_arrow_table().num_rows == 50


def test_names_stay_text(ctx):
    table, column = "it's'); DROP TABLE t; --", "a, 'b"
    ctx.from_pydict({column: [1, 2]}, f'"{table}"')
    assert ctx.cuda_pin(f'"{table}"', column).columns == [column]


def test_the_cache(ctx, folder, trips):
    df = ctx.read_parquet(folder / "trips.parquet").aggregate([], [f.sum(col("fare"))])
    df.collect()
    [cached] = ctx.cuda_cache()
    assert (cached.column, cached.rows) == ("fare", len(trips))
    assert cached.source.endswith("trips.parquet")
    assert ctx.cuda_clear_cache() == cached.bytes > 0
    assert ctx.cuda_cache() == []


def test_explain(ctx, folder):
    ctx.register_parquet("t", folder / "trips.parquet")
    sql = "SELECT zone, sum(fare) FROM t GROUP BY zone"
    [placement] = ctx.cuda_explain(sql)
    assert (placement.operator, placement.on_device) == ("aggregate", True)
    assert ctx.cuda_explain(ctx.table("t").aggregate(["zone"], [f.sum(col("fare"))])) == [placement]
    for query in (sql, ctx.sql(sql)):
        everything = ctx.cuda_explain(query, all=True)
        assert {each.operator for each in everything} == {"aggregate", "scan"}
    ctx.sql("SET cuda.mode = 'auto'")
    [placement] = ctx.cuda_explain("SELECT sum(value) FROM range(10)")
    assert not placement.on_device and placement.reason


def test_settings():
    config = SessionConfig({"cuda.memory_limit": "64M"}).set("cuda.mode", "off")
    ctx = SessionContext(config.with_information_schema())
    assert ctx.sql("SHOW cuda.mode").to_pydict()["value"] == ["off"]
    assert ctx.cuda_device().free_bytes == 64 << 20
    assert SessionContext(ctx.copied_config()).cuda_device().free_bytes == 64 << 20
    with pytest.raises(ValueError, match="auto, always, strict or off"):
        SessionConfig({"cuda.mode": "fast"})


def test_errors_name_their_cause(ctx, trips):
    def refuse(_):
        raise LookupError("no such fare")

    ctx.from_arrow(trips, "t")
    ctx.register_udf(udf(refuse, [pa.int64()], pa.int64(), "immutable", "refuse"))
    for call, kind, cause in [
        (lambda: ctx.cuda_pin("missing"), ValueError, "missing"),
        (lambda: ctx.cuda_pin("t", "tip"), ValueError, "tip"),
        (lambda: ctx.cuda_pin("t", ["zone"]), TypeError, "str"),
        (lambda: ctx.cuda_explain("SELEC"), ValueError, "SELEC"),
        (lambda: ctx.cuda_explain(7), TypeError, "DataFrame"),
        (lambda: ctx.from_arrow(7), TypeError, "Expected"),
        (ctx.sql("SELECT sum(fare / (zone - zone)) FROM t").collect, Exception, "Divide by zero"),
        (ctx.sql("SELECT sum(refuse(fare)) FROM t").collect, Exception, "no such fare"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    ctx.sql("SET cuda.memory_limit = '16K'")
    with pytest.raises(RuntimeError, match="GPU memory"):
        ctx.cuda_pin("t")


@pytest.mark.emulator
def test_a_fault_of_the_card_is_an_exception_and_the_next_query_works(ctx):
    df = ctx.sql("SELECT sum(value) AS s FROM range(1000)")
    ctypes.CDLL("libcuda.so").cudaEmulatorFail(b"launch:1")
    with pytest.raises(Exception, match="the CUDA driver could not launch a kernel"):
        df.collect()
    assert df.to_pydict() == {"s": [499500]}


def test_a_pin_that_cannot_notice_a_change_warns(ctx, trips):
    ctx.register_dataset("t", pyarrow.dataset.dataset(trips))
    with pytest.warns(UserWarning, match="will not notice a change"):
        assert not ctx.cuda_pin("t").notices_changes


def test_a_query_that_comes_again_reuses_its_plan(ctx, trips, on_device):
    ctx.from_arrow(trips, "t")
    frames = [ctx.sql("SELECT count(DISTINCT zone) AS n FROM t") for _ in range(2)]
    assert [on_device(frame).to_pydict() for frame in frames] == [{"n": [50]}] * 2
    assert ["reused=true" in frame._ran.logical_plan().display() for frame in frames] == [
        False,
        True,
    ]
    assert "Aggregate" in frames[1].optimized_logical_plan().display_indent()
