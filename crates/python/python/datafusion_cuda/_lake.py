"""Resolves a Delta or an Iceberg table to its files, by that table's own package."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ParamSpec, TypeVar
from urllib.parse import quote, urlsplit

import pyarrow as pa

from . import _native, catalog

if TYPE_CHECKING:
    from deltalake import DeltaTable
    from pyiceberg.table import Table as IcebergTable
    from pyiceberg.types import NestedField

P = ParamSpec("P")
T = TypeVar("T")

# The features of Delta that leave a file's rows as they are, or that `delta_snapshot` looks into.
KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
}
HAS_DELETES = "it has deleted rows"


@dataclass(frozen=True)
class Field:
    """A field that the files know by its id."""

    id: int
    # The element of a list, and the key and value of a map, need none.
    name: str | None
    # Whether it is not null in a file that lacks it.
    has_default: bool
    children: Sequence[Field]


@dataclass(frozen=True)
class Snapshot:
    package: str
    schema: pa.Schema
    # The package's reader of the named columns.
    read: Callable[[list[str]], object]
    # Why the files alone do not give the rows.
    obstacle: str | None
    urls: Sequence[str]
    # Each column's name in the files, unless fields inside it have other names there too.
    stored_names: Sequence[str | None]
    # For each file, the values of the columns that it leaves out.
    partitions: pa.RecordBatch | None = None
    fields: Sequence[Field] = ()


def has_struct(data_type: pa.DataType) -> bool:
    children = (data_type.field(index).type for index in range(data_type.num_fields))
    return pa.types.is_struct(data_type) or any(map(has_struct, children))


def delta_snapshot(live: DeltaTable) -> Snapshot:
    # A write through the user's object moves it to the next version.
    table = type(live)(live.table_uri, live.version(), live._storage_options)
    schema = pa.schema(table.schema().to_arrow())
    actions = pa.table(table.get_add_actions(flatten=False))
    features = set(table.protocol().reader_features or ())
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()

    obstacle = None
    if unknown := features - KNOWN_FEATURES:
        obstacle = f"it has the feature {min(unknown)}"
    elif mapping not in ("none", "name"):
        obstacle = f"its columns are mapped by {mapping}"
    elif "deletionVectors" in features and any(
        map(len, map(pa.record_batch, table.deletion_vectors()))
    ):
        obstacle = HAS_DELETES

    def stored_name(field: pa.Field) -> str | None:
        if mapping != "name":
            return str(field.name)
        stored = (field.metadata or {}).get(b"delta.columnMapping.physicalName")
        return None if stored is None or has_struct(field.type) else str(stored.decode())

    root, partitions = table.table_uri.rstrip("/"), None
    if table.metadata().partition_columns and len(actions):
        partitions = pa.RecordBatch.from_struct_array(actions["partition"].combine_chunks())
    paths = actions["path"].to_pylist() if len(actions) else []
    return Snapshot(
        package="deltalake",
        schema=schema,
        read=lambda columns: table.scan(columns or schema.names[:1]),
        obstacle=obstacle,
        urls=[path if urlsplit(path).scheme else f"{root}/{path}" for path in paths],
        stored_names=[stored_name(field) for field in schema],
        partitions=partitions,
    )


def url_of(location: str) -> str:
    """Iceberg writes a location as it is, with no escapes."""
    parts = urlsplit(location)
    if not parts.scheme:
        return f"file://{quote(os.path.abspath(location))}"
    return f"{parts.scheme}://{parts.netloc}{quote(parts.path)}"


def iceberg_snapshot(table: IcebergTable) -> Snapshot:
    from pyiceberg.io.pyarrow import schema_to_pyarrow
    from pyiceberg.manifest import FileFormat
    from pyiceberg.types import ListType, MapType, StructType

    # A scan keeps the metadata that it was made with.
    scan = table.scan()
    tasks, projection = list(scan.plan_files()), scan.projection()
    schema = schema_to_pyarrow(projection, include_field_ids=False)
    sources = {field.source_id for spec in table.specs().values() for field in spec.fields}

    def described(field: NestedField, is_named: bool = True) -> Field:
        kind, children = field.field_type, []
        if isinstance(kind, StructType):
            children = [described(child) for child in kind.fields]
        elif isinstance(kind, ListType):
            children = [described(kind.element_field, False)]
        elif isinstance(kind, MapType):
            children = [described(child, False) for child in (kind.key_field, kind.value_field)]
        has_default = field.initial_default is not None or field.field_id in sources
        return Field(field.field_id, field.name if is_named else None, has_default, children)

    obstacle = None
    if any(task.delete_files for task in tasks):
        obstacle = HAS_DELETES
    elif any(task.file.file_format != FileFormat.PARQUET for task in tasks):
        obstacle = "not all its files are Parquet"
    return Snapshot(
        package="pyiceberg",
        schema=schema,
        read=lambda columns: scan.select(*columns or schema.names[:1]).to_arrow_batch_reader(),
        obstacle=obstacle,
        urls=[url_of(task.file.file_path) for task in tasks],
        stored_names=schema.names,
        fields=[described(field) for field in projection.fields],
    )


def resolved(table: object) -> object:
    """Our own table of its present snapshot, if `table` is Delta's or Iceberg's."""
    delta, iceberg = sys.modules.get("deltalake"), sys.modules.get("pyiceberg.table")
    if delta and isinstance(table, delta.DeltaTable):
        return _native.lake_table(delta_snapshot(table))
    if iceberg and isinstance(table, iceberg.Table):
        return _native.lake_table(iceberg_snapshot(table))
    return table


def accepting(method: Callable[P, T]) -> Callable[P, T]:
    """Wraps a method that takes a `table`."""

    @functools.wraps(method)
    def wrapper(*positional: P.args, **keywords: P.kwargs) -> T:
        call = inspect.signature(method).bind(*positional, **keywords)
        call.arguments["table"] = resolved(call.arguments["table"])
        return method(*call.args, **call.kwargs)

    return wrapper


catalog.Table.__init__ = accepting(catalog.Table.__init__)  # type: ignore[method-assign]
catalog.Schema.register_table = accepting(catalog.Schema.register_table)  # type: ignore[method-assign]
