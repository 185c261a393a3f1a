"""Machines that lack something, the doctor, the shell and the example."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import datafusion_cuda
import pytest

SHELL = Path(sys.executable).with_name("datafusion-cuda")
NO_CARD = {"CUDA_VISIBLE_DEVICES": "", "CUDA_EMULATOR_DEVICES": "0"}
WARNINGS = """
    import numpy, warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        context("off")
        print(len(caught))
        for _ in range(2):
            ctx = context("auto")
            ctx.from_pydict({"k": numpy.arange(5_000_000)}, "t")
            ctx.cuda_explain("SELECT k, count(*) FROM t GROUP BY k")
            print(sums(ctx))
    [warning] = caught
    print(warning.category.__name__, warning.filename == __file__, warning.message)
"""


def run(*command, **variables):
    options = {"capture_output": True, "text": True, "timeout": 180}
    return subprocess.run(command, env=os.environ | variables, check=False, **options)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [(NO_CARD, "sees no GPU"), ({"DATAFUSION_CUDA_NVRTC": "/missing"}, "did not load as NVRTC")],
)
def test_without_a_gpu_it_warns_once_and_runs(python, machine, cause):
    *lines, warning = python(WARNINGS, **machine)
    assert lines == ["0", "[249500, 250000]", "[249500, 250000]"]
    assert warning.startswith("NoGpuWarning True queries run on the CPU") and cause in warning
    python("sums(context('always'))", status=1, stderr=cause, **machine)


@pytest.mark.emulator
def test_an_old_card_warns_once_too(python):
    warning = python(WARNINGS, CUDA_EMULATOR_CAPABILITY="6.1")[-1]
    assert warning.startswith("NoGpuWarning") and "compute capability 6.1" in warning


@pytest.mark.emulator
def test_nvrtc_comes_from_pips_package(python, tmp_path):
    """The emulator stands in for it, in a folder that only Python's path names, before any real one."""
    emulator = Path(os.environ["LD_LIBRARY_PATH"].split(":")[0]) / "libcuda.so"
    site, library = tmp_path / "site", "nvidia/cu13/lib/libnvrtc.so.13"
    for link in (site / library, tmp_path / "driver/libcuda.so"):
        link.parent.mkdir(parents=True)
        link.symlink_to(emulator)
    metadata = site / "nvidia_cuda_nvrtc-13.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: nvidia-cuda-nvrtc\nVersion: 13.0\n")
    (metadata / "RECORD").write_text(f"{library},,\n")
    machine = {"LD_LIBRARY_PATH": tmp_path / "driver", "PYTHONPATH": site}
    assert python("print(sums(context()))", **machine) == ["[249500, 250000]"]


@pytest.mark.parametrize(("machine", "status"), [({}, 0), (NO_CARD, 1)])
def test_the_module_is_the_doctor(machine, status):
    module = run(sys.executable, "-m", "datafusion_cuda", **machine)
    doctor = run(SHELL, "--doctor", **machine)
    assert (module.returncode, doctor.returncode) == (status, status)
    assert module.stdout.split(" rightly, in")[0] == doctor.stdout.split(" rightly, in")[0]
    assert ("FAILED  GPU" if status else "ok      Trial on GPU 0") in module.stdout


def test_the_shell(folder):
    sql = f"SELECT count(DISTINCT zone) AS zones FROM '{folder}/trips.parquet'"
    done = run(SHELL, "--cuda-mode", "strict", "-q", "--format", "csv", "-c", sql)
    assert (done.returncode, done.stdout, done.stderr) == (0, "zones\n50\n", "")
    assert run(SHELL, "-c", "SELEC").returncode == 1


def test_ctrl_c_ends_the_shells_script():
    command = [SHELL, "-c", "SELECT sum(value) FROM range(1000000000000000)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as shell:
        try:
            assert shell.stdout.readline().startswith("datafusion-cuda")
            shell.send_signal(signal.SIGINT)
            assert shell.wait(60) == -signal.SIGINT
        finally:
            shell.kill()


def test_the_example(folder, tmp_path):
    query = tmp_path / "q1.sql"
    query.write_text("SELECT borough, sum(fare) FROM trips JOIN zones USING (zone) GROUP BY 1")
    done = run(sys.executable, Path(__file__).parents[1] / "examples/tpch.py", folder, query)
    assert done.returncode == 0, done.stderr
    header, row = (line.split(",") for line in done.stdout.splitlines())
    row = dict(zip(header, row, strict=True))
    assert (row["query"], row["rows"]) == ("q1", "5") and float(row["cuda_ms"]) > 0


@pytest.mark.emulator
def test_the_kernels_of_a_wheel_are_not_compiled_again(python, tmp_path):
    package = tmp_path / "site/datafusion_cuda"
    shutil.copytree(Path(datafusion_cuda.__file__).parent, package, symlinks=True)
    shipped = package / "kernels"
    shipped.mkdir(mode=0o755)
    python(f"from datafusion_cuda import _native; _native.compile_kernels({str(shipped)!r}, [75])")

    def compiled(cache, **variables):
        program = "ctx = context(); ctx.cuda_explain('SELECT 1'); print(sums(ctx))"
        assert python(program, DATAFUSION_CUDA_CACHE=cache, **variables) == ["[249500, 250000]"]
        names = {path.name for path in cache.rglob("*") if path.stat().st_size > 1000}
        return names & {path.name for path in shipped.iterdir()}

    assert len(compiled(tmp_path / "a")) > 20
    assert not compiled(tmp_path / "b", PYTHONPATH=package.parent)
