"""Networks, embedding files and score files as methods, against plain torch."""

import contextlib
import json
import pickle
import re
import sys
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support import CPU, generate_images, run_verification, save_image
from torch import nn
from torch.nn.functional import normalize

from torchface import InputError, Verifier, load_faces
from torchface.commands.main import main
from torchface.config import VerificationConfig, dump_config, load_config, validate_settings
from torchface.config.sweeps import expand_sweep
from torchface.experiment.checkpoints import CheckpointStore
from torchface.experiment.runner import PointRunner
from torchface.image import align_eyes
from torchface.report.record import write_scores
from torchface.studies import study_verification, verification
from torchface.verifier import ModuleFeatures

MANIFEST, SUBJECT_COUNT, IMAGE_COUNT = "faces/manifest.csv", 24, 5
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
FEATURES = {
    "module": "test_user_methods.Network",
    "weights": "weights.pt",
    "output": "pool",
    "mode": "rgb",
    "size": 20,
    "mean": MEAN,
    "std": STD,
}
COSINE = {"subspace": "none", "scorer": "cosine"}
LANDMARKS = {
    "reye": (10, 12), "leye": (22, 12.5), "nose": (17, 18), "rmouth": (11, 26), "lmouth": (21, 25),
}  # fmt: skip
# From insightface.utils.face_align.
TEMPLATE = [
    (38.2946, 51.6963), (73.5318, 51.5014), (56.0252, 71.7366), (41.5493, 92.3655),
    (70.7299, 92.2041),
]  # fmt: skip


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh())
        self.pool, self.head = nn.AdaptiveAvgPool2d(4), nn.Linear(64, 10)

    def forward(self, images):
        embeddings = self.pool(self.body(images)).flatten(1).relu_()  # overwrites pool's output
        return {"logits": self.head(embeddings)}


@pytest.fixture(scope="module", autouse=True)
def network(tmp_path_factory):
    """Colour images with five landmarks, and the weights of a network."""
    with contextlib.chdir(tmp_path_factory.mktemp("user_methods")):
        planes = [
            generate_images(SUBJECT_COUNT, IMAGE_COUNT, noise=1, seed=seed) for seed in range(3)
        ]
        rows = []
        for row, subject in enumerate(planes[0][1]):
            path = f"{subject}/{row % IMAGE_COUNT}.png"
            save_image(Path("faces", path), np.stack([images[row] for images, _ in planes], 2))
            condition = "gallery" if row % IMAGE_COUNT < 3 else "probe"
            rows.append({"path": path, "subject": subject, "condition": condition})
            for name, (x, y) in LANDMARKS.items():
                rows[-1] |= {f"{name}_x": x, f"{name}_y": y}
        pd.DataFrame(rows).to_csv(MANIFEST, index=False)
        torch.manual_seed(1)
        torch.save((network := Network()).state_dict(), "weights.pt")
        save_file(network.state_dict(), "weights.safetensors")
        yield network.eval()


def run_methods(*methods, **settings):
    return run_verification(MANIFEST, methods=list(methods), **settings)


def build_method(name="net", **features):
    return {"name": name, "features": FEATURES | features, **COSINE}


def get_scores(result, method="net", test="probe"):
    return result.trials[method, test][0].scores


def get_eers(result):
    return result.tables["summary"].groupby("method", sort=False)["eer"].apply(list)


def align_images(size=20):
    """The colour faces, from Pillow and one warp."""
    table = pd.read_csv(MANIFEST)
    pixels = np.stack([Image.open(f"faces/{path}") for path in table["path"]])
    eyes = torch.tensor([LANDMARKS["reye"], LANDMARKS["leye"]]).expand(len(table), 2, 2)
    return align_eyes(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, eyes, size)


