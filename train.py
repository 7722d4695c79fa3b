"""`python train.py CONFIG [key=value ...]` is `torchface train`."""

import sys

from torchface.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
