"""Keeps queries from hanging a forked child, and from crashing the interpreter's exit."""

import atexit
import os
from typing import NoReturn

from . import _live, _native, context, dataframe, record_batch

FORKED = (
    "datafusion_cuda cannot run in a process that was forked after a SessionContext was made, as "
    'a fork loses its threads and the GPU. Use multiprocessing.get_context("spawn")'
)
# Each class that can run a query, with the attribute that holds its native object.
HOLDERS = {
    context.SessionContext: "ctx",
    dataframe.DataFrame: "df",
    record_batch.RecordBatchStream: "rbs",
}

has_started = False


def note_start() -> None:
    global has_started
    has_started = True


def refuse(*_: object) -> NoReturn:
    raise RuntimeError(FORKED)


def leave_to_parent(holder: object) -> None:
    _native.leak(vars(holder))


def after_fork() -> None:
    if has_started:
        atexit.unregister(stop_queries)
        for holder, attribute in HOLDERS.items():
            for kind in (holder, *holder.__subclasses__()):
                setattr(kind, attribute, property(refuse, refuse))
            # Freeing it could wait for a lock that a lost thread held, or delete the parent's files.
            setattr(holder, "__del__", leave_to_parent)  # noqa: B010


def stop_queries() -> None:
    if has_started:
        _live.close_streams()
        _native.halt_tasks()


def export_stream(self: dataframe.DataFrame, requested_schema: object | None = None) -> object:
    return _native.guard_stream(self.df.__arrow_c_stream__(requested_schema), FORKED)


dataframe.DataFrame.__arrow_c_stream__ = export_stream  # type: ignore[method-assign]
os.register_at_fork(after_in_child=after_fork)
atexit.register(stop_queries)
