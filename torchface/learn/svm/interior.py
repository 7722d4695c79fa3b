"""Stage 3: Mehrotra's (1992) interior-point method, for the problems that stage 2 leaves unsolved.

Those are mostly degenerate, with w near 0 and no unique dual. This method's 10 to 30 iterations do
not depend on that, but each costs N·K² (Ferris and Munson, 2002). So it runs on a working set of
the samples nearest to the margin, which grows until the gap on all samples is closed.

Each dual has a `slack` to its lower and to its upper limit, and each limit a `multiplier`. The
iterations are Newton steps on the optimality conditions with slack·multiplier = μ, as μ tends to 0.
"""

import warnings
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from torchface.backend.devices import prefers_few_launches
from torchface.backend.linalg import factorise_lu, matmul
from torchface.backend.memory import split_chunks
from torchface.errors import ConvergenceWarning
from torchface.learn.svm.active_set import search_active_sets
from torchface.learn.svm.kkt import Kernel
from torchface.learn.svm.problem import (
    ACCEPTED_GAP,
    Problems,
    Solution,
    Subset,
    certify_solution,
    compute_relative_gap,
)

MIN_ITERATIONS, MAX_ITERATIONS = 8, 100
TARGET_GAP, WARNING_GAP = 1e-12, 1e-6
CENTRING = 0.2  # the fraction by which a guess is moved towards the centre of the feasible set
MAX_STALLED_ITERATIONS = 4  # that do not halve the gap, once rounding error dominates


def solve_remaining(
    problems: Problems, kernel: Kernel, best: Solution, iterate: Tensor, mask: Tensor | bool = True
) -> None:
    """Solve the unsolved problems in `mask` from `iterate`, and update that and `best` in place."""
    sample_count, growth = problems.x.shape[1], 8 if prefers_few_launches(iterate.device) else 2
    size, support_bonus = 0, torch.zeros_like(iterate)
    while size < sample_count and (subset := Subset.from_mask((best.gap > ACCEPTED_GAP) & mask)):
        unsolved, start = problems.select_subset(subset), subset.gather_problems(iterate)
        priority, rank = unsolved.y * start, int(unsolved.rank.amax())
        size = size or max(rank + 10, int((priority > 0).sum(-1)[subset.mask].median()))
        # A working set of over three quarters of the samples is rounded up to all of them.
        size = sample_count if 4 * growth * size > 3 * sample_count else growth * size
        priority += subset.gather_problems(support_bonus)
        for sign in (1, -1):  # include both classes
            nearest = priority.masked_fill(unsolved.y != sign, -torch.inf).argmax(-1, keepdim=True)
            priority.scatter_(-1, nearest, torch.inf)
        working_set = priority.topk(size, sorted=False).indices
        solution, residual = _solve_working_sets(unsolved, rank, start, working_set, subset.mask)
        polished = _polish_solution(unsolved, kernel, subset, solution, residual)
        best.update_subset(subset, polished)
        # The next working set keeps these support vectors, even if other samples lie deeper.
        subset.scatter_problems(
            [iterate, support_bonus],
            [(solution.dual + residual).float(), 1e9 * polished.dual.bool().float()],
        )
    if len(gaps := best.gap[(best.gap > WARNING_GAP) & mask]):
        warnings.warn(
            f"{len(gaps)} of {best.gap.numel()} SVMs stopped up to {float(gaps.amax()):.1e} "
            "(relative duality gap) from their optimum; scale the features or lower C",
            ConvergenceWarning,
            stacklevel=2,
        )


def _solve_working_sets(
    problems: Problems, rank: int, iterate: Tensor, working_set: Tensor, mask: Tensor
) -> tuple[Solution, Tensor]:
    """Solve the problems in `mask` on their working sets. Gap and residuals cover all samples."""
    groups, columns = mask.nonzero(as_tuple=True)
    x, dual = problems.x, torch.zeros_like(problems.y)
    weight, bias = x.new_zeros(*mask.shape, x.shape[-1]), x.new_zeros(mask.shape)
    for chunk in split_chunks(len(groups), 8 * working_set.shape[-1] * rank, x.device, 2**24):
        group, column = groups[chunk, None], columns[chunk, None]
        samples = working_set[group, column]
        index = group[..., None], column[..., None], samples
        # Each problem now has its own samples, and so forms a group of one.
        reduced = problems.map_fields(itemgetter(index))._replace(x=x[group, samples[:, 0], :rank])
        dual[index], weight[group, column, :rank], bias[group, column], _ = _follow_central_path(
            reduced, iterate[index]
        )
    residual = problems.compute_margin_bias(weight) - bias[..., None]
    return Solution(dual, weight, bias, _compute_gap(problems, dual, weight, residual)), residual