@torch.no_grad()
def embed_faces(network, images):
    images = (images - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    return network.pool(network.body(images)).flatten(1)


def score_embeddings(embeddings):
    by_subject = embeddings.unflatten(0, (SUBJECT_COUNT, IMAGE_COUNT))
    references = by_subject[sorted(range(SUBJECT_COUNT), key=str), :3].mean(1)
    return normalize(by_subject[:, 3:].flatten(0, 1)) @ normalize(references).T


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def test_named_extractors_match_plain_torch_and_leave_other_methods_unchanged(network, device):
    result = run_methods(
        build_method(),
        build_method("bgr", mode="bgr", size=28, weights="weights.safetensors"),
        build_method("logits", output="logits"),
        "pca",
        device=device,
    )
    embeddings = embed_faces(network, align_images())
    assert_close(get_scores(result), score_embeddings(embeddings))
    assert_close(get_scores(result, "logits"), score_embeddings(network.head(embeddings.relu())))
    expected = score_embeddings(embed_faces(network, align_images(28).flip(1)))
    assert_close(get_scores(result, "bgr"), expected)
    assert_close(get_scores(result, "pca"), get_scores(run_methods("pca", device=device), "pca"))


def test_colour_faces_are_equalised_only_with_light(network):
    images = load_faces(MANIFEST, size=20, mode="rgb", equalize=True).images
    result = run_methods(build_method() | {"light": "equalize"}, build_method("plain"))
    assert_close(get_scores(result), score_embeddings(embed_faces(network, images)))
    assert (get_scores(result) - get_scores(result, "plain")).abs().max() > 0.01


def test_a_module_sees_each_face_once_in_batches():
    module, batch_sizes = Network(), []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    method = build_method(module=module, weights=None)
    methods = [method, method | {"name": "svm", "subspace": "pca", "scorer": "svm"}]
    run_methods(*methods, split={"gallery_size": 3, "repeats": 2}, protocol="strangers")
    assert batch_sizes == [SUBJECT_COUNT * IMAGE_COUNT]
    assert module.training

    batch_sizes.clear()
    settings = {"data": {"path": MANIFEST}, "methods": methods, "resamples": 100}
    config = validate_settings(VerificationConfig, settings | {"degradations": ["blur"]})
    config.sweep, runner = {"classifier.C": [1, 10]}, PointRunner(CPU, caches_projections=True)
    for point in expand_sweep(config):
        runner.run_point(point.config)
    assert batch_sizes == [SUBJECT_COUNT * IMAGE_COUNT, SUBJECT_COUNT * 2]


def test_features_that_do_not_fit_in_memory_give_the_same_scores(monkeypatch):
    key = {"test": "probe+synthetic-occlusion"}
    expected = get_scores(run_methods(build_method(), degradations=["occlusion"]), **key)
    monkeypatch.setattr("torchface.pipeline.pipeline.get_free_bytes", lambda device: 0)
    assert_close(
        get_scores(run_methods(build_method(), degradations=["occlusion"]), **key), expected
    )


def test_module_instances_of_one_class_stay_distinct_and_are_saved_by_class(network):
    methods = [
        build_method(n, module=m, weights=None) for n, m in (("a", Network()), ("net", network))
    ]
    assert_close(get_scores(run_methods(*methods)), get_scores(run_methods(build_method())))
    config = validate_settings(VerificationConfig, {"methods": methods})
    assert config.methods[1].features.module is network
    assert "module: test_user_methods.Network" in dump_config(config)


def test_loaded_faces_must_suit_the_extractor():
    settings = {"methods": [build_method(), "pca"], "size": 20, "resamples": 100}
    config = validate_settings(VerificationConfig, settings)
    result = study_verification(load_faces(MANIFEST, size=20, mode="rgb"), config, CPU)
    expected = run_methods(build_method(), "pca", size=20)
    assert_close(get_scores(result), get_scores(expected))
    assert get_eers(result)["pca"] == pytest.approx(get_eers(expected)["pca"], abs=0.03)
    for options, message in (
        ({"size": 20}, "mode='rgb'), but these have mode='gray'"),
        ({"size": 32, "mode": "rgb"}, "size=20), but these have size=32"),
        ({"size": 20, "mode": "rgb", "equalize": True}, "equalize=False), but"),
    ):
        with pytest.raises(InputError, match=re.escape(message)):
            study_verification(load_faces(MANIFEST, **options), config, CPU)


def test_arcface_frame_is_the_least_squares_similarity(network):
    x, y = np.array(list(LANDMARKS.values())).T
    one, zero = np.ones(5), np.zeros(5)
    system = np.vstack([np.stack([x, -y, one, zero], 1), np.stack([y, x, zero, one], 1)])
    a, b, *shift = np.linalg.lstsq(system, np.transpose(TEMPLATE).ravel(), rcond=None)[0]
    matrix = np.array([[a, -b, shift[0]], [b, a, shift[1]]])
    pixels = np.asarray(Image.open("faces/p0/0.png"), np.float32) / 255
    expected = cv2.warpAffine(pixels, matrix, (112, 112), borderMode=cv2.BORDER_REPLICATE)
    images = load_faces(MANIFEST, frame="arcface", mode="rgb").images
    # OpenCV may round positions to 1/32 of a pixel.
    np.testing.assert_allclose(images[0].permute(1, 2, 0), expected, atol=0.005)
    expected = score_embeddings(embed_faces(network, images))
    method = build_method(size=None)
    assert_close(get_scores(run_methods("pca", method | {"frame": "arcface"})), expected)
    assert_close(get_scores(run_methods(method, frame="arcface")), expected)


def test_a_method_cannot_set_the_frame_of_face_crops():
    with pytest.raises(InputError, match="frame=arcface needs landmarks"):
        run_methods("pca", build_method() | {"frame": "arcface"}, data={"landmarks": "none"})


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


class GivesNaN(nn.Module):
    def forward(self, images):
        return images.log()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"weights": "absent.pt"}, "no such file: .*absent.pt"),
        ({"weights": "partial.pt"}, "partial.pt.*Missing key.*head.weight"),
        ({"weights": "pickle.pt"}, "pickle.pt is not a plain state dict"),
        ({"output": "avgpool"}, "output=avgpool.*logits, body, pool, head"),
        ({"output": None}, "output=None.*logits"),
        ({"mode": "gray"}, "one for each of the 1 channel"),
        ({"colours": 3}, "colours=3 has no effect with mode=rgb"),
        ({"file": "a.npz"}, "cannot be combined with file"),
        ({"module": Network()}, "weights need module as an import path"),
        ({"module": GivesNaN(), "weights": None, "output": None}, "NaN.* for p0/0.png"),
    ],
)
def test_invalid_extractor_is_an_error_before_any_fit(features, message, network, monkeypatch):
    monkeypatch.setattr(verification, "fit_pipelines", None)
    torch.save({"head.bias": network.head.bias}, "partial.pt")
    torch.save({"head.bias": RunsCode()}, "pickle.pt", pickle_module=pickle)
    with pytest.raises(InputError, match=message):
        run_methods("pca", build_method(**features))
    assert not Path("unpickled").exists()


