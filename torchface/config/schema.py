"""The keys of a config, with their types and defaults, and the methods that they select."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from torchface.config.base import (
    Coordinates,
    FilePath,
    ImageSide,
    Names,
    NonEmptyList,
    Rate,
    Settings,
    UniqueList,
    expect_values,
)
from torchface.config.methods import (
    PAPER_METHODS,
    PRESETS,
    Bank,
    Classifier,
    CustomFeatures,
    FaceSide,
    Features,
    Frame,
    Fusion,
    Illumination,
    PresetName,
    StudyMethod,
    Subspace,
    Variant,
    compose_method,
    get_variant_settings,
    has_paper_channels,
    resolve_illumination,
)
from torchface.errors import InputError

Layout = Literal["folders", "flat", "orl", "yale", "yaleb", "muct", "xm2vts", "frgc", "bob", "lfw"]
Degradation = Literal["occlusion", "blur", "low-resolution", "eye-jitter"]
TestCategory = Literal[
    "neutral", "small-turn", "large-turn", "gestures", "occlusion", "side-light", "top-light"
]
Measure = Literal["fld", "nda", "mi", "accuracy", "held-out"]
WIDE_EYES = (42.5, 54), (84.5, 54)  # in a face of 128×128 pixels
# InsightFace's five-point template, and the centre of its mouth, in a face of 112×112 pixels.
ARCFACE_SIZE = 112
ARCFACE_TEMPLATE = {
    "reye": (38.2946, 51.6963),
    "leye": (73.5318, 51.5014),
    "nose": (56.0252, 71.7366),
    "rmouth": (41.5493, 92.3655),
    "lmouth": (70.7299, 92.2041),
    "mouth": (56.1396, 92.2848),
}
ARCFACE_EYES = ARCFACE_TEMPLATE["reye"], ARCFACE_TEMPLATE["leye"]
DEFAULT_COMPONENTS = 200


class Landmarks(Settings):
    """Nominal positions for a set that is already aligned, in the pixels of its images."""

    reye: Coordinates
    leye: Coordinates
    mouth: Coordinates | None = None
    # The width and height of the images that the positions refer to. Loading rejects other sizes.
    # None takes the size of the gallery's images, which a saved model then records.
    image_size: (
        Annotated[
            tuple[PositiveInt, PositiveInt], expect_values("two positive integers, [width, height]")
        ]
        | None
    ) = None


LandmarkSource = Annotated[
    Literal["auto", "given", "detect", "none"] | Landmarks,
    expect_values(
        "'auto', 'given', 'detect', 'none' or positions, as in {reye: [x, y], leye: [x, y]}",
        Landmarks,
    ),
]


class Preparation(Settings):
    """How source images are preprocessed into faces. The field names are keys in model files."""

    size: ImageSide = 128
    # The target positions of the eyes. None scales Serrano et al.'s frame to `size`.
    eyes: tuple[Coordinates, Coordinates] | None = None
    # The landmarks that are fitted to `ARCFACE_TEMPLATE`. None aligns faces by `eyes`.
    template_landmarks: tuple[str, ...] | None = None
    mode: Literal["gray", "rgb"] = "gray"
    equalize: bool = True
    stretch: bool = True  # a dim image of over 8 bits to the full range. False only in old models
    landmarks: LandmarkSource = "auto"  # loading resolves `auto` to one of the other values
    # Without landmarks, an image with a side this long must be verified to be a face crop.
    # None disables the check.
    crops_under: PositiveInt | None = None
    detector: Literal["second-look", "single-look"] = "second-look"

    def apply_frame(self, frame: Frame) -> Self:
        """`tight` is Serrano et al.'s frame. `wide` includes the chin, the ears and the hair."""
        if frame not in get_args(Frame):
            raise InputError(f"frame must be tight, wide or arcface, not {frame!r}")
        eyes, side = (WIDE_EYES, 128) if frame == "wide" else (ARCFACE_EYES, ARCFACE_SIZE)
        scaled_eyes = tuple((x * self.size / side, y * self.size / side) for x, y in eyes)
        update = {
            "eyes": None if frame == "tight" else scaled_eyes,
            "template_landmarks": tuple(ARCFACE_TEMPLATE) if frame == "arcface" else None,
        }
        return self.model_copy(update=update)

    @property
    def frame(self) -> Frame:
        if self.template_landmarks:
            return "arcface"
        return "wide" if self.eyes else "tight"

    @property
    def sampling(self) -> tuple[int, str, str]:
        """The settings that decide which pixels are sampled from a source image."""
        return self.size, self.frame, self.mode

    @property
    def framing(self) -> str:
        """How the faces are located. run.json holds this text, and `compare` checks equality."""
        if isinstance(self.landmarks, Landmarks):
            return "aligned by nominal landmarks"
        if self.landmarks == "none":
            return "face crops, resized" if self.crops_under else "resized whole, with no detection"
        if self.landmarks == "detect":
            return "photos, in which the face is found and aligned"
        return "aligned by their given landmarks"


