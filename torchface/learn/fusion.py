"""Fusion of the channels' scores."""

from typing import Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn

from torchface.backend.linalg import compute_gram

FusionRule = Literal["mean", "median", "max", "min"]

SHRINKAGE = 0.5  # of the channels' covariance towards its diagonal: a gallery has few mated scores
DESCENT_ITERATIONS = 100


class ScoreFusion(nn.Module):
    """Fuse `(..., channels, N, classes)` scores over their channels.

    The rule `mean` weights the channels by the softmax of `logits`. These start equal, and are
    learned by `fit`, or by gradient descent if they are `learnable`.

    Args:
        channels: The number of channels.
        learnable: Make `logits` a parameter.
        rule: `mean`, `median`, `max` or `min`. Only `mean` has weights.

    Example:
        >>> ScoreFusion(2)(torch.tensor([[[1.0]], [[3.0]]]))
        tensor([[2.]])
    """

    logits: Tensor

    def __init__(self, channels: int, learnable: bool = False, rule: FusionRule = "mean") -> None:
        super().__init__()
        if rule not in get_args(FusionRule):
            raise ValueError(f"rule must be one of {get_args(FusionRule)}, got {rule!r}")
        if learnable and rule != "mean":
            raise ValueError(f"learnable=True needs rule='mean', got {rule!r}")
        self.learnable, self.rule = learnable, rule
        logits = torch.zeros(channels)
        self.logits = nn.Parameter(logits) if learnable else nn.Buffer(logits)

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(0)

    @torch.no_grad()
    def fit(self, mated: Tensor, non_mated: Tensor) -> Self:
        """Set Fisher's weights for `(channels, trials)` scores, constrained to be non-negative.

        They minimise ½wᵀSw − dᵀw, for the difference d of the means and the mean covariance S.
        """
        classes = [scores.double() for scores in (mated, non_mated)]
        covariances = [compute_gram(x - x.mean(1, keepdim=True)) / x.shape[1] for x in classes]
        pooled = torch.stack(covariances).mean(0)
        scatter = pooled.lerp(pooled.diagonal().diag(), SHRINKAGE).numpy(force=True)
        difference = (classes[0].mean(1) - classes[1].mean(1)).numpy(force=True)
        weights = np.zeros(len(difference))
        for channel in np.tile(np.flatnonzero(scatter.diagonal() > 0), DESCENT_ITERATIONS):
            step = (difference[channel] - scatter[channel] @ weights) / scatter[channel, channel]
            weights[channel] = max(0, weights[channel] + step)
        self.logits.copy_(torch.tensor(np.log(weights.clip(1e-12 * weights.max() + 1e-300))))
        return self

    def forward(self, scores: Tensor) -> Tensor:
        if scores.ndim < 3 or scores.shape[-3] != (count := len(self.logits)):
            raise ValueError(
                f"expected scores of shape (..., {len(self.logits)}, N, classes), "
                f"got {tuple(scores.shape)}"
            )
        match self.rule:
            case "max":
                return scores.amax(-3)
            case "min":
                return scores.amin(-3)
            case "median":  # `torch.median` is slower, and takes the lower of two middle values
                upper_half = scores.topk(count // 2 + 1, -3, sorted=False).values
                middle = upper_half.topk(2 - count % 2, -3, largest=False, sorted=False).values
                return middle.mean(-3)
        return (scores * self.logits.to(scores.dtype).softmax(0)[:, None, None]).sum(-3)

    def extra_repr(self) -> str:
        return f"channels={len(self.logits)}, learnable={self.learnable}, rule={self.rule!r}"
