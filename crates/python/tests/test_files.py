"""CSV and JSON files that differ from their first rows give the right values, or a clear error."""

import gzip
import json
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import datafusion_cuda
import pyarrow as pa
import pytest
from datafusion_cuda import (
    CsvReadOptions,
    DataFrame,
    ExecutionPlan,
    LogicalPlan,
    SessionContext,
    SQLOptions,
    col,
)
from datafusion_cuda import functions as f

Open = Callable[[Path, str], DataFrame]


@pytest.fixture(params=["read", "register", "global", "url", "create"])
def table(request: pytest.FixtureRequest, ctx: SessionContext) -> Open:
    """Opens a path in each way that infers a schema."""

    def open_table(path: Path, kind: str) -> DataFrame:
        match request.param:
            case "read":
                return getattr(ctx, f"read_{kind}")(path)
            case "global":
                return getattr(datafusion_cuda, f"read_{kind}")(path)
            case "url":
                return ctx.enable_url_table().sql(f"SELECT * FROM '{path}'")
            case "register":
                getattr(ctx, f"register_{kind}")("t", path)
            case "create":
                ctx.sql(f"CREATE EXTERNAL TABLE t STORED AS {kind} LOCATION '{path}'")
        return ctx.table("t")

    return open_table


@pytest.fixture
def sales(tmp_path: Path) -> Path:
    (tmp_path / "a.csv").write_text("id,gross,refund\n" + "1,100,1\n" * 2000)
    (tmp_path / "b.csv").write_text("id,refund,gross\n2,2,200\n")
    return tmp_path


def totals(df: DataFrame) -> list[Any]:
    sums = df.aggregate([], [f.sum(col("gross")), f.sum(col("refund"))])
    return list(sums.to_pylist()[0].values())


def write_json(path: Path, first: object, last: object) -> Path:
    path.write_text(f"{json.dumps(first)}\n" * 2000 + json.dumps(last))
    return path


def test_csv_columns_go_by_each_files_header(table: Open, sales: Path) -> None:
    assert totals(table(sales, "csv")) == [200_200, 2002]


def test_headers_that_may_be_renamed_are_refused(table: Open, sales: Path) -> None:
    (sales / "c.csv").write_text("id,gross,rebate\n3,300,3\n")
    with pytest.raises(Exception, match=r"c\.csv has the column 'rebate'"):
        table(sales, "csv").collect()


def test_every_path_of_a_list_is_sampled(ctx: SessionContext, sales: Path) -> None:
    (sales / "c.csv").write_text("gross,tax,refund,id\n0.5,7,3,3\n")
    paths = sorted(sales.iterdir())
    ctx.register_csv("My.Sales", paths)
    for df in ctx.read_csv(paths), ctx.table('"My.Sales"'):
        assert df.schema().names == ["id", "gross", "refund", "tax"]
        assert totals(df) == [200_200.5, 2005]


def test_a_rewritten_file_goes_by_its_new_header(ctx: SessionContext, tmp_path: Path) -> None:
    path = tmp_path / "t.csv"
    path.write_text("gross,refund,note\n100,1,\n")
    ctx.register_csv("t", path)
    path.write_text("refund,gross,note\n2,200,x\n")
    assert totals(ctx.table("t")) == [200, 2]
    with pytest.raises(Exception, match=r"(?s)t\.csv.*'note' has the value x"):
        ctx.table("t").collect()


def test_csv_options_win(ctx: SessionContext, tmp_path: Path) -> None:
    for day, text in enumerate(["gross;refund\n100;1\n", "refund;gross\n2;200\n"]):
        (tmp_path / f"day={day}").mkdir()
        (tmp_path / f"day={day}/sales.gz").write_bytes(gzip.compress(text.encode()))
    options = CsvReadOptions(
        delimiter=";",
        file_extension=".gz",
        file_compression_type="gzip",
        table_partition_cols=[("day", pa.int32())],
    )
    ctx.register_csv("t", tmp_path, options=options)
    expected = {"gross": [100, 200], "refund": [1, 2], "day": [0, 1]}
    assert ctx.table("t").sort("day").to_pydict() == expected
    assert options.schema is None


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.csv.gz"])
def test_a_spreadsheets_export_is_read(table: Open, tmp_path: Path, name: str) -> None:
    text = "Sales\t\r\n\t\r\ngross\trefund\r\n100\t1\r\n200\tn/a\r\n".encode("utf-16")
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    assert totals(table(tmp_path / name, "csv")) == [300, 1]


