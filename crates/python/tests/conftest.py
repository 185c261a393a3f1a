import os
import subprocess
import sys
import textwrap

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datafusion_cuda import SessionConfig, SessionContext

ROWS = 20_000
PRELUDE = """
from datafusion_cuda import SessionConfig, SessionContext
def context(mode="strict", **settings):
    settings = {f"cuda.{key}": value for key, value in {"mode": mode, **settings}.items()}
    return SessionContext(SessionConfig(settings))
def sums(ctx):
    return ctx.sql("SELECT value % 2 AS k, sum(value) AS s FROM range(1000) GROUP BY k").sort("k").to_pydict()["s"]
"""


def pytest_report_header():
    return f"device: {SessionContext().cuda_device().name}"


def pytest_collection_modifyitems(config, items):
    other = "gpu" if SessionContext().cuda_device().name == "emulated GPU" else "emulator"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture
def ctx():
    """In mode `strict`, an aggregate that the device does not compute is an error."""
    ctx = SessionContext(SessionConfig({"cuda.mode": "strict"}))
    ctx.cuda_clear_cache()
    return ctx


@pytest.fixture(scope="session")
def trips():
    random = np.random.default_rng(1)
    zones = random.integers(0, 50, ROWS)
    return pa.table(
        {
            "zone": zones,
            "fare": pa.array(random.integers(0, 10_000, ROWS), mask=random.random(ROWS) < 0.1),
            "driver": [f"driver number {zone % 7}" for zone in zones],
        }
    )


@pytest.fixture(scope="session")
def folder(trips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    zones = pa.table({"zone": range(50), "borough": [f"b{zone % 5}" for zone in range(50)]})
    pq.write_table(trips, folder / "trips.parquet")
    pq.write_table(zones, folder / "zones.parquet")
    return folder


@pytest.fixture
def python(tmp_path):
    """Runs a program in a fresh interpreter, which must end with `status` and give only `stderr`."""

    def run(program, before="", status=0, stderr="", **variables):
        script = tmp_path / "program.py"
        script.write_text(textwrap.dedent(before) + PRELUDE + textwrap.dedent(program))
        variables = {key: str(value) for key, value in variables.items()}
        done = subprocess.run(
            [sys.executable, script],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=180,
            check=False,
        )
        assert done.returncode == status, done.stderr
        assert stderr in done.stderr if stderr else done.stderr == "", done.stderr
        return done.stdout.splitlines()

    return run


@pytest.fixture
def on_device():
    """Collects a DataFrame, and proves that kernels computed it."""

    def collect(df):
        table = df.to_arrow_table()
        metrics = df.execution_plan().collect_metrics()
        assert any(found.sum_by_name("kernel_launches") for _, found in metrics)
        return table

    return collect
