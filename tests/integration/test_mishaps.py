"""Common user errors give the correct result, or an error message that names the cause."""

import json
import os
import random
import re
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import (
    CPU,
    generate_images,
    generate_tensors,
    run_verification,
    save_image,
    write_dataset,
)
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from torchface import DataWarning, InputError, Verifier, load_faces
from torchface.commands.main import main
from torchface.config import VerificationConfig, dump_config, load_config
from torchface.data.images import read_image
from torchface.data.sample import load_sample_manifest
from torchface.report.output_directory import lock_output_directory

SMALL = ["methods=pca", "size=32", "components=40"]
TRAIN = ["train", "train", "data.path=faces", *SMALL]
EVALUATE = ["evaluate", "quickstart", "data.path=faces", "resamples=100", *SMALL]
read_orl = load_sample_manifest().reader


@pytest.fixture(autouse=True)
def _write_faces(tmp_path, monkeypatch):
    """Write seven subjects of the sample set to `faces/`, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    for subject in range(1, 8):
        for image_number in range(1, 11):
            save_image(
                Path(f"faces/s{subject}/{image_number}.pgm"),
                read_orl(f"s{subject}/{image_number}.pgm"),
            )


@pytest.fixture
def run_failing_command(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        assert main([str(word) for word in arguments]) == 2
        return capsys.readouterr().err

    return run_command


@pytest.fixture(scope="module")
def sample():
    return load_faces(size=32)


class TestThresholdCalibration:
    @pytest.mark.parametrize("subject_count", [6, pytest.param(14, marks=pytest.mark.slow)])
    @pytest.mark.parametrize(("name", "relabelled_count"), [("twin", 4), ("s5", 1)])
    def test_a_wrong_label_is_reported_and_keeps_the_threshold(
        self, subject_count, name, relabelled_count, sample
    ):
        faces = sample.select(np.arange(10 * subject_count - (2 if subject_count > 9 else 0)))
        image_number, labels = (
            faces.table["image"].astype(int).to_numpy(),
            np.array(faces.labels, object),
        )
        extra = np.flatnonzero((labels == "s2") & (image_number > 5))[:relabelled_count]
        probes = faces.select((image_number > 5) & ~np.isin(labels, ["s2", "s5"]))

        def count_identified(rows):
            model = Verifier(components=60).fit(
                faces.select(rows), labels[rows], false_match_rate=0.02
            )
            return sum(
                a.name == b for a, b in zip(model.identify(probes), probes.labels, strict=True)
            )

        before, labels[extra] = count_identified(np.flatnonzero(image_number <= 5)), name
        with pytest.warns(DataWarning) as caught:
            after = count_identified(np.union1d(np.flatnonzero(image_number <= 5), extra))
        (message,) = (str(warning.message) for warning in caught)
        assert set(re.findall(r"(?:labelled|show) (s\d+|twin)", message)) == {name, "s2"}
        assert after >= 0.8 * before > 0

    def test_two_names_in_one_fold_are_reported(self):
        images, labels = generate_tensors(
            subject_count=20, images_per_subject=8, side=16, noise=0.5
        )
        labels = [f"{row // 8:02}" for row in range(160)]
        labels[4:8] = ["09b"] * 4  # ten positions after 00
        with pytest.warns(DataWarning, match="(00|09b), but seems to show (00|09b)"):
            Verifier("pca").fit(images, labels, false_match_rate=0.01)

    def test_a_small_gallery_gets_a_conservative_threshold(self):
        images, labels = generate_tensors(
            subject_count=100, images_per_subject=15, side=12, noise=0.8
        )
        rates = []
        for start in range(0, 1500, 75):
            gallery_rows = slice(start, start + 75)
            with suppress(InputError):  # the threshold would reject most enrolment images
                model = Verifier("pca")
                model.fit(images[gallery_rows], labels[gallery_rows], false_match_rate=0.01)
                scores = model.score(torch.cat([images[:start], images[start + 75 :]]))
                rates.append(float((scores >= model.thresholds.verify).float().mean()))
        assert len(rates) >= 10
        assert np.mean(rates) < 0.015

    def test_the_expected_rejection_rate_is_near_the_real_one(self):
        images, labels = generate_tensors(
            subject_count=40, images_per_subject=16, side=12, noise=1.6
        )
        model = Verifier("pca").fit(images[::2], labels[::2], false_match_rate=0.01)
        is_mated = np.array(labels[1::2])[:, None] == np.array(model.people)
        rejected = (model.score(images[1::2])[is_mated] < model.thresholds.verify).float().mean()
        assert 0.05 < rejected < 0.9
        assert model.thresholds.false_non_match_rate == pytest.approx(float(rejected), abs=0.15)

    def test_training_prints_the_expected_rejection_rate(self, capsys):
        assert main([*TRAIN, "output=o"]) == 0
        assert re.search(r"verify: threshold .*, FNMR \d", capsys.readouterr().out)

    @pytest.mark.parametrize("method", ["pca", "fgpca", "pgpca"])
    def test_a_blank_face_matches_no_subject(self, method):
        model = Verifier(method).fit(load_faces("faces", size=32), false_match_rate=0.01)
        noise = np.random.default_rng(0).normal(6, 1.5, (112, 92)).clip(0).astype(np.uint8)
        hot = np.full((112, 92), 128, np.uint8)
        hot[5, 5] = 255
        for image in (Image.new("L", (92, 112)), noise, hot):
            with pytest.raises(InputError, match="blank"):
                model.identify(image)
        flat = torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1).expand(3, 1, 32, 32)
        assert (model.score(flat) < model.thresholds.verify).all()
        with pytest.raises(InputError, match="infinite"):
            model.score(flat + torch.inf)

    def test_normalize_rejects_two_subjects(self):
        images, labels = generate_tensors(subject_count=2)
        with pytest.raises(InputError, match="normalize needs at least 3"):
            Verifier("pca", normalize=True).fit(images, labels).score(images)


class TestInapplicableSettings:
    @pytest.mark.parametrize(
        "arguments",
        [
            [*TRAIN, "fmr=0.003"],
            [*TRAIN, "protocol=strangers"],
            [*TRAIN, "finetune.learning_rate=0.1"],
            [*EVALUATE, "finetune.steps=50"],
            [*EVALUATE, "false_match_rate=0.01"],
            [*EVALUATE, "bank.sigma=3"],
            [*EVALUATE, "classifier.scorer=cosine", "classifier.C=1"],
            [*EVALUATE, "pairs=p.csv", "split.people=3"],
            [*EVALUATE, "data.root=faces"],
            [*EVALUATE, "threshold_from=probe"],
            ["evaluate", "quickstart", "model=m", "equalize=false"],
            ["evaluate", "quickstart", "model=m", "size=128"],
            ["evaluate", "quickstart", "model=m", "classifier.whiten=0"],
            ["evaluate", "image_size", "measures=mi", "neighbours=3"],
            ["train", "train", "data.layout=orl"],
            ["inspect", "faces", "signatures=a.xml"],
        ],
        ids=lambda arguments: arguments[-1],
    )
    def test_commands(self, arguments, run_failing_command):
        assert f"{arguments[-1].split('=')[0]} has no effect" in run_failing_command(*arguments)
        assert not list(Path().glob("runs/*"))

    def test_a_user_config_is_rejected_and_a_saved_config_warns(self):
        Path("mine.yaml").write_text("methods: [pca]\nbank: {sigma: 3}\n")
        with pytest.raises(InputError, match=r"bank\.sigma has no effect"):
            load_config("mine.yaml", [], "evaluate")
        Path("saved.yaml").write_text(dump_config(load_config("mine.yaml")))
        with pytest.warns(DataWarning, match=r"bank\.sigma has no effect"):
            assert load_config("saved.yaml", [], "evaluate") == VerificationConfig(methods=["pca"])

    @pytest.mark.parametrize(
        "call",
        [
            lambda: Verifier("pca", bank={"sigma": 3}),
            lambda: Verifier(scorer="cosine", C=1),
            lambda: Verifier("pca").fit(*generate_tensors(), tuned_on=["p0"]),
            lambda: load_faces(*generate_images(), layout="orl"),
            lambda: load_faces(generate_images(1, 1)[0], eyes=[[9, 9, 20, 9]], landmarks="none"),
            lambda: load_faces(root="faces"),
        ],
    )
    def test_python_calls(self, call):
        with pytest.raises(InputError, match="has no effect"):
            call()

    def test_a_blank_path_does_not_select_the_sample_set(self, run_failing_command):
        Path("blank.yaml").write_text("data:\n  path:\n")
        assert "data.path has no value" in run_failing_command("train", "train", "data.path=")
        assert "cannot be blank" in run_failing_command("train", "blank.yaml")

    def test_resuming_requires_the_same_settings(self, run_failing_command):
        tune = [*TRAIN, "methods=dgpca", "finetune.people=3", "false_match_rate=null", "output=o"]
        assert main([*tune, "finetune.steps=2"]) == 0
        for path in Path("o").glob("*.*"):
            if path.name != "checkpoint.safetensors":
                path.unlink()
        resume = [*tune, "finetune.steps=2", "finetune.resume=true"]
        for change in ("size=16", "equalize=false"):
            assert "other data or settings" in run_failing_command(*resume, change)
        assert "past finetune.steps" in run_failing_command(*resume, "finetune.steps=1")
        assert main(resume) == 0


class TestDuplicates:
    @staticmethod
    def export_jpeg(name, scale=1.0):
        image = Image.open(name)
        copy = Path(name).with_suffix(".jpg")
        image.resize([round(side * scale) for side in image.size]).save(copy, quality=75)
        return copy

    @pytest.mark.parametrize("scale", [0.5, 1, 1.1])
    def test_a_recompressed_or_resized_copy_is_a_duplicate(self, scale):
        copies = [self.export_jpeg(f"faces/s{subject}/1.pgm", scale) for subject in range(1, 8)]
        expected = [[f"{c.parent.name}/1.jpg", f"{c.parent.name}/1.pgm"] for c in copies]
        assert load_faces("faces").duplicates == expected

    def test_a_gallery_duplicate_is_rejected_as_a_probe_of_a_study_or_of_a_model(
        self, run_failing_command
    ):
        assert main([*TRAIN, "output=m"]) == 0
        rows = [f"{self.export_jpeg(f'faces/s{p}/1.pgm')},s{p},probe" for p in (1, 2)]
        Path("probes.csv").write_text("\n".join(["path,subject,condition", *rows]))
        saved = "evaluate", "quickstart", "data.path=probes.csv", "model=m/model.safetensors"
        assert "1.jpg): this probe is in the gallery too" in run_failing_command(*saved)
        rows += [f"faces/s{p}/1.pgm,s{p},gallery" for p in (1, 2)]
        Path("both.csv").write_text("\n".join(["path,subject,condition", *rows]))
        assert "in the gallery and among the probes" in run_failing_command(
            *EVALUATE, "data.path=both.csv"
        )

    def test_a_copy_counts_once_under_conditions_and_pairs(self):
        manifest = write_dataset(Path("set"))
        table = pd.read_csv(manifest)
        before = run_verification(manifest, methods=["pca"]).tables["results"]
        pd.concat([table, table.iloc[[0, 4]]]).to_csv(manifest, index=False)
        assert run_verification(manifest, methods=["pca"]).tables["results"].equals(before)
        pairs = ["p0/0.png,p0/1.png,1", "p0/1.png,p0/0.png,1", "p0/0.png,p1/0.png,0"]
        Path("pairs.csv").write_text("\n".join(["path1,path2,same", *pairs]))
        assert (
            run_verification(manifest, methods=["pca"], pairs="pairs.csv")
            .tables["results"]
            .mated[0]
            == 1
        )

    def test_a_model_recognises_duplicates_of_uncropped_images(self, face_sets):
        paths = sorted(face_sets.glob("gt/s[03]*/0[1-2].jpg"))
        model = Verifier("pca").fit(paths, [path.parent.name for path in paths])
        assert (
            model.knows(load_faces([Image.open(p).resize((320, 240)) for p in paths])).mean() > 0.9
        )
        assert not model.knows(load_faces(sorted(face_sets.glob("gt/s[03]*/0[3-6].jpg")))).any()

    def test_captures_by_one_fixed_camera_are_distinct(self, face_sets):
        faces = load_faces(face_sets / "gt", landmarks="none")
        assert faces.duplicates == [["s19/08.jpg", "s19/14.jpg"], ["s19/11.jpg", "s19/15.jpg"]]


class TestLabels:
    def test_pandas_columns_with_any_index(self):
        table = pd.DataFrame(
            {"path": [f"faces/s{p}/1.pgm" for p in range(1, 8)], "subject": range(7)}
        )
        table = table.sample(frac=0.75, random_state=0)
        faces = load_faces(table.path, table.subject)
        assert faces.images.equal(load_faces(list(table.path)).images)
        assert faces.labels == [str(subject) for subject in table.subject]
        with pytest.raises(InputError, match="different orders"):
            load_faces(table.path, table.subject.sort_index())

    def test_datasets_that_were_reordered_subset_joined_or_transformed(self):
        dataset = ImageFolder("faces")
        random.Random(0).shuffle(dataset.samples)
        names = [Path(path).parent.name for path, _ in dataset.samples]
        assert load_faces(dataset).labels == names
        assert load_faces(Subset(dataset, [5, 2])).labels == [names[5], names[2]]
        save_image(Path("more/zoe/1.pgm"), read_orl("s30/1.pgm"))
        assert load_faces(ConcatDataset([dataset, ImageFolder("more")])).labels == [*names, "zoe"]
        shifted = ImageFolder("faces", target_transform=lambda number: (number + 1) % 7)
        assert load_faces(shifted).labels[::10] == list("1234560")
        by_value = TensorDataset(
            generate_tensors(subject_count=3, images_per_subject=1)[0], torch.tensor([1, 2, 3])
        )
        by_value.classes = [1, 2, 3]
        assert load_faces(by_value).labels == ["1", "2", "3"]

    @pytest.mark.parametrize("missing", [None, np.nan, pd.NA])
    def test_a_missing_label_is_not_a_subject(self, missing):
        images, labels = (
            generate_tensors(subject_count=3, images_per_subject=2)[0],
            pd.Series([1, 1, 2, 2, missing, missing]),
        )
        assert Verifier("pca").fit(images, labels).people == [1, 2]
        assert Verifier("pca").fit(load_faces(images, labels)).people == ["1", "2"]

    def test_a_subdirectory_or_an_earlier_run_is_not_a_subject(self):
        assert main([*EVALUATE, "output=faces/runs/one"]) == 0
        assert len(set(load_faces("faces").labels)) == 7
        os.renames("faces/s1/10.pgm", "faces/s1/new/10.pgm")
        with pytest.raises(InputError, match="s1/new/, which may be a subject or a subdirectory"):
            load_faces("faces")

    def test_ambiguous_flat_names_are_rejected(self):
        for image_number, name in enumerate(("a_2024-01-01", "a_2024-02-01", "b_2024-01-01"), 1):
            save_image(Path(f"flat/{name}.pgm"), read_orl(f"s1/{image_number}.pgm"))
        with pytest.raises(InputError, match="may be two subjects, or both a"):
            load_faces("flat", layout="flat")

    def test_excluded_images_are_named(self):
        rows = [f"s{p}/{n}.pgm,s{p}" for p in range(1, 7) for n in range(1, 11)]
        Path("faces/manifest.csv").write_text("\n".join(["path,subject", *rows]))
        with pytest.warns(DataWarning, match=r"manifest.csv lacks 10 image\(s\): s7/1.pgm"):
            assert len(load_faces("faces").skipped) == 10
        Path("faces/s1/new.HEIC").touch()
        with pytest.warns(DataWarning, match="s1/new.HEIC"):
            load_faces("faces", layout="folders")

    @pytest.mark.parametrize("other", ["ann lee", "Ann  Lee", "Ann_Lee", "Ａnn Lee"])
    def test_names_that_differ_only_in_case_or_spacing(self, other, run_failing_command):
        images, labels = (
            generate_tensors(subject_count=3, images_per_subject=1)[0],
            ["Ann Lee", other, "bo"],
        )
        for call in (load_faces, Verifier("pca").fit):
            with pytest.raises(InputError, match="differ only in case or spacing"):
                call(images, labels)
        rows = ["bio_ref_subject_id,probe_subject_id,score", f"Ann Lee,{other},1", "bo,bo,2"]
        Path("s.csv").write_text("\n".join(rows), "utf-8")
        assert "differ only in case" in run_failing_command("metrics", "s.csv")

    def test_names_in_a_model_and_in_later_data(self, run_failing_command):
        assert main([*TRAIN, "output=m", "split.gallery_size=8"]) == 0
        Path("faces/s1").rename("faces/S1")
        saved = "evaluate", "quickstart", "data.path=faces", "model=m/model.safetensors"
        assert "'s1' and 'S1' differ only in case" in run_failing_command(*saved)
        verify = "verify", "m/model.safetensors", "S1", "faces/S1/1.pgm"
        assert "did you mean 's1'" in run_failing_command(*verify)

    def test_paths_from_a_mac_and_names_that_are_not_utf_8(self):
        Path("faces/s1").rename("faces/Zoe\u0308")
        Path("list.csv").write_text("path,subject\nfaces/Zo\xeb/1.pgm,Z\n", "utf-8")
        assert len(load_faces("list.csv")) == 1
        Path("faces/s2").rename(os.fsdecode(b"faces/Ren\xe9"))
        Path("faces").rename(root := os.fsdecode(b"caf\xe9"))
        assert main([*EVALUATE, f"data.path={root}", "save_scores=bob", "output=o"]) == 0
        assert {"Zo\xeb", r"Ren\xe9"} < set(pd.read_csv("o/split.csv")["subject"])


class TestExitStatus:
    @pytest.mark.parametrize(
        "error", [torch.OutOfMemoryError("CUDA out of\nmemory"), MemoryError(), SystemExit(1)]
    )
    def test_any_failure_is_one_line_and_status_2(self, error, monkeypatch, run_failing_command):
        def raise_error(*args):
            raise error

        monkeypatch.setattr(Verifier, "load", raise_error)
        (line,) = run_failing_command("verify", "model", "s1", "image.jpg").splitlines()
        assert type(error).__name__ in line

    def test_unwritable_stdout_gives_status_2(self):
        assert main([*TRAIN, "output=o"]) == 0
        arguments = [sys.executable, "-m", "torchface", "verify", "o/model.safetensors", "s1"]
        with Path("/dev/full").open("w") as full:
            process = subprocess.run(
                [*arguments, "faces/s2/1.pgm"], stdout=full, stderr=subprocess.PIPE
            )
        assert (process.returncode, len(process.stderr.splitlines())) == (2, 1)

    def test_a_closed_pipe_loses_no_output_file(self):
        reader, writer = os.pipe()
        os.close(reader)
        command = [sys.executable, "-m", "torchface", *EVALUATE, "output=o"]
        assert subprocess.run(command, stdout=writer).returncode == 2
        os.close(writer)
        assert Path("o/results.csv").exists()


class TestPixelsAndCoordinates:
    def test_16_bit_images(self):
        levels = read_orl("s1/1.pgm").astype(np.uint16)
        hot = levels * 16
        hot[0, :3] = 65535
        cv2.imwrite("hot.png", hot)
        expected = load_faces([read_orl("s1/1.pgm")]).images
        assert (load_faces(["hot.png"]).images - expected).abs().mean() < 0.01
        for suffix in ("png", "tif", "ppm"):
            cv2.imwrite(f"full.{suffix}", np.dstack([levels * 257] * 3))
            assert load_faces([f"full.{suffix}"]).images.equal(expected)
            cv2.imwrite(f"dim.{suffix}", np.dstack([levels * 4] * 3))
            with pytest.raises(InputError, match="16-bit colour"):
                load_faces([f"dim.{suffix}"])

    def test_white_is_zero(self):
        levels = read_orl("s1/1.pgm").astype(np.uint16) * 257
        Image.fromarray(65535 - levels).save("a.tif")
        black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
        Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(black_is_zero, white_is_zero))
        np.testing.assert_allclose(read_image("a.tif"), levels / 65535, atol=1e-6)

    def test_a_rotated_image_with_an_invalid_exif_tag(self):
        tags = struct.pack("<HHIIHHIIIii", 274, 3, 1, 6, 282, 10, 1, 38, 0, -1, 0)
        rotated = Image.fromarray(np.rot90(read_orl("s1/1.pgm")))
        rotated.save("a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags, quality=100)
        np.testing.assert_allclose(read_image("a.jpg"), read_orl("s1/1.pgm").astype(int), atol=3)

    def test_faces_on_another_scale(self, sample):
        scales = [lambda x: x, lambda x: 255 * x, lambda x: 2 * x - 1, lambda x: x / 255]
        for fitted in scales:
            model = Verifier("pca").fit(fitted(sample.images[:30]), sample.labels[:30])
            assert model.score(fitted(sample.images[30:])).isfinite().all()
            for other in (scale for scale in scales if scale is not fitted):
                with pytest.raises(InputError, match="scale them alike"):
                    model.score(other(sample.images[30:]))

    def test_a_colour_image_is_not_read_as_a_batch(self):
        model = Verifier("pca").fit(load_faces("faces", size=32))
        image = (read_orl("s1/1.pgm")[..., None] * [1, 0.8, 0.6]).astype(np.uint8)
        assert len(load_faces(image)) == len(model.score(torch.tensor(image).permute(2, 0, 1))) == 1
        assert len(model.score(np.stack([read_orl(f"s1/{n}.pgm") for n in (1, 2, 3)]))) == 3

    @pytest.mark.parametrize("factor", [100 / 276, 0.5, 0.75, 1.25])
    def test_landmarks_in_other_units(self, factor, face_sets):
        table = pd.read_csv(face_sets / "muct/manifest.csv").head(30)
        table[table.filter(regex="_[xy]$").columns] *= factor
        table[table.filter(regex="_[xy]$").max(axis=1) < 263].to_csv(
            "m.csv", index=False
        )  # the rows whose landmarks are still inside
        with pytest.raises(InputError, match="the landmarks miss the face"):
            load_faces("m.csv", root=face_sets / "muct", device=CPU)

    def test_one_image_with_eyes_in_percent(self, face_sets):
        with pytest.raises(InputError, match="the landmarks miss the face"):
            load_faces([face_sets / "gt/s01/01.jpg"], eyes=[[45, 45, 55, 45]])


class TestOutputFiles:
    def test_two_runs_cannot_lock_one_directory(self, run_failing_command):
        with lock_output_directory(Path("o").absolute(), "first"):
            assert "another run is writing" in run_failing_command(*TRAIN, "output=o")
        assert main([*TRAIN, "output=o"]) == 0

    def test_a_failed_run_removes_its_output_directory(self, run_failing_command):
        assert "has none" in run_failing_command(
            *TRAIN, "finetune.steps=2", "false_match_rate=null", "output=o"
        )
        assert not Path("o").exists()

    def test_existing_files_are_not_overwritten(self, run_failing_command):
        before = Path("faces/s1/1.pgm").read_bytes()
        assert "not an earlier sheet" in run_failing_command(
            "inspect", "faces", "--sheet", "faces/s1/1.pgm"
        )
        assert Path("faces/s1/1.pgm").read_bytes() == before
        assert [main(["inspect", "faces", "--sheet", "sheet.png"]) for _ in range(2)] == [0, 0]

        def write_conflicting_files():
            with lock_output_directory(Path("o"), "run") as (output, stage):
                (stage / "results.csv").write_text("ours")
                (output / "results.csv").write_text("theirs")

        with pytest.raises(InputError, match="is not this run's"):
            write_conflicting_files()
        assert {path.read_text() for path in Path("o").rglob("*.csv")} == {"ours", "theirs"}

    def test_an_error_in_the_report_loses_no_results(self, monkeypatch, run_failing_command):
        monkeypatch.setattr("torchface.report.verification.plot_rates", lambda *_: 1 / 0)
        assert "figures: ZeroDivisionError" in run_failing_command(*EVALUATE, "output=o")
        assert pd.read_csv("o/results.csv")["mated"].item() == 42
        assert json.loads(Path("o/run.json").read_text())["people"] == 7
