"""Times queries over a folder of Parquet files, on stock DataFusion and on the GPU. Prints CSV.

For TPC-H at scale factor 10:

    tpcgen-cli tpch parquet -s 10 -o sf10
    cargo bench --bench sql -- --write-tpch-queries queries
    python tpch.py sf10 queries/*.sql
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import datafusion
import datafusion_cuda

# The first runs compile kernels and fill the cache. A scan that a join prunes takes longest to be cached.
WARM_UP_RUNS = 25


def median_ms(ctx: datafusion.SessionContext, sql: str, runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        ctx.sql(sql).collect()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("tables", type=Path, help="a folder with a file or folder for each table")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    arguments = parser.parse_args()

    stock, cuda = datafusion.SessionContext(), datafusion_cuda.SessionContext()
    for path in arguments.tables.iterdir():
        stock.register_parquet(path.stem, path)
        cuda.register_parquet(path.stem, path)

    print(cuda.cuda_device().name, file=sys.stderr)
    print("query,rows,stock_ms,cuda_ms")
    for file in arguments.queries:
        sql = file.read_text()
        # The default, `auto`, would run on the CPU until the kernels are ready.
        cuda.sql("SET cuda.mode = 'always'")
        rows = cuda.sql(sql).to_arrow_table().num_rows
        cuda.sql("SET cuda.mode = 'auto'")
        median_ms(cuda, sql, WARM_UP_RUNS)
        print(f"{file.stem},{rows},{median_ms(stock, sql, 3):.2f},{median_ms(cuda, sql, 9):.2f}")


if __name__ == "__main__":
    main()
