#!/usr/bin/env python3
"""Times queries as a person meets them: each once, in order, with default settings.

QUERIES is a folder of .sql files, or a file of `/*name*/ SQL;` lines. Each entry of TABLES is a
table, named by its stem. They are typed at the shell's prompt, or else given to `--program`.

Way     Process and kernel cache
stock   A new process, in mode `off`. It comes first: the others are held against it.
first   A new process, with the kernel cache as it is after `--doctor` on a new machine
again   The same process as the way before it, once more. It may be given many times.
script  A new process, with the kernels that the ways before it left on disk
always  A new process, in mode `always`
alone   A shell for each query, timed from start to exit. `alone_stock` is its control.

Prints `case,way,ms,rows,ran_on`, and a summary on standard error.
"""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import IO, NamedTuple

FORMATS = {".csv": "CSV", ".json": "JSON"}
MODES = {
    "stock": "off",
    "first": "auto",
    "again": "auto",
    "script": "auto",
    "always": "always",
    "alone": "auto",
    "alone_stock": "off",
}
# The shell prints whole milliseconds.
LEAST_MS = 0.5
KILLING_SECONDS = 10


class Timing(NamedTuple):
    ms: float
    rows: int
    place: str


# A text says why there is no timing.
Answer = Timing | str


def read_queries(source: Path) -> dict[str, str]:
    if source.is_file():
        return dict(re.findall(r"(?m)^/\*(\w+)\*/ (.*);$", source.read_text()))
    files = sorted(source.glob("*.sql"), key=lambda path: (len(path.name), path.name))
    return {path.stem: one_line(path.read_text()) for path in files}


def one_line(text: str) -> str:
    """A view that is made for one query becomes a common table expression."""
    text = " ".join(re.sub(r"(?m)(^|\s)--.*$", "", text).split()).strip("; ")
    view = re.match(r"(?i)create view (.*?\)) as (.*?); (.*?); drop view", text)
    return "with {} as ({}) {}".format(*view.groups()) if view else text


def declarations(tables: Path) -> dict[str, str]:
    return {
        path.stem: f"CREATE EXTERNAL TABLE {path.stem} "
        f"STORED AS {FORMATS.get(path.suffix, 'PARQUET')} LOCATION '{path}{'/' * path.is_dir()}'"
        for path in sorted(tables.iterdir())
    }


class Program:
    """A process that answers a statement, ended by a NUL, with a line `ms,rows,place`."""

    def __init__(self, command: list[str], setup: list[str], patience: float) -> None:
        self.command, self.setup, self.patience = command, setup, patience
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors(),
            text=True,
            errors="replace",
        )
        self.set_up(self.setup)

    def set_up(self, statements: list[str]) -> None:
        for statement in statements:
            if isinstance(answer := self.ask_once(statement), str):
                sys.exit(f"{statement}: {answer}")

    def errors(self) -> int | None:
        return None

    def exchange(self, sql: str, keys: IO[str], screen: IO[str]) -> Answer:
        print(sql, end="\0", file=keys, flush=True)
        line = screen.readline()
        found = re.fullmatch(r"([\d.]+),(\d+),(\w+)\n", line)
        if not line:
            return f"it ended with {self.process.wait()}"
        return Timing(float(found[1]), int(found[2]), found[3]) if found else line

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Cancels what outlasts the patience, as Ctrl-C does."""
        timers = [
            threading.Timer(self.patience, self.process.send_signal, [signal.SIGINT]),
            threading.Timer(self.patience + KILLING_SECONDS, self.process.kill),
        ]
        for timer in timers:
            timer.start()
        try:
            yield
        finally:
            for timer in timers:
                timer.cancel()

    def ask_once(self, sql: str) -> Answer:
        assert self.process.stdin and self.process.stdout
        with self.watched():
            return self.exchange(sql, self.process.stdin, self.process.stdout)

    def ask(self, sql: str) -> Answer:
        answer = self.ask_once(sql)
        if self.process.poll() is not None:
            self.start()
        return answer

    def close(self) -> None:
        self.process.communicate()


class Prompt(Program):
    """The shell's prompt. A marker follows each statement, so that an error has an end too."""

    def errors(self) -> int | None:
        return subprocess.STDOUT

    def exchange(self, sql: str, keys: IO[str], screen: IO[str]) -> Answer:
        print(f'{sql};\nSELECT 1 AS "@@";', file=keys, flush=True)
        text, is_marked = "", False
        for line in screen:
            if is_marked and line.startswith("Elapsed"):
                break
            is_marked |= line.strip("| \n") == "@@"
            text += "" if is_marked else line
        else:
            text += f"it ended with {self.process.wait()}"
        footer = r"(\d+) row\(s\) fetched.*\nElapsed ([\d.]+) seconds\. Ran on the (\w+)"
        if found := re.search(footer, text):
            return Timing(max(float(found[2]) * 1e3, LEAST_MS), int(found[1]), found[3])
        return text.strip()


@dataclass
class Peaks:
    """The most megabytes in use on the first card, and the most that a process had gained on the host."""

    device: int = 0
    host: int = 0

    def __str__(self) -> str:
        return f"{self.device},{self.host}"


