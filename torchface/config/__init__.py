"""Typed settings. This package does not import torch."""

from torchface.config.base import Settings, flatten_settings, serialize_config, validate_settings
from torchface.config.loading import apply_overrides, dump_config, find_shipped_configs, load_config
from torchface.config.methods import (
    PAPER_METHODS,
    Bank,
    Classifier,
    CustomFeatures,
    MethodConfig,
    PresetName,
    StudyMethod,
    Variant,
)
from torchface.config.schema import (
    Config,
    Data,
    Degradation,
    Finetune,
    FrequencyTuningConfig,
    ImageSizeConfig,
    Landmarks,
    Preparation,
    Split,
    VerificationConfig,
    get_variants,
    resolve_methods,
)

__all__ = [
    "PAPER_METHODS",
    "Bank",
    "Classifier",
    "Config",
    "CustomFeatures",
    "Data",
    "Degradation",
    "Finetune",
    "FrequencyTuningConfig",
    "ImageSizeConfig",
    "Landmarks",
    "MethodConfig",
    "Preparation",
    "PresetName",
    "Settings",
    "Split",
    "StudyMethod",
    "Variant",
    "VerificationConfig",
    "apply_overrides",
    "dump_config",
    "find_shipped_configs",
    "flatten_settings",
    "get_variants",
    "load_config",
    "resolve_methods",
    "serialize_config",
    "validate_settings",
]
