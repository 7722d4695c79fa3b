"""`python evaluate.py CONFIG [key=value ...]` is `torchface evaluate`."""

import sys

from torchface.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
