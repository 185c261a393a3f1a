"""Other users of CUDA in the process."""

import pytest

DRIVER = """
import ctypes
driver = ctypes.CDLL("libcuda.so" if EMULATED else "libcuda.so.1")
def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name
def current():
    found = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(found))
    return found.value
def select(card):
    found = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(found), card)
    call("cuCtxSetCurrent", found)
def free_bytes():
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value
"""
CACHE = """
import numpy as np
def fill_cache(ctx, rows):
    ctx.from_pydict({"v": np.random.default_rng(1).integers(0, 1 << 62, rows)}, "t")
    df = ctx.sql("SELECT max(v % 1000) AS m FROM t")
    assert df.to_pydict() == {"m": [999]}
    assert sum(column.bytes for column in ctx.cuda_cache()) >= 8 * rows
    return df
"""


def test_clearing_the_cache_gives_the_driver_its_memory(python, ctx):
    is_emulated = ctx.cuda_device().name == "emulated GPU"
    rows = 1 << (18 if is_emulated else 26)
    program = f"""
        select(0)
        ctx = context()
        df = fill_cache(ctx, {rows})
        before = free_bytes()
        ctx.cuda_clear_cache()
        print(free_bytes() - before >= {8 * rows})
    """
    assert python(program, before=f"EMULATED = {is_emulated}" + DRIVER + CACHE) == ["True"]


@pytest.mark.emulator
@pytest.mark.parametrize(("theirs", "ours"), [(0, 1), (1, 0), (None, 1)])
def test_the_callers_card_stays_current(python, folder, theirs, ours):
    program = f"""
        if {theirs is not None}:
            select({theirs})
        before = current()
        ctx = context(device="{ours}")
        ctx.register_parquet("t", {str(folder / "trips.parquet")!r})
        ctx.cuda_pin("t", "zone")
        for mode in ("strict", "auto"):
            ctx.sql(f"SET cuda.mode = '{{mode}}'")
            print(ctx.sql("SELECT zone, max(driver) FROM t JOIN range(9) ON zone = value GROUP BY 1").count())
        ctx.cuda_device(), ctx.cuda_unpin("t"), ctx.cuda_clear_cache()
        print(current() == before)
    """
    lines = python(program, before="EMULATED = True" + DRIVER, CUDA_EMULATOR_DEVICES=2)
    assert lines == ["9", "9", "True"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "first", ["import torch; torch.ones(1).cuda()", ""], ids=["before", "after"]
)
def test_pytorch_shares_the_card(python, first):
    program = """
        ctx = context()
        print(sums(ctx))
        import torch
        tensor = torch.arange(1000, device="cuda")
        df = fill_cache(ctx, 1 << 28)
        # Another 3 GiB would then not fit beside the cache's 2.
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - (2 << 30), dtype=torch.uint8, device="cuda")
        ctx.cuda_clear_cache()
        more = torch.ones(3 << 30, dtype=torch.uint8, device="cuda")
        del ballast, more
        torch.cuda.empty_cache()
        print(tensor.sum().item(), sums(ctx))
    """
    sums = "[249500, 250000]"
    assert python(program, before=first + CACHE) == [sums, f"499500 {sums}"]
