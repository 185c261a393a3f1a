#!/usr/bin/env python3
"""Times one interpreted query while others' kernels compile in the background, and once they have.

It takes the QUERIES and TABLES of sitting.py, and prints CSV.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from sitting import Prompt, Timing, declarations, read_queries

RUNS = 15


def main(folder: Path) -> None:
    queries, tables = read_queries(Path(sys.argv[1])), declarations(Path(sys.argv[2]).resolve())
    os.environ["DATAFUSION_CUDA_CACHE"] = str(folder)
    setup = ["SELECT * FROM cuda_explain('SELECT 1')", *tables.values()]
    prompt = Prompt(["datafusion-cuda", "--maxrows", "1"], setup, 60)

    def kernels() -> int:
        return len(list(folder.rglob("*")))

    def timed(way: str) -> None:
        for limit in ("50%", "0"):
            prompt.set_up(
                ["SET cuda.back_end = 'interpreted'", f"SET cuda.cache_limit = '{limit}'"]
            )
            before, answers = kernels(), [prompt.ask(queries["q9"]) for _ in range(RUNS)]
            ms = median(answer.ms for answer in answers if isinstance(answer, Timing))
            print(f"q9_{'uncached' if limit == '0' else 'cached'},{way},{ms},{kernels() - before}")

    print("case,way,ms,compiled")
    prompt.set_up(4 * list(queries.values()))
    timed("compiling")
    earlier = 0
    while earlier < (earlier := kernels()):
        time.sleep(3)
    timed("quiet")
    prompt.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
