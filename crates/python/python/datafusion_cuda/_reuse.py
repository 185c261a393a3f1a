"""Lets the DataFrame of `sql` run with the plan that its query had the last time."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from . import _native
from .dataframe import DataFrame

F = TypeVar("F", bound=Callable[..., Any])

# They run the query as it is. The others add to it first.
RUNNERS = [
    "collect",
    "collect_partitioned",
    "execute_stream",
    "execute_stream_partitioned",
    "to_arrow_table",
    "to_pandas",
    "to_polars",
    "to_pydict",
    "to_pylist",
]


def reusing(sql: F) -> F:
    @functools.wraps(sql)
    def call(self: Any, *arguments: Any, **keywords: Any) -> DataFrame:
        frame: DataFrame = sql(self, *arguments, **keywords)
        vars(frame)["_query"] = _native.Query(self.ctx, frame.df.logical_plan())
        return frame

    return cast(F, call)


def running(method: Callable[[DataFrame], Any]) -> Callable[[DataFrame], Any]:
    @functools.wraps(method)
    def call(self: DataFrame) -> Any:
        self.df  # noqa: B018  It raises in a forked child.
        if query := vars(self).get("_query"):
            vars(self)["_ran"] = twin = DataFrame(query.reuse_plan())
            return method(twin)
        return method(self)

    return call


def of_last_run(method: Callable[[DataFrame], Any]) -> Callable[[DataFrame], Any]:
    return functools.wraps(method)(lambda self: method(vars(self).get("_ran", self)))


for name in RUNNERS:
    setattr(DataFrame, name, running(getattr(DataFrame, name)))
setattr(DataFrame, "execution_plan", of_last_run(DataFrame.execution_plan))  # noqa: B010
