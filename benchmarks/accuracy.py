"""Measure the figures of docs/results.md that no single config gives.

DIRECTORY holds `orl`, `muct`, `yaleb` and `gt`, each with a manifest, and `lfw`.
"""

import argparse
import copy
import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchface import InputError, Verifier, equal_error_rate, load_faces
from torchface.backend.devices import choose_device
from torchface.config import Data, Finetune, VerificationConfig
from torchface.data import Faces
from torchface.experiment.loading import load_model_faces
from torchface.measures import draw_people, percentile_interval, resampled_eer
from torchface.studies import study_verification
from torchface.verifier.finetuning import finetune_verifier

TESTS = {
    "orl": ["probe"],
    "muct": ["new-light", "small-turn", "large-turn"],
    "yaleb": ["side-light", "grazing-light", "top-light"],
}
DEVICE = choose_device("auto")
TARGET_RATE = 0.01
SEEDS = range(100, 110)
COHORT_SUBJECT_COUNT, COHORT_IMAGE_COUNT = 15, 6
MAX_ENROLLED_COUNT, ENROLMENT_IMAGE_COUNT = 25, 4

Row = dict[str, object]


def select_half(faces: Faces, index: int) -> Faces:
    """Every other subject by name. `robust` was chosen on half 0."""
    return faces.select(np.isin(faces.labels, sorted(set(faces.labels))[index::2]))


def find_mated(labels: list[str], subjects: list[str]) -> Tensor:
    return torch.tensor(np.array(labels)[:, None] == np.array(subjects))


def compute_percentage(mask: Tensor) -> float:
    return 100 * float(mask.double().mean())


def print_means(rows: list[Row], keys: list[str]) -> None:
    table = pd.DataFrame(rows).groupby(keys, sort=False).mean()
    print(table.round(2).to_string(), flush=True)


def measure_halves(directory: Path) -> None:
    """`robust` on the subjects that it was chosen on, on the others, and on all."""
    data_sets = {name: load_faces(directory / name) for name in TESTS}
    subsets = {"first half": 0, "other half": 1, "all": None}
    for protocol, (title, index) in itertools.product(("enrolled", "strangers"), subsets.items()):
        summaries = []
        for name, faces in data_sets.items():
            config = VerificationConfig(
                methods=["robust"], components=[200], tests=TESTS[name], protocol=protocol
            )
            subset = faces if index is None else select_half(faces, index)
            summaries.append(study_verification(subset, config, DEVICE).tables["summary"])
        table = 100 * pd.concat(summaries).set_index("test")[["eer", "eer_low", "eer_high"]]
        print(f"{protocol}, {title}: mean {table['eer'].mean():.2f}\n{table.round(2)}", flush=True)


def measure_baselines(directory: Path) -> None:
    """The mean EER of `dgpca` at the gallery's rank, with equalisation and with Tan-Triggs."""
    methods = ["dgpca", {"name": "dgpca, Tan-Triggs", "base": "dgpca", "light": "tan-triggs"}]
    rows = []
    for name, tests in TESTS.items():
        faces = load_faces(directory / name, equalize=False)
        for protocol in ("enrolled", "strangers"):
            config = VerificationConfig(
                methods=methods, components=["all"], tests=tests, protocol=protocol, wavelets=False
            )
            summary = study_verification(faces, config, DEVICE).tables["summary"]
            rows += [
                {"method": row.method, "protocol": protocol, "EER": 100 * row.eer}
                for row in summary.itertuples()
            ]
    print_means(rows, ["method", "protocol"])


