"""Starts the card as soon as there is reason to expect work for it.

A query that finds it unstarted starts it too.
"""

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import ParamSpec, TypeVar

from . import _native

P = ParamSpec("P")
T = TypeVar("T")

# Queries on a table of so many bytes are likely to gain by the card.
LARGE_BYTES = 32 << 20
MOST_FILES = 1000


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def file_sizes(path: object) -> Iterator[int]:
    if isinstance(path, list):
        for one in path:
            yield from file_sizes(one)
    elif isinstance(path, str | os.PathLike):
        # What is not a local file is left to the first query.
        with suppress(OSError, ValueError):
            if os.path.isdir(path):
                with os.scandir(os.fspath(path)) as entries:
                    for entry in entries:
                        yield from file_sizes(entry)
            else:
                yield os.path.getsize(path)


def declaring(method: Callable[P, T]) -> Callable[P, T]:
    """Wraps a method of the context that makes a table of the files at its `path`."""

    @functools.wraps(method)
    def wrapper(*positional: P.args, **keywords: P.kwargs) -> T:
        arguments = inspect.signature(method).bind(*positional, **keywords).arguments
        sizes = itertools.islice(file_sizes(arguments["path"]), MOST_FILES)
        if any(total >= LARGE_BYTES for total in itertools.accumulate(sizes)):
            _native.start(arguments["self"].ctx)
        return method(*positional, **keywords)

    return wrapper