# Embeddings from a file


@pytest.fixture
def arrays(network):
    order = np.random.default_rng(0).permutation(SUBJECT_COUNT * IMAGE_COUNT)
    paths = pd.read_csv(MANIFEST)["path"].to_numpy(str)
    return paths[order], embed_faces(network, align_images()).numpy()[order]


def run_file(paths, embeddings, stages=COSINE, **settings):
    np.savez("embeddings.npz", paths=paths, embeddings=embeddings)
    return run_methods(
        {"name": "net", "features": {"file": "embeddings.npz"}, **stages}, **settings
    )


@pytest.mark.parametrize(
    "spell_path",
    [
        str,
        str.encode,
        lambda path: f"./{path}",
        lambda path: f"C:\\data\\faces\\{path}".replace("/", "\\"),
        lambda path: str(Path("faces", path).absolute()),
        lambda path: path.removesuffix(".png"),
    ],
)
def test_shuffled_embeddings_give_the_same_scores(spell_path, arrays):
    paths, embeddings = arrays
    paths, embeddings = [*map(spell_path, [*paths, "extra/0.png"])], [*embeddings, embeddings[0]]
    result, expected = run_file(paths, np.array(embeddings, float)), run_methods(build_method())
    assert_close(get_scores(result), get_scores(expected))
    assert get_eers(result)["net"] == get_eers(expected)["net"]


