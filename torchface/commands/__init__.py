"""The commands: their arguments, their printed output and their exit statuses."""

import json
from typing import Any

REJECTED, FAILED, INTERRUPTED = 1, 2, 130  # exit statuses


def print_json(value: Any) -> None:
    # JSON has neither NaN nor infinity, which is the threshold that accepts no score.
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))
