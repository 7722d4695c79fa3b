"""The five stages of a method: illumination normalisation, features, subspace, scorer, fusion."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from ruamel.yaml import YAML

from torchface.config.base import FilePath, NonEmptyList, Settings, expect_values, is_module
from torchface.errors import InputError

PresetName = Literal["pca", "fgpca", "dgpca", "pgpca", "robust", "wild", "custom"]
Illumination = Literal["none", "equalize", "weber", "tan-triggs"]
FeatureName = Literal[
    "pixels", "fiducial", "downsampled", "parallel", "robust", "lbp", "gabor-lbp", "wild", "custom"
]
Subspace = Literal["none", "pca", "lda", "nda", "kpca", "kfa", "block-lda"]
Scorer = Literal["svm", "cosine", "euclidean", "chi-square", "plda"]
Fusion = Literal["mean", "median", "max", "min", "learned"]
Frame = Literal["tight", "wide", "arcface"]
FaceSide = Annotated[int, Field(ge=8, le=1024)]

PAPER_METHODS: list[PresetName] = ["pca", "fgpca", "dgpca", "pgpca"]
PRESETS: dict[str, Mapping[str, Any]] = {
    "pca": {"features": "pixels"},
    "fgpca": {"features": "fiducial"},
    "dgpca": {"features": "downsampled"},
    "pgpca": {"features": "parallel"},
    "robust": {"features": "robust"},
    "wild": {"features": "wild", "subspace": "block-lda", "classifier": {"scorer": "plda"}},
    "custom": {"features": "custom"},
}
SVM_KEYS = ("classifier.C", "classifier.loss", "classifier.class_weight")


class Classifier(Settings):
    """The scorer and its parameters. A `scorer` or `whiten` of None is the method's default."""

    scorer: Scorer | None = None
    C: PositiveFloat = 10.0
    loss: Literal["hinge", "squared_hinge"] = "hinge"
    class_weight: Annotated[
        Literal["balanced"] | PositiveFloat | None,
        expect_values("'balanced', a positive number or null"),
    ] = None
    whiten: Annotated[float, Field(ge=0, le=1)] | None = None
    normalize: bool = False


class Bank(Settings):
    """`GaborBank`'s parameters, where None is the method's default, and the wavelets to use."""

    scales: Annotated[int, Field(ge=1, le=16)] | None = None
    orientations: Annotated[int, Field(ge=1, le=64)] | None = None
    sigma: Annotated[float, Field(ge=1)] | None = None
    max_frequency: Annotated[float, Field(gt=0, le=math.pi)] | None = None
    stride: Annotated[int, Field(ge=1, le=64)] | None = None
    border: Literal["symmetric", "zeros", "wrap"] = "symmetric"
    output: Literal["magnitude", "phase", "complex"] = "magnitude"
    learnable: bool = False
    wavelets: (
        Annotated[list[Annotated[int, Field(ge=0)]], *NonEmptyList, Field(max_length=1024)] | None
    ) = None


PAPER_BANK = Bank(scales=5, orientations=8, sigma=2 * math.pi, max_frequency=math.pi / 2, stride=1)


def _validate_partially(settings_type: type[Settings]) -> AfterValidator:
    """Annotate a mapping whose keys are validated as `settings_type`'s, and get no defaults."""
    return AfterValidator(
        lambda values: settings_type.model_validate(values).model_dump(exclude_unset=True)
    )


def _parse_scalars(value: Any) -> Any:
    """Give free-form values their YAML types. Configs are read as text, to keep names as typed."""
    if isinstance(value, dict):
        return {key: _parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_scalars(item) for item in value]
    return YAML(typ="safe").load(value) if isinstance(value, str) else value


_AS_LIST = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


class CustomFeatures(Settings):
    """A user's features: the output of a torch `module`, or the embeddings in a `file`."""

    module: Any = None  # an import path, or an `nn.Module` instance
    arguments: Annotated[dict[str, Any], AfterValidator(_parse_scalars)] = {}
    weights: FilePath | None = None
    output: str | None = None
    mode: Literal["gray", "rgb", "bgr"] = "gray"
    size: FaceSide | None = None
    mean: Annotated[list[float], _AS_LIST] = [0.0]
    std: Annotated[list[PositiveFloat], _AS_LIST] = [1.0]
    colours: PositiveInt = 1
    parallel: bool = False
    file: FilePath | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        keys = self.model_dump(exclude_defaults=True, exclude={"file"}).keys()
        channel_count = self.colours if self.mode == "gray" else 3
        errors = {
            f"{', '.join(keys)} cannot be combined with file": self.file and keys,
            "expected either file, or module as an import path or an nn.Module instance": not (
                self.file or isinstance(self.module, str) or is_module(self.module)
            ),
            "arguments and weights need module as an import path, not as an instance": (
                is_module(self.module) and (self.arguments or self.weights)
            ),
            f"colours={self.colours} has no effect with mode={self.mode}": (
                self.colours > 1 and self.mode != "gray"
            ),
            f"mean={self.mean} and std={self.std} must each have one value, or one for each of "
            f"the {channel_count} channel(s) of mode={self.mode}": (
                {len(self.mean), len(self.std)} - {1, channel_count}
            ),
        }
        if message := next((message for message, applies in errors.items() if applies), None):
            raise ValueError(message)
        return self


