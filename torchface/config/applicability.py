"""Find the keys that have no effect in a config, so that setting one is an error.

The `find_inapplicable_*` functions map each such key to a reason, which completes the sentence
"KEY has no effect ...". A key stands for all the keys that are nested in it.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any, Literal

from torchface.config.base import flatten_settings, is_subkey, validate_settings
from torchface.config.methods import (
    SVM_KEYS,
    StudyMethod,
    Variant,
    get_variant_settings,
    has_paper_channels,
)
from torchface.config.schema import (
    Config,
    Data,
    FrequencyTuningConfig,
    ImageSizeConfig,
    VerificationConfig,
    get_variants,
    resolve_methods,
)
from torchface.errors import InputError

Command = Literal["evaluate", "train"]
Rule = tuple[object, Sequence[str], str]  # a condition, the keys that it disables, and the reason

GALLERY_KEYS = ("split", *SVM_KEYS, "classifier.normalize")
FILE_KEYS = ("layout", "root", "pattern", "signatures")
EVALUATION_KEYS = (
    "tests", "protocol", "split.repeats", "split.tests", "degradations", "kinds", "wavelets", "fmr",
    "threshold_from", "group_by", "save_scores", "resamples", "show_faces",
)  # fmt: skip
FITTING_KEYS = (
    "methods", "components", "size", "frame", "equalize", "light", "bank", "subspace", "classifier",
    "fusion", "split.people", "split.repeats",
)  # fmt: skip
NON_TUNING_KEYS = (
    "protocol", "split.repeats", "pairs", "degradations", "kinds", "model", "wavelets", "fmr",
    "threshold_from", "group_by", "save_scores",
)  # fmt: skip
EPISODE_KEYS = (
    "finetune.people", "finetune.learning_rate", "finetune.module_learning_rate",
    "finetune.checkpoint_every",
)  # fmt: skip
STAGE_KEYS = ("features", "bank", "subspace", "components", "classifier", "fusion")

WITH_PAIRS = "with pairs, for which no subject is enrolled"
WITH_MODEL = "with a model, which has its own settings"
WITH_OVERRIDES = "where each method sets its own"
WITH_ENROLMENT = "in evaluate, which enrols the gallery"
WITH_EQUALIZATION = "where each method has light=equalize"
# These values turn a feature off. That is no error where the feature is absent anyway.
OFF_VALUES: tuple[Any, ...] = (None, False, "", [], {}, "mean")
# With one of these reasons, the feature of one of these keys may be on, whatever the key says.
SWITCH_KEYS = ("equalize", "classifier.whiten", "classifier.normalize", "fusion", "enrol")
SWITCH_REASONS = (WITH_MODEL, WITH_OVERRIDES, WITH_ENROLMENT, WITH_EQUALIZATION)


def reject_inapplicable_keys(
    values: Mapping[str, Any], reasons: Mapping[str, str], prefix: str = ""
) -> None:
    """Raise an `InputError` that lists each of the `values` that its key's reason makes void."""
    errors = []
    for key, reason in _expand_reasons(reasons, values).items():
        is_switch = key in SWITCH_KEYS and reason in SWITCH_REASONS
        if values[key] not in ((None,) if is_switch else OFF_VALUES):
            errors.append(f"{prefix}{key} has no effect {reason}")
    if errors:
        raise InputError("; ".join(errors))


def _expand_reasons(reasons: Mapping[str, str], keys: Iterable[str]) -> dict[str, str]:
    """Return the reason for each of the `keys` that has one, or is nested in a key that has."""
    return {key: reasons[parent] for key in keys for parent in reasons if is_subkey(key, [parent])}


def _apply_rules(*rules: Rule) -> dict[str, str]:
    """Return the keys of the rules whose condition holds, each with its first rule's reason."""
    return {key: reason for applies, keys, reason in reversed(rules) if applies for key in keys}


