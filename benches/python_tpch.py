"""Times cached TPC-H in the wheel and in the Rust benchmark, which take turns. Prints CSV."""

import argparse
import statistics
import subprocess
import time
from pathlib import Path

import datafusion_cuda

# A scan that a join prunes takes longest to be cached.
WARM_UP_RUNS = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", help="the program that `cargo bench --bench sql` builds")
    parser.add_argument("tables", type=Path, help="a folder with a file or folder for each table")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    parser.add_argument("--runs", type=int, default=21)
    arguments = parser.parse_args()

    ctx = datafusion_cuda.SessionContext()
    for path in arguments.tables.iterdir():
        ctx.register_parquet(path.stem, path)
    command = [arguments.benchmark, "--on-demand", "--tpch-files", arguments.tables]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as rust:

        def take_turns(sql: str) -> tuple[float, float]:
            assert rust.stdin and rust.stdout
            print(sql, end="\0", file=rust.stdin, flush=True)
            rust_ms = float(rust.stdout.readline().split(",")[0])
            start = time.perf_counter()
            ctx.sql(sql).collect()
            return rust_ms, 1000 * (time.perf_counter() - start)

        take_turns("SET cuda.back_end = 'compiled'")
        print("case,path,median_ms")
        for file in arguments.queries:
            sql = file.read_text()
            warm_up = ["SET cuda.mode = 'always'", sql, "SET cuda.mode = 'auto'"]
            for statement in warm_up + [sql] * WARM_UP_RUNS:
                take_turns(statement)
            turns = [take_turns(sql) for _ in range(arguments.runs)]
            for name, times in zip(("rust", "python"), zip(*turns, strict=True), strict=True):
                print(f"{file.stem},{name},{statistics.median(times):.3f}")


if __name__ == "__main__":
    main()
