"""Delta and Iceberg tables give what their own packages read."""

import base64
import datetime as dt
import decimal
import json
import string
import struct
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datafusion_cuda import SessionConfig, SessionContext
from datafusion_cuda.catalog import Table
from deltalake import DeltaTable, Field, write_deltalake
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, StringType

ZONES = ["a b/c%20", None, "plain", "é=#?"]


def rows(start=0, count=40):
    ids = range(start, start + count)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "zone": [ZONES[id % 4] for id in ids],
            "n": pa.array([id % 7 or None for id in ids], pa.int32()),
            "day": [dt.date(2026, 1, 1 + id % 2) for id in ids],
            "price": pa.array([decimal.Decimal(id) / 4 for id in ids], pa.decimal128(9, 2)),
            "at": pa.array([id * 10**10 for id in ids], pa.timestamp("us", "UTC")),
            "visitor": [{"age": id, "name": f"v{id % 3}"} for id in ids],
            "items": [[{"sku": id}] * (id % 3) for id in ids],
            "labels": pa.array([[("k", id)] for id in ids], pa.map_(pa.string(), pa.int64())),
        }
    )


def read_by_package(table):
    is_delta = isinstance(table, DeltaTable)
    return pa.table(table.scan()) if is_delta else table.scan().to_arrow()


def scan_of(ctx, sql):
    return next(it for it in ctx.cuda_explain(sql, all=True) if it.operator == "scan")


@pytest.fixture
def check(ctx, on_device):
    """Registers a table as `t`, and holds its rows and each flat column against the package's.

    `reasons` has the columns that the package has to read, and what `cuda_explain` says of them.
    """

    def run(table, reasons=None):
        ctx.deregister_table("t")
        ctx.register_table("t", table)
        expected = read_by_package(table)
        by_id = {"key": lambda row: row["id"]}
        found = ctx.table("t").to_arrow_table()
        assert found.column_names == expected.column_names
        assert sorted(found.to_pylist(), **by_id) == sorted(expected.to_pylist(), **by_id)
        assert ctx.table("t").count() == len(expected)
        for field in expected.schema:
            if pa.types.is_nested(field.type):
                continue
            sql = f'SELECT "{field.name}" AS v, count(*) AS n FROM t GROUP BY 1'
            counts = {row["v"]: row["n"] for row in on_device(ctx.sql(sql)).to_pylist()}
            values = expected[field.name].to_pylist()
            assert counts == {value: values.count(value) for value in values}, field.name
            scan, reason = scan_of(ctx, sql), (reasons or {}).get(field.name)
            assert scan.on_device == (reason is None), (field.name, scan.reason)
            assert reason is None or reason in scan.reason

    return run


def everywhere(reason):
    return dict.fromkeys(rows().column_names, reason)


@pytest.fixture
def delta(tmp_path):
    def create(data=None, **options):
        write_deltalake(tmp_path / "a table", rows() if data is None else data, **options)
        return DeltaTable(tmp_path / "a table")

    return create


@pytest.fixture
def iceberg(tmp_path):
    catalog = SqlCatalog("c", uri="sqlite:///:memory:", warehouse=f"file://{tmp_path}/a lake")
    catalog.create_namespace("n")
    yield catalog.create_table("n.t", rows().schema)
    catalog.close()


def commit(folder, version, *actions):
    log = folder / "_delta_log" / f"{version:020}.json"
    log.write_text("\n".join(map(json.dumps, actions)))


def first_added(folder):
    lines = (folder / "_delta_log" / f"{0:020}.json").read_text().splitlines()
    return next(action["add"] for action in map(json.loads, lines) if "add" in action)


@pytest.mark.parametrize("partitions", [[], ["zone"], ["day", "n"], ["at", "price"]])
def test_delta_after_writes_and_deletes(delta, check, partitions):
    table = delta(partition_by=partitions)
    write_deltalake(table, rows(40), mode="append")
    table.delete("id % 5 = 1")
    table.alter.add_columns(Field("added", "string"))
    write_deltalake(table, rows(80, 2).append_column("added", [["x", None]]), mode="append")
    check(table)
    check(DeltaTable(table.table_uri, version=0))


def test_delta_with_mapped_columns(ctx, delta, check):
    table = delta(partition_by=["zone"], configuration={"delta.columnMapping.mode": "name"})
    table.alter.drop_columns(["n"])
    check(table)
    reason = scan_of(ctx, "SELECT sum(visitor['age'] % 3) FROM t").reason
    assert "deltalake reads it, as the column visitor" in reason


