"""A sweep's grid: its dotted keys, its points, and the order in which they run."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from functools import reduce
from itertools import permutations, product
from operator import getitem
from typing import Any, NamedTuple

from torchface.config.applicability import find_inapplicable_keys, reset_keys
from torchface.config.base import (
    flatten_settings,
    is_module,
    is_subkey,
    iterate_leaves,
    serialize_config,
    serialize_value,
    update_settings,
    validate_settings,
)
from torchface.config.schema import Config
from torchface.errors import InputError

MAX_POINTS = 1000
NULLS = ("null", "Null", "NULL", "~")
# These apply to the entire run. `threshold_from` names the test that selects among the points.
FIXED_KEYS = ("sweep", "study", "output", "device", "show_faces", "save_scores", "threshold_from")
# These determine which faces are loaded, and how they are preprocessed.
LOADING_KEYS = ("data", "size", "frame", "equalize", "protocol", "pairs", "split", "seed", "model")
# The stages after the features, in their order. The later a stage, the more work its points share.
LATE_STAGES = ("subspace", "components", "classifier", "fusion")
# These change the trials and not the method, so none of their values is better than another.
PROTOCOL_KEYS = (
    "data.path", "data.layout", "data.root", "data.pattern", "data.signatures", "data.keep",
    "data.max_light_angle", "seed", "split", "pairs", "tests", "protocol", "degradations", "kinds",
    "resamples", "fmr", "group_by", "wavelets",
)  # fmt: skip

Grid = dict[str, list[Any]]


class Point(NamedTuple):
    number: int  # its index in the grid, whose last key varies fastest
    values: dict[str, Any]  # of the swept keys
    config: Config  # runs this point alone


def read_grid(sweep: Any) -> Grid:
    """Return the value of the key `sweep` with dotted keys. A key that is null is not swept."""
    if not isinstance(sweep, dict | None):
        raise InputError(
            f"sweep={format_value(sweep)}: sweep must map keys to lists of values, "
            "as in {classifier.C: [0.1, 10]}"
        )
    return {
        key: values if isinstance(values, list) else [values]
        for key, values in dict(flatten_settings(sweep or {})).items()
        if values is not None
    }


def _check_grid(grid: Grid) -> None:
    for key, values in grid.items():
        if is_subkey(key, FIXED_KEYS):
            raise InputError(f"sweep: {key} holds for the whole run, and cannot be swept")
        if not values:
            raise InputError(f"sweep: {key} has no values; expected at least one")
        if any(map(is_module, iterate_leaves(values))):
            raise InputError(f"sweep: {key} holds a module instance; list it under methods")
    for key, parent in permutations(grid, 2):
        if is_subkey(key, [parent]):
            raise InputError(f"sweep: {key} is part of {parent}; sweep one of them")
    if (count := math.prod(map(len, grid.values()))) > MAX_POINTS:
        raise InputError(f"sweep: the grid has {count:,} points, and the limit is {MAX_POINTS:,}")


def build_points(config_type: type[Config], settings: dict[str, Any], grid: Grid) -> list[Point]:
    """Validate `settings` at each point of `grid`. An empty grid has one point."""
    points = []
    for number, combination in enumerate(product(*grid.values())):
        values = dict(zip(grid, combination, strict=True))
        try:
            config = validate_settings(
                config_type, update_settings(settings, values | {"sweep": {}})
            )
        except InputError as error:
            raise InputError(f"at the sweep's point {format_point(values)}: {error}") from None
        points.append(Point(number, values, config))
    return points


def validate_sweep(config_type: type[Config], settings: dict[str, Any], grid: Grid) -> Config:
    """Validate every point, and return the first one's config with the typed grid as `sweep`.

    The swept keys keep the first point's values, since the other keys may be invalid without them.
    """
    _check_grid(grid)
    grid = {key: [None if value in NULLS else value for value in grid[key]] for key in grid}
    points = build_points(config_type, settings, grid)
    typed_grid: Grid = {key: [] for key in grid}
    for point_settings in (serialize_config(point.config) for point in points):
        for key, values in typed_grid.items():
            if (value := reduce(getitem, key.split("."), point_settings)) not in values:
                values.append(value)
    return points[0].config.model_copy(update={"sweep": typed_grid})


def find_inapplicable_sweep_keys(grid: Grid, points: list[Point]) -> dict[str, str]:
    """Return the keys that have no effect at any of the `points`. Sweeping one is an error."""
    reasons: dict[str, str] = {}
    effective_keys: set[str] = set()
    for point in points:
        point_reasons = find_inapplicable_keys(point.config, "evaluate")
        effective_keys |= dict(flatten_settings(point.config.model_dump())).keys() - point_reasons
        reasons |= point_reasons
    for swept_key, key in product(grid, reasons):
        if is_subkey(key, [swept_key]) and not any(
            is_subkey(effective_key, [swept_key]) for effective_key in effective_keys
        ):
            raise InputError(f"sweep: {swept_key} has no effect {reasons[key]}")
    return {key: reason for key, reason in reasons.items() if key not in effective_keys}


def expand_sweep(config: Config) -> list[Point]:
    """Return the points of the config's grid, each without the keys that have no effect there."""
    return [
        Point(number, values, reset_keys(at_point, find_inapplicable_keys(at_point, "evaluate")))
        for number, values, at_point in build_points(
            type(config), config.model_dump(), config.sweep
        )
    ]


def sort_points(points: Iterable[Point], grid: Grid) -> list[Point]:
    """Order the points so that consecutive ones share the most work.

    The keys of loading vary slowest, and those of the last stage fastest.
    """

    def get_stage_index(key: str) -> int:
        section = key.partition(".")[0]
        if section in LATE_STAGES:
            return 2 + LATE_STAGES.index(section)
        return 0 if section in LOADING_KEYS else 1

    keys = sorted(grid, key=get_stage_index)
    return sorted(points, key=lambda point: [grid[key].index(point.values[key]) for key in keys])


def serialize_settings(config: Config, keys: Collection[str] | None = None) -> str:
    """Return text that is equal for two configs that agree in these top-level keys, or in all."""
    include = None if keys is None else set(keys)
    values = config.model_dump(include=include, exclude={"output", "device", "show_faces"})
    return json.dumps(values, default=serialize_value)


def format_cell(value: Any) -> bool | int | float | str:
    """Format a setting as a table cell. A number stays a number, also in a list of one."""
    if isinstance(value, list) and len(value) == 1:
        return format_cell(value[0])
    return value if isinstance(value, bool | int | float | str) else format_value(value)


def format_value(value: Any) -> str:
    """Format a setting in the syntax of an override."""
    if isinstance(value, dict):
        pairs = (
            f"{key}: {format_value(item)}" for key, item in value.items() if item not in (None, {})
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        items = ", ".join(map(format_value, value))
        return items if len(value) == 1 else f"[{items}]"
    return value if isinstance(value, str) else json.dumps(value).removesuffix(".0")


def format_point(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={format_value(value)}" for key, value in values.items())