class Data(Settings):
    path: FilePath | None = None
    layout: Layout | None = None
    root: FilePath | None = None
    pattern: str | None = None
    signatures: Annotated[list[FilePath], *UniqueList] = []
    landmarks: LandmarkSource = "auto"
    detector_weights: FilePath | None = None
    keep: dict[str, Names] = {}
    max_light_angle: PositiveFloat | None = None

    def find_manifest_file(self) -> Path | None:
        """Return the manifest that `path` is or contains, unless a layout reads the directory."""
        if self.path is None or self.layout or self.pattern:
            return None
        file = self.path / "manifest.csv" if self.path.is_dir() else self.path
        return file if file.is_file() else None


class Split(Settings):
    gallery_size: PositiveInt | None = None
    repeats: PositiveInt = 1
    column: str | None = None
    gallery: Names | None = None
    tests: dict[str, Names] = {}
    background: Names | None = None
    people: Annotated[int, Field(ge=2)] | None = None

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.column is None) != (self.gallery is None) or (self.tests and not self.column):
            raise ValueError(
                "column and gallery must be set together, and tests needs both; "
                f"got column={self.column} and gallery={self.gallery}"
            )
        if self.column and self.gallery_size:
            raise ValueError(
                f"set gallery_size={self.gallery_size} or column={self.column}, not both"
            )
        return self


class Finetune(Settings):
    steps: Annotated[int, Field(ge=0)] = 0
    people: Annotated[int, Field(ge=2)] = 16
    learning_rate: PositiveFloat = 0.01
    module_learning_rate: PositiveFloat = 1e-5  # `learning_rate` would erase pretrained weights
    checkpoint_every: PositiveInt = 20
    resume: bool = False


class Bands(Settings):
    cycles: Annotated[list[PositiveFloat], *UniqueList] = [2, 2.8, 4, 5.7, 8, 11.3, 16, 22.6, 32]
    octaves: Annotated[list[PositiveFloat], *NonEmptyList] = [1, 2]
    size: ImageSide = 128


class StudyConfig(Settings):
    """The keys that all studies have."""

    data: Data = Field(default_factory=Data)
    output: FilePath | None = None
    device: Annotated[
        str,
        Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$"),
        expect_values("'auto', 'cpu', 'cuda' or 'cuda:N'"),
    ] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    show_faces: bool | None = None
    sweep: dict[str, list[Any]] = {}


PresetOrVariant = Annotated[
    PresetName | Variant,
    expect_values(
        f"one of {', '.join(PRESETS)}, or a variant, as in {{name: NAME, base: pgpca}}", Variant
    ),
]
ComponentCount = Annotated[
    PositiveInt | Literal["all"], expect_values("a positive integer or 'all'")
]


