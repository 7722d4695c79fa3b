"""Solve a batch of `Problems` to certified optimality, by one of three schedules.

- `solve_problems` runs the stages in turn, each on the problems that are still unsolved.
- `solve_padded` does so in fewer, larger launches, for groups with different numbers of features.
- `solve_dense` handles few samples with many features, as in few-shot episodes.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.devices import prefers_few_launches
from torchface.backend.linalg import MAX_BATCHED_LU_SIZE, RepeatedProduct, compute_gram, matmul
from torchface.learn.svm.active_set import MANY_SAMPLES, SearchResult, search_active_sets
from torchface.learn.svm.interior import solve_remaining
from torchface.learn.svm.kkt import TINY, Kernel, choose_kernel
from torchface.learn.svm.problem import ACCEPTED_GAP, Problems, Solution, Subset, certify_solution

FEW_FEATURES = 40
MAX_SEARCH_ITERATIONS = 8  # of the active-set method, once its supports have stopped growing
MIN_SPLITTING_STEPS, MAX_SPLITTING_STEPS = 8, 100
SPLITTING_BUDGET = 36_000  # splitting steps times K²
RELAXATION = 1.9  # λ of the splitting steps
SUPPORT_PER_MEMBER = 8  # a small class has about this many support vectors for each of its samples
DENSE_ITERATIONS = 8  # between two certificates of `solve_dense`
# Of all its systems. Beyond these sizes, its arithmetic outweighs the launches that it saves.
MAX_DENSE_CPU_BYTES, MAX_DENSE_GPU_BYTES = 2**16, 2**26


def solve_problems(
    problems: Problems, kernel: Kernel, start: Tensor | None = None, orthogonal: bool = False
) -> tuple[Solution, Tensor]:
    """The optimum, and a `start` for similar problems. PCA's columns are `orthogonal`."""
    group_count, sample_count, feature_count = problems.x.shape
    get_resolvent = cache(partial(_compute_resolvent, problems.x, orthogonal))
    # With few features most support vectors are bounded, and the search needs a close guess. With
    # many, it soon finds them itself, and a splitting step costs more.
    steps = min(MAX_SPLITTING_STEPS, sample_count // 4, SPLITTING_BUDGET // feature_count**2)
    iterate, support_size = start, None
    if iterate is None:
        support_size = _estimate_support_size(problems)
        steps = max(
            MIN_SPLITTING_STEPS, 0 if support_size else max(steps, math.isqrt(sample_count))
        )
        iterate = problems.x.new_zeros(group_count, *problems.y.shape[1:], dtype=torch.float32)
    if steps >= MIN_SPLITTING_STEPS:
        iterate = _run_splitting(problems, get_resolvent(), iterate, steps)
    guess = _trim_guess(problems, iterate, support_size) if support_size else iterate
    # From here on, `iterate` is the state of the splitting, and `searched` that of the search.
    best, searched, converged = _search_and_certify(problems, kernel, guess)

    # Retry with twice the steps, while that costs less than the interior-point method.
    while subset := Subset.from_mask(best.gap > ACCEPTED_GAP):
        if (steps := max(2 * steps, 40)) > 4 * feature_count:
            solve_remaining(problems, kernel, best, iterate)
            subset.scatter_problems([searched], [subset.gather_problems(iterate)])
            break
        unsolved = problems.select_subset(subset)
        guess, is_close = subset.gather_problems(searched), subset.gather_problems(converged)
        if (subset.mask & ~is_close).any():
            resolvent = subset.gather_groups(get_resolvent())
            resumed = _run_splitting(unsolved, resolvent, subset.gather_problems(iterate), steps)
            subset.scatter_problems([iterate], [resumed])
            guess = guess.where(is_close[..., None], resumed)
        result = _search_and_certify(unsolved, kernel, guess, subset)
        subset.scatter_problems([searched, converged], [result.iterate, result.converged])
        best.update_subset(subset, result.solution)
    return best, searched


def solve_padded(problems: Problems, ranks: list[int]) -> Solution:
    """The optimum for zero-padded, orthogonal features, with the same y and bounds in all groups.

    `ranks` is the host's copy of `problems.rank`, which must be descending.
    """
    # Few features need many splitting steps, which are cheap without the padding.
    boundary = sum(rank > FEW_FEATURES for rank in ranks)
    guess = problems.x.new_zeros(len(ranks), *problems.y.shape[1:], dtype=torch.float32)
    for groups, steps in (
        (slice(boundary), MAX_SPLITTING_STEPS // 2),
        (slice(boundary, None), MAX_SPLITTING_STEPS),
    ):
        if ranks[groups]:
            resolvent = _compute_resolvent(problems.x[groups, :, : ranks[groups][0]], True)
            # float16 halves the memory traffic and uses tensor cores. The guess is about as good.
            guess[groups] = _run_splitting(problems, resolvent.half(), guess[groups], steps)
    kernel = choose_kernel(problems.x.detach(), problems.y.shape[1])
    best, searched, converged = _search_and_certify(problems, kernel, guess)
    # An interior-point iteration costs K² for the largest K of its batch. So problems with many
    # features get a second search first, and then a separate batch.
    has_many = (problems.rank > FEW_FEATURES)[:, None]
    if subset := Subset.from_mask((best.gap > ACCEPTED_GAP) & (converged | has_many)):
        unsolved, start = problems.select_subset(subset), subset.gather_problems(searched)
        best.update_subset(subset, _search_and_certify(unsolved, kernel, start, subset).solution)
    for mask in (has_many, ~has_many):
        solve_remaining(problems, kernel, best, guess, mask)
    return best


def can_solve_dense(y: Tensor, feature_count: int) -> bool:
    """Whether `solve_dense` suits problems with these `(G, P, N)` signs."""
    sample_count = y.shape[2]
    max_bytes = MAX_DENSE_GPU_BYTES if prefers_few_launches(y.device) else MAX_DENSE_CPU_BYTES
    return (
        sample_count + 1 < MAX_BATCHED_LU_SIZE
        and feature_count >= sample_count - 1
        and 0 < 8 * y.numel() * sample_count <= max_bytes
    )


def solve_dense(problems: Problems) -> Solution | None:
    """The optimum for few samples with many features, or None if this method does not find it.

    This is the active-set method on masks in place of index lists, so that its shapes are fixed and
    an iteration is a dozen launches without a device sync. The bias is variable N + 1, without
    limits. The first iteration frees all duals, which needs linearly independent samples.
    """
    x, size = problems.x, problems.x.shape[1] + 1
    # The rows are kernel·β + ridge·β + b = y and Σβ − TINY·b = 0. If no dual is free, TINY makes b
    # huge, with the sign that frees the duals which can restore Σβ = 0.
    system = pad(compute_gram(x), (0, 1, 0, 1), value=1.0)[:, None]
    system[..., -1, -1] = -TINY
    if problems.ridge is not None:
        system = system + pad(problems.ridge, (0, 1)).diag_embed()
    target, identity = pad(problems.y, (0, 1)), torch.eye(size, dtype=x.dtype, device=x.device)
    lower, upper = problems.compute_limits()
    limits = pad(lower, (0, 1), value=-torch.inf), pad(upper, (0, 1), value=torch.inf)
    variables, is_free = torch.zeros_like(target), torch.ones_like(target, dtype=torch.bool)
    for _ in range(2):
        for _ in range(DENSE_ITERATIONS):
            unclamped = torch.linalg.solve_ex(
                system.where(is_free[..., None], identity), target.where(is_free, variables)
            ).result.where(is_free, variables)
            variables = unclamped.clamp(*limits)
            residual = target - (system * unclamped[..., None, :]).sum(-1)
            # A free dual is fixed if it exceeds a limit. A fixed one is freed if its residual
            # points inwards; moving it straight to the other limit would cycle for a small C.
            points_inwards = (variables + residual).clamp_(*limits) != variables
            was_free, is_free = (
                is_free,
                torch.where(is_free, variables == unclamped, points_inwards),
            )
            if not prefers_few_launches(x.device) and is_free.equal(was_free):
                break
        dual, bias = variables[..., :-1], variables[..., -1]
        solution, _ = certify_solution(problems, dual, matmul(dual, x), bias)
        if (solution.gap <= ACCEPTED_GAP).all():
            return solution
    return None


def _search_and_certify(
    problems: Problems, kernel: Kernel, guess: Tensor, within: Subset | None = None
) -> SearchResult:
    """`search_active_sets`, with the float64 duality gap wherever float32 proves nothing.

    The `problems` may be those `within` a subset of the kernel's.
    """
    groups = within.groups if within else torch.arange(len(guess), device=guess.device)
    mask = within.mask if within else torch.ones_like(guess[..., 0], dtype=torch.bool)
    result = search_active_sets(problems, kernel, groups, guess, mask, MAX_SEARCH_ITERATIONS)
    solution, iterate, converged = result
    if subset := Subset.from_mask(mask & converged & (solution.gap > 0)):
        certified, residual = certify_solution(
            problems.select_subset(subset), *map(subset.gather_problems, solution[:3])
        )
        subset.scatter_problems(
            [solution.bias, solution.gap, iterate],
            [certified.bias, certified.gap, residual.add_(certified.dual).to(iterate.dtype)],
        )
    return result


def _estimate_support_size(problems: Problems) -> int | None:
    """The expected number of support vectors of small classes among many samples, else None."""
    sample_count, feature_count = problems.x.shape[1:]
    if sample_count < MANY_SAMPLES:
        return None
    size = SUPPORT_PER_MEMBER * int(problems.y.clamp_min(0).sum(-1).amax())
    return size if size < min(feature_count, sample_count // 32) else None


def _trim_guess(problems: Problems, iterate: Tensor, count: int) -> Tensor:
    """A guess whose support is the positive samples and the `count` nearest negative ones."""
    y = problems.y.float()
    nearest = (-iterate).masked_fill(y > 0, -torch.inf).topk(count, sorted=False).indices
    return (y.clamp_min(0) * iterate.abs()).scatter_(-1, nearest, iterate.gather(-1, nearest))


def _compute_resolvent(x: Tensor, orthogonal: bool) -> Tensor:
    """`Q`, such that `s − s·QᵀQ` minimises `‖xᵀβ‖² + ‖β − s‖²` subject to `Σβ = 0`.

    By Woodbury's identity, its rows are `L⁻¹xᵀ` with `LLᵀ = 1 + xᵀx`. One more removes the mean.
    """
    group_count, sample_count, feature_count = x.shape
    q = x.new_empty(group_count, feature_count + 1, sample_count, dtype=torch.float32)
    rows, q[:, feature_count] = q[:, :feature_count].copy_(x.mT), sample_count**-0.5
    if orthogonal:  # xᵀx is diagonal
        rows *= (rows.square().sum(-1, keepdim=True) + 1).rsqrt()
    else:
        gram = matmul(rows, rows.mT)
        gram.diagonal(0, 1, 2).add_(1)
        factor = torch.linalg.cholesky_ex(gram).L
        rows.copy_(torch.linalg.solve_triangular(factor.mT, rows.mT, upper=True, left=False).mT)
    return q


def _run_splitting(problems: Problems, q: Tensor, iterate: Tensor, steps: int) -> Tensor:
    """Stage 1: Douglas-Rachford splitting (Lions and Mercier, 1979), which is ADMM on the dual.

    The dual is a quadratic on the hyperplane Σβ = 0, plus a box. A step reflects the `(G, P, N)`
    iterate z through the box, and moves it by the quadratic's minimiser near that reflection:

        β = clip(z)        z += λ·(R(2β − z + y) − β)        R(s) = s − s·QᵀQ

    For the squared hinge, β = clip(z / (1 + ridge)). z converges to β + r for every convex problem.
    The step size is 1, which suits a mean squared norm of 1. The features enter only through `q`,
    which all problems of a group share, so a step is two matrix products in the dtype of `q`.
    """
    transposed = problems.map_fields(lambda field: field.to(q.dtype).transpose(0, 1))  # (P, G, N)
    y, ridge, limits = transposed.y, transposed.ridge, transposed.compute_limits()
    shrink = None if ridge is None else 1 / (1 + ridge)
    z = iterate.transpose(0, 1).to(q.dtype, copy=True, memory_format=torch.contiguous_format)
    project, expand = RepeatedProduct(q, len(z)), RepeatedProduct(-RELAXATION * q.mT, len(z))
    reflection, projected_y = torch.empty_like(z), project(y.expand_as(z).contiguous())
    for _ in range(steps):
        dual = torch.clamp(z if shrink is None else z * shrink, *limits, out=reflection)
        dual.lerp_(z, -1.0)  # reflection = 2β − z
        # z += λ·(β − z + y), where β − z = (reflection − z) / 2
        z.lerp_(reflection, RELAXATION / 2).add_(y, alpha=RELAXATION)
        expand.add_product(z, project(reflection).add_(projected_y))  # z −= λ·(reflection + y)·QᵀQ
    return z.transpose(0, 1).contiguous()