@contextmanager
def peaks(program: Program) -> Iterator[Peaks]:
    """Looks every 50 ms."""
    query = "nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader,nounits --loop-ms=50"
    found, pages = Peaks(), Path(f"/proc/{program.process.pid}/statm")

    def resident() -> int:
        return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    def watch(lines: IO[str], before: int) -> None:
        for line in lines:
            found.device = max(found.device, int(line))
            found.host = max(found.host, resident() - before)

    with subprocess.Popen(query.split(), stdout=subprocess.PIPE, text=True) as smi:
        assert smi.stdout
        smi.stdout.readline()
        watcher = threading.Thread(target=watch, args=(smi.stdout, resident()))
        watcher.start()
        try:
            yield found
        finally:
            smi.terminate()
            watcher.join()


def alone(command: list[str], statements: list[str]) -> Answer:
    start = time.perf_counter()
    arguments = [*command, "-q", "-c", *statements]
    done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    return done.stderr if done.returncode else Timing((time.perf_counter() - start) * 1e3, -1, "?")


def summary(found: dict[str, Timing], stock: dict[str, Timing]) -> str:
    both = [case for case in stock if case in found]
    gains = {case: stock[case].ms / found[case].ms for case in both} or {"none": 1}
    failed = [case for case in stock if case not in found or found[case].rows != stock[case].rows]
    seconds, stock_seconds = (sum(way[case].ms for case in both) / 1e3 for way in (found, stock))
    least = sorted(gains.items(), key=lambda gain: gain[1])[:3]
    return (
        f"{geometric_mean(gains.values()):.2f}x over {len(both)}; "
        f"{seconds:.2f} s against {stock_seconds:.2f}; "
        f"{sum(found[case].place == 'GPU' for case in both)} used the GPU; "
        f"{sum(found[case].ms > 1.1 * stock[case].ms + 5 for case in both)} slower; "
        f"least {', '.join(f'{case} {gain:.2f}' for case, gain in least)}; "
        f"failed or another count of rows: {failed}"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("queries", type=Path)
    parser.add_argument("tables", type=Path)
    parser.add_argument("--shell", type=shlex.split, default="datafusion-cuda")
    parser.add_argument(
        "--program",
        type=shlex.split,
        help="'SQL_BENCHMARK --on-demand' for Rust, or 'python benches/python_on_demand.py'",
    )
    parser.add_argument("--ways", default="stock,first,again,again,script")
    parser.add_argument("--set", action="append", default=[], metavar="\"KEY = 'VALUE'\"")
    parser.add_argument("--patience", type=float, default=30, help="seconds for one query")
    parser.add_argument("--memory", action="store_true", help="report each pass's peaks too")
    parser.add_argument("--name", help="a prefix for the cases")
    parser.add_argument("--kernels", help="the kernel cache, if not a new one")
    options = parser.parse_args()
    if not set(options.ways.split(",")) <= set(MODES):
        parser.error(f"the ways are {', '.join(MODES)}")
    return options


def sit(options: argparse.Namespace, folder: str) -> None:
    queries, tables = read_queries(options.queries), declarations(options.tables.resolve())
    settings = [f"SET {setting}" for setting in options.set]
    os.environ["DATAFUSION_CUDA_CACHE"] = os.path.abspath(options.kernels or f"{folder}/kernels")
    start = time.perf_counter()
    subprocess.run([*options.shell, "--doctor"], stdout=sys.stderr, check=False)
    print(f"--doctor: {time.perf_counter() - start:.2f} s", file=sys.stderr)
    program: Program | None = None
    stock: dict[str, Timing] = {}
    passes = 0
    for way in options.ways.split(","):
        # The shell keeps its history where it runs.
        shell = [*options.shell, "--maxrows", "1", "-p", folder, "--cuda-mode", MODES[way]]
        if way != "again" and program:
            program.close()
            program = None
        passes = passes + 1 if way == "again" else 1
        is_control = way.endswith("stock") or not stock
        wanted = {case: sql for case, sql in queries.items() if is_control or case in stock}
        if way.startswith("alone"):
            answers = {
                case: alone(shell, [*settings, *(tables[t] for t in tables if t in sql), sql])
                for case, sql in wanted.items()
            }
        else:
            setup = [*settings, *tables.values()]
            if not program and options.program:
                setup.insert(0, f"SET cuda.mode = '{MODES[way]}'")
                program = Program(options.program, setup, options.patience)
            program = program or Prompt(shell, setup, options.patience)
            with peaks(program) if options.memory else nullcontext() as memory:
                answers = {case: program.ask(sql) for case, sql in wanted.items()}
            if memory:
                print(f"MB on the card, and gained on the host: {memory}", file=sys.stderr)
        label = f"again{passes}" if way == "again" else way
        for case, answer in answers.items():
            if isinstance(answer, str):
                print(f"  {case} in {label}: {answer[:200]!r}", file=sys.stderr)
                answer = Timing(float("nan"), -1, "failed")
            name = f"{options.name or options.queries.stem}_{case}"
            print(f"{name},{label},{answer.ms:.1f},{answer.rows},{answer.place}", flush=True)
        found = {case: answer for case, answer in answers.items() if isinstance(answer, Timing)}
        stock = found if is_control else stock
        print(f"{label}: {summary(found, stock)}", file=sys.stderr, flush=True)
    if program:
        program.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sit(parse_options(), scratch)