Features = Annotated[
    CustomFeatures | FeatureName | None,
    expect_values(
        f"one of {', '.join(get_args(FeatureName))}, or a module, as in {{module: package.name}}",
        CustomFeatures,
    ),
    BeforeValidator(lambda value: {"module": value} if is_module(value) else value),
]


class Variant(Settings):
    """A named method: a preset with some stages changed. Its keys override the top-level keys."""

    name: Annotated[str, Field(min_length=1, max_length=60)]
    base: PresetName
    frame: Frame | None = None
    light: Illumination | None = None
    features: Features = None
    bank: Annotated[dict[str, Any], _validate_partially(Bank)] = {}
    subspace: Subspace | None = None
    scorer: Scorer | None = None  # short for classifier.scorer
    classifier: Annotated[dict[str, Any], _validate_partially(Classifier)] = {}
    fusion: Fusion | None = None
    scores: Annotated[list[FilePath], *NonEmptyList] | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_base(cls, values: Any) -> Any:
        if isinstance(values, dict) and (
            values.get("scores") or not isinstance(values.get("features"), str | None)
        ):
            return {"base": "custom"} | values
        return values


def get_variant_settings(variant: Variant) -> dict[str, Any]:
    """Return the stage keys that `variant` sets, with `scorer` moved into `classifier`."""
    classifier = dict(variant.classifier)
    if variant.scorer and classifier.get("scorer") not in (None, variant.scorer):
        raise InputError(
            f"the method {variant.name} names two scorers, scorer={variant.scorer} and "
            f"classifier.scorer={classifier['scorer']}; expected one"
        )
    if scorer := classifier.pop("scorer", None) or variant.scorer:
        classifier["scorer"] = scorer
    settings = {
        key: value
        for key, value in variant
        if value is not None and key not in ("name", "base", "scorer")
    }
    return settings | {"classifier": classifier}


class FeatureType(NamedTuple):
    """The properties of a feature extractor that its method's settings depend on."""

    bank: Mapping[str, Any] | None = None  # its changes to PAPER_BANK; None if it has no wavelets
    fixed_keys: tuple[str, ...] = ()  # the keys of `bank` that cannot be changed
    has_channels: bool = False
    is_signed: bool = False
    side: int | None = None  # faces are resized to this side, since its parameters are in pixels
    whiten: float = 0.0


FEATURE_TYPES = {
    "pixels": FeatureType(),
    "fiducial": FeatureType({}, ("stride",)),
    "downsampled": FeatureType({"stride": 4}, is_signed=True),
    "parallel": FeatureType({}, has_channels=True),
    "robust": FeatureType(
        {"scales": 8, "sigma": 1.3 * math.pi, "stride": 4},
        ("output",),
        has_channels=True,
        is_signed=True,
        side=128,
        whiten=1.0,
    ),
    "lbp": FeatureType(),
    "gabor-lbp": FeatureType({}, ("output",), has_channels=True),
    "wild": FeatureType({"sigma": math.pi, "stride": 2}, ("output",), has_channels=True, side=128),
    "custom": FeatureType(has_channels=True),
}


class MethodConfig(Settings):
    """The settings of all stages of one method. The field names are keys in model files."""

    method: str  # its name
    light: Illumination | None = None  # None uses the faces as they were preprocessed
    side: int | None = None
    features: FeatureName
    bank: Bank = Bank()
    subspace: Subspace = "pca"
    classifier: Classifier
    fusion: Fusion = "mean"
    ignores_rounding: bool = True  # in Tan-Triggs and LBP. False in models of formats 1 and 2

    @property
    def feature_type(self) -> FeatureType:
        return FEATURE_TYPES[self.features]

    @property
    def scorer(self) -> str:
        return self.classifier.scorer or "svm"

    @property
    def whiten(self) -> float:
        if self.subspace != "pca":
            return 0.0
        return (
            self.feature_type.whiten if self.classifier.whiten is None else self.classifier.whiten
        )

    @property
    def can_enrol(self) -> bool:
        """Whether each subject's scores are independent of the other enrolled subjects."""
        return self.scorer != "svm" and not self.classifier.normalize

    def resolve_bank(self) -> Bank:
        """Return `bank`, with each None replaced by the default of the features."""
        defaults = self.feature_type.bank or {}
        return PAPER_BANK.model_copy(update={**defaults, **self.bank.model_dump(exclude_none=True)})