def measure_training(directory: Path) -> None:
    """Train on the gallery of some MUCT subjects. All images of the others claim every name."""
    faces, rows = load_faces(directory / "muct"), []
    is_gallery = faces.table["condition"].to_numpy() == "gallery"
    for method, subject_count in itertools.product(("pca", "dgpca", "robust"), (5, 10, 25, 55)):
        for seed in SEEDS:
            subjects = np.random.default_rng(seed).permutation(sorted(set(faces.labels)))
            is_enrolled = np.isin(faces.labels, subjects[:subject_count])
            rows.append(row := {"method": method, "subjects": subject_count, "refused": 100})
            try:
                gallery = faces.select(is_enrolled & is_gallery)
                model = Verifier(method).to(DEVICE).fit(gallery, false_match_rate=TARGET_RATE)
            except InputError:
                continue
            scores, is_mated = model.score(faces).cpu(), find_mated(faces.labels, model.people)
            verify, identify = (x.cpu() for x in model.thresholds_by_person())
            is_accepted, is_named = scores >= verify, (scores >= identify).any(1)
            is_identified = is_named & is_mated.gather(1, scores.argmax(1, keepdim=True))[:, 0]
            row |= {
                "refused": 0,
                "FMR": compute_percentage(is_accepted[~is_enrolled]),
                "FMR, frontal": compute_percentage(is_accepted[~is_enrolled & is_gallery]),
                "FNMR": compute_percentage(~is_accepted[~is_gallery][is_mated[~is_gallery]]),
                "identify refused": 100 * bool(identify.isinf().all()),
            }
            if identify.isfinite().all():
                row |= {
                    "stated FPIR": 100 * model.thresholds.false_identification_rate,
                    "FPIR": compute_percentage(is_named[~is_enrolled]),
                    "FPIR, frontal": compute_percentage(is_named[~is_enrolled & is_gallery]),
                    "FNIR": compute_percentage(~is_identified[is_enrolled & ~is_gallery]),
                }
    print_means(rows, ["method", "subjects"])


def measure_cohorts(directory: Path) -> None:
    """Calibrate a model of LFW on 15 subjects of another source, and test it on the others."""
    rows = []
    for model in fit_lfw_models(directory / "lfw"):
        for name in ("gt", "muct", "orl"):
            faces = load_model_faces(Data(path=directory / name), model)
            batches = map(faces.stored.select, torch.arange(len(faces)).split(256))
            with torch.no_grad():
                embeddings = torch.cat([model.pipeline.embed_faces(x) for x in batches], 1)
            for seed in SEEDS:
                rates = run_cohort_draw(copy.deepcopy(model), faces, embeddings, seed)
                rows.append({"method": model.description.method, "source": name} | rates)
    print_means(rows, ["method", "source"])


def fit_lfw_models(directory: Path) -> Iterator[Verifier]:
    """A weak model on four images each of 40 subjects, and `wild` on all of LFW."""
    by_subject = (sorted(path.glob("*.jpg")) for path in sorted(directory.glob("*/")))
    paths = [path for images in by_subject if len(images) >= 4 for path in images[:4]][: 4 * 40]
    gallery = load_faces(paths, [path.parent.name for path in paths], landmarks="detect")
    yield Verifier("dgpca", scorer="cosine").to(DEVICE).fit(gallery, enrol=False)
    gallery = load_faces(directory, layout="lfw", frame="wide")
    yield Verifier("wild").to(DEVICE).fit(gallery, enrol=False)