class VerificationConfig(StudyConfig):
    study: Literal["verification", "wavelets"] = "verification"
    methods: Annotated[list[PresetOrVariant], *NonEmptyList] | None = None
    components: Annotated[list[ComponentCount], *NonEmptyList] | None = None
    tests: Names | None = None
    protocol: Literal["enrolled", "strangers", "lfw", "lfw-dev"] = "enrolled"
    split: Split = Field(default_factory=Split)
    pairs: FilePath | None = None
    degradations: Annotated[list[Degradation], *UniqueList] = []
    kinds: dict[str, TestCategory] = {}
    size: FaceSide = 128
    frame: Frame = "tight"
    equalize: bool = True
    light: Illumination | None = None
    bank: Bank = Field(default_factory=Bank)
    features: Features = None
    subspace: Subspace | None = None
    classifier: Classifier = Field(default_factory=Classifier)
    fusion: Fusion | None = None
    model: FilePath | None = None
    wavelets: bool = True
    fmr: Annotated[list[Rate], *UniqueList] = [0.01, 0.001]
    threshold_from: str | None = None
    group_by: str | None = None
    save_scores: Annotated[list[Literal["bob", "pyeer", "channels"]], *UniqueList] = []
    false_match_rate: Rate | None = 0.01
    enrol: bool = True
    finetune: Finetune = Field(default_factory=Finetune)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        is_wavelet_study = self.study == "wavelets"
        names = [(variant.name, variant.base) for variant in get_variants(self)]
        errors = {
            "study=wavelets takes the method pgpca alone, without model or features": (
                is_wavelet_study and (names != [("pgpca", "pgpca")] or self.model or self.features)
            ),
            f"study=wavelets takes one component count, not components={self.components}": (
                is_wavelet_study and len(self.components or []) > 1
            ),
            "wavelets=false has no effect with study=wavelets": (
                is_wavelet_study and not self.wavelets
            ),
            f"protocol={self.protocol} cannot be combined with pairs or model": (
                self.protocol != "enrolled" and (self.pairs or self.model)
            ),
            f"protocol={self.protocol} needs data.layout=lfw": (
                self.is_lfw and self.data.layout != "lfw"
            ),
            "pairs and the LFW protocols cannot be combined with model, degradations or tests": (
                self.scores_pairs and (self.model or self.degradations or self.tests)
            ),
        }
        if message := next((message for message, applies in errors.items() if applies), None):
            raise ValueError(message)
        if self.methods:  # the default methods depend on the command, and are checked with it
            resolve_methods(self)
        return self

    @property
    def is_lfw(self) -> bool:
        return self.protocol in ("lfw", "lfw-dev")

    @property
    def scores_pairs(self) -> bool:
        return self.is_lfw or self.pairs is not None

    @property
    def module(self) -> CustomFeatures | None:
        """The user's features at the top level, which belong to the method `custom`."""
        return self.features if isinstance(self.features, CustomFeatures) else None


class Noise(Settings):
    """The masking noise. A `cycles` of None is 2 to 32 in half octaves, up to the Nyquist limit."""

    cycles: (
        Annotated[list[Annotated[float, Field(ge=1)]], *NonEmptyList, AfterValidator(sorted)] | None
    ) = None
    octaves: Annotated[float, Field(ge=0.5, le=4)] = 1.0
    levels: Annotated[list[PositiveFloat], *NonEmptyList, AfterValidator(sorted)] = [
        0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28,
    ]  # fmt: skip


class FrequencyTuningConfig(VerificationConfig):
    """It has verification's keys for the methods and the split. The others have no effect."""

    study: Literal["frequency_tuning"] = "frequency_tuning"  # type: ignore[assignment]
    noise: Noise = Field(default_factory=Noise)

    @model_validator(mode="after")
    def _check_methods(self) -> Self:
        for method in resolve_methods(self):
            if not method.reads_faces:
                raise ValueError(
                    f"the method {method.method} is read from a file, and cannot process noisy "
                    f"images as study={self.study} requires"
                )
        if len(self.components or []) > 1:
            raise ValueError(
                f"study={self.study} takes one component count, not components={self.components}"
            )
        return self


class ImageSizeConfig(StudyConfig):
    study: Literal["image_size"] = "image_size"
    sizes: Annotated[list[ImageSide], *NonEmptyList, AfterValidator(sorted)] = [
        *range(8, 41), 44, 48, 56, 64, 80, 100,
    ]  # fmt: skip
    filters: Annotated[list[Literal["none", "weber"]], *NonEmptyList] = ["none", "weber"]
    measures: Annotated[list[Measure], *NonEmptyList] = list(get_args(Measure))
    order: Literal["window_last", "paper"] = "window_last"
    window: Literal["separable", "radial", "none"] = "separable"
    people: Annotated[int, Field(ge=2)] | None = None
    min_images: Annotated[int, Field(ge=2)] = 4
    images: Annotated[int, Field(ge=2)] | None = None
    draws: PositiveInt = 3
    criterion: Literal["J1", "J2", "J3"] = "J1"
    neighbours: PositiveInt = 5
    shrinkage: Annotated[float, Field(ge=0, le=1)] = 0.0
    smoothness: PositiveFloat = 5.0
    sigma_factors: Annotated[list[PositiveFloat], *UniqueList] = [0.5, 2]
    fixed_sigma_sizes: Annotated[list[ImageSide], *UniqueList] = [12, 22, 40]
    half: bool = True
    bands: Bands = Field(default_factory=Bands)


