"""Threads, Ctrl-C, forks and exit."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

SUMS = "[249500, 250000]"


def test_queries_release_the_gil(ctx):
    sql, ticks = "SELECT sum(value) AS s FROM range({})", []
    ctx.sql(sql.format(10)).collect()
    rows, is_over = 1 << 18, threading.Event()

    def tick():
        while not is_over.wait(0.001):
            ticks.append(time.monotonic())

    with ThreadPoolExecutor() as pool:
        pool.submit(tick)
        start = end = 0
        while end - start < 0.5:
            rows *= 2
            df, start = ctx.sql(sql.format(rows)), time.monotonic()
            answer, end = df.to_pydict(), time.monotonic()
        is_over.set()
    assert answer == {"s": [rows * (rows - 1) // 2]}
    middle = (start + end) / 2
    assert any(abs(moment - middle) < (end - start) / 4 for moment in ticks)


def test_threads_share_a_context(ctx, trips):
    ctx.from_arrow(trips, "t")

    def count(least):
        df = ctx.sql(
            "SELECT count(DISTINCT zone) AS n FROM t WHERE zone >= $z", param_values={"z": least}
        )
        ctx.cuda_clear_cache()
        return df.to_pydict()["n"][0]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(24))) == [50 - least for least in range(24)]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT value % 100000, sum(value) FROM range(1000000000000000) GROUP BY 1",
        """SELECT sum(b.value) FROM range(1000000000000000) a
           JOIN range(100000) b ON a.value % 100000 = b.value""",
    ],
    ids=["aggregate", "join"],
)
def test_ctrl_c_stops_a_query_and_frees_its_memory(python, sql):
    assert python(f"""
        import os, signal, threading, time
        ctx = context()
        def interrupt():
            while ctx.cuda_memory_used() < 100_000:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        df = ctx.sql({sql!r})
        try:
            df.collect()
        except KeyboardInterrupt:
            deadline = time.monotonic() + 60
            while ctx.cuda_memory_used() and time.monotonic() < deadline:
                time.sleep(0.01)
            print(ctx.cuda_memory_used(), sums(ctx))
    """) == [f"0 {SUMS}"]


def test_a_finished_dataframe_holds_no_memory(ctx, trips):
    ctx.from_arrow(trips, "t")
    df = ctx.sql("""SELECT a.zone, rank() OVER (ORDER BY sum(b.fare)) FROM t a JOIN t b USING (fare)
                    WHERE a.zone > (SELECT avg(zone) FROM t) GROUP BY a.zone ORDER BY 1""")
    assert df.collect()
    assert ctx.cuda_clear_cache() > 0
    assert ctx.cuda_memory_used() == 0


def test_a_forked_child_gets_a_clear_error(python):
    assert python("""
        import os, sys, warnings
        import pyarrow as pa
        from datafusion_cuda import read_parquet
        warnings.simplefilter("ignore", DeprecationWarning)
        ctx = context()
        df = ctx.from_pydict({"a": [1, 2, 2]}, "t").distinct()
        ctx.cuda_pin("t")
        stream, reader = df.execute_stream(), pa.RecordBatchReader.from_stream(df)
        if (child := os.fork()) == 0:
            calls = [context, lambda: sums(ctx), df.collect, lambda: repr(df), stream.next, reader.read_all,
                     lambda: pa.table(df), ctx.cuda_clear_cache, lambda: ctx.from_pydict({"a": [1]}),
                     lambda: read_parquet("none.parquet")]
            for call in calls:
                try:
                    call()
                except Exception as error:
                    print("forked" in str(error) and "spawn" in str(error))
            del ctx, df, stream, reader
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), reader.read_all().num_rows, sums(ctx))
    """) == ["True"] * 10 + [f"3 2 {SUMS}"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_use_the_card(python, method):
    assert python(f"""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def work(_):
            return sums(context())
        if __name__ == "__main__":
            if {method!r} != "fork":
                work(0)
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                print(*pool.map(work, range(2)))
    """) == [f"{SUMS} {SUMS}"]


@pytest.mark.parametrize("stream", ["iter(df)", "pa.RecordBatchReader.from_stream(df)"])
@pytest.mark.parametrize("function", ["abs", "slow"])
def test_exit_with_a_stream_open(python, stream, function):
    """The union's first input gives a batch at once, and its second is at work when Python exits."""
    assert python(f"""
        import time
        import pyarrow as pa
        from datafusion_cuda import udf
        def slow(values):
            for _ in range(20):
                time.sleep(0.001)
            return values
        ctx = context("always")
        ctx.register_udf(udf(slow, [pa.int64()], pa.int64(), "immutable", "slow"))
        df = ctx.sql('''SELECT 1 AS s UNION ALL
            SELECT sum({function}(value)) FROM range(1000000000000000) GROUP BY value % 10''').limit(5)
        stream = {stream}
        next(stream)
        while not ctx.cuda_memory_used():
            time.sleep(0.001)
        time.sleep(1)
        print("open")
    """) == ["open"]


def test_a_later_exit_handler_runs_a_query(python):
    before = "import atexit\natexit.register(lambda: print(sums(ctx)))\n"
    assert python("ctx = context()", before=before) == [SUMS]


def test_a_child_runs_queries_if_its_parent_only_made_a_context(python):
    assert python("""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ctx = context("off")
        if (child := os.fork()) == 0:
            print(sums(ctx), sums(context("auto")))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """) == [f"{SUMS} {SUMS}", "3"]


def test_a_notebook_shows_the_progress_of_a_long_query(python):
    before = """
        import sys, time, types
        shown = []
        line = types.SimpleNamespace(update=shown.append)
        sys.modules["IPython.display"] = types.SimpleNamespace(HTML=str, display=lambda *_, **__: line)
        sys.modules["ipykernel"] = sys.modules["IPython"] = types.ModuleType("notebook")
    """
    program = """
        import pyarrow as pa
        from datafusion_cuda import udf
        def slow(values):
            while not any("rows read" in text for text in shown):
                time.sleep(0.01)
            return values
        ctx = context("off")
        ctx.register_udf(udf(slow, [pa.int64()], pa.int64(), "volatile", "slow"))
        print(sums(ctx), shown)
        ctx.sql("SELECT slow(value) FROM range(1234)").filter("true").collect()
        print("<progress" in shown[0], "1,234 rows read" in shown[0], repr(shown[-1]))
    """
    assert python(program, before=before) == [f"{SUMS} []", "True True ''"]
