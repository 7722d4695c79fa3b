import numpy as np
import oracles
import pandas as pd
import pytest
import torch
from support import CPU

from torchface import InputError, load_faces
from torchface.config import ImageSizeConfig, validate_settings
from torchface.experiment.loading import load_config_faces
from torchface.studies import study_image_size
from torchface.studies.image_size import CanvasImages
from torchface.studies.peaks import evaluate_weber_claim

QUICK = {"draws": 1, "resamples": 200, "fixed_sigma_sizes": [], "bands": {"cycles": []}}
BANDS = {
    **QUICK,
    "sizes": [8],
    "filters": ["none"],
    "bands": {"size": 64, "cycles": [2, 2.8, 4, 5.7, 8, 11.3, 16]},
}


def make_noise(subject_count, image_count, planted=None):
    """White noise, plus a pattern for each subject within a sixth of an octave of `planted`."""
    images = np.random.default_rng(0).normal(size=(subject_count * image_count, 160, 160))
    if planted:
        cycles = np.hypot(*np.meshgrid(*[np.fft.fftfreq(160, 1 / 100)] * 2))  # a face is 100 wide
        band = (cycles > planted / 1.12) & (cycles < planted * 1.12)
        patterns = np.random.default_rng(1).normal(size=(subject_count, 160, 160))
        images += 1.5 * np.fft.ifft2(np.fft.fft2(patterns) * band).real.repeat(image_count, 0)
    labels = np.arange(subject_count).repeat(image_count)
    return load_faces(
        (0.5 + 0.08 * images).clip(0, 1), labels, size=160, equalize=False, landmarks="none"
    )


def run_study(faces, device=CPU, **settings):
    return study_image_size(
        faces, validate_settings(ImageSizeConfig, settings), torch.device(device)
    )


@pytest.mark.parametrize("order", ["paper", "window_last"])
def test_values_equal_the_plain_formulas(order, device):
    config = validate_settings(
        ImageSizeConfig, {**QUICK, "order": order, "sizes": [5, 12], "people": 6}
    )
    faces = load_config_faces(config, CPU)
    results = study_image_size(faces, config, torch.device(device))
    rows, table = (
        results.draws[0],
        results.tables["results"].set_index(["filter", "measure", "size"]),
    )
    labels = np.array(faces.labels)[rows]
    assert len(set(labels)) == 6
    for size in (5, 12):
        (images,) = CanvasImages(faces, rows, config, CPU).resize_images([size], "weber")
        x = images.flatten(1).double().numpy()
        expected = {
            "fld": oracles.compute_criterion(x, labels, "J1"),
            "nda": oracles.compute_criterion(x, labels, "J1", k=5),
            "mi": oracles.compute_mutual_information(x, labels),
        }
        for measure, value in expected.items():
            assert table.loc[("weber", measure, size), "value"] == pytest.approx(value, rel=1e-3)


def test_on_pure_noise_the_peak_follows_the_sample_count():
    results = run_study(
        make_noise(20, 14), **QUICK, sizes=list(range(8, 25)), filters=["none"], window="none"
    )
    peak = results.tables["peaks"].set_index("measure").loc["fld"]
    assert (peak.peak, peak.shuffled_peak, peak.half_peak, peak.full_rank_size) == (16, 16, 11, 17)
    assert peak.follows == "sample count"
    assert results.tables["best"]["verdict"].tolist() == ["no identity"]
    assert "follows the sample count" in results.conclusions[0]
    accuracy = results.tables["results"].query("measure == 'accuracy'")["value"]
    assert accuracy.mean() == pytest.approx(1 / 20, abs=0.02)


@pytest.mark.parametrize("planted", [4, 8])
def test_the_band_study_finds_a_planted_band(planted):
    best = run_study(make_noise(20, 10, planted), **BANDS).tables["best"].query("sweep == 'band'")
    assert best["verdict"].tolist() == ["peak", "peak"]
    assert best["best"].tolist() == [planted, planted]


def test_the_band_study_finds_none_in_noise():
    results = run_study(make_noise(20, 10), **BANDS)
    assert set(results.tables["best"]["verdict"]) == {"no identity"}
    assert "no band separates the subjects beyond chance" in " ".join(results.conclusions)


def test_the_weber_evidence_states_the_median_ratio():
    values = {"none": [1, 2, 8], "weber": [3, 1, 12]}  # the ratios are 3, 0.5 and 1.5
    results = pd.DataFrame(
        {"filter": name, "measure": measure, "size": size, "value": value}
        for name, curve in values.items()
        for measure in ("fld", "nda", "mi")
        for size, value in enumerate(curve)
    )
    assert "FLD: the median ratio over the sizes is 1.50" in evaluate_weber_claim(results).evidence


def test_too_few_images():
    with pytest.raises(
        InputError, match="0 subjects with at least 26 images, and the study needs 20"
    ):
        run_study(make_noise(3, 4), people=20, min_images=26)
