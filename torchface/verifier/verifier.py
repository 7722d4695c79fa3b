"""`Verifier`: fit a method and calibrate it, then score, verify, identify, match and enrol."""

import math
import shlex
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchface.backend.devices import choose_faster_device, prefers_few_launches
from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.backend.tracing import is_traced
from torchface.config import MethodConfig, Preparation
from torchface.data import FaceBatch, Faces
from torchface.data.manifest import to_image_sequence
from torchface.data.names import find_spelling_errors, normalize_labels
from torchface.errors import InputError, raise_input_errors
from torchface.pipeline import SubjectLabels, fit_pipelines
from torchface.pipeline.labels import UNLABELLED
from torchface.verifier import calibration, enrolment, inputs
from torchface.verifier.face_space import compute_thumbnails
from torchface.verifier.label_errors import report_label_errors
from torchface.verifier.model import Model
from torchface.verifier.model_file import Description
from torchface.verifier.thresholds import CohortThresholds, Thresholds, check_rate

BLANK_SCORE = -1e9  # under every threshold
EMBEDDING_BATCH_SIZE = 256


class Decision(NamedTuple):
    accepted: bool
    score: float
    threshold: float


class Identity(NamedTuple):
    name: Any  # None if the face shows no enrolled subject
    score: float  # of the nearest subject
    threshold: float