def test_embeddings_go_through_any_subspace_scorer_and_protocol(arrays):
    stages = {"subspace": "lda", "scorer": "plda"}
    settings = {"protocol": "strangers", "split": {"gallery_size": 3, "repeats": 2}}
    expected = get_eers(run_methods(build_method() | stages, **settings))["net"]
    assert get_eers(run_file(*arrays, stages, **settings))["net"] == pytest.approx(expected)


def test_invalid_embeddings_name_the_file_and_the_row(arrays, monkeypatch):
    monkeypatch.setattr(verification, "fit_pipelines", None)
    paths, embeddings = arrays
    with_nan = np.where(np.arange(len(paths))[:, None] >= 7, np.nan, embeddings)
    repeated = [*paths, f"./{paths[2]}"], [*embeddings, embeddings[2]]
    for *values, message in (
        (paths[1:], embeddings[1:], f" has no row for {paths[0]}"),
        ([Path(path).stem + ".png" for path in paths[:1]], embeddings[:1], " has no row for p0/0"),
        (*repeated, f": row {len(paths)} (./{paths[2]}) names the same image"),
        (paths, with_nan, f": row 7 ({paths[7]}) has a NaN"),
        (paths, embeddings.T, ": expected N strings as paths and (N, D) numbers"),
        (paths, embeddings[:, 0], ": expected N strings as paths and (N, D) numbers"),
        ([RunsCode()] * len(paths), embeddings, ": expected the arrays of np.savez"),
    ):
        with pytest.raises(InputError, match=re.escape(f"embeddings.npz{message}")):
            run_file(*values)
    assert not Path("unpickled").exists()


# Scores from a file


def save_scores(**settings):
    """Return the network's result, and the paths of its saved score files."""
    result = run_methods(build_method(), **settings)
    config = VerificationConfig(save_scores=["bob"])
    write_scores(directory := Path("scores"), result.trials, load_faces(MANIFEST, size=8), config)
    return result, directory / f"net-{next(iter(result.trials))[1]}.csv"


@pytest.mark.parametrize("has_pairs", [False, True])
def test_saved_scores_give_the_same_tables(has_pairs):
    pairs = [(f"p{a}/0.png", f"p{b}/1.png", int(a == b)) for a in range(12) for b in range(12)]
    pd.DataFrame(pairs, columns=["path1", "path2", "same"]).to_csv("pairs.csv", index=False)
    settings = {"pairs": "pairs.csv"} if has_pairs else {}
    _, path = save_scores(**settings)
    table = pd.read_csv(path).sample(frac=1, random_state=0)
    table["probe_key"] = "D:\\faces\\" + table["probe_key"].str.replace("/", "\\")
    table[:50].to_csv("first.csv", index=False)
    table[50:].to_csv("second.csv", index=False, sep=";", decimal=",")
    vendor = {"name": "vendor", "scores": ["first.csv", "second.csv"]}
    tables = run_methods(build_method(), vendor, **settings).tables
    summary = tables["summary"][["eer", "eer_low", "eer_high", "auc", "mated", "non_mated"]]
    assert summary.iloc[0].tolist() == summary.iloc[1].tolist()
    assert 0 < summary["eer"][0] < 0.4
    assert tables["comparisons"][["difference", "low", "high"]].to_numpy().tolist() == [[0, 0, 0]]


def test_scores_of_other_trials_name_the_file_and_the_row(monkeypatch):
    table = pd.read_csv(save_scores()[1], dtype=str)
    monkeypatch.setattr(verification, "fit_pipelines", None)

    def replace_cell(column, value):
        return table.assign(**{column: table[column].mask(table.index == 1, value)})

    for changed, message in (
        (table[1:], ": no score for p0/3.png against p0, the first of 1 "),
        (replace_cell("bio_ref_subject_id", "p0"), ", row 3 .*the trial is repeated"),
        (replace_cell("bio_ref_subject_id", "nobody"), ", row 3 .*no such trial"),
        (replace_cell("probe_key", "p0/0.png"), ", row 3 .*no such trial"),
        (replace_cell("probe_key", "p0/9.png"), ", row 3 .*names no image"),
        (replace_cell("probe_subject_id", "p1"), ", row 3 .*probe_subject_id differs"),
        (replace_cell("score", "nan"), ", row 3 .*not a finite number"),
        (replace_cell("score", "high"), ", row 3: score is 'high'"),
    ):
        changed.to_csv("vendor.csv", index=False)
        with pytest.raises(InputError, match=f"vendor.csv{message}"):
            run_methods("pca", {"name": "vendor", "scores": "vendor.csv"})


