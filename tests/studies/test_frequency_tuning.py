"""Noise masking: the noise, thresholds and fits against oracles, and controls of a known band."""

import json
import math
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import fft, optimize, stats
from support import CPU, run_verification, write_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from torchface import InputError, load_faces
from torchface.commands.main import main
from torchface.config import FrequencyTuningConfig, Preparation, load_config
from torchface.data import FaceBatch
from torchface.experiment.runner import PointRunner
from torchface.studies import frequency_tuning as tuning

BANDS = [2, 2.8, 4, 5.7, 8, 11.3, 16]
SMALL = ["size=32", "split.people=8", "resamples=100"]


def run_tuning(*overrides):
    config = load_config("frequency_tuning", overrides, "evaluate")
    return PointRunner(CPU).run_point(config).result


def test_noise_is_gaussian_with_unit_rms_and_the_spectrum_of_its_band(device):
    noise = tuning.generate_noise(torch.arange(400, device=device), 48, 8, 1, 0)[:, 0].cpu().numpy()
    np.testing.assert_allclose((noise**2).mean((1, 2)), 1, rtol=1e-5)
    assert stats.kstest(noise[:, 20, 27], "norm").pvalue > 0.01  # one face's pixels are dependent
    assert [stats.skew(noise, None), stats.kurtosis(noise, None)] == pytest.approx([0, 0], abs=0.2)
    power = (fft.dctn(noise, axes=(1, 2), norm="ortho") ** 2).mean(0)
    distance = abs(np.log2(np.hypot(*np.indices((48, 48))).clip(1e-9) / 2 / 8))
    expected = np.where(distance < 0.5, np.cos(np.pi * distance) ** 4, 0)
    np.testing.assert_allclose(power, expected * 48**2 / expected.sum(), rtol=0.3, atol=1e-4)
    correlations = np.corrcoef(noise.reshape(400, -1))[np.triu_indices(400, 1)]
    # That of independent faces, given the number of coefficients in the band.
    assert correlations.std() == pytest.approx(np.linalg.norm(expected) / expected.sum(), rel=0.05)


def test_noise_depends_on_the_row_and_seed_and_not_on_the_batch_device_or_size(device):
    noise = tuning.generate_noise(torch.arange(9), 32, 5, 1, seed=3)
    subset = tuning.generate_noise(torch.tensor([7, 2], device=device), 32, 5, 1, seed=3)
    torch.testing.assert_close(subset.cpu(), noise[[7, 2]], atol=1e-4, rtol=0)
    larger = tuning.generate_noise(torch.arange(9), 96, 5, 1, seed=3)
    torch.testing.assert_close(larger[..., 1::3, 1::3], noise, atol=1e-4, rtol=0)
    other = tuning.generate_noise(torch.arange(9), 32, 5, 1, seed=2**32 - 1)
    assert (other[:, None] - noise).square().mean((2, 3, 4)).min() > 1


def test_noise_is_clipped_before_equalization_and_equal_in_each_channel():
    config, rows, images = FrequencyTuningConfig(), torch.arange(2), torch.rand(2, 3, 32, 32)
    noisy, equalized = (
        tuning.add_noise(
            config, Preparation(size=32, equalize=flag), 3.5, 0.2, FaceBatch(images), rows
        ).images
        for flag in (False, True)
    )
    noise = tuning.generate_noise(rows, 32, 4, 1, 0)  # the face spans 7/8 of the image
    torch.testing.assert_close(noisy, (images + 0.2 * noise).clamp(0, 1))
    expected = cv2.equalizeHist((255 * noisy[1, 2]).round().byte().numpy())
    np.testing.assert_allclose(255 * equalized[1, 2].numpy(), expected, atol=1e-3)


def test_threshold_is_the_first_crossing_interpolated_in_log_level():
    accuracies = [[0.9, 0.7, 0.3], [0.8, 0.2, 0.9], [0.9, 0.8, 0.6], [0.4, 0.2, 0.1], [1, 1, 0.5]]
    sensitivities = tuning.compute_sensitivities(
        torch.tensor(accuracies, dtype=torch.float64),
        torch.tensor([0.9], dtype=torch.float64),
        0.1,
        [0.1, 0.4, 1.6],
    )
    assert sensitivities.tolist() == pytest.approx([1 / 0.8, 1 / 0.2, 0, 1 / 0.1, 1 / 1.6])