@torch.no_grad()
def run_cohort_draw(model: Verifier, faces: Faces, embeddings: Tensor, seed: int) -> Row:
    """The rates of one random cohort. `embeddings` saves extracting each image's features again."""
    rng, labels = np.random.default_rng(seed), np.array(faces.labels)
    subjects = rng.permutation(np.unique(labels))
    shuffled_rows = {name: rng.permutation(np.flatnonzero(labels == name)) for name in subjects}
    cohort, others = np.split(subjects, [COHORT_SUBJECT_COUNT])
    cohort_rows = np.concatenate([shuffled_rows[name][:COHORT_IMAGE_COUNT] for name in cohort])
    try:
        model.calibrate(faces.select(cohort_rows), false_match_rate=TARGET_RATE, verbose=False)
    except InputError:
        return {"refused": 100}

    is_probe, refusal_count = np.isin(labels, others), 0
    probes = embeddings[:, is_probe]
    pair_scores = model.pipeline.matcher.score_references(probes, probes).cpu()
    is_mated = find_mated(labels[is_probe], labels[is_probe])
    mated, non_mated = pair_scores[is_mated.triu(1)], pair_scores[~is_mated]
    rates = compute_rates("match", mated, non_mated, *[torch.tensor(model.thresholds.match)] * 2)

    for name in others[:MAX_ENROLLED_COUNT]:
        is_probe[enrolment_rows := shuffled_rows[name][:ENROLMENT_IMAGE_COUNT]] = False
        try:
            model.enrol(name, faces.select(enrolment_rows))
        except InputError:  # wrongly taken for an enrolled subject
            refusal_count += 1
            model.enrol(name, faces.select(enrolment_rows), force=True)
    scores = model.pipeline.matcher(embeddings[:, is_probe]).cpu()
    is_mated = find_mated(labels[is_probe], model.people)
    verify, identify = (x.cpu().expand_as(scores) for x in model.thresholds_by_person())
    trials = scores[is_mated], scores[~is_mated], verify[is_mated], verify[~is_mated]
    rates |= compute_rates("verify", *trials)
    if identify.isfinite().all():  # each probe counts as non-enrolled, without its own template
        rates["stated FPIR"] = 100 * model.thresholds.false_identification_rate
        rates["FPIR"] = compute_percentage(((scores >= identify) & ~is_mated).any(1))
    return {"refused": 0, "enrolments refused": 100 * refusal_count / len(model.people)} | rates


def compute_rates(
    title: str, mated: Tensor, non_mated: Tensor, mated_limits: Tensor, non_mated_limits: Tensor
) -> Row:
    """The rates at the model's thresholds, and the FNMR where the FMR is exactly on target."""
    ideal_threshold = float(np.quantile(non_mated, 1 - TARGET_RATE))
    return {
        f"{title} FMR": compute_percentage(non_mated >= non_mated_limits),
        f"{title} FNMR": compute_percentage(mated < mated_limits),
        f"{title} ideal FNMR": compute_percentage(mated < ideal_threshold),
    }


def measure_finetuning(directory: Path) -> None:
    """Learn the wavelets on one half of MUCT's subjects, then enrol and test the other half."""
    faces = load_faces(directory / "muct")
    training, held_out = select_half(faces, 0).where(condition="gallery"), select_half(faces, 1)
    probes = held_out.select(held_out.table["condition"] != "gallery")
    for method in ("pgpca", "robust"):
        tuned, rates = Verifier(method).to(DEVICE), []
        is_member = find_mated(training.labels, sorted(set(training.labels))).T
        losses = finetune_verifier(tuned, training.stored, is_member, Finetune(steps=60))
        for model in (Verifier(method).to(DEVICE), tuned):
            scores = model.fit(held_out.where(condition="gallery")).score(probes).cpu()
            is_mated = find_mated(probes.labels, model.people)
            subjects = is_mated.byte().argmax(1, keepdim=True).expand_as(is_mated)
            trials = scores[is_mated], scores[~is_mated], subjects[is_mated], subjects[~is_mated]
            rates.append(resampled_eer(*trials, draw_people(len(model.people))))
            print(f"{method}: EER {100 * equal_error_rate(*trials[:2]).rate:.2f}")
        change = 100 * torch.stack(percentile_interval(rates[1] - rates[0])).numpy()
        first, last = np.mean(losses[:15]), np.mean(losses[-15:])
        print(f"95% of the change: {change.round(2)}; loss {first:.3f} to {last:.3f}", flush=True)


if __name__ == "__main__":
    functions = (
        measure_halves,
        measure_baselines,
        measure_training,
        measure_cohorts,
        measure_finetuning,
    )
    studies = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    options = parser.parse_args()
    warnings.simplefilter("once")
    studies[options.study](options.directory)
