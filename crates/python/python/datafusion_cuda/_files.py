"""Makes the context's CSV and JSON methods infer and read as the shell does.

DataFusion's own method still interprets the arguments. It is given an empty schema, so that it
infers nothing, and the table that it builds is then made again with our inference and readers.
"""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ParamSpec

import pyarrow as pa

from . import _native, context
from .dataframe import DataFrame
from .plan import ExecutionPlan, LogicalPlan

P = ParamSpec("P")
Arguments = dict[str, Any]


def reading(read: Callable[P, DataFrame]) -> Callable[P, DataFrame]:
    """Wraps `read_csv` or `read_json`."""

    @functools.wraps(read)
    def method(*positional: P.args, **keywords: P.kwargs) -> DataFrame:
        arguments = inspect.signature(read).bind(*positional, **keywords).arguments
        if states_schema(arguments):
            return read(*positional, **keywords)
        return DataFrame(_native.read_inferred(arguments["self"].ctx, *scan(read, arguments)))

    return method


def registering(register: Callable[P, None], read: Callable[..., DataFrame]) -> Callable[P, None]:
    """Wraps `register_csv` or `register_json`, whose parameters but `name` are those of `read`."""

    @functools.wraps(register)
    def method(*positional: P.args, **keywords: P.kwargs) -> None:
        arguments = inspect.signature(register).bind(*positional, **keywords).arguments
        if states_schema(arguments):
            return register(*positional, **keywords)
        name = arguments.pop("name")
        if isinstance(arguments["path"], list):
            # With a list of paths, DataFusion takes the name as it is, and not as SQL.
            name = '"' + name.replace('"', '""') + '"'
        _native.register_inferred(arguments["self"].ctx, *scan(read, arguments), name)

    return method


def with_only_stated_arguments(function: Callable[P, DataFrame]) -> Callable[P, DataFrame]:
    """Wraps the module's `read_csv` or `read_json`, which passes its defaults on as if stated."""

    @functools.wraps(function)
    def wrapper(*positional: P.args, **keywords: P.kwargs) -> DataFrame:
        arguments = inspect.signature(function).bind(*positional, **keywords).arguments
        read: Callable[..., DataFrame] = getattr(
            context.SessionContext.global_ctx(), function.__name__
        )
        return read(**arguments)

    return wrapper


def states_schema(arguments: Arguments) -> bool:
    options = arguments.get("options")
    return (arguments.get("schema") if options is None else options.schema) is not None


def scan(read: Callable[..., DataFrame], arguments: Arguments) -> tuple[object, bool]:
    """The native plan that `read` makes of these arguments and an empty schema, and whether they
    state a delimiter."""
    if arguments.get("options") is None:
        changed = {"schema": pa.schema([])}
        # A file that is named is meant, whatever its extension.
        paths = arguments["path"] if isinstance(arguments["path"], list) else [arguments["path"]]
        if "file_extension" not in arguments and all(map(os.path.isfile, paths)):
            changed["file_extension"] = ""
    else:
        changed = {"options": copy.copy(arguments["options"]).with_schema(pa.schema([]))}
    return read(**arguments | changed).logical_plan()._raw_plan, "delimiter" in arguments


def with_plainer_errors(sql: Callable[P, DataFrame]) -> Callable[P, DataFrame]:
    """Wraps `sql`, so that it sees past a header's capitals, and errors name a missing file or a bad cell."""

    @functools.wraps(sql)
    def method(*positional: P.args, **keywords: P.kwargs) -> DataFrame:
        try:
            return sql(*positional, **keywords)
        except Exception as error:
            arguments = inspect.signature(sql).bind(*positional, **keywords).arguments
            failure = arguments["self"].ctx, str(arguments["query"]), str(error)
            # A second try would ignore options and parameters.
            is_plain = arguments.keys() == {"self", "query"}
            if is_plain and (frame := _native.sql_without_capitals(*failure)) is not None:
                return DataFrame(frame)
            try:
                _native.raise_plainer_error(*failure)
            except ValueError as plainer:
                raise plainer from None
            raise

    return method


def serialize_with_stock_readers(kind: type[Any]) -> None:
    original = kind.to_bytes

    @functools.wraps(original)
    def to_bytes(self: Any, ctx: object = None) -> Any:
        return original(kind(_native.serializable(self._raw_plan)), ctx)

    kind.to_bytes = to_bytes


serialize_with_stock_readers(LogicalPlan)
serialize_with_stock_readers(ExecutionPlan)
