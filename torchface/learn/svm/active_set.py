"""Stage 2: a primal-dual active-set method (Hintermüller, Ito and Kunisch, 2002).

Each iteration reads the support vectors from the indicator α + y·r, puts the free ones on their
margins (`kkt`), and computes the new indicator of every sample. So samples inside their margin
enter the support, and duals that exceeded their limits leave it or become bounded. A problem has
converged when no KKT violation remains. From a good guess that takes a few iterations, but the
method can cycle, so their number is limited.

The Q pending problems form one flat list, from which the converged ones are removed. Duals and
weights are float64. The pass over all samples is float32, and proves a solution optimal only where
all conditions hold by more than its rounding error. The host synchronises with the device once in
each iteration, in `_read_active_set`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.tracing import copy_to_host
from torchface.learn.svm.kkt import (
    PENALTY,
    TINY,
    Kernel,
    Support,
    choose_free_duals,
    find_nonzero,
    solve_free_duals,
    take_flat,
)
from torchface.learn.svm.problem import ACCEPTED_GAP, Problems, Solution

ROUNDOFF = 2**-24  # of float32
DAMPING = 1e-13  # pulls a dual to its old value, which keeps duplicate support vectors solvable
MAX_DEGENERATE_ITERATIONS = 4  # for a problem with more free duals than a hyperplane can have
MAX_PENALISED_DUALS = 12  # more fixed duals are cheaper to eliminate from a system than to penalise
MANY_SAMPLES = 1000  # from this number on, a poor guess leaves hundreds inside the margin
MAX_ENTERING = 8  # so only this many, or a quarter of a small support, enter in one iteration


class SearchResult(NamedTuple):
    solution: Solution  # with a gap of 0 where it is proved optimal, and else infinity
    iterate: Tensor  # (G, P, N): the corrected guess
    converged: Tensor  # (G, P): float32 shows no violation, or there is no free dual to correct it


class _ActiveSet(NamedTuple):
    """The support vectors of the Q pending problems, as E entries."""

    problems: Tensor  # (Q,): their indices among all G·P
    support: Support
    indices: Tensor  # (E,): in a (Q, N) matrix
    indicator: Tensor  # (E,)
    is_bounded: Tensor  # (E,)
    max_free: Tensor  # (Q,): K + 1 free support vectors determine the hinge's hyperplane
    # Host arrays, (Q,) each: the number of entries, the number of unbounded ones, and `max_free`.
    counts: tuple[np.ndarray, np.ndarray, np.ndarray]


class _Step(NamedTuple):
    """The solution for an active set: five fields for each problem, then two for each entry."""

    bias: Tensor
    violation: Tensor  # the largest of the KKT conditions; negative if all hold strictly
    alpha_sum: Tensor
    solvable: Tensor  # whether its linear system had a solution
    converged: Tensor
    cost: Tensor
    dual: Tensor


def search_active_sets(
    problems: Problems,
    kernel: Kernel,
    groups: Tensor,
    iterate: Tensor,
    mask: Tensor,
    max_iterations: int,
) -> SearchResult:
    """Solve the problems in a `(G, P)` mask from an `iterate`. `groups` are indices in `kernel`."""
    y, is_pending, (_, problem_count, sample_count) = (
        problems.y.float(),
        mask.flatten(),
        iterate.shape,
    )
    # The indicator from which each dual is bounded, rounded down.
    threshold = problems.bound.abs() * (1 if problems.ridge is None else 1 + problems.ridge)
    threshold = (threshold * (1 - 2 * ROUNDOFF)).float().clamp_min_(TINY)
    max_free = (
        problems.rank + 1 if problems.ridge is None else torch.full_like(groups, sample_count)
    )
    groups, max_free = (field.repeat_interleave(problem_count) for field in (groups, max_free))
    latest = indicator = (iterate * y).flatten(0, 1)
    listed, counted_iterations = torch.arange(len(groups), device=iterate.device), 0
    history: list[tuple[_ActiveSet, _Step, Tensor]] = []
    while active := _read_active_set(indicator, threshold, listed, is_pending, groups, max_free):
        listed = active.problems
        step, indicator, is_degenerate, growing_count = _take_step(problems, kernel, active, y)
        latest.index_copy_(0, listed, indicator.to(iterate.dtype))
        # Iterations in which most supports still grow are not counted, up to max_iterations².
        if 2 * growing_count < len(listed):
            counted_iterations += 1
        is_final = step.converged
        if counted_iterations == max_iterations or len(history) + 1 == max_iterations**2:
            is_final = torch.ones_like(is_final)
        elif len(history) + 1 >= MAX_DEGENERATE_ITERATIONS:
            is_final = is_final | is_degenerate
        history.append((active, step, is_final))
        is_pending = ~is_final
    listed, support, step = _collect_final_steps(history, groups)

    def scatter_listed(field: Tensor) -> Tensor:
        """From the list to `(G, P, ...)`."""
        zeros = field.new_zeros(len(groups), *field.shape[1:])
        return zeros.index_copy_(0, listed, field).unflatten(0, mask.shape)

    dual = step.dual.new_zeros(iterate.shape)
    dual.view(-1).scatter_(0, support.compute_indices(sample_count, listed), step.dual)
    weight, bias = scatter_listed(support.sum_rows(step.dual, kernel.x)), scatter_listed(step.bias)
    is_optimal = scatter_listed(_prove_optimality(problems, kernel, support, step))
    return SearchResult(
        Solution(dual, weight, bias, torch.zeros_like(bias).where(is_optimal, torch.inf)),
        latest.view_as(iterate).mul_(y),
        scatter_listed(step.converged),
    )


def _gather_rows(field: Tensor, problems: Tensor) -> Tensor:
    """`(Q, N)` from `(G, P, N)`, or from `(1, P, N)` if equal in all groups."""
    return field.flatten(0, 1).index_select(0, problems % field.shape[:2].numel())


def _read_active_set(
    indicator: Tensor,
    threshold: Tensor,
    listed: Tensor,
    is_pending: Tensor,
    groups: Tensor,
    max_free: Tensor,
) -> _ActiveSet | None:
    """The samples with a positive `indicator` in the pending ones of the `listed` problems."""
    sample_count, threshold = indicator.shape[1], _gather_rows(threshold, listed)
    groups, max_free = take_flat(groups, listed), take_flat(max_free, listed)
    flags = torch.empty_like(indicator)  # on a CPU, floats compare and sum faster than booleans
    bounded_counts = torch.ge(indicator, threshold, out=flags).sum(1).long()
    sizes = torch.gt(indicator, 0, out=flags).sum(1).long()
    # All sizes are copied to the host at once, so that no later index list needs a device sync.
    table = copy_to_host(torch.stack([is_pending, groups, sizes, sizes - bounded_counts, max_free]))
    _, host_groups, host_sizes, unbounded_counts, host_max_free = table.compress(table[0], axis=1)
    if not len(host_sizes):
        return None
    rows = find_nonzero(is_pending, len(host_sizes))
    indices = find_nonzero(flags.bool().index_select(0, rows), int(host_sizes.sum()))
    problem = torch.repeat_interleave(sizes := take_flat(sizes, rows), output_size=len(indices))
    support = Support(
        groups=take_flat(groups, rows),
        problem=problem,
        sample=torch.sub(indices, problem, alpha=sample_count),
        offsets=pad(sizes.cumsum(0), (1, 0)),
        max_group_size=int(np.bincount(host_groups).max()),
    )
    listed_indices = support.compute_indices(sample_count, rows)
    values = take_flat(indicator, listed_indices)
    return _ActiveSet(
        problems=take_flat(listed, rows),
        support=support,
        indices=indices,
        indicator=values,
        is_bounded=values >= take_flat(threshold, listed_indices),
        max_free=take_flat(max_free, rows),
        counts=(host_sizes, unbounded_counts, host_max_free),
    )


def _take_step(
    problems: Problems, kernel: Kernel, active: _ActiveSet, y: Tensor
) -> tuple[_Step, Tensor, Tensor, int]:
    """One iteration.

    Returns:
        The step, the new `(Q, N)` indicator, a mask of the degenerate problems, and the number of
        problems in which `_limit_entering` held samples back.
    """
    support, indices, sample_count = active.support, active.indices, kernel.x.shape[1]
    fields = support.compute_indices(sample_count, active.problems % problems.bound[..., 0].numel())
    bound = take_flat(problems.bound, fields)
    sign, cost, alpha = bound.sign(), bound.abs(), active.indicator.double()
    ridge = torch.zeros_like(alpha) if problems.ridge is None else take_flat(problems.ridge, fields)
    alpha = torch.where(active.is_bounded, cost, (alpha / (1 + ridge)).clamp_max_(cost))

    # A degenerate problem has too many free duals. The surplus ones are fixed, like the bounded.
    _, unbounded_counts, max_free = active.counts
    slack = (cost - alpha).clamp_max_(alpha).clamp_min_(TINY).masked_fill_(active.is_bounded, 0)
    exceeded = max_free[unbounded_counts > max_free]
    is_free = choose_free_duals(support, slack, active.max_free, exceeded, sample_count)
    is_surplus = ~(is_free | active.is_bounded)
    dual, bias, solvable = _solve_duals(kernel, active, is_free, sign, alpha.mul_(sign), ridge)
    alpha, bias = dual.nan_to_num_(0, 0, 0) * sign, bias.nan_to_num_(0, 0, 0)

    # y·r = y·(y − kernel·β − b) is the depth of each sample inside its margin.
    # One `(Q, N)` buffer holds the scores, then the depths, the violations and the indicator.
    y = _gather_rows(y, active.problems)
    scores = kernel.multiply_sparse(support, dual, torch.float32).add_(bias.float()[:, None])
    depths = torch.sub(y, scores, out=scores).mul_(y)
    support_depths = take_flat(depths, indices).masked_fill_(is_free, 0)
    # The depth is the KKT violation of a sample with α = 0. The support's overwrites it.
    violations = torch.where(
        is_free,
        (alpha - cost).clamp_min_(-alpha).float(),
        torch.where(is_surplus, support_depths.abs(), -support_depths),
    )
    violation = depths.view(-1).scatter_(0, indices, violations).view_as(depths).amax(1)
    growing_count = _limit_entering(depths, active) if sample_count >= MANY_SAMPLES else 0
    support_indicator = alpha.addcmul(alpha, ridge).add_(support_depths)  # α·(1 + ridge) + y·r
    indicator = depths.view(-1).scatter_(0, indices, support_indicator.float()).view_as(depths)

    alpha_sum, free_counts = support.sum_entries(alpha.abs_()), support.sum_entries(is_free.float())
    converged = (violation <= 2 * ROUNDOFF * (1 + alpha_sum)) | (free_counts == 0)
    step = _Step(bias, violation, alpha_sum, solvable, converged, cost, dual)
    return step, indicator, support.sum_entries(is_surplus.float()) > 0, growing_count


def _solve_duals(
    kernel: Kernel, active: _ActiveSet, is_free: Tensor, sign: Tensor, dual: Tensor, ridge: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """All duals with the free ones on their margins, the bias, and whether that was solvable."""
    (sizes, unbounded_counts, max_free), support = active.counts, active.support
    target, diagonal = torch.add(sign, dual, alpha=DAMPING), ridge + DAMPING
    free_sizes = np.minimum(unbounded_counts, max_free)
    if (sizes - free_sizes).max() <= MAX_PENALISED_DUALS:  # keep the fixed duals in the system
        target, diagonal = target.where(is_free, PENALTY * dual), diagonal.where(is_free, PENALTY)
        new_dual, bias, solvable = solve_free_duals(
            kernel, support, sizes, diagonal, target, dual.new_zeros(len(sizes))
        )
        return new_dual.where(is_free, dual), bias, solvable
    # Or move their terms to the right-hand side: target_F − kernel_FB·β_B.
    free = find_nonzero(is_free, int(free_sizes.sum()))
    fixed = find_nonzero(~is_free, len(dual) - len(free))
    fixed_support, fixed_dual = support.select_entries(fixed), take_flat(dual, fixed)
    fixed_scores = kernel.multiply_sparse(fixed_support, fixed_dual, torch.float64)
    new_dual, bias, solvable = solve_free_duals(
        kernel,
        support.select_entries(free),
        free_sizes,
        take_flat(diagonal, free),
        take_flat(target, free) - take_flat(fixed_scores, take_flat(active.indices, free)),
        fixed_support.sum_entries(fixed_dual),
    )
    return dual.scatter_(0, free, new_dual), bias, solvable


def _limit_entering(depths: Tensor, active: _ActiveSet) -> int:
    """Zero all but the largest `depths`, in the problems whose small support would overshoot.

    Returns the number of those problems, which takes another device sync.
    """
    depths.view(-1).scatter_(0, active.indices, 0)
    sizes, (host_sizes, _, host_max_free) = active.support.offsets.diff(), active.counts
    limits, violator_counts = (
        (sizes // 4).clamp_min_(MAX_ENTERING),
        depths.clamp_min(0).sign_().sum(1),
    )
    rows = ((violator_counts > limits) & (sizes < active.max_free)).nonzero()[:, 0]
    if len(rows):
        selected = depths.index_select(0, rows)
        max_limit = max(MAX_ENTERING, int(np.minimum(host_sizes, host_max_free).max()) // 4)
        cutoff = selected.topk(max_limit + 1).values.gather(1, take_flat(limits, rows)[:, None] - 1)
        depths.index_copy_(0, rows, selected.mul_(selected >= cutoff))
    return len(rows)


def _collect_final_steps(
    history: list[tuple[_ActiveSet, _Step, Tensor]], groups: Tensor
) -> tuple[Tensor, Support, _Step]:
    """The index, the support and the step of each problem, from its final iteration."""
    records = (
        (active.problems, is_final, active.support.offsets.diff(), active.support.sample, *step)
        for active, step, is_final in history
    )
    listed, is_final, sizes, sample, *fields, cost, dual = map(
        torch.cat, zip(*records, strict=True)
    )
    first = history[0][0]
    rows = find_nonzero(is_final, len(first.problems))  # every problem is final exactly once
    problem = torch.repeat_interleave(sizes, output_size=len(sample))
    entries, listed = take_flat(is_final, problem).nonzero()[:, 0], take_flat(listed, rows)
    support = Support.from_entries(
        take_flat(groups, listed),
        take_flat(is_final.cumsum(0).sub_(1), take_flat(problem, entries)),
        take_flat(sample, entries),
        first.support.max_group_size,
    )
    fields = [take_flat(field, rows) for field in fields]
    return (
        listed,
        support,
        _Step._make([*fields, take_flat(cost, entries), take_flat(dual, entries)]),
    )


def _prove_optimality(problems: Problems, kernel: Kernel, support: Support, step: _Step) -> Tensor:
    """Whether the optimality conditions hold by more than the estimated rounding error."""
    alpha_sum, max_value = step.alpha_sum, take_flat(kernel.max_value, support.groups)
    # The error of a float32 sum of n terms is about √n roundoffs of the terms' total magnitude.
    term_counts = support.offsets.diff() + kernel.x.shape[2 if problems.ridge is None else 1] + 2
    rounding = ROUNDOFF * (1 + alpha_sum) * max_value * term_counts.sqrt()
    # Damping and rounding move the free samples off their margins, which a high cost amplifies.
    gap = DAMPING * support.sum_entries(step.cost.square())
    gap += 1e-15 * max_value * alpha_sum * support.sum_entries(step.cost)
    return (
        step.solvable
        & (support.sum_entries(step.dual).abs() <= 1e-12 * alpha_sum)
        & (gap <= ACCEPTED_GAP / 2 * alpha_sum)
        & (step.violation < -rounding)
    )