def test_a_json_array_is_read(table: Open, tmp_path: Path) -> None:
    (tmp_path / "a.jsonl").write_text('[{"gross": 100, "refund": 1}]')
    assert totals(table(tmp_path / "a.jsonl", "json")) == [100, 1]


def test_a_stated_comma_wins(ctx: SessionContext, tmp_path: Path) -> None:
    (tmp_path / "a.csv").write_text("a;b\n1;2\n")
    assert ctx.read_csv(tmp_path / "a.csv", delimiter=",").to_pydict() == {"a;b": ["1;2"]}


def test_a_bad_cell_is_named(ctx: SessionContext, tmp_path: Path) -> None:
    (tmp_path / "a.csv").write_text("gross\n1\n#REF!\n")
    ctx.register_csv("t", tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r'\'gross\' is text, as line 3 of .*a\.csv has "#REF!"'):
        ctx.sql("SELECT sum(gross) FROM t")


def test_a_header_with_capitals_needs_no_quotes(ctx: SessionContext, tmp_path: Path) -> None:
    (tmp_path / "a.csv").write_text("ID,Gross\n1,5\n2,7\n")
    ctx.register_csv("t", tmp_path / "a.csv")
    assert ctx.sql("SELECT * FROM t WHERE id = 2").to_pydict() == {"id": [2], "Gross": [7]}
    with pytest.raises(Exception, match="No field named"):
        ctx.sql("CREATE TABLE u AS SELECT id FROM t", SQLOptions().with_allow_ddl(False))
    assert not ctx.table_exist("u")


def test_a_stated_schema_wins(ctx: SessionContext, sales: Path) -> None:
    schema = pa.schema({"id": pa.int32(), "gross": pa.int32(), "refund": pa.int32()})
    ctx.register_csv("t", sales, options=CsvReadOptions(schema=schema))
    assert totals(ctx.read_csv(sales, schema)) == totals(ctx.table("t")) == [200_002, 2200]
    path = write_json(sales / "t.json", {"v": 1}, {"v": 1.9, "late": 7})
    assert ctx.read_json(path, pa.schema({"v": pa.float64()})).to_pylist()[-1] == {"v": 1.9}


def test_a_failed_inference_registers_nothing(ctx: SessionContext, tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="No files found"):
        ctx.register_json("t", tmp_path)
    assert not ctx.table_exist("t")


def test_late_json_values_widen_the_schema(table: Open, tmp_path: Path) -> None:
    first = {"v": 1, "big": 1, "code": 1, "list": [1], "object": {"a": 1}}
    last = {"v": 1.9, "big": 2**64 + 1, "code": "n/a", "list": [1.9], "object": {"a": 1.9, "b": 7}}
    last["late"] = True
    df = table(write_json(tmp_path / "t.json", first, last), "json")
    assert df.filter(col("late")).to_pylist() == [last | {"big": Decimal(2**64 + 1)}]
    assert df.count() == 2001


@pytest.mark.parametrize(
    ("last", "cause"), [({"v": 1.9}, "'v' has the value 1.9"), ({"late": 7}, "'late' missing")]
)
def test_json_outside_a_stated_sample_is_an_error(
    ctx: SessionContext, tmp_path: Path, last: object, cause: str
) -> None:
    df = ctx.read_json(write_json(tmp_path / "t.json", {"v": 1}, last), schema_infer_max_records=10)
    with pytest.raises(Exception, match=rf"(?s)t\.json.*{cause}.*schema_infer_max_records"):
        df.collect()


def test_plans_over_files_are_serialized(sales: Path) -> None:
    ctx = SessionContext()
    df = ctx.read_csv(sales / "b.csv").select("gross")
    plan = LogicalPlan.from_bytes(ctx, df.logical_plan().to_bytes())
    assert ctx.create_dataframe_from_logical_plan(plan).to_pydict() == {"gross": [200]}
    scan = ExecutionPlan.from_bytes(ctx, df.execution_plan().to_bytes())
    assert ctx.execute(scan, 0).next().to_pyarrow().to_pydict() == {"gross": [200]}

    ctx.sql(f"CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{sales}/b.csv'")
    copy = ctx.sql(f"COPY t TO '{sales}/copy.json'").logical_plan().to_bytes()
    ctx.create_dataframe_from_logical_plan(LogicalPlan.from_bytes(ctx, copy)).collect()
    assert json.loads((sales / "copy.json").read_text()) == {"id": 2, "refund": 2, "gross": 200}

    mixed = ctx.read_csv(sales)
    for refused in mixed.logical_plan(), mixed.execution_plan():
        with pytest.raises(ValueError, match="headers differ"):
            refused.to_bytes()
