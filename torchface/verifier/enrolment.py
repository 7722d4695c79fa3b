"""What a model stores about subjects besides their templates, and the thresholds that follow.

Subjects that were enrolled after training are non-enrolled subjects to each other. Their stored
embeddings, and those of a calibration cohort, let the thresholds follow every enrolment.
"""

import math
import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.functional import pad

from torchface.data import FaceBatch, Faces, copies
from torchface.data.names import get_name_key
from torchface.errors import DataWarning, InputError, format_list
from torchface.learn.fitted import Fitted
from torchface.pipeline import Matcher
from torchface.pipeline.labels import UNLABELLED, SubjectLabels
from torchface.verifier.calibration import (
    MAX_IMAGES_PER_SUBJECT,
    Cohort,
    build_templates,
    collect_identifications,
    count_required_subjects,
    estimate_cohort_thresholds,
    is_cohort_sufficient,
    reject_lock_out,
    split_copies,
)
from torchface.verifier.face_space import FaceSpace, compute_thumbnails
from torchface.verifier.label_errors import find_label_errors, report_label_errors
from torchface.verifier.thresholds import (
    CohortScores,
    OperatingPoint,
    Thresholds,
    count_required_scores,
    estimate_identification_point,
    get_threshold,
)

HASH_SHAPE = 2, copies.HASH_LENGTH  # of an image's perceptual hash
REMOVED_CODE_COUNT = 2**10
MAX_COHORT_IMAGES = 3000  # the work of each enrolment grows with their square


class RecordTable(Fitted):
    """Tensors with one row for each image, which belongs to a subject or is `UNLABELLED`."""

    subjects: Tensor
    content_hashes: Tensor  # of the source image; 0 for a face that came as a float tensor

    def __init__(self, *names: str) -> None:
        super().__init__("subjects", "content_hashes", *names)
        self.subjects, self.content_hashes = self.subjects.long(), self.content_hashes.long()

    def append_rows(self, *columns: Tensor) -> None:
        for name, column in zip(self._fitted_names, columns, strict=True):
            stored = getattr(self, name)
            column = column.to(stored.device)
            setattr(self, name, torch.cat([stored, column]) if len(stored) else column)

    def keep_rows(self, mask: Tensor) -> None:
        for name in self._fitted_names:
            setattr(self, name, getattr(self, name)[mask.to(self.subjects.device)])

    def renumber_subjects(self, before: Sequence[Any], after: Sequence[Any]) -> None:
        """Follow a change of the list of names, and delete the rows of names that were removed."""
        removed = UNLABELLED - 1
        index_of = {str(name): index for index, name in enumerate(after)}
        new_indices = [*(index_of.get(str(name), removed) for name in before), UNLABELLED]
        self.subjects = self.subjects.new_tensor(new_indices)[self.subjects]
        self.keep_rows(self.subjects != removed)

    def find_hashes(self, content_hashes: Tensor) -> Tensor:
        """The mask of the rows that have one of these hashes, on the host."""
        return torch.isin(self.content_hashes.cpu(), content_hashes[content_hashes != 0])


class ImageTable(RecordTable):
    """The hashes of all images that the model was trained or enrolled on."""

    perceptual_hashes: Tensor  # zero for the images of a model of format 1, which has no subjects

    def __init__(self) -> None:
        super().__init__("perceptual_hashes")

    def append_faces(self, faces: Faces | None, subjects: Tensor) -> None:
        if faces is not None and faces.perceptual_hashes is not None:
            self.append_rows(subjects, torch.tensor(faces.content_hashes), faces.perceptual_hashes)

    @property
    def is_from_format_1(self) -> Tensor:
        hashes = self.perceptual_hashes.cpu().reshape(len(self.subjects), math.prod(HASH_SHAPE))
        return ~hashes.any(1)

    def recognize_faces(self, faces: Faces) -> Tensor:
        """Which of these images are in the table, perhaps at another size or quality."""
        is_known = torch.isin(torch.tensor(faces.content_hashes), self.content_hashes.cpu())
        if faces.perceptual_hashes is not None and len(self.subjects):
            known_hashes = self.perceptual_hashes.float().cpu()
            matches = copies.match_perceptual_hashes(faces.perceptual_hashes, known_hashes)
            is_known |= torch.from_numpy(matches)
        return is_known


