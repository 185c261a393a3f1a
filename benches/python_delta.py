"""Times warm queries over Parquet files, and over Delta tables of copies of them. Prints CSV."""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from datafusion_cuda import SessionConfig, SessionContext
from deltalake import DeltaTable, convert_to_deltalake

WARM_UP_RUNS = 4


def milliseconds(ctx: SessionContext, sql: str) -> float:
    start = time.perf_counter()
    ctx.sql(sql).collect()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder with a file for each table")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()

    settings = {"cuda.back_end": "compiled"}
    contexts = {path: SessionContext(SessionConfig(settings)) for path in ("parquet", "delta")}
    print(f"On {contexts['delta'].cuda_device().name}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=arguments.tables.parent) as scratch:
        for file in arguments.tables.iterdir():
            folder = Path(scratch, file.stem)
            folder.mkdir()
            shutil.copy(file, folder)
            convert_to_deltalake(folder)
            contexts["parquet"].register_parquet(file.stem, file)
            contexts["delta"].register_table(file.stem, DeltaTable(folder))
        print("case,path,median_ms")
        for file in arguments.queries:
            sql, runs = file.read_text(), range(WARM_UP_RUNS + arguments.runs)
            turns = [[milliseconds(ctx, sql) for ctx in contexts.values()] for _ in runs]
            for path, times in zip(contexts, zip(*turns[WARM_UP_RUNS:], strict=True), strict=True):
                print(f"{file.stem},{path},{statistics.median(times):.3f}")


if __name__ == "__main__":
    main()