class StudyMethod(MethodConfig):
    """A method with the inputs that a config names. A model file never holds these fields."""

    frame: Frame | None = Field(None, exclude=True)  # None is the config's
    source: CustomFeatures | None = Field(None, exclude=True)  # of the features `custom`
    scores: list[Path] | None = Field(None, exclude=True)  # these files replace all stages

    @property
    def reads_faces(self) -> bool:
        return not (self.scores or (self.source and self.source.file))


def resolve_illumination[T: MethodConfig](method: T, equalize: bool) -> tuple[bool, T]:
    """Return whether loading equalises the method's faces, and the method for faces so loaded.

    `equalize` is the default, for a method that names no `light`. Equalising while loading stores
    faces as uint8 and is done once for all methods, so only the other normalisations remain in the
    method's extractor.
    """
    light = method.light or ("equalize" if equalize else "none")
    in_extractor = None if light in ("equalize", "none") else light
    return light == "equalize", method.model_copy(update={"light": in_extractor})


def compose_method(name: str, base: str, *layers: Mapping[str, Any]) -> StudyMethod:
    """Return the preset `base`, updated with each of the `layers` of stage keys in turn."""
    if base not in PRESETS:
        presets = ", ".join(preset for preset in PRESETS if preset != "custom")
        raise InputError(f"the method must be one of {presets}, not {base!r}")
    values: dict[str, Any] = {"method": name, "bank": {}, "classifier": {"scorer": "svm"}}
    for layer in (PRESETS[base], *layers):
        for key, value in layer.items():
            values[key] = values[key] | value if isinstance(value, dict) else value
    if isinstance(values["features"], CustomFeatures):
        values |= {"features": "custom", "source": values["features"]}
    method = StudyMethod.model_validate(values)
    # Networks are trained on unequalised colour, so the default equalisation is for grey faces.
    if not method.reads_faces or (
        not method.light and method.source and method.source.mode != "gray"
    ):
        method.light = "none"
    if error := _find_bank_error(method) or _find_stage_error(method):
        raise InputError(f"the method {name}: {error}")
    return method.model_copy(update={"side": method.feature_type.side})


def _find_bank_error(method: MethodConfig) -> str | None:
    bank = method.resolve_bank().model_dump()
    wavelet_count = bank["scales"] * bank["orientations"]
    for key, value in method.bank.model_dump(exclude_defaults=True).items():
        if key in method.feature_type.fixed_keys:
            return (
                f"bank.{key}={value} is not supported by the features {method.features}; "
                f"leave bank.{key} unset"
            )
    if bank["wavelets"] and max(bank["wavelets"]) >= wavelet_count:
        return (
            f"bank.wavelets contains {max(bank['wavelets'])}, but the wavelets are numbered from "
            f"0 to {wavelet_count - 1}, as orientations × ν + μ"
        )
    if bank["sigma"] < bank["max_frequency"] / 2:
        return (
            f"bank.sigma={bank['sigma']:g} must be at least half of "
            f"bank.max_frequency={bank['max_frequency']:g}"
        )
    return None


def _find_stage_error(method: MethodConfig) -> str | None:
    """Return a message if two stages are incompatible."""
    feature_type, output = method.feature_type, method.bank.output
    signed_stages = {
        f"the subspace {method.subspace} (use none)": method.subspace != "none",
        f"the features {method.features}": feature_type.is_signed,
        f"bank.output={output}": feature_type.bank is not None and output != "magnitude",
        "light=weber": method.features == "pixels" and method.light == "weber",
    }
    for stage, is_signed in signed_stages.items():
        if is_signed and method.scorer == "chi-square":
            return f"the scorer chi-square compares histograms, and {stage} gives negative values"
    if method.scorer == "plda" and method.subspace == "none":
        return "the scorer plda cannot estimate its covariances with the subspace none; use pca"
    if method.subspace == "block-lda" and not feature_type.has_channels:
        return (
            f"the subspace block-lda joins channels, and the features {method.features} have one; "
            "use lda"
        )
    return None


def has_paper_channels(method: MethodConfig) -> bool:
    """Return whether the method's channels are the paper's 40 wavelets, in their order."""
    bank = method.resolve_bank()
    return (
        method.features == "parallel"
        and (bank.scales, bank.orientations, bank.wavelets) == (5, 8, None)
        and bank.output != "complex"
        and method.subspace != "block-lda"
    )