class Verifier(Model):
    """A method that is fitted to a gallery, with the subjects' names and decision thresholds.

    Its methods take faces in two forms. A float tensor or array, `(B, C, H, W)` or `(B, H, W)`,
    holds prepared faces and is used as it is, as is the result of `load_faces`. Anything else
    holds source images, which are prepared as the gallery was: paths, PIL images, uint8 arrays,
    or a dataset of `(image, label)`.

    Args:
        method: `robust`, `wild`, `pgpca`, `dgpca`, `fgpca` or `pca`; a variant as in a config's
            `methods`; or any module that gives features.
        components: The dimension of the subspace, or `all`. The default is 200.
        light, features, bank, subspace, fusion: The stages to change, as in a config.
        **classifier: A config's `classifier` keys, such as `C=1` or `scorer="cosine"`.

    Example:
        >>> faces, labels = torch.rand(6, 1, 32, 32), ["ann", "bo", "cy"] * 2
        >>> verifier = Verifier("dgpca").fit(faces, labels)
        >>> verifier.people, verifier.score(faces).argmax(1).tolist()
        (['ann', 'bo', 'cy'], [0, 1, 2, 0, 1, 2])
    """

    def __init__(
        self,
        method: str | dict[str, Any] | MethodConfig | nn.Module = "robust",
        components: int | Literal["all"] | None = None,
        *,
        light: str | None = None,
        features: str | nn.Module | None = None,
        bank: dict[str, Any] | None = None,
        subspace: str | None = None,
        fusion: str | None = None,
        **classifier: Any,
    ) -> None:
        module = next((value for value in (method, features) if isinstance(value, nn.Module)), None)
        if isinstance(method, nn.Module) and features is not None:
            raise InputError("give the feature module as method or as features, not both")
        classifier |= classifier.pop("classifier", {})  # as a variant spells it
        stages = {
            "light": light, "features": features if module is None else "custom", "bank": bank,
            "subspace": subspace, "classifier": classifier, "fusion": fusion,
        }  # fmt: skip
        settings = inputs.resolve_method(
            "custom" if isinstance(method, nn.Module) else method, stages
        )
        count = inputs.resolve_components(components, settings)
        super().__init__(
            Description.model_validate(settings.model_dump() | {"components": count}), module
        )

    @classmethod
    def _from_description(cls, description: Description, module: nn.Module | None) -> Self:
        return cls(description, features=module)

    @torch.no_grad()
    def fit(
        self,
        faces: Any,
        labels: Sequence[Any] | Tensor | None = None,
        *,
        false_match_rate: float | None = None,
        enrol: bool | Collection[Any] = True,
        tuned_on: Collection[Any] = (),
        context: DistributedContext = SINGLE_PROCESS,
    ) -> Self:
        """Fit the method to a gallery, and enrol its subjects.

        Args:
            faces: The gallery.
            labels: Each image's subject, unless `faces` has labels. None marks a background image,
                which serves only as a negative.
            false_match_rate: The target of the thresholds, which are set on held-out subjects.
            enrol: The subjects to enrol, or False for a model that enrols others later.
            tuned_on: The subjects that the features were trained on. They are never held out.
            context: The processes among which the channels are sharded.
        """
        gallery, loaded = self._prepare_gallery(faces, labels)
        names = inputs.resolve_labels(labels, loaded, len(gallery.images))
        if len(set(names)) < 2:
            raise InputError(f"the gallery needs at least 2 subjects, got {len(set(names))}")
        subject_labels = SubjectLabels.from_names(
            names, people := inputs.select_enrolled(names, enrol)
        )
        if not people:
            self._check_can_enrol("enrol subjects later")
        folds = self._plan_folds(subject_labels, names, false_match_rate, tuned_on)
        if loaded is None:
            self.to(choose_faster_device(gallery.images.device, self.device))

        pipeline, records = (
            self.pipeline.clone_unfitted(),
            enrolment.SubjectRecords().to(self.device),
        )
        fit_result = fit_pipelines(
            [pipeline], gallery, subject_labels, context, keeps_span=bool(folds)
        )
        thresholds = None
        if loaded is not None or folds:
            is_suspect, _ = report_label_errors(gallery, loaded, names, self.device)
        if folds and false_match_rate:
            thresholds = calibration.calibrate_training(
                pipeline, fit_result, folds, false_match_rate, is_suspect
            )
            if thresholds.training_cohort:
                records.face_space.fit(compute_thumbnails(gallery), subject_labels.indices)
        del fit_result  # its Gram matrices are large
        pipeline.matcher.fuse_linear_stages()
        records.images.append_faces(
            loaded, subject_labels.indices.where(subject_labels.is_enrolled, UNLABELLED)
        )
        records.trained.store_images(names, loaded)
        self.pipeline, self.records = pipeline, records
        self._update_description(
            people=people,
            cohort_subjects=[],
            image_shape=tuple(gallery.images.shape[1:]),
            pixel_range=inputs.measure_pixel_range(gallery),
            components_used=pipeline.matcher.component_counts[0],
            thresholds=thresholds,
            preparation=None if loaded is None else loaded.preparation,
        )
        return self

    def _prepare_gallery(self, source: Any, labels: Any) -> tuple[FaceBatch, Faces | None]:
        if inputs.is_float_batch(source):
            return inputs.to_face_batch(source), None
        light = self.description.light
        if not isinstance(source, Faces):
            preparation = Preparation(equalize=light is None)
            source = inputs.prepare_images(
                source, preparation, self.device, self.detector_weights, labels
            )
        if source.preparation.equalize and light not in (None, "equalize"):
            raise InputError(
                f"light={light!r} replaces equalisation, but these faces are equalised already: "
                "load them with equalize=False"
            )
        self.detector_weights = self.detector_weights or source.detector_weights
        return source.stored, source

    def _plan_folds(
        self, labels: SubjectLabels, names: list[Any], rate: float | None, tuned_on: Collection[Any]
    ) -> calibration.TrainingFolds | None:
        tuned_names = set(map(str, normalize_labels(tuned_on)))
        if rate is None:
            if tuned_names:
                raise InputError("tuned_on has no effect without false_match_rate")
            return None
        check_rate(rate)
        all_names = [str(name) for name in names if name is not None]
        raise_input_errors("tuned_on", find_spelling_errors([*all_names, *sorted(tuned_names)]))
        is_tuned_on = torch.tensor([str(name) in tuned_names for name in names])
        return calibration.plan_folds(labels, rate, is_tuned_on, self.description.can_enrol)

    def forward(self, images: Tensor) -> Tensor:
        """The `(B, people)` scores of prepared faces, differentiable in them.

        Invalid pixels raise an `InputError` on a CPU. On a GPU and in a compiled or exported
        program they give NaN, since a check would make the host wait.
        """
        batch = inputs.to_face_batch(images)
        return self._score_batch(
            batch, raises=not (is_traced() or prefers_few_launches(images.device))
        )

    @torch.no_grad()
    def score(self, faces: Any, eyes: Any = None) -> Tensor:
        """The `(B, people)` scores, in bounded memory. Images may come with `(B, 2, 2)` `eyes`."""
        return self._score_batch(self._prepare_probes(faces, eyes)[0], raises=True)

    def _prepare_probes(
        self, source: Any, eyes: Any = None, labels: Any = None, has_labels: bool = False
    ) -> tuple[FaceBatch, Faces | None]:
        """Faces like the gallery's. One face or image becomes a batch."""
        self._check_fitted()
        preparation = self.description.preparation
        if eyes is not None and (inputs.is_float_batch(source) or isinstance(source, Faces)):
            raise InputError("eyes apply to source images, and these faces are already prepared")
        if inputs.is_float_batch(source):
            is_single = tuple(source.shape) == self.description.image_shape
            return inputs.to_face_batch(
                source[None] if is_single else to_image_sequence(source)
            ), None
        if isinstance(source, Faces):
            if preparation:
                inputs.check_preparation(source, preparation)
            return source.stored, source
        preparation = inputs.adapt_preparation(preparation, has_eyes=eyes is not None)
        if eyes is not None and preparation.landmarks != "given":
            raise InputError(
                "eyes cannot be used, since the gallery was not aligned by its own eyes"
            )
        if not has_labels:  # the same image may come twice, whatever a dataset calls it
            labels = [None] * len(source := to_image_sequence(source))
        faces = inputs.prepare_images(
            source, preparation, self.device, self.detector_weights, labels, eyes
        )
        return faces.stored, faces

    def _check_shape(self, batch: FaceBatch) -> None:
        self._check_fitted()
        if batch.images.shape[1:] != (expected := self.description.image_shape):
            raise InputError(
                f"expected faces of shape (B, {str(expected)[1:]} like the gallery's, "
                f"got {tuple(batch.images.shape)}"
            )

    def _score_batch(self, batch: FaceBatch, raises: bool) -> Tensor:
        self._check_shape(batch)
        if not is_traced() and not len(batch.images):
            empty = batch.take(slice(0), self.device).images
            return empty.sum((1, 2, 3))[:, None].expand(-1, len(self.people))
        if raises:
            is_blank = inputs.check_pixels(batch.images, self.description.pixel_range)
            scores = self.pipeline(*batch)
        else:
            is_blank, is_valid = inputs.inspect_pixels(batch.images, self.description.pixel_range)
            scores = self.pipeline(*batch).masked_fill(~is_valid.to(self.device), math.nan)
        # A blank face has no features, so the biases alone would decide who it is.
        return scores.masked_fill(is_blank.to(scores.device)[:, None], BLANK_SCORE)

    def _embed_batch(self, batch: FaceBatch, augments: bool = False) -> Tensor:
        self._check_shape(batch)
        if (
            not len(batch.images)
            or inputs.check_pixels(batch.images, self.description.pixel_range).any()
        ):
            raise InputError("expected at least one face, and none that is blank")
        return self.pipeline.embed_faces(batch, augments)

    def knows(self, faces: Faces) -> np.ndarray:
        """Which images the model was trained, enrolled or calibrated on, or are copies of those."""
        is_known = self.records.images.recognize_faces(faces).numpy()
        is_known |= np.isin(faces.content_hashes, self.records.cohort.content_hashes.cpu().numpy())
        return np.isin(faces.image_ids, faces.image_ids[is_known])

    def thresholds_by_person(self) -> tuple[Tensor, Tensor]:
        """The `(people,)` thresholds of `verify` and of `identify`, on the host.

        It raises an `InputError` if a subject is uncalibrated. Where only `identify` has no
        threshold, its value is infinite.
        """
        verify, identify = self._get_subject_thresholds()
        for column in verify.isnan().nonzero()[:1, 0].tolist():
            raise InputError(self._explain_missing_threshold(column))
        return verify, identify.nan_to_num(math.inf)

    def _get_subject_thresholds(self, override: float | None = None) -> tuple[Tensor, Tensor]:
        self._check_fitted()
        if override is not None:
            value = inputs.check_threshold(override)
            thresholds = torch.full((len(self.people),), value, dtype=torch.float64)
            return thresholds, thresholds
        image_counts = self.records.count_images(len(self.people))
        return enrolment.get_subject_thresholds(self.thresholds or Thresholds(), image_counts)

    def _explain_missing_threshold(self, column: int | None) -> str:
        """Why the subject in this column, or `match` for None, has no threshold, and the remedy."""
        thresholds, override = self.thresholds or Thresholds(), "give your own value as --threshold"
        is_trained = column is not None and not self.records.count_images(len(self.people))[column]
        reason = thresholds.trained_identify if is_trained else thresholds.later_identify
        if column is not None and isinstance(reason, str):
            return f"identify has no threshold, since {reason}. Use verify, or {override}"
        if is_trained:
            return f"this model has no threshold: train it with false_match_rate, or {override}"
        target = (
            "match" if column is None else f"{self.people[column]}, who was enrolled after training"
        )
        command = f"torchface calibrate {shlex.quote(str(self.path or 'MODEL'))}"
        subject_count = calibration.count_required_subjects(thresholds.false_match_rate)
        return (
            f"this model has no threshold for {target}. Run `{command} PATH` (Verifier.calibrate) "
            f"on images of {subject_count} or more subjects from where it is used; or `{command} "
            f"--same-source` if new images come from the training source; or {override}"
        )

    def verify(
        self, name: Any, face: Any, eyes: Any = None, *, threshold: float | None = None
    ) -> Decision:
        """Decide whether one face shows the subject `name`, by default at the model's threshold."""
        verify_thresholds, _ = self._get_subject_thresholds(threshold)
        column = inputs.find_column(name, self.people)
        threshold = float(verify_thresholds[column])
        scores = self.score(face, eyes)
        if len(scores) != 1:
            raise InputError(f"verify takes one face, got {len(scores)}")
        score = float(scores[0, column])
        if math.isnan(threshold):
            raise InputError(
                f"the score is {score:.4f}, but {self._explain_missing_threshold(column)}"
            )
        return Decision(score >= threshold, score, threshold)

    def identify(
        self, faces: Any, eyes: Any = None, *, threshold: float | None = None
    ) -> list[Identity]:
        """For each face, the enrolled subject that it shows, or the name None."""
        thresholds, people = self._get_subject_thresholds(threshold)[1], self.people
        if not people:
            raise InputError("no subject is enrolled in this model yet")
        identities = []
        for scores in self.score(faces, eyes).cpu().double():
            if thresholds[column := int(scores.argmax())].isnan():
                raise InputError(
                    f"the highest score is {scores[column]:.4f}, for {people[column]}, but "
                    f"{self._explain_missing_threshold(column)}"
                )
            column = int((scores - thresholds).nan_to_num(-math.inf).argmax())
            name = people[column] if scores[column] >= thresholds[column] else None
            identities.append(Identity(name, float(scores[column]), float(thresholds[column])))
        return identities

    @torch.no_grad()
    def match(
        self, first: Any, second: Any, eyes: Any = (None, None), *, threshold: float | None = None
    ) -> Decision:
        """Decide whether two faces show the same subject, who need not be enrolled."""
        self._check_can_enrol("match two images")
        probes = [self._prepare_probes(*pair) for pair in zip((first, second), eyes, strict=True)]
        embeddings = [self._embed_batch(batch) for batch, _ in probes]
        if (scores := self.pipeline.matcher.score_references(*embeddings)).numel() != 1:
            raise InputError(
                f"match takes two single faces, got {len(scores)} and {scores.shape[1]}"
            )
        score = float(scores)
        threshold = (
            (self.thresholds or Thresholds()).match
            if threshold is None
            else inputs.check_threshold(threshold)
        )
        if threshold is None:
            raise InputError(
                f"the score is {score:.4f}, but {self._explain_missing_threshold(None)}"
            )
        if score >= threshold:
            self._check_shows_faces(*probes)
        return Decision(score >= threshold, score, threshold)

    def _check_shows_faces(self, *probes: tuple[FaceBatch, Faces | None]) -> None:
        """Refuse images that are unlike the cohort's faces, unless the detector found a face."""
        is_detected = any(faces and faces.preparation.landmarks == "detect" for _, faces in probes)
        if not is_detected and self.thresholds and self.thresholds.cohort:
            self.records.face_space.check_faces([batch for batch, _ in probes])

    @torch.no_grad()
    def calibrate(
        self,
        faces: Any = None,
        labels: Sequence[Any] | Tensor | None = None,
        *,
        same_source: bool = False,
        false_match_rate: float | None = None,
        verbose: bool = True,
    ) -> Self:
        """Set the thresholds of `match` and of the subjects enrolled after training.

        Args:
            faces: A cohort: images from where the model is used, of subjects that it was not
                trained on. At a rate of 1% that takes 15 subjects, ideally with 5 images each.
            labels: Each image's subject, unless `faces` has labels.
            same_source: In place of `faces`, declare that new images come from the training source.
            false_match_rate: The target for `faces`. The default is that of training, or 1%.
            verbose: Print the thresholds with their error rates.
        """
        self._check_fitted()
        self._check_can_enrol("calibrate it on a cohort")
        if same_source == (faces is not None) or (same_source and labels is not None):
            raise InputError("give either the images of a cohort or same_source, and not both")
        thresholds = (self.thresholds or Thresholds()).model_copy()
        rate = thresholds.cohort_rate if false_match_rate is None else false_match_rate
        check_rate(rate)
        cohort = thresholds.training_cohort
        if same_source and not (cohort and rate == cohort.match.false_accept_rate):
            raise InputError(
                f"this model has no held-out pairs for same_source at false_match_rate={rate:g}: "
                "train it again with that rate on more subjects, or calibrate it on a cohort"
            )
        thresholds.cohort_source = "training" if same_source else "calibration"
        trained = thresholds.trained_verify
        thresholds.false_match_rate = max(rate, trained.false_accept_rate if trained else 0)
        with self._roll_back_on_error():
            if same_source:
                self.records.cohort = enrolment.SampleTable().to(self.device)
                self._update_description(cohort_subjects=[])
            thresholds.cohort = cohort if same_source else self._store_cohort(faces, labels, rate)
            self._update_thresholds(thresholds)
        if verbose:
            print(self.thresholds)
        return self

    def _store_cohort(self, source: Any, labels: Any, rate: float) -> CohortThresholds:
        batch, faces = self._prepare_probes(source, labels=labels, has_labels=True)
        names = inputs.resolve_labels(labels, faces, len(batch.images))
        cohort_names, subjects, rows = enrolment.select_cohort(
            self.records, self.people, batch, faces, names, rate
        )
        table = enrolment.SampleTable().to(self.device)
        for chunk in rows.split(EMBEDDING_BATCH_SIZE):
            selected = None if faces is None else faces.select(chunk.numpy())
            embeddings = self._embed_batch(batch.select(chunk), augments=True)
            table.append_samples(subjects[chunk], batch.select(chunk), selected, embeddings)
        self.records.cohort = table
        self.records.face_space.fit(table.thumbnails, subjects[rows])
        self._update_description(cohort_subjects=cohort_names)
        probes, references = table.probes.transpose(0, 1), table.references.transpose(0, 1)
        cohort = calibration.Cohort(self.pipeline.matcher, probes, references, subjects[rows])
        return calibration.estimate_cohort_thresholds([cohort], rate)

    def _update_thresholds(self, thresholds: Thresholds | None) -> None:
        thresholds = enrolment.update_thresholds(
            thresholds or Thresholds(), self.pipeline.matcher, self.records, self.people,
            self.description.cohort_subjects,
        )  # fmt: skip
        self._update_description(thresholds=thresholds)

    def _check_can_enrol(self, action: str) -> None:
        """Refuse a model in which each subject's scores depend on the other subjects."""
        if self.description.scorer == "svm":
            raise InputError(
                f"cannot {action}: this model's SVMs were fitted against each other, so it needs "
                "training again. Train with classifier.scorer=cosine or plda to allow that"
            )
        if not self.description.can_enrol:
            raise InputError(
                f"cannot {action}: this model normalises each probe's scores over its subjects, so "
                "it needs training again. Train with classifier.normalize=false to allow that"
            )

    @torch.no_grad()
    def enrol(self, name: Any, faces: Any, eyes: Any = None, *, force: bool = False) -> Self:
        """Add a subject from some of their faces. The scorer must not be `svm`.

        Faces that `identify` takes for an enrolled subject are refused unless `force` is set, as
        for a twin. Images that are enrolled already are always refused.
        """
        self._check_fitted()
        self._check_can_enrol("enrol a subject")
        (name,), people = normalize_labels([name]), self.people
        if name in (None, ""):
            raise InputError("the name is empty")
        if str(name) in map(str, people):
            raise InputError(
                f"{name!r} is enrolled already: to change the images, remove the subject first"
            )
        raise_input_errors("the name", find_spelling_errors([*map(str, people), str(name)]))
        batch, loaded = self._prepare_probes(faces, eyes)
        embeddings = self._embed_batch(batch, augments=True)
        self._check_shows_faces((batch, loaded))
        if not force:
            self._check_is_new_subject(name, embeddings[:, : len(batch.images)])
        with self._roll_back_on_error():
            enrolment.add_subject(
                self.pipeline.matcher, self.records, people, name, batch, loaded, embeddings
            )
            people.append(name)
            if any(isinstance(subject, str) for subject in people):  # all integers, or all text
                people = [str(subject) for subject in people]
            self._set_subjects(people, sorted(people))
        return self

    enroll = enrol

    def _check_is_new_subject(self, name: Any, embeddings: Tensor) -> None:
        verify, identify = self._get_subject_thresholds()
        scores = self.pipeline.matcher(embeddings).cpu().double().median(0).values
        margins = (scores - identify.where(identify.isfinite(), verify)).nan_to_num(-math.inf)
        if (margins >= 0).any():
            raise InputError(
                f"these images show {self.people[int(margins.argmax())]}, who is enrolled already. "
                f"If {name} is someone else, use --force"
            )

    @torch.no_grad()
    def remove(self, name: Any) -> Self:
        """Delete a subject's name, template, embeddings and image hashes."""
        self._check_fitted()
        self._check_can_enrol("remove a subject")
        names, cohort_names = self.people, self.description.cohort_subjects
        column = None
        is_recorded = str(name) in cohort_names or name in self.records.trained
        if str(name) in map(str, names) or not is_recorded:
            name = names[column := inputs.find_column(name, names)]
        with self._roll_back_on_error():
            aliases = enrolment.forget_subject(self.pipeline.matcher, self.records, name, column)
            removed_names = {str(name), *(cohort_names[index] for index in aliases)}
            self.removed_names |= removed_names
            remaining_names = [other for other in cohort_names if other not in removed_names]
            self.records.cohort.renumber_subjects(cohort_names, remaining_names)
            self._update_description(cohort_subjects=remaining_names)
            self._set_subjects(names, [other for other in names if str(other) != str(name)])
        return self

    def _set_subjects(self, before: list[Any], after: list[Any]) -> None:
        """Keep what belongs to the names `after`, in that order, and update the thresholds."""
        templates = self.pipeline.matcher.get_templates()
        column_of = {name: column for column, name in enumerate(before)}
        columns = [column_of[name] for name in after]
        templates.weight, templates.bias = templates.weight[:, columns], templates.bias[:, columns]
        for table in (self.records.images, self.records.enrolled):
            table.renumber_subjects(before, after)
        self._update_description(people=after)
        self._update_thresholds(self.thresholds)
