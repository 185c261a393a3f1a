"""Keeps queries from hanging a forked child, and from crashing the interpreter's exit."""

import atexit
import os
from typing import NoReturn

from . import _handover, _live, _native, context, dataframe, record_batch

FORKED = (
    "datafusion_cuda cannot run in a process that was forked after a query or the GPU had started, "
    'as a fork loses their threads. Use multiprocessing.get_context("spawn")'
)
# Each class that can run a query or hold GPU memory, with the attribute that holds its native object.
HOLDERS = {
    context.SessionContext: "ctx",
    dataframe.DataFrame: "df",
    record_batch.RecordBatchStream: "rbs",
    _handover.DeviceTable: "_held",
    _handover.DeviceArray: "_held",
}

has_started = False


def before_fork() -> None:
    global has_started
    has_started = has_started or _native.has_threads()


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
    if _native.has_threads():
        _live.close_streams()
        _native.halt_tasks()


def export_stream(self: dataframe.DataFrame, requested_schema: object | None = None) -> object:
    return _native.guard_stream(self.df.__arrow_c_stream__(requested_schema), FORKED)


dataframe.DataFrame.__arrow_c_stream__ = export_stream  # type: ignore[method-assign]
os.register_at_fork(before=before_fork, after_in_child=after_fork)
atexit.register(stop_queries)