def evaluate_gaussian(x, center, width, amplitude, constant):
    return constant + amplitude * np.exp(-4 * math.log(2) * ((x - center) / width) ** 2)


@pytest.mark.parametrize("seed", range(12))
def test_gaussian_fit_equals_scipy(seed):
    rng, x = np.random.default_rng(seed), np.log2(BANDS)
    truth = rng.uniform(2, 3), rng.uniform(0.9, 2.5), rng.uniform(3, 9), seed % 3
    y = evaluate_gaussian(x, *truth) + rng.normal(0, 0.15, len(x))
    expected, _ = optimize.curve_fit(evaluate_gaussian, x, y, truth, bounds=(0, np.inf))
    center, width, fitted = tuning.fit_gaussians(torch.tensor(x), torch.tensor(y)[None], 0.5)
    assert [float(center), float(width)] == pytest.approx(expected[:2], abs=5e-3)
    np.testing.assert_allclose(fitted[0].numpy(), evaluate_gaussian(x, *expected), atol=0.02)


@pytest.mark.parametrize(
    ("sensitivities", "clean", "shape", "reason"),
    [
        ([1, 2, 5, 8, 5, 2, 1], 0.9, "band-pass", ""),
        ([9, 8, 5, 3, 2, 1, 1], 0.9, "low-pass", "lowest band"),
        ([0, 0, 1, 2, 3, 5, 6], 0.9, "high-pass", "highest band"),
        ([1, 2, 5, 8, 5, 2, 1], 0.15, "undetermined", "near chance"),
        ([0, 0, 0, 0, 0, 0, 0], 0.9, "undetermined", "reaches a threshold"),
        ([1, 9, 100, 100, 50, 9, 1], 0.9, "undetermined", "lower noise.levels"),
        ([5, 5.1, 5.4, 5.6, 5.4, 5.1, 5], 0.9, "undetermined", "flat"),
        ([1, 8, 1, 1, 1, 7, 1], 0.9, "undetermined", "no Gaussian"),
        ([1, 8, 2, 1], 0.9, "undetermined", "fewer than 5"),
    ],
)
def test_only_a_band_pass_curve_has_a_center(sensitivities, clean, shape, reason):
    values = torch.tensor([sensitivities] * 3, dtype=torch.float64)
    curve = tuning.TuningCurve(torch.full((3,), clean), 0.1, values)
    description = tuning.describe_curve(curve, BANDS[: len(sensitivities)], FrequencyTuningConfig())
    assert description["shape"] == shape
    assert reason in description.get("reason", "")
    assert ("center" in description) == (shape == "band-pass")


@pytest.mark.parametrize("size", [64, 80])
@pytest.mark.parametrize(("extractor", "cycles"), [("band", 6), ("band", 12), ("gabor", 8)])
def test_control_recovers_its_band_within_a_quarter_octave(extractor, cycles, size):
    cycles_per_width = cycles / 0.875
    method = {
        "band": [
            "methods=custom",
            "features.module=torchface.BandPass",
            f"features.arguments.cycles={cycles_per_width}",
        ],
        "gabor": [
            "methods=dgpca",
            "bank.scales=1",
            f"bank.max_frequency={2 * math.pi * cycles_per_width / size}",
        ],
    }[extractor]
    settings = [f"size={size}", "split.people=10", "resamples=100", "classifier.scorer=cosine"]
    result = run_tuning(*method, *settings, "noise.levels=[0.02,0.04,0.08,0.16,0.32,0.64]")
    (row,) = result.tables["tuning"].to_dict("records")
    assert row["shape"] == "band-pass"
    assert abs(math.log2(row["center"] / cycles)) < 0.25
    assert row["center_low"] < row["center"] < row["center_high"]
    assert row["bandwidth"] < 1.5