class SampleTable(RecordTable):
    """The embeddings of images, from which thresholds are estimated."""

    probes: Tensor  # (N, C, K)
    references: Tensor  # (N, C, K): see `split_copies`
    thumbnails: Tensor
    is_held_out: Tensor  # the model was not trained on the subject

    def __init__(self) -> None:
        super().__init__("probes", "references", "thumbnails", "is_held_out")
        self.is_held_out = self.is_held_out.bool()

    def append_samples(
        self,
        subjects: Tensor,
        batch: FaceBatch,
        faces: Faces | None,
        embeddings: Tensor,
        is_held_out: bool = True,
    ) -> None:
        """`embeddings` are those of the `batch`, followed by those of its augmented copies."""
        hashes = torch.zeros_like(subjects) if faces is None else torch.tensor(faces.content_hashes)
        probes, references = (x.transpose(0, 1) for x in split_copies(embeddings, len(subjects)))
        flags = torch.full((len(subjects),), is_held_out)
        self.append_rows(subjects, hashes, probes, references, compute_thumbnails(batch), flags)


class TrainingTable(Fitted):
    """The subject of each labelled training image, enrolled or not, as a hash of the name."""

    name_hashes: Tensor
    content_hashes: Tensor
    # A few bits of each removed name's hash: too few to identify it, but enough to keep a subject
    # who is enrolled again out of a cohort.
    removed_codes: Tensor

    def __init__(self) -> None:
        super().__init__("name_hashes", "content_hashes", "removed_codes")
        self.store_images([], None)

    def store_images(self, names: Sequence[Any], faces: Faces | None) -> None:
        rows = [row for row, name in enumerate(names) if name is not None]
        content_hashes = [faces.content_hashes[row] if faces else 0 for row in rows]
        columns: list[list[int]] = [[_hash_name(names[row]) for row in rows], content_hashes, []]
        device = self.name_hashes.device
        self._store_fit(*(torch.tensor(x, dtype=torch.long, device=device) for x in columns))

    def __contains__(self, name: Any) -> bool:
        return _hash_name(name) in self.name_hashes

    def may_be_trained_on(self, name: Any) -> bool:
        return name in self or _hash_name(name) % REMOVED_CODE_COUNT in self.removed_codes

    def remove_subject(self, name: Any) -> Tensor:
        """Delete the subject's rows, and return their content hashes."""
        mask, content_hashes = self.name_hashes == _hash_name(name), self.content_hashes
        codes = pad(self.removed_codes, (0, 1), value=_hash_name(name) % REMOVED_CODE_COUNT)
        self._store_fit(self.name_hashes[~mask], content_hashes[~mask], codes)
        return content_hashes[mask].cpu()


def _hash_name(name: Any) -> int:
    return xxhash.xxh64_intdigest(get_name_key(name).encode()) >> 1


class SubjectRecords(nn.Module):
    """The subjects of `images` and `enrolled` index the enrolled names, and `cohort`'s its own."""

    def __init__(self) -> None:
        super().__init__()
        self.images, self.enrolled, self.cohort = ImageTable(), SampleTable(), SampleTable()
        self.trained, self.face_space = TrainingTable(), FaceSpace()

    def count_images(self, subject_count: int) -> Tensor:
        """For each subject, the images that it was enrolled from after training, or 0."""
        return self.enrolled.subjects.cpu().bincount(minlength=subject_count)