def _polish_solution(
    problems: Problems, kernel: Kernel, subset: Subset, solution: Solution, residual: Tensor
) -> Solution:
    """Move an interior point's duals onto their limits, and its free samples onto their margins."""
    # Each dual is close to a limit, or its residual is close to zero: determine which.
    dual, ridge = solution.dual, problems.ridge
    margin_error = residual if ridge is None else residual - ridge * dual
    snapped = dual + dual.abs().amax(-1, keepdim=True) * margin_error
    snapped = torch.clamp(snapped, *problems.compute_limits()) * dual.sign().abs_()
    iterate = snapped if ridge is None else snapped * (1 + ridge)
    exact = search_active_sets(problems, kernel, subset.groups, iterate, subset.mask, 1).solution
    exact, _ = certify_solution(problems, exact.dual, exact.weight, exact.bias)
    # Where that fails, keep the interior point's hyperplane and gap. Gradients use `snapped`.
    return solution._replace(dual=snapped).replace_where(exact.gap <= ACCEPTED_GAP, exact)


def _follow_central_path(problems: Problems, iterate: Tensor) -> Solution:
    """Solve groups of one problem each from near an `iterate`, and return their best solutions."""
    x, y = problems.x, problems.y
    design = torch.cat([x, torch.ones_like(x[..., :1])], -1)  # w·x + b = plane·design
    ridge = torch.zeros_like(y) if problems.ridge is None else problems.ridge
    is_weight = (torch.arange(design.shape[-1], device=x.device) < x.shape[-1]).to(x.dtype)
    dual, slack, multiplier = _compute_start(problems, iterate.double().nan_to_num(0, 0, 0), ridge)
    plane = torch.zeros_like(design[:, :1])
    best = Solution(dual, plane[..., :-1], plane[..., -1], torch.full_like(y[..., 0], torch.inf))
    stalled, check_interval = torch.zeros_like(best.gap), 2 if prefers_few_launches(x.device) else 1

    for iteration in range(1, MAX_ITERATIONS + 1):
        residual = torch.baddbmm(y, plane, design.mT, alpha=-1)
        if iteration >= min(MIN_ITERATIONS, MAX_ITERATIONS) and iteration % check_interval == 0:
            weight, bias = plane[..., :-1], plane[..., -1]
            gap = _compute_gap(problems, dual, weight, residual)
            stalled = (stalled + check_interval).masked_fill_(
                (2 * gap < best.gap) | (best.gap > 1e-7), 0
            )
            best = best.replace_where(gap < best.gap, Solution(dual, weight, bias, gap))
            if ((best.gap < TARGET_GAP) | (stalled >= MAX_STALLED_ITERATIONS)).all():
                break
        scaling = (multiplier / slack).sum(0).add_(ridge).reciprocal_()
        normal = design.mT @ (scaling.mT * design)
        normal.diagonal(0, 1, 2).add_(is_weight).mul_(1 + 1e-15)
        margin_error = residual.addcmul_(ridge, dual, value=-1)
        plane_error = (dual @ design).addcmul_(is_weight, plane, value=-1)
        system = _NewtonSystem(
            design, is_weight, slack, multiplier, margin_error, plane_error, scaling,
            factorise_lu(normal),
        )  # fmt: skip
        # The predictor targets μ = 0. Its progress determines the μ of the corrector.
        _, d_slack, d_multiplier, length = system.compute_step(torch.zeros_like(slack), 1.0, 1)
        d_slack *= length
        mu = _average_limits(slack * multiplier)
        next_mu = _average_limits((slack + d_slack).mul_(multiplier.addcmul(length, d_multiplier)))
        target = torch.addcmul(mu * (next_mu / mu) ** 3, d_slack, d_multiplier, value=-1)
        d_plane, d_slack, d_multiplier, length = system.compute_step(target, 0.99, 2)
        dual, plane = dual.addcmul(length, d_slack[0]), plane.addcmul(length, d_plane)
        slack.addcmul_(length, d_slack)
        multiplier.addcmul_(length, d_multiplier)
    return best