def test_delta_with_a_deletion_vector(delta, check, tmp_path):
    table = delta(configuration={"delta.enableDeletionVectors": "true"})
    check(table)
    # One portable Roaring bitmap of the rows 3 and 7, in Z85.
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 3, 7)
    lower, upper = string.ascii_lowercase, string.ascii_uppercase
    to_z85 = str.maketrans(
        f"{upper}{lower}!#$%&()*+-;<=>?@^_`{{|}}~", f"{lower}{upper}.-:+=^!/*?&<>()[]{{}}@%$#"
    )
    vector = {
        "storageType": "i",
        "pathOrInlineDv": base64.b85encode(bitmap).decode().translate(to_z85),
        "sizeInBytes": len(bitmap),
        "cardinality": 2,
    }
    added = first_added(tmp_path / "a table")
    removed = {"path": added["path"], "dataChange": True, "deletionTimestamp": 0}
    commit(
        tmp_path / "a table", 1, {"remove": removed}, {"add": added | {"deletionVector": vector}}
    )
    table.update_incremental()
    assert len(read_by_package(table)) == 38
    check(table, everywhere("deltalake reads it, as it has deleted rows"))


@pytest.mark.parametrize(
    "options", [{"use_deprecated_int96_timestamps": True}, {"coerce_timestamps": "ms"}]
)
def test_delta_with_the_timestamps_of_other_writers(ctx, delta, tmp_path, options):
    times = [dt.datetime.fromisoformat(f"{year:04}-06-01T00:00+00:00") for year in (1, 2026, 9999)]
    data, folder = (
        pa.table({"at": pa.array(times, pa.timestamp("us", "UTC"))}),
        tmp_path / "a table",
    )
    delta(data.slice(0, 0))
    pq.write_table(data, folder / "other.parquet", store_schema=False, **options)
    size = (folder / "other.parquet").stat().st_size
    added = {"path": "other.parquet", "partitionValues": {}, "size": size}
    commit(folder, 1, {"add": added | {"modificationTime": 0, "dataChange": True}})
    ctx.register_table("t", DeltaTable(folder))
    assert ctx.sql("SELECT at FROM t ORDER BY at").to_pydict() == {"at": times}
    assert ctx.sql("SELECT max(at) AS a FROM t").to_pydict() == {"a": times[2:]}
    assert ctx.sql("SELECT at FROM t WHERE at > '2027-01-01'").to_pydict() == {"at": times[2:]}


def test_a_filter_of_partitions_opens_only_their_files(ctx, delta, tmp_path):
    ctx.register_table("t", delta(partition_by=["zone"]))
    (gone,) = (tmp_path / "a table" / "zone=plain").iterdir()
    gone.unlink()
    sql = "SELECT sum(id) AS s FROM t WHERE id < 8 AND "
    assert ctx.sql(sql + "zone IS NULL").to_pydict() == {"s": [6]}
    assert ctx.sql(sql + "upper(zone) LIKE 'A B%'").to_pydict() == {"s": [4]}
    assert ctx.sql(sql + "zone = 'none'").to_pydict() == {"s": [None]}
    with pytest.raises(Exception, match=gone.name):
        ctx.sql(sql + "true").collect()


def test_a_table_keeps_its_snapshot_and_the_next_loads_only_new_files(ctx, delta):
    def run():
        # A file that has only just been written is not cached.
        time.sleep(0.05)
        df = ctx.sql("SELECT sum(id % 1000) AS s FROM t")
        total = df.to_pydict()["s"][0]
        metrics = df.execution_plan().collect_metrics()
        return total, sum(found.sum_by_name("row_groups_decoded") or 0 for _, found in metrics)

    table = delta()
    ctx.register_table("t", table)
    assert run() == (780, 1)
    write_deltalake(table, rows(40, 2), mode="append")
    # By the third run, the physical plan is kept.
    assert [run() for _ in range(4)] == [(780, 0)] * 4
    ctx.deregister_table("t")
    ctx.register_table("t", table)
    assert run() == (861, 1)


def test_a_snapshot_keeps_its_physical_plans(ctx, delta):
    ctx.register_table("t", delta())
    time.sleep(0.05)
    sql = "SELECT sum(id + 1) AS s FROM t WHERE id > (SELECT avg(id) FROM t)"
    for _ in range(3):
        df = ctx.sql(sql)
        assert df.to_pydict() == {"s": [610]}
    # Only the copy of a kept plan has this node.
    assert "SubqueryLoanExec" in df.execution_plan().display_indent()


