"""Load the faces and the saved model that a config names."""

from pathlib import Path

import torch

from torchface.config import Config, Data, VerificationConfig, load_config, resolve_methods
from torchface.data import Faces, read_manifest
from torchface.data.loading import prepare_faces
from torchface.data.manifest import EYES
from torchface.errors import InputError
from torchface.pipeline import ModuleFeatures
from torchface.pipeline.factory import import_features
from torchface.studies import STUDIES
from torchface.verifier import Verifier
from torchface.verifier.inputs import adapt_preparation
from torchface.verifier.model_file import read_model


def load_config_model(config: Config, device: torch.device) -> Verifier | None:
    if (path := getattr(config, "model", None)) is None:
        return None
    features = import_features(getattr(config, "module", None), config.seed, loads_weights=False)
    return Verifier.load(path, device, features)


def import_model_features(config_path: str | None, model_path: Path) -> ModuleFeatures | None:
    """Build the feature module of a saved model, from the config that names its code."""
    if config_path is None:
        return None
    config = load_config(config_path)
    methods = resolve_methods(config) if isinstance(config, VerificationConfig) else []
    sources = {m.method: m.source for m in methods if m.source and m.source.module is not None}
    name = next(iter(sources)) if len(sources) == 1 else read_model(model_path)[0].method
    if name not in sources:
        raise InputError(f"--config: {config_path} has no features.module for the method {name}")
    return import_features(sources[name], config.seed, loads_weights=False)


def load_config_faces(config: Config, device: torch.device, model: Verifier | None = None) -> Faces:
    """Prepare the faces for the config's study, or in the way that `model` prepared its gallery."""
    if model is not None:
        return load_model_faces(config.data, model)
    for method in resolve_methods(config) if isinstance(config, VerificationConfig) else ():
        paths = [method.source.file, method.source.weights] if method.source else []
        for path in (*paths, *(method.scores or ())):
            if path and not path.is_file():  # loading the faces can take minutes
                raise InputError(f"the method {method.method}: no such file: {path}")
    manifest, study = read_manifest(config.data), STUDIES[config.study]
    preparation, weights = study.get_preparation(config), config.data.detector_weights
    gallery_rows, views = study.find_gallery_rows(config, manifest), study.get_views(config)
    frame = preparation.frame if hasattr(config, "frame") else None
    return prepare_faces(manifest, preparation, device, weights, gallery_rows, frame, views)


def load_model_faces(data: Data, model: Verifier) -> Faces:
    """Prepare faces like the model's gallery, with `data.landmarks` where that gives such faces."""
    manifest = read_manifest(data)
    preparation = adapt_preparation(model.description.preparation, EYES[0] in manifest.table)
    if data.landmarks != "auto":
        if (data.landmarks == "none") != (preparation.landmarks == "none"):
            raise InputError(
                f"data.landmarks={data.landmarks} does not suit this model, whose images are "
                f"{preparation.framing}"
            )
        preparation = preparation.model_copy(
            update={"landmarks": data.landmarks, "crops_under": None}
        )
    return prepare_faces(manifest, preparation, model.device, data.detector_weights)
