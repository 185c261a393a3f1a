#!/usr/bin/env python3
"""Times the queries of scripts that set a small `cuda.memory_limit`, each once, in the shell.

A script has a statement on each line. A query may start with its name, as `/*name*/`.
Mode `off` has no limit. Prints CSV, with the peak of device memory and the growth of host memory.
"""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

from sitting import Prompt, peaks


def time_script(script: Path, shell: list[str], modes: list[str], patience: float) -> None:
    prompt, number = Prompt(shell, ["SELECT * FROM cuda_explain('SELECT 1')"], patience), 0
    for line in script.read_text().splitlines():
        name, sql = re.findall(r"^(?:/\*(\w+)\*/ )?(.*);$", line)[0]
        if not sql.startswith("SELECT"):
            prompt.set_up(["SET cuda.mode = 'off'", sql])
            continue
        number += 1
        for mode in modes:
            prompt.set_up([f"SET cuda.mode = '{mode}'", "SELECT * FROM cuda_clear_cache()"])
            with peaks(prompt) as memory:
                answer = prompt.ask_once(sql)
            case = f"{script.stem}_{name or number},{'stock' if mode == 'off' else mode}"
            if isinstance(answer, str):
                print(f"{case}: {answer[:200]!r}", file=sys.stderr)
            else:
                print(f"{case},{answer.ms:.1f},{answer.rows},{answer.place},{memory}", flush=True)
    prompt.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", type=Path, nargs="+")
    parser.add_argument("--shell", type=shlex.split, default="datafusion-cuda")
    parser.add_argument("--modes", default="off,always,auto")
    parser.add_argument("--patience", type=float, default=60, help="seconds for one statement")
    options = parser.parse_args()
    print("case,path,median_ms,rows,ran_on,device_mb,host_mb")
    with tempfile.TemporaryDirectory() as folder:
        for script in options.scripts:
            shell = [*options.shell, "--maxrows", "1", "-p", folder]
            time_script(script, shell, options.modes.split(","), options.patience)


if __name__ == "__main__":
    main()
