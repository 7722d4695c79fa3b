"""The subject of each gallery image, and which subjects are enrolled."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

UNLABELLED = -1


class SubjectLabels(NamedTuple):
    """Subjects are numbered with the enrolled ones first. The others are only fitted on."""

    indices: Tensor  # (N,), on the host; `UNLABELLED` for a background image
    enrolled_count: int

    @classmethod
    def from_names(cls, names: Sequence[Any], enrolled_names: Sequence[Any]) -> Self:
        """The name None marks a background image."""
        index_of = {name: i for i, name in enumerate(dict.fromkeys([*enrolled_names, *names]))}
        indices = [UNLABELLED if name is None else index_of[name] for name in names]
        return cls(torch.tensor(indices, dtype=torch.long), len(enrolled_names))

    @property
    def is_member(self) -> Tensor:
        """`(S, N)`: whether each image shows each enrolled subject."""
        return self.indices == torch.arange(self.enrolled_count)[:, None]

    @property
    def is_enrolled(self) -> Tensor:
        """`(N,)`: whether each image shows an enrolled subject."""
        return (self.indices != UNLABELLED) & (self.indices < self.enrolled_count)

    @property
    def image_ranks(self) -> Tensor:
        """`(N,)`: the position of each image among those of its subject, from 0."""
        sorted_indices, order = self.indices.sort(stable=True)
        ranks = torch.arange(len(order)) - torch.searchsorted(sorted_indices, sorted_indices)
        return ranks[order.argsort()]

    @property
    def image_counts(self) -> Tensor:
        """`(N,)`: the number of images of each image's subject, or 0 for a background image."""
        return (self.indices + 1).bincount()[self.indices + 1] * (self.indices != UNLABELLED)

    def repeat_images(self, copy_count: int) -> Self:
        return self._replace(indices=self.indices.repeat(copy_count))

    def select_images(self, mask: Tensor) -> Self:
        """The labels of the masked images, renumbered without the subjects that have none."""
        indices = self.indices[mask]
        present = indices[indices != UNLABELLED].unique()
        renumbered = torch.searchsorted(present, indices).where(indices != UNLABELLED, UNLABELLED)
        return type(self)(renumbered, int((present < self.enrolled_count).sum()))

    def select_labelled(self, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The `(C, N, K)` embeddings without the background images, and their subject indices."""
        is_labelled = self.indices != UNLABELLED
        if is_labelled.all():
            return embeddings, self.indices
        return select_rows(embeddings, is_labelled), self.indices[is_labelled]

    def make_mated_folds(self) -> list[Tensor]:
        """Up to two masks, each of every fourth image of the enrolled subjects that have several.

        Each mask takes only every other subject with two images, so that some within-subject
        variance remains to fit on.
        """
        counts, ranks = self.image_counts * self.is_enrolled, self.image_ranks
        masks = [
            (ranks % 4 == fold) & ((counts > 2) | ((counts == 2) & (self.indices % 2 == fold)))
            for fold in (0, 1)
        ]
        return [mask for mask in masks if mask.any()]

    def compute_means(self, embeddings: Tensor) -> Tensor:
        """`(C, S, K)`: the mean of each enrolled subject's `(C, N, K)` embeddings."""
        slot_count = self.enrolled_count + 1  # the last slot collects all other images
        slots = self.indices.where(self.is_enrolled, self.enrolled_count)
        sums = embeddings.new_zeros(len(embeddings), slot_count, embeddings.shape[2])
        sums = sums.index_add(1, slots.to(embeddings.device), embeddings)
        return (sums / slots.bincount(minlength=slot_count).clamp_min(1)[:, None].to(sums))[:, :-1]


def select_rows(values: Tensor, mask: Tensor) -> Tensor:
    """`values[:, mask]` for a mask on the host. A mask on a GPU would make the host wait."""
    return values.index_select(1, mask.nonzero()[:, 0].to(values.device))
