"""`torchface.evaluate`: run an experiment from Python, and leave the caller's state as it is."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchface.backend.devices import choose_device, isolate_device_state
from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.config import Config, Data, load_config
from torchface.config.base import is_subkey, iterate_leaves
from torchface.data import Faces
from torchface.data.sample import SOURCE_NAME as SAMPLE_SOURCE
from torchface.errors import InputError
from torchface.experiment.runner import run_experiment
from torchface.studies.sweeps import ExperimentResult


def evaluate(config: str | Path | Mapping[str, Any] | Config, **overrides: Any) -> ExperimentResult:
    """Run what `torchface evaluate` runs, in this process. Files are written only to `output`.

    Args:
        config: A YAML file, the name of a shipped config, a dict of its keys, or a config object.
        **overrides: Config keys. A dict sets the keys that it names, and keeps the others of its
            section. `data` may be the result of `load_faces`, and `features` or its `module` may
            be an `nn.Module`.

    Returns:
        The DataFrames `results`, `summary` and `comparisons`, and all others in `tables`.

    Example:
        >>> result = evaluate({"methods": ["pca"]}, size=16, components=[5, 10])
        >>> result.results["components"].tolist()
        [5, 10]
    """
    source = config.model_dump() if isinstance(config, Config) else config
    if not isinstance(source, str | Path | Mapping):
        raise InputError(f"config={config!r}: expected a path, a name, a dict or a config object")
    if isinstance(source, Mapping) and isinstance(source.get("data"), Faces):
        source, overrides = {**source, "data": {}}, {"data": source["data"], **overrides}
    faces = overrides.pop("data") if isinstance(overrides.get("data"), Faces) else None
    values: dict[str, Any] = {}
    for key, value in overrides.items():
        if isinstance(value, dict):
            values |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            values[key] = value
    settings = (
        load_config(source, values, "evaluate")
        if faces is None
        else _load_config_for_faces(source, values, faces)
    )

    with ExitStack() as stack:
        for value in iterate_leaves(settings.model_dump()):
            # The study moves a module to its device. Callbacks run in reverse, so parents go first.
            for module in reversed([*value.modules()]) if isinstance(value, nn.Module) else ():
                if tensors := [*module.parameters(False), *module.buffers(False)]:
                    stack.callback(module.to, tensors[0].device)
        experiment = run_experiment(settings, faces=faces, open_device=_use_device)
    assert experiment is not None  # only other ranks get None
    experiment.raise_write_errors()
    return experiment


def _load_config_for_faces(
    source: str | Path | Mapping[str, Any], overrides: dict[str, Any], faces: Faces
) -> Config:
    """Load a config whose `data`, `size` and `frame` describe `faces`."""
    # A null path would show the faces in the report, and credit them as the sample set.
    path = None if faces.source == SAMPLE_SOURCE else Path(faces.source)
    config = load_config(source, overrides | {"data.path": path}, "evaluate")
    for key in (*overrides, *config.sweep):
        if is_subkey(key, ["data"]) or (key in config.sweep and key in ("size", "frame")):
            raise InputError(f"{key} has no effect on loaded faces: pass it to load_faces")
    update: dict[str, Any] = {"data": Data(path=path, layout=config.data.layout)}
    for key in type(config).model_fields.keys() & {"size", "frame"}:
        update[key], value = getattr(faces.preparation, key), getattr(config, key)
        is_set = key in overrides or value != type(config).model_fields[key].default
        if is_set and value != update[key]:
            raise InputError(f"{key}={value}, but the faces were loaded with {key}={update[key]}")
    return config.model_copy(update=update)


@contextmanager
def _use_device(name: str) -> Iterator[tuple[DistributedContext, torch.device]]:
    """Join no process group, since the caller may have its own. Restore its GPU and generators."""
    with isolate_device_state(device := choose_device(name)):
        yield SINGLE_PROCESS, device
