"""Times statements in the Python package, as `--on-demand` does in the Rust benchmark."""

import sys
import time
from collections.abc import Iterator

import datafusion_cuda


def statements() -> Iterator[str]:
    """Each ends in a NUL."""
    text = ""
    while character := sys.stdin.read(1):
        if character == "\0":
            yield text
        text = "" if character == "\0" else text + character


def main() -> None:
    ctx = datafusion_cuda.SessionContext()
    for sql in statements():
        start = time.perf_counter()
        try:
            df = ctx.sql(sql)
            rows = sum(batch.num_rows for batch in df.collect())
        except Exception as error:  # noqa: BLE001  DataFusion raises no narrower one.
            print(repr(error), flush=True)
            continue
        ms = 1000 * (time.perf_counter() - start)
        metrics = df.execution_plan().collect_metrics()
        on_device = any(found.sum_by_name("kernel_launches") for _, found in metrics)
        print(f"{ms:.3f},{rows},{'GPU' if on_device else 'CPU'}", flush=True)


if __name__ == "__main__":
    main()