def _average_limits(values: Tensor) -> Tensor:
    """The mean of `(2, G, 1, N)` values over both limits of all samples."""
    return values.mean((0, 3))[..., None]


def _compute_start(problems: Problems, iterate: Tensor, ridge: Tensor) -> tuple[Tensor, ...]:
    """Duals strictly inside their limits, and the `(2, ...)` slacks and multipliers."""
    lower, upper = problems.compute_limits()
    # The centre has Σβ = 0: both classes get the same total, in proportion to the bounds.
    totals = upper.sum(-1, keepdim=True), -lower.sum(-1, keepdim=True)
    centre = 0.5 * torch.minimum(*totals) * (upper / totals[0] + lower / totals[1])
    guess = torch.clamp(iterate / (1 + ridge), lower, upper)
    dual, margin_error = guess.lerp(centre, CENTRING), iterate - guess * (1 + ridge)
    slack = torch.stack([dual - lower, upper - dual])
    multiplier = torch.stack([-margin_error, margin_error]).clamp_(0, 1e2)
    mu = _average_limits(multiplier * slack) + 0.5 * slack.amin(0).mean(-1, keepdim=True)
    return dual, slack, multiplier + mu / slack


class _NewtonSystem(NamedTuple):
    """The optimality conditions, linearised at one iterate and factorised once.

    Eliminating the duals leaves the K + 1 normal equations

        (is_weight + designᵀ·D·design)·Δplane = plane_error + designᵀ·D·e,

    where e is `margin_error` plus the difference of the two target multipliers.
    """

    design: Tensor
    is_weight: Tensor
    slack: Tensor
    multiplier: Tensor
    margin_error: Tensor  # r − ridge·β
    plane_error: Tensor  # (xᵀβ − w, Σβ)
    scaling: Tensor  # D = 1 / (ridge + Σ multiplier/slack)
    factors: tuple[Tensor, Tensor]  # of the normal equations

    def compute_step(self, target: Tensor, fraction: float, pass_count: int) -> tuple[Tensor, ...]:
        """The changes of plane, slack and multiplier towards slack·multiplier = `target`.

        The fourth result is the step length: `fraction` of that at which a slack or a multiplier
        reaches zero, and at most 1.
        """
        target_multiplier = target.div_(self.slack)  # at the current slacks
        d_dual = (self.margin_error + target_multiplier[0]).sub_(target_multiplier[1])
        d_dual, d_plane = d_dual.mul_(self.scaling), torch.zeros_like(self.plane_error)
        for _ in range(pass_count):  # iterative refinement, as the system is ill-conditioned
            error = torch.baddbmm(self.plane_error, d_dual, self.design)
            error.addcmul_(self.is_weight, d_plane, value=-1)
            correction = torch.linalg.lu_solve(*self.factors, error.mT).mT
            d_dual.addcmul_(self.scaling, correction @ self.design.mT, value=-1)
            d_plane += correction
        d_slack = torch.stack([d_dual, -d_dual])
        relative = d_slack / self.slack
        d_multiplier = target_multiplier.sub_(self.multiplier)
        d_multiplier.addcmul_(self.multiplier, relative, value=-1)
        min_relative = relative.clamp_max_(d_multiplier / self.multiplier).amin((0, 3))[..., None]
        return d_plane, d_slack, d_multiplier, -fraction / min_relative.clamp_max_(-fraction)


def _compute_gap(problems: Problems, dual: Tensor, weight: Tensor, residual: Tensor) -> Tensor:
    """The relative gap where `weight` is a separate variable, since xᵀβ cancels for a large C."""
    implied = matmul(dual, problems.x)
    mismatch = 0.5 * (weight - implied).square().sum(-1) + dual.sum(-1).abs()
    gap = compute_relative_gap(problems, dual, implied, residual)
    return (gap + 2 * mismatch / dual.abs().sum(-1)).nan_to_num(torch.inf, torch.inf)
