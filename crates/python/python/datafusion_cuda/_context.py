"""DataFusion's `SessionContext` and `SessionConfig`, with the plugin."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from . import _files, _gpu, _live, _native, _process, context
from ._records import CachedColumn, Device, PinnedTable, Placement
from .dataframe import DataFrame

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

    from .context import ArrowArrayExportable, ArrowStreamExportable, RuntimeEnvBuilder


class SessionConfig(context.SessionConfig):
    """DataFusion's settings, and the `cuda.*` ones."""

    def __init__(self, config_options: dict[str, str] | None = None) -> None:
        super().__init__()
        self.config_internal = _native.add_settings(self.config_internal)
        for key, value in (config_options or {}).items():
            self.set(key, value)


class SessionContext(context.SessionContext):
    """DataFusion's context, whose queries run on the GPU where that is faster.

    It copies the rows that it is given in memory, so that no later write to a NumPy array can
    make them differ from those on the card.
    """

    def __init__(
        self, config: context.SessionConfig | None = None, runtime: RuntimeEnvBuilder | None = None
    ) -> None:
        super().__init__(config, runtime)
        if not _native.is_off(self.ctx):
            _gpu.warn_if_missing(stacklevel=2)

    # DataFusion also makes contexts without `__init__`, such as its global one.
    @property
    def ctx(self) -> Any:
        return self._ctx

    @ctx.setter
    def ctx(self, native: Any) -> None:
        _process.note_start()
        _native.add_plugin(native)
        self._ctx = native

    def cuda_pin(self, table: str, *columns: str) -> PinnedTable:
        """Copies `columns` of `table`, or all of them, to GPU memory until it is unpinned."""
        _live.forget_plans()
        pinned = PinnedTable(*_native.pin(self.ctx, table, columns))
        if not pinned.notices_changes:
            message = f"the pin of {table!r} will not notice a change from outside this context"
            warnings.warn(f"{message}: pin it again after one", stacklevel=2)
        return pinned

    def cuda_unpin(self, table: str) -> bool:
        """Frees the GPU's copy of `table`, and says whether there was one."""
        _live.forget_plans()
        return _native.unpin(self.ctx, table)

    def cuda_tables(self) -> list[PinnedTable]:
        """The tables that are pinned."""
        return [PinnedTable(*pin) for pin in _native.tables(self.ctx)]

    def cuda_cache(self) -> list[CachedColumn]:
        """The columns on the card that this context's queries have read."""
        return [CachedColumn(*column) for column in _native.cache(self.ctx)]

    def cuda_clear_cache(self) -> int:
        """Drops those columns, returns their memory to the driver, and gives their bytes."""
        return _native.clear_cache(self.ctx)

    def cuda_explain(self, query: str | DataFrame, *, all: bool = False) -> list[Placement]:
        """Where the aggregates and top-k of `query`, or `all` its operators, would run, and why."""
        native = query.logical_plan()._raw_plan if isinstance(query, DataFrame) else query
        return [Placement(*placement) for placement in _native.explain(self.ctx, native, all)]

    def cuda_device(self) -> Device:
        """Opens the GPU that `cuda.device` names, and describes it."""
        return Device(**self.sql("SELECT * FROM cuda_device()").to_pylist()[0])

    def cuda_memory_used(self) -> int:
        """The bytes of GPU memory that this context's pins and running queries hold."""
        return _native.memory_used(self.ctx)

    read_csv = _files.reading(context.SessionContext.read_csv)
    read_json = _files.reading(context.SessionContext.read_json)
    register_csv = _files.registering(
        context.SessionContext.register_csv, context.SessionContext.read_csv
    )
    register_json = _files.registering(
        context.SessionContext.register_json, context.SessionContext.read_json
    )

    def create_dataframe(
        self,
        partitions: list[list[pa.RecordBatch]],
        name: str | None = None,
        schema: pa.Schema | None = None,
    ) -> DataFrame:
        return super().create_dataframe(self._copy(partitions), name, schema)

    def register_record_batches(self, name: str, partitions: list[list[pa.RecordBatch]]) -> None:
        super().register_record_batches(name, self._copy(partitions))

    def register_batch(self, name: str, batch: pa.RecordBatch) -> None:
        self.register_record_batches(name, [[batch]])

    def read_batches(self, batches: Iterable[pa.RecordBatch]) -> DataFrame:
        return super().read_batches(*self._copy([list(batches)]))

    def from_arrow(
        self, data: ArrowStreamExportable | ArrowArrayExportable, name: str | None = None
    ) -> DataFrame:
        table = pa.table(data)
        return self.create_dataframe([table.to_batches()], name, table.schema)

    def from_pandas(self, data: pd.DataFrame, name: str | None = None) -> DataFrame:
        return self.from_arrow(pa.Table.from_pandas(data), name)

    def from_polars(self, data: pl.DataFrame, name: str | None = None) -> DataFrame:
        return self.from_arrow(data.to_arrow(), name)

    def from_pydict(self, data: dict[str, list[Any]], name: str | None = None) -> DataFrame:
        return self.from_arrow(pa.Table.from_pydict(data), name)

    def _copy(self, partitions: list[list[pa.RecordBatch]]) -> list[list[pa.RecordBatch]]:
        self.ctx  # noqa: B018  It raises in a forked child, where the copy would hang.
        return [_native.snapshot(batches) for batches in partitions]


vars(context).update(SessionConfig=SessionConfig, SessionContext=SessionContext)