def add_subject(
    matcher: Matcher,
    records: SubjectRecords,
    names: Sequence[Any],
    name: Any,
    batch: FaceBatch,
    faces: Faces | None,
    embeddings: Tensor,
) -> None:
    """Append the template and records of `name` after those of the enrolled `names`."""
    images, is_held_out = records.images, not records.trained.may_be_trained_on(name)
    subjects = torch.full((len(batch.images),), len(names))
    if faces is not None:
        is_same = images.find_hashes(torch.tensor(faces.content_hashes))
        source_subjects = images.subjects.cpu()[is_same]
        if (source_subjects != UNLABELLED).any() or images.is_from_format_1[is_same].any():
            other_name = (
                names[int(source_subjects.max())]
                if source_subjects.max() != UNLABELLED
                else "another subject"
            )
            raise InputError(f"these images show {other_name}, who is enrolled from the same files")
        is_held_out &= not images.recognize_faces(faces).any()
        images.keep_rows(~is_same)  # training images now belong to this subject
        images.append_faces(faces, subjects)
    templates = matcher.get_templates()
    embeddings = embeddings.to(templates.bias.dtype)
    added = build_templates(matcher, embeddings, torch.zeros(embeddings.shape[1], dtype=torch.long))
    templates.weight = torch.cat([templates.weight, added.weight], 1)
    templates.bias = torch.cat([templates.bias, added.bias], 1)
    records.enrolled.append_samples(subjects, batch, faces, embeddings, is_held_out)


def select_cohort(
    records: SubjectRecords,
    enrolled_names: Sequence[Any],
    batch: FaceBatch,
    faces: Faces | None,
    labels: Sequence[Any],
    rate: float,
) -> tuple[list[str], Tensor, Tensor]:
    """The cohort's names, each image's index among them, and the rows of the images to use."""
    names = [None if label is None else str(label) for label in labels]
    samples = records.enrolled
    held_out = {
        str(enrolled_names[index]) for index in samples.subjects[samples.is_held_out].tolist()
    }
    given_names = {name for name in names if name is not None}
    trained = {*map(str, enrolled_names), *filter(records.trained.may_be_trained_on, given_names)}
    if faces is not None:
        trained |= set(map(str, compress(names, records.images.recognize_faces(faces))))
    if omitted := sorted(given_names & (trained - held_out)):
        message = f"The cohort omits the names or images of training: {format_list(omitted)}."
        warnings.warn(message, DataWarning, stacklevel=2)
    cohort_names = sorted(given_names - set(omitted))
    subjects = SubjectLabels.from_names(names, cohort_names)
    is_used = subjects.is_enrolled & (subjects.image_ranks < MAX_IMAGES_PER_SUBJECT)
    _, is_mislabelled = report_label_errors(batch, faces, names, samples.subjects.device)
    is_used &= ~is_mislabelled
    rows = is_used.nonzero()[:MAX_COHORT_IMAGES, 0]
    if not is_cohort_sufficient([subjects.indices[rows]], rate):
        raise InputError(
            f"the cohort is too small for false_match_rate={rate:g}: that needs "
            f"{count_required_subjects(rate)} subjects that the model was not "
            f"trained on, and {count_required_scores(rate):,} pairs of images of different "
            f"subjects. It has {len(subjects.indices[rows].unique())} with {len(rows)} images"
        )
    return cohort_names, subjects.indices, rows


def forget_subject(
    matcher: Matcher, records: SubjectRecords, name: Any, column: int | None
) -> set[int]:
    """Delete what training recorded of a subject, or refuse if that is impossible.

    `column` is the subject's index among the enrolled, if any. The result holds the subjects of
    the calibration cohort that have one of this subject's images.
    """
    enrolled, cohort = records.enrolled, records.cohort
    is_subject_row = enrolled.subjects == (UNLABELLED if column is None else column)
    is_trained = column is not None and not enrolled.is_held_out[is_subject_row].any()
    if is_trained or name in records.trained:
        cause = None
        if matcher.settings.subspace.stores_samples:
            cause = "a kernel subspace (kpca or kfa) consists of the training images' features"
        elif records.images.is_from_format_1.any():
            cause = "a model of format 1 does not record whose image hashes it holds"
        if cause:
            raise InputError(
                f"cannot remove {name}, since {cause}: train the model again without {name}"
            )
        is_erased = records.images.find_hashes(records.trained.remove_subject(name))
        records.images.keep_rows(~is_erased)
    is_same_image = cohort.find_hashes(enrolled.content_hashes[is_subject_row].cpu())
    return set(cohort.subjects.cpu()[is_same_image].tolist())


