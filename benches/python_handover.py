"""Times what it adds to a query to hand its 100 million rows of four columns to PyTorch."""

import time
from collections.abc import Callable
from statistics import median

import torch
from datafusion_cuda import SessionContext, to_device

NAMES = ("a", "b", "c", "d")


def ms(work: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        result = work()
        times.append(1000 * (time.perf_counter() - start))
        del result
    return median(times[6:])


ctx = SessionContext()
ctx.from_device({name: torch.rand(100_000_000, dtype=torch.float64).cuda() for name in NAMES}, "t")
rows = ctx.sql("SELECT a + 1 AS a, b * 2 AS b, c - a AS c, d * d AS d FROM t")
greatest = ctx.sql("SELECT max(a + 1), max(b * 2), max(c - a), max(d * d) FROM t")


def tensors() -> list[torch.Tensor]:
    table = to_device(rows)
    return [torch.from_dlpack(table[name]) for name in NAMES]


print(f"case,way,ms\nhandover,query,{ms(greatest.collect):.2f}\nhandover,tensors,{ms(tensors):.2f}")
