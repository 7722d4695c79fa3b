"""The base class of all settings, its annotated types, and helpers for dotted keys."""

import difflib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from torchface.errors import InputError


class Settings(BaseModel):
    """A group of typed keys. It rejects unknown keys, and accepts NumPy scalars and arrays."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping | cls):
            raise ValueError(
                f"input should be a mapping with keys of {', '.join(cls.model_fields)}"
            )
        if errors := [
            cls._describe_key(key) for key in dict(values) if key not in cls.model_fields
        ]:
            raise ValidationError.from_exception_data(cls.__name__, errors)
        return _convert_arrays(values)

    @classmethod
    def _describe_key(cls, key: Any) -> Any:
        """Return pydantic's error record for an unknown key, with the most similar known key."""
        matches = difflib.get_close_matches(str(key), cls.model_fields, 1)
        message = f"unknown key (did you mean {matches[0]}?)" if matches else "unknown key"
        return {"type": "value_error", "loc": (str(key),), "input": {}, "ctx": {"error": message}}


def _convert_arrays(value: Any) -> Any:
    """Copy nested dicts and lists, with Python numbers and lists in place of NumPy's."""
    if isinstance(value, dict):
        return {key: _convert_arrays(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_convert_arrays(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def validate_settings[T: Settings](settings_type: type[T], values: Any) -> T:
    """Return `values` as a `settings_type`, or raise an `InputError` of one line."""
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        raise InputError("; ".join(map(_format_error, error.errors()))) from None


def _format_error(error: Mapping[str, Any]) -> str:
    """Format one of pydantic's error records as `key=value: what is expected`."""
    # An index is shown only where a key follows it, as in methods[1].light.
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]]
    if steps and steps[-1].startswith("["):
        steps.pop()
    message = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
    # An error about a whole mapping, such as a missing key, names its own values.
    if message.startswith("Input") or not isinstance(error["input"], dict):
        steps.append(f"={error['input']}")
    return f"{''.join(steps)}: {message[0].lower()}{message[1:]}".lstrip(".=: ")


def expect_values(description: str, mapping_type: type[Settings] | None = None) -> WrapValidator:
    """Annotate a union, so that a wrong value gives one error and not one for each branch.

    Args:
        description: All the accepted values, to complete "Input should be ...".
        mapping_type: The branch that validates a mapping, and reports errors by its own keys.
    """

    def validate_union(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if mapping_type and isinstance(value, dict):
            return mapping_type.model_validate(value)
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"Input should be {description}") from None

    return WrapValidator(validate_union)


def _parse_path(value: Any) -> Path:
    # pydantic's own conversion would reject a file name that is not UTF-8.
    if not isinstance(value, str | Path) or not str(value).strip():
        raise ValueError("Input should be a path, which cannot be blank")
    return Path(value).expanduser().absolute()


# For a list, in which one value stands for a list of one and duplicates are dropped.
UniqueList = (
    BeforeValidator(lambda value: value if isinstance(value, list | range) else [value]),
    AfterValidator(lambda items: [item for i, item in enumerate(items) if item not in items[:i]]),
)
NonEmptyList = (*UniqueList, Field(min_length=1))
Names = Annotated[list[str], *NonEmptyList]
FilePath = Annotated[Path, BeforeValidator(_parse_path)]
Rate = Annotated[float, Field(gt=0, lt=1)]
ImageSide = Annotated[int, Field(ge=2, le=1024)]
Coordinates = Annotated[tuple[float, float], expect_values("two numbers, [x, y]")]


def is_module(value: Any) -> bool:
    """Return whether `value` is an `nn.Module` instance, without importing torch."""
    return hasattr(value, "state_dict") and not isinstance(value, type)


def serialize_value(value: Any) -> Any:
    """The `default` of `json.dumps` for settings. A module instance becomes its class path."""
    if isinstance(value, Settings):
        return value.model_dump(exclude_defaults=True)
    return (
        f"{type(value).__module__}.{type(value).__qualname__}" if is_module(value) else str(value)
    )


def serialize_config(config: Settings | dict[str, Any]) -> dict[str, Any]:
    """Return the settings as numbers, strings, lists and dicts."""
    values = config.model_dump() if isinstance(config, Settings) else config
    return json.loads(json.dumps(values, default=serialize_value))


def iterate_leaves(value: Any) -> Iterator[Any]:
    """Yield the values in nested dicts and lists."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_leaves(item)
    else:
        yield value


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested settings with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def update_settings(settings: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `settings`, in which the dotted keys of `values` are set."""
    updated = _convert_arrays(settings)  # a deep copy would duplicate a module's weights
    for key, value in values.items():
        *parents, name = key.split(".")
        section = updated
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[name] = _convert_arrays(value)
    return updated


def is_subkey(key: str, parents: Iterable[str]) -> bool:
    """Return whether a dotted key is one of the `parents`, or is nested in one."""
    return any(f"{key}.".startswith(f"{parent}.") for parent in parents)
