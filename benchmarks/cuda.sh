#!/usr/bin/env bash
# The whole test suite and every benchmark on a GPU. Arguments go to run.py.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 bootstrap.py -m pytest --device cuda -m ''
python3 bootstrap.py benchmarks/run.py --device cuda "$@"
