"""When the card starts."""

import pytest

PROGRAM = """
    import numpy, pathlib, shutil, sys, time
    import pyarrow as pa
    folder = pathlib.Path(__file__).parent
    for name, size in ("large", 64 << 20), ("small", 0):
        with open(folder / f"{{name}}.csv", "wb") as file:
            file.truncate(size)
    def register(ctx, name):
        ctx.register_csv("t", folder / f"{{name}}.csv", schema=pa.schema([("a", pa.int64())]))
    {work}
    # A start makes the kernel cache's folder.
    deadline = time.monotonic() + {patience}
    while not (folder / "cache").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    print((folder / "cache").exists())
    # Without it, nothing goes on compiling.
    shutil.rmtree(folder / "cache", ignore_errors=True)
"""


@pytest.mark.parametrize(
    ("work", "starts"),
    [
        ("register(context('auto'), 'large')", True),
        ("context('auto').from_pydict({'a': numpy.arange(5_000_000)})", True),
        ("sys.ps1 = '>>> '; context('auto')", True),
        ("context('auto').start_cuda()", True),
        ("register(ctx := context('auto'), 'small'); ctx.sql('SELECT 1').collect()", False),
        ("sys.ps1 = '>>> '; register(context('off'), 'large')", False),
    ],
)
def test_it_starts_where_work_is_expected(python, tmp_path, work, starts):
    program = PROGRAM.format(work=work, patience=120 if starts else 1)
    assert python(program, DATAFUSION_CUDA_CACHE=tmp_path / "cache") == [str(starts)]


def test_a_child_that_is_forked_during_the_start_ends(python):
    assert python("""
        import os, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        ctx = context()
        ctx.start_cuda()
        if (child := os.fork()) == 0:
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), sums(ctx))
    """) == ["3 [249500, 250000]"]


def test_exit_during_the_start(python):
    before = "import atexit\natexit.register(print, 'the handler ran')\n"
    assert python("context().start_cuda()", before=before) == ["the handler ran"]