def test_frequencies_are_per_face_in_the_wide_frame():
    """The wide frame's eyes are 42 of 128 pixels apart, so 9 cycles per width are 5.9 per face."""
    result = run_tuning(
        *("methods=custom", "features.module=torchface.BandPass", "features.arguments.cycles=9"),
        *("data.landmarks={reye: [28, 52], leye: [63, 52]}", "frame=wide", "split.people=10"),
        *("classifier.scorer=cosine", "resamples=100"),
    )
    assert abs(math.log2(result.tables["tuning"]["center"].item() / 5.9)) < 0.25
    assert not any("assumed" in line for line in result.conclusions)


def test_clean_rows_equal_the_verification_study(tmp_path):
    path = write_dataset(tmp_path, eyes=True, subject_count=8, noise=1.5)
    methods = ["pca", {"name": "lit", "base": "pca", "light": "tan-triggs"}, "dgpca"]
    overrides = f"data.path={path}", f"methods={json.dumps(methods)}", "size=32", "noise.cycles=4"
    results = run_tuning(*overrides).tables["results"]
    columns = ["method", "test", "rank1", "eer"]
    expected = run_verification(path, methods=methods).tables["summary"][columns]
    assert 0 < expected["rank1"].min() < 1
    clean = results.loc[results["noise_rms"] == 0, columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(clean, expected)


def test_results_depend_on_neither_the_other_methods_nor_the_batch_size(monkeypatch):
    together = run_tuning(*SMALL, "methods=[dgpca,pca]").tables
    monkeypatch.setattr("torchface.pipeline.memory.PROBE_BYTES", 20 * 2**16)
    monkeypatch.setattr(tuning, "SCORE_BYTES", 1)
    for name, table in run_tuning(*SMALL, "methods=pca").tables.items():
        expected = together[name].query("method == 'pca'").reset_index(drop=True)
        pd.testing.assert_frame_equal(table, expected, check_dtype=False)


def test_skipping_levels_keeps_the_sensitivities_and_their_intervals(monkeypatch):
    overrides = "size=32", "split.people=20", "resamples=200", "methods=pca"
    skipped = run_tuning(*overrides).tables
    monkeypatch.setattr(tuning, "MIN_REACHED_FRACTION", 2)
    complete = run_tuning(*overrides).tables
    assert len(skipped["results"]) < len(complete["results"]) == 1 + 5 * 8
    columns = ["sensitivity", "low", "high"]
    values, expected = (tables["sensitivity"][columns] for tables in (skipped, complete))
    pd.testing.assert_series_equal(values["sensitivity"], expected["sensitivity"])
    pd.testing.assert_frame_equal(values, expected, rtol=0.03)


def test_method_near_chance_is_not_masked_and_still_has_a_report(tmp_path):
    path = write_dataset(tmp_path / "faces", subject_count=10, noise=100)
    arguments = [f"data.path={path}", "size=32", "methods=pca", "show_faces=false"]
    assert main(["evaluate", "frequency_tuning", *arguments, f"output={tmp_path / 'run'}"]) == 0
    table = pd.read_csv(tmp_path / "run/tuning.csv")
    assert set(table["shape"]) == {"undetermined"}
    assert table["center"].isna().all()
    assert set(pd.read_csv(tmp_path / "run/results.csv")["noise_rms"]) == {0}
    assert not (tmp_path / "run/figures/stimuli.png").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("noise.cycles=[4,20]", "band at 20 exceeds the Nyquist limit of 28 .* up to 19.7"),
        ("noise.octaves=4 size=16", "band at 2 exceeds the Nyquist limit of 7 "),
        ("noise.cycles=0.5", "noise.cycles=0.5"),
        ("noise.levels=[]", "noise.levels"),
        ("components=[10,20]", "one component count"),
        ("features.file=embeddings.npz methods=custom", "custom is read from a file"),
        ('methods=[{"name":"vendor","scores":"scores.csv"}]', "vendor is read from a file"),
        ("degradations=blur", "degradations has no effect in study=frequency_tuning"),
    ],
)
def test_invalid_settings_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        run_tuning(*override.split())