def get_subject_thresholds(thresholds: Thresholds, image_counts: Tensor) -> tuple[Tensor, Tensor]:
    """The `(S,)` thresholds of `verify` and of `identify`, with NaN where there is none."""
    table = torch.full((2, len(image_counts)), math.nan, dtype=torch.float64)
    for image_count in image_counts.unique().tolist():
        verify, identify = thresholds.verify, thresholds.identify
        if image_count:
            cohort = thresholds.cohort
            verify = cohort.get_verify_point(image_count).threshold if cohort else None
            identify = get_threshold(thresholds.later_identify)
        for row, threshold in zip(table, (verify, identify), strict=True):
            row[image_counts == image_count] = math.nan if threshold is None else threshold
    return table[0], table[1]


def update_thresholds(
    thresholds: Thresholds,
    matcher: Matcher,
    records: SubjectRecords,
    names: Sequence[Any],
    cohort_names: Sequence[str],
) -> Thresholds:
    """The thresholds for the subjects that are enrolled now.

    Those of `match` and `verify` come from the enrolled subjects only if there is no other cohort.
    They remain valid, and are kept, when removals make that cohort too small.
    """
    thresholds = thresholds.model_copy(update={"later_identify": None})
    if not len(records.enrolled.subjects):
        return thresholds
    tables = [table for table in (records.enrolled, records.cohort) if len(table.subjects)]
    probes, references, thumbnails, is_held_out = (
        torch.cat([getattr(table, name) for table in tables])
        for name in ("probes", "references", "thumbnails", "is_held_out")
    )
    # A subject of the calibration cohort may be enrolled too, under this name or another.
    index_of = {name: i for i, name in enumerate(dict.fromkeys([*map(str, names), *cohort_names]))}
    cohort_subjects = [index_of[cohort_names[index]] for index in records.cohort.subjects.tolist()]
    subjects = torch.tensor([*records.enrolled.subjects.tolist(), *cohort_subjects])
    identities = _merge_duplicates(probes.flatten(1), subjects, len(index_of))
    samples = Cohort(
        matcher, probes.transpose(0, 1), references.transpose(0, 1), identities[subjects]
    )
    is_used = is_held_out.cpu() & (torch.arange(len(subjects)) >= len(subjects) - MAX_COHORT_IMAGES)
    cohort, rate = samples.select_images(is_used), thresholds.cohort_rate
    is_sufficient = is_cohort_sufficient([cohort.subjects], rate)
    if thresholds.cohort_source in (None, "enrolment") and is_sufficient:
        thresholds.cohort = estimate_cohort_thresholds([cohort], rate)
        thresholds.cohort_source = "enrolment"
        records.face_space.fit(thumbnails.cpu()[is_used], cohort.subjects)
    if thresholds.cohort is None:
        return thresholds

    image_counts = records.count_images(len(names))
    columns = image_counts.nonzero()[:, 0]
    scores = matcher(samples.probes).cpu()[:, columns]
    is_mated = samples.subjects[:, None] == identities[columns]
    min_threshold = float(get_subject_thresholds(thresholds, image_counts)[0][columns].max())
    point: OperatingPoint | str
    if len(columns) <= len(thresholds.cohort.identify):
        point = thresholds.cohort.identify[len(columns) - 1]
        point = point.model_copy(update={"threshold": max(point.threshold, min_threshold)})
    else:
        highest = scores.masked_fill(is_mated, -math.inf).amax(1)
        is_unseen = is_used & (torch.arange(len(subjects)) >= len(records.enrolled.subjects))
        mated = collect_identifications(scores[is_unseen], is_mated[is_unseen], subjects[is_unseen])
        non_mated = CohortScores.from_probes(highest[is_used], cohort.subjects)
        point = estimate_identification_point(mated, non_mated, rate, min_threshold)
    enrolled_rows = slice(len(records.enrolled.subjects))
    mated_scores = scores[enrolled_rows][subjects[enrolled_rows, None] == columns]
    thresholds.later_identify = reject_lock_out(point, mated_scores)
    return thresholds


def _merge_duplicates(embeddings: Tensor, subjects: Tensor, subject_count: int) -> Tensor:
    """For each subject an identity, which two names of one person share."""
    identities = torch.arange(subject_count)
    for rows in find_label_errors(embeddings, subjects).duplicates:
        first, second = identities[subjects[list(rows)]].tolist()
        identities[identities == second] = first
    return identities
