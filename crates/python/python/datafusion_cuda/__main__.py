"""Says what this machine has of all that the GPU needs, as `datafusion-cuda --doctor` does."""

import sys

from ._shell import main

if __name__ == "__main__":
    sys.exit(main(["--doctor", *sys.argv[1:]]))