def test_outputs_saved_config_and_comparison(tmp_path, capsys):
    first, second = tmp_path / "first", tmp_path / "second"
    assert main(["evaluate", "frequency_tuning", *SMALL, "methods=pca", f"output={first}"]) == 0
    headers = [(first / f"{name}.csv").read_text().split()[0] for name in ("results", "tuning")]
    assert headers == [
        "method,test,cycles_per_face,noise_rms,rank1,eer",
        "method,test,shape,center,center_low,center_high,bandwidth",
    ]
    page = (first / "report.html").read_text()
    assert all(text in page for text in ("Näsänen", "equal RMS", "assumed to span 87.5%"))
    tags = EventAccumulator(str(first / "tensorboard")).Reload().Tags()
    assert {tag.split("/")[1] for tag in tags["images"]} == {
        "sensitivity",
        "accuracy_probe",
        "stimuli",
    }
    assert "sensitivity_by_tenths_of_cycles_per_face/probe/pca" in tags["scalars"]

    sweep = "sweep={light: [equalize, weber]}"
    assert main(["evaluate", str(first / "config.yaml"), sweep, f"output={second}"]) == 0
    swept = pd.read_csv(second / "results.csv").query("light == 'equalize'")
    pd.testing.assert_frame_equal(swept.iloc[:, 2:], pd.read_csv(first / "results.csv"))
    assert (second / "figures/sensitivity.png").exists()

    assert main(["compare", str(first), str(second), "--output", str(tmp_path / "both")]) == 2
    assert "compare does not take runs of study=frequency_tuning" in capsys.readouterr().err
    assert main(["train", "frequency_tuning", f"output={tmp_path / 'model'}"]) == 2
    assert "train takes a verification config" in capsys.readouterr().err


def test_gpu_route_gives_the_same_results_and_never_waits_for_a_batch():
    code = """if True:
        import json, fake_cuda, torch
        from torchface.config import load_config
        from torchface.experiment.runner import PointRunner
        def run_study(device, cycles):
            fake_cuda.counts.clear()
            overrides = ["size=32", "split.people=8", "resamples=100", "noise.levels=[0.05,0.1]"]
            overrides += ["methods=[pca,dgpca]", f"noise.cycles={cycles}"]
            config = load_config("frequency_tuning", overrides)
            tables = PointRunner(torch.device(device)).run_point(config).result.tables
            return fake_cuda.counts["waits"], tables["results"][["rank1", "eer"]].values.tolist()
        on_cpu = run_study("cpu", [2, 3, 4, 6])
        fake_cuda.install()
        runs = [run_study("cuda:0", cycles) for cycles in ([2], [2], [2, 3, 4, 6])]
        print(json.dumps([on_cpu, *runs[1:]]))"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1])
    (_, expected), (one_band_waits, _), (waits, rates) = json.loads(output)
    np.testing.assert_allclose(rates, expected, atol=5e-3)
    assert waits == one_band_waits


def test_colour_extractor_in_its_own_size_and_frame_recovers_its_band():
    """ArcFace's eyes are 35.2 of 112 pixels apart, so 9 cycles per width are 5.66 per face."""
    features = {
        "module": "torchface.BandPass",
        "arguments": {"cycles": 9},
        "mode": "rgb",
        "size": 56,
    }
    methods = [
        {"name": "band", "features": features, "frame": "arcface", "scorer": "cosine"},
        "pca",
    ]
    result = run_tuning(
        *(f"methods={json.dumps(methods)}", "data.landmarks={reye: [28, 52], leye: [63, 52]}"),
        *("split.people=10", "resamples=100"),
    )
    centers = result.tables["tuning"].set_index("method")["center"]
    assert abs(math.log2(centers["band"] / 5.66)) < 0.25
    assert result.tables["results"]["cycles_per_face"].max() == 11.3  # the smaller face decides


class NanOnClippedFaces(torch.nn.Module):
    def forward(self, images):
        return images * math.nan if images.eq(0).float().mean() > 0.1 else images


def test_nan_scores_and_equalized_faces_are_refused():
    settings = {"features": {"module": NanOnClippedFaces()}, "size": 16, "light": "none"}
    config = FrequencyTuningConfig(**settings, noise={"levels": [0.01, 1]})
    with pytest.raises(InputError, match="equalize=False"):
        tuning.study_frequency_tuning(load_faces(size=16), config, CPU)
    with pytest.raises(InputError, match="custom gives NaN scores at a noise RMS of 1"):
        tuning.study_frequency_tuning(load_faces(size=16, equalize=False), config, CPU)
