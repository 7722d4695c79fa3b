"""The return value of a study."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor, from_numpy

from torchface.data.protocols import Fold

type Tables = dict[str, pd.DataFrame]
type TrialsByKey = dict[tuple[str, str], list[Trials]]  # by method and test, one for each fold


class Finding(NamedTuple):
    """The verdict on one claim of a paper."""

    claim: str
    verdict: Literal["holds", "holds in part", "does not hold", "mixed", "undecided", "not tested"]
    evidence: str


@dataclass
class Trials:
    """One method's scores on one test of one fold, at the largest component count."""

    fold: Fold
    probes: np.ndarray  # (B,) row indices of the faces
    scores: Tensor  # (B, subjects), or (B, 1) for pairs
    mated: Tensor  # boolean masks of that shape
    non_mated: Tensor  # under `protocol=strangers`, some scores are in neither mask
    channels: Tensor | None = None  # (channels, B, subjects), with `save_scores=channels`

    def split_scores(self) -> tuple[Tensor, Tensor]:
        """Return the mated and the non-mated scores."""
        scores = self.scores.numpy()  # torch's masking would take 16 bytes of indices for each
        mated, non_mated = (scores[mask.numpy()] for mask in (self.mated, self.non_mated))
        return from_numpy(mated), from_numpy(non_mated)

    def select_closed_set(self) -> tuple[Tensor, Tensor] | None:
        """Return the scores of the enrolled subjects' probes, and each probe's mated column."""
        is_enrolled = self.mated.any(1)
        if self.fold.reference_indices is not None or not is_enrolled.any():
            return None
        return self.scores[is_enrolled], self.mated[is_enrolled].byte().argmax(1)

    @property
    def has_both_classes(self) -> bool:
        """Whether there are mated and non-mated trials, as an EER requires."""
        return bool(self.mated.any() and self.non_mated.any())

    @property
    def acquisition_failures(self) -> pd.DataFrame | None:
        """The test's probes that were not acquired. A degraded test has those of its source."""
        tests = self.fold.tests
        sources = (name for name, rows in tests.items() if np.array_equal(rows, self.probes))
        return self.fold.acquisition_failures.get(next(sources, ""))


@dataclass
class StudyResult:
    tables: Tables  # each is saved as a CSV file of its name; `results` is the main one
    findings: list[Finding] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)

    # A sweep's checkpoint omits these three.
    trials: TrialsByKey = field(default_factory=dict)
    folds: list[Fold] = field(default_factory=list)
    draws: list[np.ndarray] = field(default_factory=list)  # row indices, in the image-size study

    # The experiment runner fills in the rest.
    curves: Tables = field(default_factory=dict)  # DET, ROC and CMC
    image_tables: Tables = field(default_factory=dict)  # each image's role, or why it is excluded
    notes: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)  # the content of run.json


def format_test_name(source: str, degradation: str | None) -> str:
    """Name the test that applies `degradation` to the probes of the test `source`."""
    return source if degradation is None else f"{source}+synthetic-{degradation}"