def find_inapplicable_keys(config: Config, command: Command) -> dict[str, str]:
    """Return every dotted key of `config` that has no effect in `command`."""
    if isinstance(config, ImageSizeConfig):
        reasons = _find_inapplicable_size_keys(config)
    else:
        reasons = _find_inapplicable_verification_keys(config, training=command == "train")
    has_model = getattr(config, "model", None) is not None
    data_reasons = find_inapplicable_data_keys(config.data, for_model=has_model)
    reasons |= dict(flatten_settings({"data": data_reasons}))
    return _expand_reasons(reasons, dict(flatten_settings(config.model_dump())))


def find_inapplicable_data_keys(
    data: Data, in_memory: bool = False, for_model: bool = False
) -> dict[str, str]:
    lists_paths = data.layout == "bob" or data.find_manifest_file()
    return _apply_rules(
        (in_memory, [*FILE_KEYS, "keep", "max_light_angle"], "on images that are passed in"),
        (data.path is None, FILE_KEYS, "on the sample set: name your faces with data.path"),
        (data.layout not in (None, "flat"), ["pattern"], f"on the layout {data.layout}"),
        (data.layout != "frgc", ["signatures"], "without the layout frgc"),
        (data.path and data.path.exists() and not lists_paths, ["root"], "without a list of paths"),
        (data.landmarks == "none" and not for_model, ["detector_weights"], "with landmarks=none"),
    )


def find_inapplicable_method_keys(
    method: StudyMethod, config: VerificationConfig | None = None, training: bool = True
) -> dict[str, str]:
    """Return the keys that have no effect on `method`, which is one of `config`'s if given."""
    wavelet_count = len(method.bank.wavelets or []) or None
    has_one_channel = (
        not method.feature_type.has_channels
        or method.subspace == "block-lda"
        or (
            method.features == "parallel" and wavelet_count == 1 and method.bank.output != "complex"
        )
        or (method.source and not method.source.parallel)
    )
    frame = method.frame or (config and config.frame)
    return _apply_rules(
        (method.scores, STAGE_KEYS, "on scores from a file"),
        (not method.reads_faces, ["size", "frame", "equalize", "light"], "on values from a file"),
        (
            method.source and (method.source.size or frame == "arcface"),
            ["size"],
            "on a module with features.size or frame=arcface",
        ),
        (config and config.scores_pairs and not training, GALLERY_KEYS, WITH_PAIRS),
        (method.scorer != "svm", SVM_KEYS, f"with the scorer {method.scorer}"),
        (method.feature_type.bank is None, ["bank"], "on a method without wavelets"),
        (not training, ["bank.learnable"], "in evaluate, which computes no gradients"),
        (method.subspace != "pca", ["classifier.whiten"], f"with the subspace {method.subspace}"),
        (method.subspace == "none", ["components"], "with the subspace none, which keeps them all"),
        (has_one_channel, ["fusion"], "on a method with one channel"),
    )


def reject_inapplicable_variant_keys(variant: Variant, method: StudyMethod) -> None:
    """Check the keys of a `variant` that belongs to no config. `method` is composed from it."""
    values = dict(flatten_settings(get_variant_settings(variant)))
    reject_inapplicable_keys(values, find_inapplicable_method_keys(method))


def check_variant_keys(config: Config, command: Command) -> None:
    """Raise an `InputError` if a variant in `config` sets a key that has no effect on it."""
    if isinstance(config, VerificationConfig):
        training = command == "train"
        variants = get_variants(config, training)
        for variant, method in zip(variants, resolve_methods(config, training), strict=True):
            values = dict(flatten_settings(get_variant_settings(variant)))
            reasons = find_inapplicable_method_keys(method, config, training)
            if config.scores_pairs and not training and values.get("classifier.scorer") == "svm":
                reasons["classifier.scorer"] = WITH_PAIRS
            reject_inapplicable_keys(values, reasons, f"the method {variant.name}: ")


