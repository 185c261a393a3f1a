"""The command `datafusion-cuda`."""

import signal
import sys

from . import _native


def main(arguments: list[str] | None = None) -> int:
    # Python's own handler would only note Ctrl-C, for when the shell has ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.shell(["datafusion-cuda", *(sys.argv[1:] if arguments is None else arguments)])
