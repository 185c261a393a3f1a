"""DataFusion's `SessionContext` and `SessionConfig`, with the plugin."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from . import _files, _gpu, _handover, _lake, _live, _native, _reuse, _start, context
from ._records import CachedColumn, Device, PinnedTable, Placement
from .context import SessionContext as Stock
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


class SessionContext(Stock):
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
        if _start.is_interactive():
            self.start_cuda()

    # DataFusion also makes contexts without `__init__`, such as its global one.
    @property
    def ctx(self) -> Any:
        return self._ctx

    @ctx.setter
    def ctx(self, native: Any) -> None:
        _native.add_plugin(native)
        self._ctx = native

    def start_cuda(self) -> None:
        """Starts the GPU in the background, unless `cuda.mode` is `off`. It returns at once."""
        _native.start(self.ctx)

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
        """Where the main operators of `query`, or `all` of them, would run, and why."""
        native = query.logical_plan()._raw_plan if isinstance(query, DataFrame) else query
        return [Placement(*placement) for placement in _native.explain(self.ctx, native, all)]

    def cuda_device(self) -> Device:
        """Opens the GPU that `cuda.device` names, and describes it."""
        return Device(**self.sql("SELECT * FROM cuda_device()").to_pylist()[0])

    def cuda_memory_used(self) -> int:
        """The bytes of GPU memory that this context's pins and running queries hold."""
        return _native.memory_used(self.ctx)

    def enable_url_table(self) -> Stock:
        enabled = super().enable_url_table()
        _native.add_path_tables(enabled.ctx)
        return enabled

    sql = _reuse.reusing(_files.with_plainer_errors(Stock.sql))
    read_table = _lake.accepting(Stock.read_table)
    register_table = _lake.accepting(Stock.register_table)
    read_parquet = _start.declaring(Stock.read_parquet)
    register_parquet = _start.declaring(Stock.register_parquet)
    register_listing_table = _start.declaring(Stock.register_listing_table)
    read_csv = _start.declaring(_files.reading(Stock.read_csv))
    read_json = _start.declaring(_files.reading(Stock.read_json))
    register_csv = _start.declaring(_files.registering(Stock.register_csv, Stock.read_csv))
    register_json = _start.declaring(_files.registering(Stock.register_json, Stock.read_json))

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

    def from_device(self, tensors: Mapping[str, Any], name: str | None = None) -> DataFrame:
        """A table of copies of `tensors`, which are on the GPU. A matrix is a column of lists."""
        frame = _handover.from_device(self.ctx, tensors)
        if name is not None:
            self.register_view(name, frame)
        return frame

    def _copy(self, partitions: list[list[pa.RecordBatch]]) -> list[list[pa.RecordBatch]]:
        self.ctx  # noqa: B018  It raises in a forked child, where the copy would hang.
        sizes = (batch.get_total_buffer_size() for batches in partitions for batch in batches)
        if sum(sizes) >= _start.LARGE_BYTES:
            self.start_cuda()
        return [_native.snapshot(batches) for batches in partitions]


_handover.pass_on_session(SessionContext, lambda session: session.ctx)
vars(context).update(SessionConfig=SessionConfig, SessionContext=SessionContext)

# Imported only now, so that it takes our context.
io = vars(importlib.import_module(".io", __package__))
io.update({name: _files.with_only_stated_arguments(io[name]) for name in ("read_csv", "read_json")})
