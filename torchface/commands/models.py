"""The commands that train, use and edit a saved model."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchface.backend.devices import choose_device
from torchface.commands import FAILED, REJECTED, print_json
from torchface.config import Data, apply_overrides, validate_settings
from torchface.data.images import SUFFIXES
from torchface.errors import InputError
from torchface.experiment.loading import import_model_features, load_model_faces
from torchface.verifier import Decision, Verifier


def run_train(options: argparse.Namespace) -> int:
    from torchface.experiment.training import train_model
    from torchface.report.terminal import show_progress

    with show_progress():
        result = train_model(options.settings, Path(options.config).stem)
    if result:
        verifier, lines = result.verifier, result.notes
        lines.append(
            f"Enrolled {len(verifier.people)} subjects with {verifier.description.method}."
        )
        lines += str(verifier.thresholds or "").splitlines()
        if verifier.description.can_enrol:
            lines.append(
                f"For match and later enrolments, run: torchface calibrate {result.path} PATH"
            )
        print(*lines, f"Model: {result.path}", sep="\n")
    return 0


def _load_model(options: argparse.Namespace) -> Verifier:
    features = import_model_features(options.module_config, options.model)
    verifier = Verifier.load(options.model, choose_device(options.device), features)
    verifier.detector_weights = options.detector_weights
    return verifier


@contextmanager
def _edit_model(options: argparse.Namespace) -> Iterator[Verifier]:
    features = import_model_features(options.module_config, options.model)
    with Verifier.editing(options.model, choose_device(options.device), features) as verifier:
        verifier.detector_weights = options.detector_weights
        yield verifier


def _check_eyes(options: argparse.Namespace) -> None:
    if options.eyes and len(options.images) > 1:
        raise InputError(f"--eyes applies to one image, got {len(options.images)}")


def _print_decision(
    options: argparse.Namespace, decision: Decision, fields: dict[str, Any], verdict: str
) -> int:
    if options.json:
        print_json(fields | decision._asdict())
    else:
        print(f"{verdict} (score {decision.score:.4f}, threshold {decision.threshold:.4f})")
    return 0 if decision.accepted else REJECTED


def run_verify(options: argparse.Namespace) -> int:
    image, name = options.image, options.name
    decision = _load_model(options).verify(name, image, options.eyes, threshold=options.threshold)
    verdict = f"{image}: {'accepted' if decision.accepted else 'rejected'} as {name}"
    return _print_decision(options, decision, {"image": image, "name": name}, verdict)


def run_match(options: argparse.Namespace) -> int:
    decision = _load_model(options).match(*options.images, threshold=options.threshold)
    verdict = "the same subject" if decision.accepted else "different subjects"
    verdict = f"{' and '.join(options.images)}: {verdict}"
    return _print_decision(options, decision, {"images": options.images}, verdict)


def run_identify(options: argparse.Namespace) -> int:
    _check_eyes(options)
    verifier, answers = _load_model(options), []
    for image in options.images:  # one at a time, so that a bad image affects no other answer
        try:
            (identity,) = verifier.identify([image], options.eyes, threshold=options.threshold)
        except InputError as error:
            answers.append({"image": image, "error": str(error)})
            print(f"error: {error}", file=sys.stderr)
            continue
        answers.append({"image": image, **identity._asdict()})
        if not options.json:
            name = "nobody enrolled" if identity.name is None else identity.name
            print(
                f"{image}: {name} (score {identity.score:.4f}, threshold {identity.threshold:.4f})"
            )
    if options.json:
        print_json(answers)
    return FAILED if any("error" in answer for answer in answers) else 0


def run_enrol(options: argparse.Namespace) -> int:
    _check_eyes(options)
    if Path(options.name).suffix.lower() in SUFFIXES:
        raise InputError(f"{options.name} looks like an image: give the subject's name first")
    with _edit_model(options) as verifier:
        verifier.enrol(options.name, options.images, options.eyes, force=options.force)
    summary = f"Enrolled {options.name} from {len(options.images)} image(s)."
    if not (verifier.thresholds and verifier.thresholds.cohort):
        summary += f" To verify this subject, first run: torchface calibrate {options.model} PATH"
    return _print_edit(options, verifier, summary)


def run_remove(options: argparse.Namespace) -> int:
    with _edit_model(options) as verifier:
        verifier.remove(options.name)
    return _print_edit(options, verifier, f"Removed {options.name}.")


def run_calibrate(options: argparse.Namespace) -> int:
    if options.same_source == (options.path is not None):
        raise InputError("give either the PATH of a cohort's images or --same-source")
    overrides = [override.removeprefix("data.") for override in options.overrides]
    values = {"path": options.path, "detector_weights": options.detector_weights}
    data = validate_settings(Data, apply_overrides(values, overrides))
    with _edit_model(options) as verifier:
        faces = None if options.same_source else load_model_faces(data, verifier)
        for note in faces.list_acquisition_notes() if faces else ():
            print(f"note: {note}", file=sys.stderr)
        verifier.calibrate(
            faces,
            same_source=options.same_source,
            false_match_rate=options.false_match_rate,
            verbose=False,
        )
    return _print_edit(options, verifier, f"Calibrated {options.model}.")


def _print_edit(options: argparse.Namespace, verifier: Verifier, summary: str) -> int:
    thresholds = verifier.thresholds
    if options.json:
        values = thresholds and thresholds.model_dump(exclude={"training_cohort"})
        print_json({"people": len(verifier.people), "thresholds": values})
    else:
        count_line = f"The model has {len(verifier.people)} enrolled subject(s)."
        print(summary, count_line, *str(thresholds or "").splitlines(), sep="\n")
    return 0
