"""A Verifier's state: its description, its pipeline and its records, with saving and loading."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchface.data import FaceBatch
from torchface.errors import InputError, NotFittedError
from torchface.learn import ScoreFusion
from torchface.pipeline import FacePipeline, ModuleFeatures, build_pipelines
from torchface.pipeline.factory import get_extractor_key
from torchface.pipeline.scorers import Templates
from torchface.verifier.enrolment import SubjectRecords
from torchface.verifier.model_file import (
    Description,
    convert_model,
    erase_training_records,
    lock_model,
    read_model,
    write_model,
)
from torchface.verifier.thresholds import Thresholds

DESCRIPTION_KEY = "_extra_state"  # torch's name for the result of `get_extra_state`
FEATURE_SAMPLE_SIZE, FEATURE_SAMPLE_TOLERANCE = 61, 0.02  # allows for another device's rounding


class Model(nn.Module):
    """The base class of `Verifier`.

    Args:
        description: The method, and what is known of the gallery and the thresholds.
        module: The user's feature module, if the method has custom features.
    """

    def __init__(self, description: Description, module: nn.Module | None) -> None:
        super().__init__()
        if module is not None and not isinstance(module, ModuleFeatures):
            module = ModuleFeatures(module)
        self.description = description
        (self.pipeline,) = build_pipelines([description], [description.components], module)
        self.records = SubjectRecords()
        self.detector_weights: Path | None = None  # a file to use in place of the download
        self.path: Path | None = None  # the file that it was loaded from, for messages
        self.removed_names: set[str] = set()  # since then; `editing` erases them from other files

    @property
    def people(self) -> list[Any]:
        """The enrolled names, sorted: the order of the scores' columns."""
        return list(self.description.people)

    @property
    def thresholds(self) -> Thresholds | None:
        return self.description.thresholds

    @property
    def device(self) -> torch.device:
        return self.pipeline.device

    @property
    def is_fitted(self) -> bool:
        return self.pipeline.matcher.projection.is_fitted

    def _check_fitted(self) -> None:
        if not self.is_fitted:
            raise NotFittedError("call fit before using Verifier")

    def _update_description(self, **changes: Any) -> None:
        self.description = self.description.model_copy(update=changes)

    @contextmanager
    def _roll_back_on_error(self) -> Iterator[None]:
        """Undo an edit of the subjects or thresholds that an error or Ctrl-C interrupts."""
        templates = self.pipeline.matcher.get_templates()
        weight, bias = templates.weight, templates.bias
        state = self.description, copy.deepcopy(self.records), set(self.removed_names)
        try:
            yield
        except BaseException:
            self.description, self.records, self.removed_names = state
            templates.weight, templates.bias = weight, bias
            raise

    def rebuild_pipeline(self, description: Description) -> None:
        """Take this description, with an unfitted matcher and, if necessary, another extractor."""
        old, extractor = self.description, self.pipeline.extractor
        custom = extractor if isinstance(extractor, ModuleFeatures) else None
        if description.method != old.method or (description.features == "custom") != bool(custom):
            raise InputError(
                f"this Verifier has the method {old.method!r}, not {description.method!r}"
            )
        (pipeline,) = build_pipelines([description], [description.components], custom)
        if get_extractor_key(description) == get_extractor_key(old):
            pipeline = FacePipeline(extractor, pipeline.matcher)
        self.pipeline, self.description = pipeline.to(self.device), description

    def save(self, path: str | Path) -> None:
        """Write one safetensors file. An older file stays intact until the new one is complete."""
        self._write_file(Path(path), keeps_access=False)

    def _write_file(self, path: Path, keeps_access: bool) -> None:
        self._check_fitted()
        state, description = self.state_dict(), self.description
        del state[DESCRIPTION_KEY]
        if description.features == "custom":
            description = description.model_copy(update={"feature_sample": self._sample_features()})
        write_model(path, description, state, keeps_access)

    @classmethod
    def load(
        cls, path: str | Path, device: str | torch.device = "cpu", features: nn.Module | None = None
    ) -> Self:
        """Open a saved model. It holds no code, so one with custom features needs their module."""
        description, state = read_model(Path(path))
        if (description.features == "custom") != (features is not None):
            requirement = "needs the feature module it was fitted with (--config FILE)"
            if features is not None:
                requirement = "takes no features"
            raise InputError(f"{path} has the method {description.method!r}, which {requirement}")
        model = cls._from_description(description, features)
        try:
            model.load_state_dict({**state, DESCRIPTION_KEY: description.model_dump_json()})
            is_consistent = model._has_consistent_shapes()
        except (RuntimeError, ValueError, LookupError):
            is_consistent = False
        if features is not None and not (is_consistent and model._has_saved_features()):
            raise InputError(f"{path} was saved with other features than this module gives")
        if not is_consistent:
            raise InputError(f"{path} is damaged: its tensors do not match its method")
        model.path = Path(path)
        return model.to(device)

    @classmethod
    def _from_description(cls, description: Description, module: nn.Module | None) -> Self:
        raise NotImplementedError

    @classmethod
    @contextmanager
    def editing(
        cls, path: str | Path, device: str | torch.device = "cpu", features: nn.Module | None = None
    ) -> Iterator[Self]:
        """Open a saved model, and save it unless the block raises. Other editors wait."""
        with lock_model(path := Path(path).resolve()):
            model = cls.load(path, device, features)
            yield model
            # The model comes last, so that a removal that fails can be repeated.
            erase_training_records(path, model.removed_names - set(map(str, model.people)))
            model._write_file(path, keeps_access=True)

    def _has_consistent_shapes(self) -> bool:
        matcher, description = self.pipeline.matcher, self.description
        components, templates = matcher.projection.components, matcher.get_templates()
        blank = FaceBatch(components.new_zeros(1, *description.image_shape or ()))
        channel_count, feature_count = self.pipeline.extractor.infer_shape(blank)
        output_count, subject_count = components.shape[1], len(self.people)
        coefficients = components.new_zeros(channel_count, 1, output_count or feature_count)
        fused_count, _, embedding_size = matcher.embed_coefficients(coefficients).shape
        return (
            components.shape == (channel_count, output_count, feature_count)
            and matcher.projection.offset.shape == (channel_count, output_count)
            and matcher.fusion.logits.shape == (fused_count,)
            and templates.bias.shape == (fused_count, subject_count)
            and templates.weight.shape in ((0,), (fused_count, subject_count, embedding_size))
            and embedding_size
            == (subject_count if templates.is_fused else description.components_used)
        )

    @torch.no_grad()
    def _sample_features(self) -> list[float]:
        """Some features of a fixed pattern, which distinguish one module's code from another's."""
        shape = self.description.image_shape or ()
        indices = torch.arange(math.prod(shape), dtype=torch.float64)
        pattern = (indices.square() % 251 / 251).view(1, *shape)
        batch = FaceBatch(pattern.to(self.pipeline.matcher.projection.components))
        features = self.pipeline.extractor.extract_features(batch).flatten().cpu()
        return features[
            np.linspace(0, len(features) - 1, FEATURE_SAMPLE_SIZE).astype(int).tolist()
        ].tolist()

    def _has_saved_features(self) -> bool:
        if (saved := self.description.feature_sample) is None:  # format 1
            return True
        distance = math.dist(saved, self._sample_features())
        return distance <= FEATURE_SAMPLE_TOLERANCE * math.hypot(*saved)

    def get_extra_state(self) -> Tensor:
        """The description's JSON as bytes, since safetensors and DDP take only tensors."""
        return torch.tensor(list(self.description.model_dump_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has applied the description already."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Rebuild the child modules for the saved description, before torch loads them."""
        if prefix + DESCRIPTION_KEY not in state_dict:
            return super()._load_from_state_dict(state_dict, prefix, *rest)
        keys = [key for key in state_dict if key.startswith(prefix)]
        state = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        text = state.pop(DESCRIPTION_KEY)
        values = json.loads(text if isinstance(text, str) else bytes(text.tolist()))
        if "basis" in state:  # the `state_dict` of format 1 or 2 has the file's tensor names
            description, state = convert_model(2 if "features" in values else 1, values, state)
        else:
            description = Description.model_validate(values)
        self.rebuild_pipeline(description)
        matcher, device = self.pipeline.matcher, self.device
        logits = state.get("pipeline.matcher.fusion.logits", torch.empty(0))
        matcher.fusion = ScoreFusion(len(logits), rule=matcher.fusion.rule).to(logits.dtype)
        if count := description.components_used:
            matcher.component_counts, matcher.templates[str(count)] = [count], Templates()
            matcher.channel_count = len(state.get("pipeline.matcher.projection.offset", ()))
            matcher.scorer.create_children([count])
        self.records = SubjectRecords()
        self.to(device)
        # Older formats lack the tensors of newer child modules, which then stay empty.
        defaults = {
            key: value for key, value in self.state_dict().items() if ".extractor." not in key
        }
        state_dict.update({prefix + key: value for key, value in (defaults | state).items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        method, components = self.description.method, self.description.components
        return f"method={method!r}, components={components}, people={len(self.people)}"