def test_each_way_to_take_a_table(delta, iceberg):
    iceberg.append(rows())
    for table in (delta(), iceberg):
        ctx = SessionContext(SessionConfig({"cuda.mode": "off"}))
        ctx.register_table(name="a", table=Table(table))
        ctx.catalog().schema().register_table("b", table)
        assert [it.count() for it in (ctx.table("a"), ctx.table("b"), ctx.read_table(table))] == [
            40
        ] * 3


def test_a_table_with_no_rows(ctx, delta, iceberg):
    for table in (delta(rows().slice(0, 0), partition_by=["zone"]), iceberg):
        found = ctx.read_table(table).to_arrow_table()
        assert (len(found), found.column_names) == (0, rows().column_names)


def test_iceberg_after_writes_and_new_partitions(iceberg, check):
    iceberg.append(rows())
    with iceberg.update_spec() as spec:
        spec.add_identity("zone")
        spec.add_identity("day")
    iceberg.append(rows(40, 12))
    iceberg.delete("n = 3")
    with iceberg.update_schema() as schema:
        schema.update_column("n", LongType())
        schema.add_column("added", StringType())
        schema.add_column(("visitor", "city"), StringType())
    check(iceberg)


def test_iceberg_with_renamed_columns(ctx, iceberg, check):
    iceberg.append(rows())
    with iceberg.update_schema() as schema:
        schema.rename_column("day", "date")
        schema.rename_column("visitor.age", "years")
        schema.rename_column("items.element.sku", "part")
        schema.delete_column("zone")
    with iceberg.update_schema() as schema:
        schema.add_column("zone", StringType())
    check(iceberg, {name: f"the column {name} is not in" for name in ("date", "zone")})
    # Alone, no other column sends these to the package.
    for column in ("visitor", "items"):
        expected = read_by_package(iceberg).select(["id", column]).to_pydict()
        assert ctx.table("t").select("id", column).to_pydict() == expected


def test_iceberg_with_a_name_that_parquet_cannot_hold(iceberg, check):
    with iceberg.update_schema() as schema:
        schema.rename_column("n", "a number")
    iceberg.append(rows().rename_columns({"n": "a number"}))
    check(iceberg, {"a number": "the column a number is not in"})


def test_iceberg_with_files_that_have_no_ids(iceberg, check, tmp_path):
    pq.write_table(rows(), tmp_path / "added.parquet")
    iceberg.add_files([str(tmp_path / "added.parquet")])
    check(iceberg, everywhere("pyiceberg reads it"))


def test_iceberg_with_a_delete_file(iceberg, check, tmp_path, monkeypatch):
    iceberg.append(rows())
    (task,) = iceberg.scan().plan_files()
    deletes = tmp_path / "deletes.parquet"
    pq.write_table(pa.table({"file_path": [task.file.file_path] * 2, "pos": [3, 7]}), deletes)
    file = manifest.DataFile.from_args(
        content=manifest.DataFileContent.POSITION_DELETES,
        file_path=str(deletes),
        file_format=manifest.FileFormat.PARQUET,
        partition=Record(),
        record_count=2,
        file_size_in_bytes=deletes.stat().st_size,
    )
    # pyiceberg reads such files, but writes only manifests of data.
    monkeypatch.setattr(
        manifest.ManifestWriterV2, "content", lambda _: manifest.ManifestContent.DELETES
    )
    with iceberg.transaction() as change, change.update_snapshot().fast_append() as append:
        append.append_data_file(file)
    assert len(read_by_package(iceberg)) == 38
    check(iceberg, everywhere("pyiceberg reads it, as it has deleted rows"))


def test_an_error_of_the_package_reaches_the_user(ctx, iceberg, tmp_path):
    pq.write_table(rows(), tmp_path / "added.parquet")
    iceberg.add_files([str(tmp_path / "added.parquet")])
    ctx.register_table("t", iceberg)
    assert len(ctx.table("t").to_arrow_table()) == 40
    (tmp_path / "added.parquet").unlink()
    with pytest.raises(Exception, match="added.parquet"):
        ctx.table("t").collect()


def test_exit_while_the_package_reads(delta, python):
    data = pa.table({"s": [{"a": 1}] * 500_000})
    table = delta(data, configuration={"delta.columnMapping.mode": "name"})
    program = f"""
        from deltalake import DeltaTable
        stream = context().read_table(DeltaTable({table.table_uri!r})).execute_stream()
        print(len(stream.next().to_pyarrow()) > 0)
    """
    assert python(program) == ["True"]
