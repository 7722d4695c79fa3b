"""Tests on MUCT, Extended Yale B and ORL. They need `TORCHFACE_DATA`."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import CPU, run_verification

from torchface import BlackmanHarrisWindow, load_faces
from torchface.config import load_config
from torchface.experiment.loading import load_config_faces
from torchface.studies import study_image_size
from torchface.studies.image_size import CanvasImages

# EERs in percent, from an independent pipeline in OpenCV, SciPy and scikit-learn:
# pca, dgpca, pgpca, and dgpca with non-enrolled subjects.
EXPECTED = {
    "orl": {"probe": (2.96, 1.12, 1.67, 2.38)},
    "muct": {
        "new-light": (1.22, 0.31, 0.31, 0.77),
        "small-turn": (1.25, 0.31, 0.31, 0.34),
        "large-turn": (11.64, 3.11, 3.41, 4.02),
    },
    "yaleb": {
        "side-light": (15.20, 2.30, 18.68, 4.35),
        "grazing-light": (26.25, 2.50, 21.18, 4.99),
        "top-light": (17.37, 6.25, 17.17, 7.68),
    },
}
COLUMNS = [
    {"methods": ["pca"]},
    {"methods": ["dgpca"]},
    {"methods": ["pgpca"], "components": [200], "wavelets": False},
    {"methods": ["dgpca"], "protocol": "strangers"},
]


@pytest.mark.parametrize("name", EXPECTED)
def test_error_rates_are_within_two_mated_trials(name, face_sets, device):
    faces, tests = load_faces(face_sets / name), EXPECTED[name]
    for column, settings in enumerate(COLUMNS):
        results = run_verification(
            face_sets / name, device, faces, size=128, tests=list(tests), **settings
        )
        assert list(results.tables["results"]["test"]) == list(tests)
        for row in results.tables["results"].itertuples():
            expected = tests[row.test][column] / 100
            assert row.eer == pytest.approx(expected, abs=2 / row.mated), (row.test, settings)


@pytest.mark.slow
def test_robust_mean_eer_is_within_its_bound(face_sets, device):
    settings = {"size": 128, "methods": ["robust"], "components": [200]}
    tables = [
        run_verification(face_sets / name, device, tests=list(tests), **settings).tables["results"]
        for name, tests in EXPECTED.items()
    ]
    assert pd.concat(tables)["eer"].mean() <= 0.0057


def test_criterion_peak_follows_the_sample_count_on_yale(face_sets):
    overrides = "filters=weber", "measures=[fld,nda]", "draws=1", "bands.cycles=[]"
    sizes = "sizes=[12,16,18,20,23,24,26,30,36]"
    config = load_config(
        "image_size_yaleb", [f"data.path={face_sets / 'yaleb'}", sizes, *overrides]
    )
    results = study_image_size(load_config_faces(config, CPU), config, CPU)
    assert len(results.draws[0]) == 577
    assert (
        results.tables["peaks"][["peak", "follows"]].to_numpy().tolist()
        == [[24, "sample count"]] * 2
    )


def test_the_default_order_leaves_little_variance_outside_the_window(face_sets):
    config = load_config("image_size", [f"data.path={face_sets / 'muct'}"])
    faces = load_config_faces(config, CPU)
    canvas = CanvasImages(faces, np.arange(0, len(faces), 4), config, CPU)
    variance = canvas.resize_images([64], "weber")[0].var(0)
    window = BlackmanHarrisWindow()(torch.ones(1, 1, 64, 64), torch.tensor([31.7, 34.1]))[0]
    assert variance[window < 0.1].sum() / variance.sum() < 0.02