def _find_unused_stage_keys(config: VerificationConfig, training: bool) -> dict[str, str]:
    """Return the top-level keys that every method either overrides or does not use."""
    keys = dict(flatten_settings(config.model_dump()))
    variants, reasons_by_method = get_variants(config, training), []
    for variant, method in zip(variants, resolve_methods(config, training), strict=True):
        overridden = {
            key: WITH_OVERRIDES for key, _ in flatten_settings(get_variant_settings(variant))
        }
        unused = _expand_reasons(find_inapplicable_method_keys(method, config, training), keys)
        reasons_by_method.append(unused | overridden)
    return {
        key: reason
        for key, reason in reasons_by_method[0].items()
        if all(key in reasons for reasons in reasons_by_method)
        and not (key == "features" and config.module)  # a variant's `features: custom` uses it
    }


def _find_inapplicable_verification_keys(
    config: VerificationConfig, training: bool
) -> dict[str, str]:
    methods = resolve_methods(config, training)
    has_pairs = config.scores_pairs and not training
    has_wavelets = any(
        method.method == "pgpca" and has_paper_channels(method) for method in methods
    )
    # No gradient reaches the wavelets through LBP, so only fusion weights could be learned.
    has_no_gradient = all(
        method.features == "gabor-lbp"
        and (method.fusion != "mean" or method.subspace == "block-lda")
        for method in methods
    )
    illuminations = {method.light for method in methods}
    return _find_unused_stage_keys(config, training) | _apply_rules(
        (training and config.study != "verification", ["study"], "in train"),
        (isinstance(config, FrequencyTuningConfig), NON_TUNING_KEYS, "in study=frequency_tuning"),
        (training, EVALUATION_KEYS, "in train"),
        (not training and not has_pairs, ["enrol"], WITH_ENROLMENT),
        (not training, ["false_match_rate", "enrol", "finetune"], "in evaluate, only in train"),
        (has_no_gradient, ["finetune"], "on gabor-lbp without a weighted mean of its channels"),
        (not config.finetune.steps, EPISODE_KEYS, "without finetune.steps"),
        (not methods[0].source, ["finetune.module_learning_rate"], "without features.module"),
        (config.model, FITTING_KEYS, WITH_MODEL),
        (config.model and not config.module, ["features"], WITH_MODEL),
        (config.model, ["features.weights", "features.size", "features.file"], WITH_MODEL),
        (has_pairs and config.classifier.scorer == "svm", ["classifier.scorer"], WITH_PAIRS),
        (not config.model and not has_wavelets, ["wavelets"], "without pgpca's 40 wavelets"),
        (illuminations == {"equalize"}, ["equalize"], WITH_EQUALIZATION),
        (None not in illuminations, ["equalize"], "where each method sets light"),
        (config.data.landmarks == "none", ["frame"], "with landmarks=none"),
    )


def _find_inapplicable_size_keys(config: ImageSizeConfig) -> dict[str, str]:
    measures = set(config.measures)
    has_intervals = "held-out" in measures or config.bands.cycles
    return _apply_rules(
        (
            not measures & {"fld", "nda"},
            ["criterion", "shrinkage"],
            "without the measure fld or nda",
        ),
        (not measures & {"fld", "nda", "mi"}, ["half"], "without the measure fld, nda or mi"),
        (not has_intervals, ["resamples"], "without the measure held-out or bands.cycles"),
        ("nda" not in measures, ["neighbours"], "without the measure nda"),
        ("mi" not in measures, ["sigma_factors", "fixed_sigma_sizes"], "without the measure mi"),
        ("weber" not in config.filters, ["smoothness"], "without the filter weber"),
        (config.window == "none", ["order"], "without a window"),
        (not config.bands.cycles, ["bands.octaves", "bands.size"], "without bands.cycles"),
    )


def find_changed_values(config: Config) -> dict[str, Any]:
    """Return the values of `config` that differ from the defaults, by dotted key."""
    defaults = dict(flatten_settings(type(config)().model_dump()))
    return dict(
        item for item in flatten_settings(config.model_dump()) if item not in defaults.items()
    )


def reset_keys[T: Config](config: T, keys: Iterable[str]) -> T:
    """Return `config` with the defaults for these dotted keys."""
    values = config.model_dump()
    for key in find_changed_values(config).keys() & keys:
        *parents, name = key.split(".")
        del reduce(getitem, parents, values)[name]
    return validate_settings(type(config), values)
