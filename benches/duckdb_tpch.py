"""Times TPC-H on DuckDB, from Parquet and from its own tables. Prints rows for the SQL benchmark's CSV."""

import argparse
import statistics
import time
from pathlib import Path

import duckdb


def connect(folder: Path, kind: str) -> duckdb.DuckDBPyConnection:
    """A database in memory, with a view or a table for each file or folder in `folder`."""
    database = duckdb.connect()
    for path in folder.iterdir():
        rows = database.read_parquet(str(path / "*.parquet" if path.is_dir() else path))
        (rows.create_view if kind == "parquet" else rows.create)(path.stem)
    return database


def median_ms(database: duckdb.DuckDBPyConnection, sql: str, runs: int) -> float:
    """The first run is not timed."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        database.sql(sql).to_arrow_table()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, help="a folder with a file or folder for each table")
    parser.add_argument("queries", type=Path, nargs="+", help="files of one query each")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    for kind in ("parquet", "tables"):
        with connect(arguments.tables, kind) as database:
            for file in arguments.queries:
                ms = median_ms(database, file.read_text(), arguments.runs)
                print(f"{file.stem},duckdb_{kind},{ms:.3f}")


if __name__ == "__main__":
    main()
