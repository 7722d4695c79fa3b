"""Module settings in a `state_dict`, so that a loaded module gives the saved one's outputs."""

import json
from typing import Any

import torch
from torch import Tensor, nn

SETTINGS_KEY = "_extra_state"  # torch's name for the result of `get_extra_state`


class Configured(nn.Module):
    """Rejects the `state_dict` of a module whose `output_settings` differ from its own.

    Version 0.1 saved no settings, so a `state_dict` without them loads unchecked.
    """

    output_settings: tuple[str, ...] = ()  # the attributes that `forward` depends on

    def get_extra_state(self) -> Tensor:
        """The bytes of JSON, since safetensors stores only tensors. int32 sums do not overflow."""
        return torch.tensor(
            list(self._serialise_settings().encode()), dtype=torch.int32, device="cpu"
        )

    def set_extra_state(self, state: Tensor) -> None:
        """There is nothing to set: the settings are only compared."""

    def _serialise_settings(self) -> str:
        settings = {name: getattr(self, name) for name in self.output_settings}
        return json.dumps(settings, default=lambda value: value.tolist())  # NumPy and torch values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state = state_dict.setdefault(prefix + SETTINGS_KEY, self.get_extra_state())
        # An average of checkpoints holds these bytes as floats.
        saved = json.loads(bytes(round(value) for value in state.tolist()))
        *_, errors = args
        errors += [
            f"{prefix}{name} was saved as {saved[name]!r}, but this module has {value!r}"
            for name, value in json.loads(self._serialise_settings()).items()
            if saved.get(name, value) != value
        ]
        super()._load_from_state_dict(state_dict, prefix, *args)