Config = VerificationConfig | ImageSizeConfig


def get_default_methods(config: VerificationConfig, training: bool = False) -> list[Any]:
    """Return the value that `methods=null` stands for."""
    if config.study == "wavelets":
        return ["pgpca"]
    if config.features:
        name = "custom" if config.module else str(config.features)
        return [name if name in PRESETS else Variant(name=name, base="pca")]
    return ["robust"] if training else [*PAPER_METHODS]


def get_default_components(config: VerificationConfig, training: bool = False) -> list[int]:
    """Return the value that `components=null` stands for."""
    has_one_count = training or config.study != "verification"
    return [DEFAULT_COMPONENTS] if has_one_count else [*range(10, 201, 10)]


def get_variants(config: VerificationConfig, training: bool = False) -> list[Variant]:
    """Return the config's methods, with each preset name as a variant that changes nothing."""
    return [
        method if isinstance(method, Variant) else Variant(name=method, base=method)
        for method in config.methods or get_default_methods(config, training)
    ]


def resolve_methods(config: VerificationConfig, training: bool = False) -> list[StudyMethod]:
    """Return each method: its preset, updated with the top-level keys and then with its own."""
    stage_keys = {"light", "features", "bank", "subspace", "classifier", "fusion"}
    shared = config.model_dump(include=stage_keys, exclude_defaults=True)
    if config.module:  # it belongs to the method `custom` alone
        del shared["features"]
    variants = get_variants(config, training)
    _check_names(variants)
    methods, uses_top_level_features = [], False
    for variant in variants:
        layers = [shared, get_variant_settings(variant)]
        if variant.scores:
            layers = [{"features": "custom", "subspace": "none", "scores": variant.scores}]
        method = compose_method(variant.name, variant.base, *layers)
        if method.features == "custom" and not (method.source or method.scores):
            uses_top_level_features = True
            layers.append({"features": config.module or "custom"})
            method = compose_method(variant.name, variant.base, *layers)
        image_users = {
            "train": training,
            "degradations": config.degradations,
            "study=frequency_tuning": isinstance(config, FrequencyTuningConfig),
        }
        if not method.reads_faces and (user := next(filter(image_users.get, image_users), None)):
            raise InputError(
                f"the method {method.method} is read from a file, and cannot process images as "
                f"{user} requires"
            )
        if method.scores and (
            config.split.repeats > 1 or config.protocol not in ("enrolled", "lfw")
        ):
            raise InputError(
                f"the method {method.method} has scores for one fixed gallery, which needs "
                f"split.repeats=1 and the protocol enrolled or lfw; got "
                f"split.repeats={config.split.repeats} and protocol={config.protocol}"
            )
        methods.append(method)
    if uses_top_level_features != bool(config.module) and not config.model:
        raise InputError("features.module and the method 'custom' must be set together")
    if config.study == "wavelets" and not has_paper_channels(methods[0]):
        raise InputError("study=wavelets needs the paper's 5 × 8 wavelets, each as a channel")
    if config.finetune.steps and any(method.fusion == "learned" for method in methods):
        raise InputError(
            f"fusion=learned would replace the fusion weights that finetune.steps="
            f"{config.finetune.steps} learns; use fusion=mean, which keeps them"
        )
    return methods


def get_method_preparation(config: VerificationConfig, method: StudyMethod) -> Preparation:
    """Return how the faces of one of the config's methods are prepared."""
    frame, size, source = method.frame or config.frame, config.size, method.source
    if source:
        size = source.size or (ARCFACE_SIZE if frame == "arcface" else size)
    return Preparation(
        size=size,
        mode="rgb" if source and source.mode != "gray" else "gray",
        equalize=resolve_illumination(method, config.equalize)[0],
        landmarks=config.data.landmarks,
    ).apply_frame(frame)


def _check_names(variants: list[Variant]) -> None:
    names = ["".join(variant.name.casefold().split()) for variant in variants]
    for index, variant in enumerate(variants):
        if variant.name in PRESETS and variant.name != variant.base:
            raise InputError(
                f"methods: {variant.name} is a preset; give this variant of {variant.base} "
                "another name"
            )
        if names[index] in names[:index]:
            raise InputError(f"methods: two are named {variant.name}; names must be unique")
