"""Write the model fixtures of a release, with their expected scores.

Run it once for each released format, with that release installed:

    python tests/models/write_fixtures.py tests/models/format2
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from torchface import Verifier, load_faces
from torchface.commands.main import main

SIZE = 16
PROBE_ROWS = [4, 14, 394]
FALSE_MATCH_RATE = 0.2
SMALL_BANK = {"scales": 2, "orientations": 2}
METHODS = {
    "pca-svm": {"method": "pca", "components": 4},
    "pca-svm-fused": {"method": "dgpca", "components": 12, "bank": SMALL_BANK, "whiten": 0.5},
    "pca-svm-normalized": {"method": "fgpca", "bank": SMALL_BANK, "normalize": True},
    "pca-cosine": {"method": "dgpca", "components": 6, "bank": SMALL_BANK, "scorer": "cosine"},
    "pca-euclidean": {"method": "pca", "components": 6, "scorer": "euclidean", "light": "weber"},
    "pca-plda": {"method": "pca", "components": 6, "scorer": "plda", "light": "tan-triggs"},
    "none-svm": {"method": "pca", "subspace": "none"},
    "none-chi-square": {
        "method": "pca", "features": "lbp", "subspace": "none", "scorer": "chi-square"
    },
    "lda-svm": {"method": "dgpca", "components": 4, "bank": SMALL_BANK, "subspace": "lda"},
    "nda-cosine": {
        "method": "dgpca", "components": 4, "bank": SMALL_BANK, "subspace": "nda",
        "scorer": "cosine",
    },
    "kpca-cosine": {
        "method": "dgpca", "components": 6, "bank": SMALL_BANK, "subspace": "kpca",
        "scorer": "cosine",
    },
    "kfa-plda": {
        "method": "dgpca", "components": 3, "bank": SMALL_BANK, "subspace": "kfa", "scorer": "plda"
    },
    "median-fusion": {"method": "pgpca", "components": 4, "bank": SMALL_BANK, "fusion": "median"},
    "learned-fusion": {"method": "pgpca", "components": 4, "bank": SMALL_BANK, "fusion": "learned"},
    "robust": {"method": "robust", "components": 3, "bank": SMALL_BANK | {"stride": 16}},
}  # fmt: skip


def build_custom_module():
    """The feature module of the fixture `custom`. Loading restores its weights."""
    return torch.nn.Sequential(torch.nn.Conv2d(1, 2, 5, stride=3), torch.nn.Tanh())


def select_gallery(subjects, image_count=3, equalize=True):
    faces = load_faces(size=SIZE, equalize=equalize)
    is_subject = faces.table["subject"].isin([f"s{subject}" for subject in subjects])
    return faces.select(is_subject & (faces.table["image"].astype(int) <= image_count))


def fit_verifier(verifier):
    gallery = select_gallery(range(1, 7), equalize=verifier.description.light is None)
    return verifier.fit(gallery, false_match_rate=FALSE_MATCH_RATE)


def write_fine_tuned_model(path):
    with tempfile.TemporaryDirectory() as output_directory:
        overrides = [
            "methods=pgpca", "bank.scales=2", "bank.orientations=2", f"size={SIZE}", "components=3",
            "split.people=8", "finetune.steps=3", "finetune.people=4", "finetune.learning_rate=0.1",
            f"false_match_rate={FALSE_MATCH_RATE}", f"output={output_directory}",
        ]  # fmt: skip
        assert main(["train", "train", *overrides]) == 0
        shutil.copyfile(Path(output_directory, "model.safetensors"), path)


def write_models(directory):
    torch.manual_seed(0)
    models = {name: fit_verifier(Verifier(**settings)) for name, settings in METHODS.items()}
    models["custom"] = fit_verifier(Verifier(build_custom_module(), 4))
    wild = Verifier("wild", 2, bank={"scales": 1, "orientations": 2})
    models["wild"] = wild.fit(select_gallery([1, 2, 3], image_count=2))
    models["enrolled-later"] = fit_verifier(Verifier(**METHODS["pca-cosine"])).remove("s3")
    for subject in (10, 40):
        models["enrolled-later"].enrol(f"s{subject}", select_gallery([subject]), force=True)
    empty = Verifier(**METHODS["pca-cosine"])
    empty.fit(select_gallery(range(1, 10)), false_match_rate=FALSE_MATCH_RATE, enrol=False)
    models["only-enrolled-later"] = empty.enrol("s40", select_gallery([40]))
    models["resaved-format1"] = Verifier.load(Path(__file__).with_name("format1-dgpca.safetensors"))
    for name, model in models.items():
        model.save(directory / f"{name}.safetensors")
    write_fine_tuned_model(directory / "fine-tuned.safetensors")


def load_fixture(path):
    """The saved model, and its probes."""
    model = Verifier.load(path, features=build_custom_module() if path.stem == "custom" else None)
    preparation = model.description.preparation
    probes = load_faces(size=preparation.size, equalize=preparation.equalize).select(PROBE_ROWS)
    return model, probes


def describe_fixture(path):
    model, probes = load_fixture(path)
    return {
        "people": model.people,
        "thresholds": model.thresholds and model.thresholds.model_dump(),
        "scores": model.score(probes).tolist(),
        "float64": model.double().score(probes.images.double()).tolist(),
    }


if __name__ == "__main__":
    write_models(directory := Path(sys.argv[1]))
    entries = [
        f"{json.dumps(path.stem)}: {json.dumps(describe_fixture(path))}"
        for path in sorted(directory.glob("*.safetensors"))
    ]
    (directory / "expected.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