@pytest.mark.parametrize(
    ("command", "keys", "override", "message"),
    [
        ("evaluate", "features: {file: a.npz}", "degradations=blur", "as degradations requires"),
        ("evaluate", "scores: a.csv", "degradations=blur", "as degradations requires"),
        ("train", "features: {file: a.npz}", "seed=0", "as train requires"),
        ("train", "scores: a.csv", "seed=0", "as train requires"),
        ("evaluate", "scores: a.csv", "split.repeats=2", "one fixed gallery"),
        ("evaluate", "scores: a.csv", "protocol=strangers", "one fixed gallery"),
        ("evaluate", "scores: a.csv, scorer: cosine", "seed=0", "scorer has no effect"),
        ("evaluate", "scores: a.csv", "components=5", "components has no effect"),
        ("evaluate", "features: {file: a.npz}, light: weber", "seed=0", "light has no effect"),
        ("evaluate", "features: {file: a.npz}", "frame=wide", "frame has no effect"),
        ("evaluate", "features: {module: a.b, size: 64}", "size=32", "size has no effect"),
    ],
)
def test_a_method_that_cannot_take_part_is_refused(command, keys, override, message):
    with pytest.raises(InputError, match=message):
        load_config("verification", [f"methods=[{{name: x, {keys}}}]", override], command)


@pytest.mark.parametrize("changed", ["weights", "embeddings", "scores", "instance"])
def test_a_sweep_computes_a_point_again_after_its_input_changes(changed, arrays, tmp_path):
    module, (paths, embeddings), table = Network(), arrays, pd.read_csv(save_scores()[1])
    torch.save(module.state_dict(), "swept.pt")
    np.savez("swept.npz", paths=paths, embeddings=embeddings)
    table.to_csv("swept.csv")
    method = {
        "weights": build_method(weights="swept.pt"),
        "embeddings": {"name": "net", "features": {"file": "swept.npz"}, **COSINE},
        "scores": {"name": "net", "scores": "swept.csv"},
        "instance": build_method(module=module, weights=None),
    }[changed]
    settings = {"data": {"path": MANIFEST}, "methods": [method], "resamples": 100}
    config, store = validate_settings(VerificationConfig, settings), CheckpointStore(tmp_path)
    runner = PointRunner(CPU, caches_projections=changed != "instance")
    before = get_scores(runner.run_point(config, store).result)
    assert runner.run_point(config, store).is_resumed
    module.load_state_dict(Network().state_dict())
    torch.save(module.state_dict(), "swept.pt")
    np.savez("swept.npz", paths=paths, embeddings=embeddings[::-1])
    table.assign(score=-table["score"]).to_csv("swept.csv")
    point = runner.run_point(config, store)
    assert not point.is_resumed
    assert not torch.allclose(get_scores(point.result), before)


# Commands


def write_config(path, *methods, **settings):
    Path(path).write_text(json.dumps({"data": {"path": MANIFEST}, "methods": methods, **settings}))
    return path


def test_evaluate_reports_all_methods_and_its_saved_config_reloads(arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig",
        lambda figure, path, **options: Image.new("RGB", (4, 4)).save(path, "PNG"),
    )
    np.savez("embeddings.npz", paths=arrays[0], embeddings=arrays[1])
    methods = (
        build_method(),
        {"name": "stored", "features": {"file": "embeddings.npz"}, **COSINE},
        {"name": "vendor", "scores": str(save_scores()[1])},
    )
    config = write_config("all.yaml", *methods, resamples=100, show_faces=True)
    assert main(["evaluate", config, f"output={tmp_path}"]) == 0
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert summary["method"].tolist() == ["net", "stored", "vendor"]
    assert summary["eer"].nunique() == 1
    assert "vendor" in (tmp_path / "latex/eer.tex").read_text()
    saved = load_config(tmp_path / "config.yaml", [], "evaluate")
    assert dump_config(saved) == dump_config(load_config(config, [], "evaluate"))


