"""Shows in a notebook how far a long query has come."""

import functools
import importlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from . import _handover, _native, _reuse  # noqa: F401
from .dataframe import DataFrame

# A query that ends sooner shows nothing.
PATIENCE_SECONDS = 2.0
TICK_SECONDS = 0.2
WAITING = [
    *(name for name in _reuse.RUNNERS if not name.startswith("execute")),
    *("_repr_html_", "cache", "collect_column", "count", "show", "to_device"),
    *("write_csv", "write_json", "write_parquet", "write_parquet_with_options", "write_table"),
]


def show(progress: _native.Progress, is_over: threading.Event) -> None:
    start = time.monotonic()
    if is_over.wait(PATIENCE_SECONDS):
        return
    screen = importlib.import_module("IPython.display")
    line = screen.display(screen.HTML(""), display_id=True)
    while not is_over.is_set():
        read, expected = progress.rows()
        share = f'value="{read}" max="{expected}"' if expected else ""
        text = f"Running: {read:,} rows read, {time.monotonic() - start:.0f} s"
        line.update(screen.HTML(f"<progress {share}></progress> {text}"))
        is_over.wait(TICK_SECONDS)
    line.update(screen.HTML(""))


def showing(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: DataFrame, *arguments: Any, **keywords: Any) -> Any:
        session = vars(self).get("_session")
        if session is None or "ipykernel" not in sys.modules:
            return method(self, *arguments, **keywords)
        self.df  # noqa: B018  It raises in a forked child.
        is_over = threading.Event()
        painter = threading.Thread(target=show, args=(_native.Progress(session), is_over))
        painter.start()
        try:
            return method(self, *arguments, **keywords)
        finally:
            is_over.set()
            painter.join()

    return call


for name in WAITING:
    setattr(DataFrame, name, showing(getattr(DataFrame, name)))
