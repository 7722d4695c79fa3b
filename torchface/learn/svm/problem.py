"""A batch of SVM duals, and the duality gap that certifies a solution (Cortes and Vapnik, 1995).

The primal is ½‖w‖² + Σ C·loss(y(w·x + b)). With its multipliers α and `dual` β = y·α, the dual is

    minimise ½‖xᵀβ‖² + ½ Σ ridge·β² − yᵀβ   subject to   Σβ = 0,  β between 0 and `bound` = y·C,

and w = xᵀβ. The ridge 1/2C belongs to the squared hinge. With the `residual` r = y − w·x − b, the
optimality (KKT) conditions of the hinge give each sample one of three states:

    α = 0        no support vector    y·r ≤ 0: on or beyond its margin
    0 < α < C    free                 y·r = 0: on its margin
    α = C        bounded              y·r ≥ 0: inside its margin

The stages pass on their guesses as an `iterate`, β + r. Its `indicator` y·iterate encodes the
state: it is below 0, between 0 and C, or above C.

A problem is solved once its `gap` is at most `ACCEPTED_GAP`. Three certificates can give that gap:
the conditions hold by more than rounding (`active_set._prove_optimality`, which sets it to 0), the
duality gap of a feasible dual (`certify_solution`), or that gap with penalties for infeasibility
(`interior._compute_gap`). Without a certificate it is infinite.

Shapes: G groups of samples (channels), P problems in a group (classes), N samples, K features.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchface.backend.devices import prefers_few_launches
from torchface.backend.linalg import matmul

ACCEPTED_GAP = 1e-9
MARGIN_TOLERANCE = 1e-12  # a smaller residual is float64 rounding error
LIMIT_TOLERANCE = 1e-9  # relative to the largest dual: a dual that close to a limit lies on it


class Problems(NamedTuple):
    x: Tensor  # (G, N, K), float64, centred, with a mean squared norm of 1
    rank: Tensor  # (G,): the number of features that a group uses. The others are zero padding
    y: Tensor  # ±1. This and the next fields are (G, P, N), or (1, P, N) if equal in all groups
    bound: Tensor
    ridge: Tensor | None

    @classmethod
    def from_costs(
        cls, x: Tensor, y: Tensor, cost: Tensor, squared: bool, rank: Tensor | None = None
    ) -> "Problems":
        """`cost` is each sample's C, and `squared` selects the squared hinge."""
        rank = torch.full(x.shape[:1], x.shape[2], device=x.device) if rank is None else rank
        # The squared hinge has no upper bound; β²/4C ≤ ΣC gives one that is never reached.
        bound = y * (4 * (cost * cost.sum(-1, keepdim=True)).sqrt() if squared else cost)
        return cls(x, rank, y, bound, 0.5 / cost if squared else None)

    def map_fields(self, function: Callable[[Tensor], Tensor]) -> "Problems":
        """These problems, with `function` applied to each `(G, P, N)` field."""
        ridge = None if self.ridge is None else function(self.ridge)
        return self._replace(y=function(self.y), bound=function(self.bound), ridge=ridge)

    def select_subset(self, subset: "Subset") -> "Problems":
        return self.map_fields(subset.gather_problems)._replace(
            x=subset.gather_groups(self.x), rank=subset.gather_groups(self.rank)
        )

    def compute_limits(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest value of each dual."""
        return self.bound.clamp_max(0), self.bound.clamp_min(0)

    def compute_slack(self, dual: Tensor) -> Tensor:
        """min(α, C − α): positive for a free dual, and negative for an infeasible one."""
        return ((self.bound - dual) * self.y).clamp_max_(dual * self.y)

    def compute_margin_bias(self, weight: Tensor) -> Tensor:
        """`y − w·x`: the bias that would put each sample on its margin."""
        return self.y - matmul(weight, self.x.mT)


class Solution(NamedTuple):
    dual: Tensor  # (G, P, N)
    weight: Tensor  # (G, P, K)
    bias: Tensor  # (G, P)
    gap: Tensor  # (G, P): a bound on the objective's relative distance from the optimum

    def update_subset(self, subset: "Subset", candidate: "Solution") -> None:
        """Overwrite the solutions of a subset with each `candidate` whose gap is no larger."""
        is_better = candidate.gap <= subset.gather_problems(self.gap)
        subset.scatter_problems(self, candidate, subset.mask & is_better)

    def replace_where(self, mask: Tensor, other: "Solution") -> "Solution":
        """This solution, with `other`'s for the problems in a `(G, P)` mask."""
        return Solution(
            torch.where(mask[..., None], other.dual, self.dual),
            torch.where(mask[..., None], other.weight, self.weight),
            torch.where(mask, other.bias, self.bias),
            torch.where(mask, other.gap, self.gap),
        )


def compute_relative_gap(
    problems: Problems, dual: Tensor, weight: Tensor, residual: Tensor
) -> Tensor:
    """(primal − dual) / dual objective, for a feasible dual.

    For the hinge, the difference is Σ (C·max(0, y·r) − β·r), the sum of the KKT violations.
    """
    objective = dual.abs().sum(-1) - 0.5 * weight.square().sum(-1)
    residual = torch.nn.functional.softshrink(residual, MARGIN_TOLERANCE)
    gap = -(dual * residual).sum(-1)
    if problems.ridge is None:
        gap += residual.mul_(problems.bound).clamp_min_(0).sum(-1)
    else:
        penalty = 0.5 * (problems.ridge * dual.square()).sum(-1)
        loss = residual.mul_(problems.y).clamp_min_(0).square_() / (2 * problems.ridge)
        gap, objective = gap + loss.sum(-1) + penalty, objective - penalty
    return (gap.abs_() / objective.clamp_min(1e-300)).nan_to_num_(torch.inf, torch.inf)


def certify_solution(
    problems: Problems, dual: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Solution, Tensor]:
    """The solution with its gap, which is infinite if `dual` is infeasible, and its residuals."""
    margin_bias, max_dual = problems.compute_margin_bias(weight), dual.abs().amax(-1)
    slack = problems.compute_slack(dual)
    infeasibility = dual.sum(-1).abs() - slack.amin(-1).clamp_max(0)
    # Without a free support vector the optimal biases form an interval: use its midpoint.
    is_undetermined = slack.amax(-1) <= LIMIT_TOLERANCE * max_dual
    if prefers_few_launches(dual.device) or is_undetermined.any():
        midpoint = compute_bias_midpoint(problems, dual, margin_bias).nan_to_num(0, 0, 0)
        bias = torch.where(is_undetermined, midpoint, bias)
    residual = margin_bias.sub_(bias[..., None])
    gap = compute_relative_gap(problems, dual, weight, residual)
    is_feasible = (infeasibility <= 1e-11 * max_dual) & (max_dual > 0)
    return Solution(dual, weight, bias, gap.where(is_feasible, torch.inf)), residual


def compute_bias_midpoint(problems: Problems, dual: Tensor, margin_bias: Tensor) -> Tensor:
    """The mean of the lowest and the highest bias that satisfy the optimality conditions."""
    lower, upper = problems.compute_limits()
    tolerance = LIMIT_TOLERANCE * dual.abs().amax(-1, keepdim=True)
    lowest = margin_bias.masked_fill(upper - dual <= tolerance, -torch.inf).amax(-1)
    highest = margin_bias.masked_fill(dual - lower <= tolerance, torch.inf).amin(-1)
    return (lowest + highest) / 2


class Subset(NamedTuple):
    """Some problems, padded to a `(G', P')` rectangle so that a group shares matrix products."""

    groups: Tensor  # (G',), ascending
    columns: Tensor  # (G', P'): each problem's index in its group
    mask: Tensor  # (G', P'): false for the padding
    indices: Tensor  # (G'·P',): among all G·P problems

    @classmethod
    def from_mask(cls, mask: Tensor) -> "Subset | None":
        """The problems in a `(G, P)` mask, or None if it is empty."""
        counts = mask.sum(1)
        width, group_count = torch.stack([counts.amax(), counts.count_nonzero()]).tolist()
        if not width:
            return None
        groups = counts.nonzero_static(size=group_count)[:, 0]
        flags, columns = mask.index_select(0, groups).byte().sort(descending=True, stable=True)
        indices = (groups[:, None] * mask.shape[1] + columns[:, :width]).flatten()
        return cls(groups, columns[:, :width], flags[:, :width].bool(), indices)

    def gather_groups(self, field: Tensor) -> Tensor:
        return field if len(field) == len(self.groups) else field.index_select(0, self.groups)

    def gather_problems(self, field: Tensor) -> Tensor:
        """`(G', P', ...)` from `(G, P, ...)`, or from `(1, P, ...)` if equal in all groups."""
        indices = self.columns.flatten() if len(field) == 1 else self.indices
        return field.flatten(0, 1).index_select(0, indices).unflatten(0, self.columns.shape)

    def scatter_problems(
        self, fields: Sequence[Tensor], values: Sequence[Tensor], mask: Tensor | None = None
    ) -> None:
        """Write `(G', P', ...)` values into `(G, P, ...)` fields, by default all but padding."""
        rows = (self.mask if mask is None else mask).flatten().nonzero()[:, 0]
        indices = self.indices.index_select(0, rows)
        for field, value in zip(fields, values, strict=True):
            field.flatten(0, 1).index_copy_(0, indices, value.flatten(0, 1).index_select(0, rows))