@pytest.mark.filterwarnings("ignore::torchface.errors.DataWarning")
def test_a_colour_model_is_trained_tuned_and_used_with_its_config(network, tmp_path, capsys):
    method = build_method() | {"frame": "arcface"}
    table = pd.read_csv(MANIFEST).filter(regex="^(?!nose|.mouth)")  # --eyes gives only the eyes
    table[: 12 * IMAGE_COUNT].to_csv("faces/training.csv", index=False)
    table[12 * IMAGE_COUNT : -IMAGE_COUNT].to_csv("faces/cohort.csv", index=False)
    config = write_config("model.yaml", "pca", method, build_method("other", output="logits"))
    arguments = ["train", write_config("train.yaml", method), "data.path=faces/training.csv"]
    tuning = ["finetune.steps=2", "finetune.module_learning_rate=0.01", "false_match_rate=null"]
    assert main([*arguments, *tuning, f"output={tmp_path}"]) == 0
    model, tuned = str(tmp_path / "model.safetensors"), Network().eval()
    with pytest.raises(InputError, match="other features"):  # without the normalisation
        Verifier.load(model, features=ModuleFeatures(Network(), output="pool", mode="rgb"))
    options = {"output": "pool", "mode": "rgb", "mean": MEAN, "std": STD}
    Verifier.load(model, features=ModuleFeatures(tuned, **options))  # restores the tuned weights
    assert not torch.equal(tuned.body[0].weight, network.body[0].weight)
    assert torch.equal(tuned.body[1].running_mean, network.body[1].running_mean)
    faces = load_faces("faces/training.csv", size=20, frame="arcface", mode="rgb")
    embeddings = embed_faces(tuned, faces.images)
    expected = torch.cosine_similarity(embeddings[4], embeddings[:3].mean(0), 0)

    def run_command(command, *arguments, status=0):
        capsys.readouterr()
        assert main([command, model, *arguments, "--json", "--config", config]) == status
        return json.loads(capsys.readouterr().out)

    eyes, image = "--eyes=10,12,22,12.5", "faces/p0/4.png"
    decision = run_command("verify", "p0", image, eyes, "--threshold=-1")
    assert decision["score"] == pytest.approx(float(expected), abs=1e-5)
    assert run_command("calibrate", "faces/cohort.csv", "--false-match-rate=0.1")["thresholds"]
    assert run_command("enrol", "new", "faces/p23/0.png", eyes, "--force")["people"] == 13
    (identity,) = run_command("identify", "faces/p23/0.png", eyes, "--threshold=0.99")
    assert identity["name"] == "new"
    assert run_command("remove", "new")["people"] == 12

    modules = set(sys.modules)
    assert main(["verify", model, "p0", image, eyes]) == 2
    assert "--config FILE" in capsys.readouterr().err
    assert set(sys.modules) == modules
    assert b"test_user_methods" not in Path(model).read_bytes()


def test_match_prepares_colour_crops_like_the_gallery(network, tmp_path, capsys):
    config = write_config("crops.yaml", build_method(), false_match_rate=None)
    assert main(["train", config, "data.landmarks=none", f"output={tmp_path}"]) == 0
    images = ["faces/p0/3.png", "faces/p1/4.png"]
    capsys.readouterr()
    arguments = [str(tmp_path / "model.safetensors"), *images, "--threshold=2", "--json"]
    assert main(["match", *arguments, "--config", config]) == 1
    faces = load_faces(images, ["a", "b"], size=20, mode="rgb", landmarks="none")
    expected = torch.cosine_similarity(*embed_faces(network, faces.images), 0)
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(float(expected), abs=1e-5)


def test_a_five_point_model_refuses_probes_with_only_eyes():
    verifier = Verifier("pca", 5).fit(load_faces(MANIFEST, size=16, frame="arcface"))
    with pytest.raises(InputError, match="nose, rmouth, lmouth, and these images have only reye"):
        verifier.score("faces/p0/4.png", eyes=[[10, 12, 22, 12.5]])
    with pytest.raises(InputError, match="aligned in the arcface frame"):
        verifier.score(load_faces(MANIFEST, size=16))
