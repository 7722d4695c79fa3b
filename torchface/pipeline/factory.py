"""Build pipelines from method configs. No other file of this package reads a config."""

import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from pkgutil import resolve_name
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from torchface import config
from torchface.config import MethodConfig
from torchface.config.methods import PAPER_BANK
from torchface.errors import InputError, format_exception
from torchface.image import Equalize, GaborBank, TanTriggs, WeberFilter
from torchface.image.checks import ROUNDING_TOLERANCE
from torchface.learn import LinearSVM
from torchface.pipeline import descriptors
from torchface.pipeline.extractors import FeatureExtractor, GaborExtractor, ModuleFeatures
from torchface.pipeline.matcher import Matcher, MatcherSettings
from torchface.pipeline.pipeline import FacePipeline
from torchface.pipeline.scorers import SCORERS, Scorer, SVMScorer
from torchface.pipeline.subspaces import FULL_RANK, SUBSPACES
from torchface.pipeline.wild import WildExtractor


class UnitRangeTanTriggs(TanTriggs):
    """`TanTriggs`, with its range of ±τ mapped to [0, 1]."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images) / (2 * self.tau) + 0.5


# Each maps faces in [0, 1] to images of about that range.
ILLUMINATION_MODULES: dict[str | None, Callable[[float], nn.Module]] = {
    "equalize": lambda tolerance: Equalize(straight_through=True),
    "weber": lambda tolerance: WeberFilter(),
    "tan-triggs": lambda tolerance: UnitRangeTanTriggs(tolerance=tolerance),
}
EXTRACTORS: dict[str, type[FeatureExtractor]] = {
    "pixels": descriptors.Pixels,
    "fiducial": descriptors.FiducialGabor,
    "downsampled": descriptors.DownsampledGabor,
    "parallel": descriptors.ParallelGabor,
    "robust": descriptors.RobustGabor,
    "lbp": descriptors.PixelLBP,
    "gabor-lbp": descriptors.GaborLBP,
    "wild": WildExtractor,
}


def build_pipelines(
    methods: Sequence[MethodConfig],
    component_counts: Sequence[int | None],
    custom: FeatureExtractor | None = None,
) -> list[FacePipeline]:
    """Unfitted pipelines, which share equal extractors, banks and illumination modules.

    Args:
        methods: The settings of each pipeline.
        component_counts: The subspace sizes to fit. None is the gallery's rank.
        custom: The user's module or precomputed features, for the features `custom`.
    """
    extractors: dict[str, FeatureExtractor] = {}
    build_bank = cache(GaborBank)

    @cache
    def build_illumination(name: str | None, tolerance: float) -> nn.Module | None:
        return ILLUMINATION_MODULES[name](tolerance) if name in ILLUMINATION_MODULES else None

    def build_extractor(method: MethodConfig) -> FeatureExtractor:
        tolerance = ROUNDING_TOLERANCE if method.ignores_rounding else 0
        illumination = build_illumination(method.light, tolerance)
        if method.features == "custom":
            if custom is None:
                raise InputError(f"the method {method.method!r} needs its feature module")
            if isinstance(custom, ModuleFeatures):
                return custom.replace_illumination(illumination)
            return custom
        if not issubclass(extractor_type := EXTRACTORS[method.features], GaborExtractor):
            return extractor_type(illumination, method.side, tolerance)
        settings = method.resolve_bank()
        return extractor_type(
            build_bank(**_get_bank_arguments(settings)),
            settings.stride or 1,
            settings.wavelets,
            illumination=illumination,
            image_width=method.side,
            lbp_tolerance=tolerance,
        )

    pipelines = []
    for method in methods:
        if (key := get_extractor_key(method)) not in extractors:
            extractors[key] = build_extractor(method)
        pipelines.append(
            FacePipeline(extractors[key], _build_matcher(method, component_counts), key)
        )
    return pipelines


def get_extractor_key(method: MethodConfig) -> str:
    """A key that is equal for methods that compute the same features from the same faces."""
    bank = None if method.feature_type.bank is None else method.resolve_bank()
    return repr((method.light, method.side, method.features, bank, method.ignores_rounding))


def _build_matcher(method: MethodConfig, component_counts: Sequence[int | None]) -> Matcher:
    subspace = SUBSPACES[method.subspace]
    if method.scorer == "svm" and subspace.pca_component_count == 0:
        # An SVM's weights lie in the gallery's span, so a full-rank PCA changes no score.
        subspace = subspace._replace(pca_component_count=FULL_RANK)
    settings = MatcherSettings(
        method.method,
        subspace,
        partial(_build_scorer, method),
        component_counts,
        method.fusion,
        method.whiten,
        method.classifier.normalize,
    )
    return Matcher(settings)


def _build_scorer(method: MethodConfig) -> Scorer:
    if method.scorer != "svm":
        return SCORERS[method.scorer]()
    svm = LinearSVM(method.classifier.C, method.classifier.loss, method.classifier.class_weight)
    return SVMScorer(svm, has_orthogonal_inputs=SUBSPACES[method.subspace].build_reduction is None)


def _get_bank_arguments(settings: config.Bank) -> dict[str, Any]:
    """The extractor applies the stride, so that extractors of unlike strides can share a bank."""
    return settings.model_dump(exclude={"stride", "wavelets"}, exclude_none=True)


def build_paper_bank(settings: config.Bank) -> GaborBank:
    """The paper's bank with these changes, for figures."""
    fixed: dict[str, Any] = {"output": "magnitude", "learnable": False}
    return GaborBank(**_get_bank_arguments(PAPER_BANK) | _get_bank_arguments(settings) | fixed)


def import_features(
    settings: config.CustomFeatures | None, seed: int, loads_weights: bool = True
) -> ModuleFeatures | None:
    """Build the module that a config names. A saved model holds its weights, and needs none."""
    if settings is None or settings.module is None:
        return None
    module = settings.module
    if not isinstance(module, nn.Module):
        module = _import_module(module, settings.arguments, seed)
    if settings.weights and loads_weights:
        _load_weights(module, settings.weights)
    options = settings.model_dump(include={"colours", "parallel", "output", "mode", "mean", "std"})
    return ModuleFeatures(module, **options)


def _import_module(name: str, arguments: dict[str, Any], seed: int) -> nn.Module:
    """Search the installed packages and the working directory."""
    # Last on the path, so that a file there cannot shadow an installed package.
    sys.path.append(working_directory := str(Path.cwd()))
    try:
        factory = resolve_name(name)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = factory if isinstance(factory, nn.Module) else factory(**arguments)
    except (ImportError, AttributeError, TypeError, ValueError, OSError) as error:
        raise InputError(f"features.module: cannot build {name}: {error}") from None
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(working_directory)]
    if not isinstance(module, nn.Module):
        raise InputError(f"features.module: {name} gives a {type(module).__name__}, not a module")
    # An imported instance is shared by every method that names it, whatever its `weights`.
    return deepcopy(module) if module is factory else module


def _load_weights(module: nn.Module, path: Path) -> None:
    """Load a state dict strictly. `weights_only` unpickles tensors and containers, and no code."""
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, "cpu", weights_only=True)
        module.load_state_dict(state)
    except UnpicklingError:  # torch's message advises running the pickle
        raise InputError(
            f"features.weights: {path} is not a plain state dict: save module.state_dict() with "
            "torch.save, or as a .safetensors file"
        ) from None
    except Exception as error:  # a damaged file can raise nearly any exception
        raise InputError(
            f"features.weights: cannot load {path}: {format_exception(error)}"
        ) from None
