"""Read a config from YAML and `key=value` overrides, and write the config that a run used."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from torchface.config import applicability, sweeps
from torchface.config.applicability import Command
from torchface.config.base import (
    flatten_settings,
    is_subkey,
    serialize_config,
    update_settings,
    validate_settings,
)
from torchface.config.methods import Variant, compose_method, get_variant_settings
from torchface.config.schema import (
    Config,
    FrequencyTuningConfig,
    ImageSizeConfig,
    VerificationConfig,
    get_default_components,
    get_default_methods,
    get_variants,
    resolve_methods,
)
from torchface.errors import DataWarning, InputError

type Overrides = Sequence[str] | Mapping[str, Any]  # `key=value` texts, or values by dotted key

MAX_CONFIG_BYTES = 2**20
CONFIG_TYPES: dict[str, type[Config]] = {
    "verification": VerificationConfig,
    "wavelets": VerificationConfig,
    "image_size": ImageSizeConfig,
    "frequency_tuning": FrequencyTuningConfig,
}
# A file with all of these keys was written by `dump_config`, of this or an earlier release.
SAVED_CONFIG_KEYS = {"output", "resamples", "show_faces", "data.signatures"}
# The top-level keys for which null selects each method's default.
METHOD_DEFAULT_KEYS = (
    "bank.scales", "bank.orientations", "bank.sigma", "bank.max_frequency", "bank.stride",
    "subspace", "classifier.scorer", "classifier.whiten", "fusion",
)  # fmt: skip


def find_shipped_configs() -> dict[str, Path]:
    """Return the path of each shipped config by its name."""
    package = Path(__file__).parents[1]  # a wheel has them inside it, and a checkout beside it
    directory = (
        package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    )
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _read_config_file(source: str | Path) -> tuple[Path, dict[str, Any]]:
    shipped = find_shipped_configs()
    path = (
        Path(source) if Path(source).is_file() else shipped.get(str(source).removesuffix(".yaml"))
    )
    if path is None:
        raise InputError(f"no config file {source}; those shipped are {', '.join(shipped)}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes, too large for a config")
    if not isinstance(values := _parse_yaml(path.read_bytes(), str(path)), dict):
        raise InputError(f"{path} must hold 'key: value' lines")
    return path, values


def load_config(
    source: str | Path | Mapping[str, Any],
    overrides: Overrides = (),
    command: Command | None = None,
) -> Config:
    """Read a YAML file, a shipped config by its name, or nested values, and apply `overrides`.

    With a `command`, a key that the user set and that has no effect in that command is an error.
    """
    if isinstance(source, Mapping):
        path, values = None, update_settings({}, source)
    else:
        path, values = _read_config_file(source)
    values["sweep"] = sweeps.read_grid(values.get("sweep"))  # so that an override replaces its key
    if is_saved := path and dict(flatten_settings(values)).keys() >= SAVED_CONFIG_KEYS:
        values = remove_defaults(values)
    values = apply_overrides(values, overrides)
    if not (grid := sweeps.read_grid(values.pop("sweep"))):
        config = validate_settings(_get_config_type(values), values)
    elif command == "train":
        raise InputError("sweep: train fits one model; sweep with evaluate, or add sweep=null")
    else:
        config = sweeps.validate_sweep(_get_config_type(values), values, grid)
    if command is None:
        return config

    points = sweeps.build_points(type(config), config.model_dump(), config.sweep)
    if grid:
        reasons = sweeps.find_inapplicable_sweep_keys(grid, points)
    else:
        reasons = applicability.find_inapplicable_keys(config, command)
    _check_overrides(config, overrides, reasons)
    try:
        for point in points:
            applicability.check_variant_keys(point.config, command)
        if not path or path.resolve() not in map(Path.resolve, find_shipped_configs().values()):
            applicability.reject_inapplicable_keys(
                applicability.find_changed_values(config), reasons
            )
    except InputError as error:
        if not (path and is_saved):
            raise
        # An earlier release accepted more keys, and the config that it saved must still run.
        warnings.warn(f"{path.name}: {error}", DataWarning, stacklevel=2)
    config = applicability.reset_keys(config, reasons)
    return _fill_run_defaults(config, training=True) if command == "train" else config


def _get_config_type(values: dict[str, Any]) -> type[Config]:
    if (study := str(values.get("study") or "verification")) not in CONFIG_TYPES:
        raise InputError(f"study must be one of {', '.join(CONFIG_TYPES)}, not {study!r}")
    return CONFIG_TYPES[study]


def _check_overrides(config: Config, overrides: Overrides, reasons: dict[str, str]) -> None:
    """Raise an `InputError` if an override sets a key that is swept or inapplicable."""
    keys = dict(flatten_settings(apply_overrides({}, overrides)))
    for key, swept_key in product(keys, config.sweep):
        if is_subkey(key, [swept_key]):
            raise InputError(
                f"{key} has no effect, since it is swept; to fix it, add sweep.{swept_key}=null"
            )
    values = {key: value for key, value in flatten_settings(config.model_dump()) if key in keys}
    applicability.reject_inapplicable_keys(values, reasons)


def apply_overrides(values: dict[str, Any], overrides: Overrides) -> dict[str, Any]:
    """Return a copy of the nested `values`, with each override applied in turn."""
    if isinstance(overrides, Mapping):
        return update_settings(values, overrides)
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator or not key:
            raise InputError(f"expected key=value, got {override!r}")
        if not text.strip():  # as from a shell variable that is not set
            raise InputError(f"{key} has no value; for none, write {key}=null")
        if text.startswith(("[", "{")):
            value = _parse_yaml(text, override)
        else:  # not parsed, so that a path may contain '#' or ': ', or be '~'
            value = None if text in sweeps.NULLS and text != "~" else text
        values = update_settings(values, {key.strip(): value})
    return values


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse YAML, with every scalar other than null as a string."""
    try:
        return _convert_nulls(YAML(typ="base", pure=True).load(text))
    except (YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        problem = getattr(error, "problem", None) or " ".join(str(error).split())
        raise InputError(f"{location}: not valid YAML in UTF-8: {problem}") from None


def _convert_nulls(value: Any) -> Any:
    if isinstance(value, list):  # a name in a list stays as typed, even "null"
        return [_convert_nulls(item) for item in value]
    if not isinstance(value, dict):
        return value
    # A blank `path` is a mistake, and must not select the sample set.
    return {
        key: None
        if item in sweeps.NULLS or (item == "" and key != "path")
        else _convert_nulls(item)
        for key, item in value.items()
    }


def _fill_run_defaults[T: Config](config: T, training: bool = False) -> T:
    """Return `config` with the defaults of `methods` and `components` in place of None."""
    if not isinstance(config, VerificationConfig) or config.model:
        return config
    defaults: dict[str, Any] = {}
    if not any(is_subkey(key, ["features"]) for key in config.sweep):
        defaults["methods"] = config.methods or get_default_methods(config, training)
    if config.sweep or any(
        method.subspace != "none" for method in resolve_methods(config, training)
    ):
        defaults["components"] = config.components or get_default_components(config, training)
    return config.model_copy(update=defaults)


def _find_method_defaults(config: Config) -> Iterator[tuple[Variant, dict[str, Any]]]:
    """Yield each method with its defaults for the keys that apply to it and are null in `config`.

    Nothing is yielded if a model or a sweep determines the methods or their features.
    """
    if (
        not isinstance(config, VerificationConfig)
        or config.model
        or any(is_subkey(key, ["methods", "features"]) for key in config.sweep)
    ):
        return
    shared = dict(flatten_settings(config.model_dump()))
    for variant, method in zip(get_variants(config), resolve_methods(config), strict=True):
        preset = compose_method(variant.name, variant.base)
        bank = method.model_copy(update={"bank": preset.bank}).resolve_bank()
        defaults = dict(flatten_settings(preset.model_dump() | {"bank": bank.model_dump()}))
        defaults["classifier.whiten"] = method.feature_type.whiten
        if config.scores_pairs and preset.scorer == "svm":  # an SVM needs an enrolled subject
            defaults["classifier.scorer"] = "cosine"
        excluded = [
            *config.sweep,
            *applicability.find_inapplicable_method_keys(method, config),
            *(f"bank.{key}" for key in method.feature_type.fixed_keys),
        ]
        yield (
            variant,
            {
                key: defaults[key]
                for key in METHOD_DEFAULT_KEYS
                if shared[key] is None and not is_subkey(key, excluded)
            },
        )


def dump_config(config: Config) -> str:
    """Return YAML with the values that a run of `config` uses, and with `output` unset.

    Each value is written once. A default that depends on the method is written in that method's
    entry of `methods`, and its top-level key is omitted.
    """
    values = serialize_config(_fill_run_defaults(config)) | {"output": None}
    if methods := [
        update_settings(
            {"name": variant.name, "base": variant.base},
            defaults | dict(flatten_settings(get_variant_settings(variant))),
        )
        for variant, defaults in _find_method_defaults(config)
    ]:
        values |= serialize_config({"methods": methods})
        for key, value in list(flatten_settings(values)):
            if key in METHOD_DEFAULT_KEYS and value is None:
                section, _, name = key.rpartition(".")
                del values.get(section, values)[name]
    text, yaml = io.StringIO(), YAML(typ="safe", pure=True)
    yaml.default_flow_style, yaml.width = None, 120
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(values, text)
    return text.getvalue()


def remove_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return a saved config's `values` without the defaults that `dump_config` filled in.

    An override then acts as it did on the original config: `bank.sigma` changes every method, and
    another method does not inherit these methods' defaults.
    """
    config = validate_settings(_get_config_type(values), values)
    methods: list[Any] = []
    for variant, defaults in _find_method_defaults(config):
        settings = flatten_settings(get_variant_settings(variant))
        changes = dict(item for item in settings if item not in defaults.items())
        if changes or variant.name != variant.base:
            methods.append(update_settings({"name": variant.name, "base": variant.base}, changes))
        else:
            methods.append(variant.name)
    if isinstance(config, VerificationConfig):
        if methods:
            config = validate_settings(type(config), config.model_dump() | {"methods": methods})
            if config.methods == get_default_methods(config):
                config.methods = None
        if config.components == get_default_components(config):
            config.components = None
    return serialize_config(config)
