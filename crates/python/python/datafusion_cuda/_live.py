"""The DataFrames and streams that exist, which may hold GPU memory or run a query."""

import functools
import uuid
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from . import _native
from .dataframe import DataFrame
from .record_batch import RecordBatchStream

T = TypeVar("T")


def track(kind: type[T]) -> Callable[[], list[T]]:
    """Gives a function that lists the living instances of `kind`."""
    instances = weakref.WeakValueDictionary[int, T]()
    original = kind.__init__

    @functools.wraps(original)
    def initialise(self: T, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        instances[id(self)] = self

    kind.__init__ = initialise  # type: ignore[assignment]
    # Unlike iteration, `valuerefs` is safe while other threads add to it.
    return lambda: [found for each in instances.valuerefs() if (found := each()) is not None]


dataframes, streams = track(DataFrame), track(RecordBatchStream)


def forget_plans() -> None:
    """A DataFrame keeps its last plan for the metrics, and a plan keeps the pins that it reads."""
    # Renaming no column gives the same DataFrame, without that plan.
    missing = f"_{uuid.uuid4().hex}"
    for dataframe in dataframes():
        dataframe.df = dataframe.df.with_column_renamed(missing, missing)


def close_streams() -> None:
    for stream in streams():
        vars(stream).clear()
    _native.close_streams()
