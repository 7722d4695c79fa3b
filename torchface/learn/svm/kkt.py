"""The exact solution for a given set F of free support vectors, and its gradient.

Free support vectors lie on their margins, and the duals sum to zero. That is one small linear
system for each problem:

    (kernel_FF + diagonal)·β_F + b = target_F        Σβ_F + fixed_sum = 0

A problem has few support vectors, so they are stored as index lists (`Support`) and not as masks.
The kernel is x·x + 1. The 1 has no effect where Σβ = 0, and keeps the system of K + 1 free vectors
positive definite.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import embedding_bag, pad

from torchface.backend.linalg import compute_gram, matmul
from torchface.backend.memory import get_chunk_bytes, get_free_bytes
from torchface.backend.tracing import copy_to_host, is_untracked
from torchface.learn.svm.problem import LIMIT_TOLERANCE, Problems, Solution, compute_bias_midpoint

CHUNK_BYTES = 2**21  # of systems that are solved together
PADDING_DIVISOR = 16  # padding of 1/16 of a chunk's bytes costs as much as one more chunk
TINY = 1e-30  # still positive in float32
PENALTY = 1e40  # on the diagonal, it fixes a dual at target / PENALTY, whatever the others are
MIN_STORED_FEATURES = 25  # with fewer, computing a kernel value is faster than looking it up
READS_PER_PROBLEM = 3000  # the approximate number of kernel values that one problem needs
GRADIENT_DAMPING = 1e-10  # bounds the gradient where the solution is not differentiable


def take_flat(tensor: Tensor, indices: Tensor) -> Tensor:
    """`tensor.take(indices)`, which is several times slower on a CPU."""
    return (tensor if tensor.ndim == 1 else tensor.flatten()).index_select(0, indices)


def find_nonzero(mask: Tensor, count: int) -> Tensor:
    """The flat indices of a mask's `count` true values. The known count avoids a device sync."""
    return mask.flatten().nonzero_static(size=count).view(count)


class Support(NamedTuple):
    """Some samples of each of Q problems, as one list of E entries that is sorted by problem."""

    groups: Tensor  # (Q,): each problem's group, ascending
    problem: Tensor  # (E,): each entry's problem
    sample: Tensor  # (E,)
    offsets: Tensor  # (Q + 1,): each problem's first entry, and then E
    max_group_size: int  # in problems

    @classmethod
    def from_entries(
        cls, groups: Tensor, problem: Tensor, sample: Tensor, max_group_size: int
    ) -> "Support":
        offsets = torch.searchsorted(problem, torch.arange(len(groups) + 1, device=groups.device))
        return cls(groups, problem, sample, offsets, max_group_size)

    def select_entries(self, entries: Tensor) -> "Support":
        problem, sample = take_flat(self.problem, entries), take_flat(self.sample, entries)
        return Support.from_entries(self.groups, problem, sample, self.max_group_size)

    def compute_indices(self, sample_count: int, rows: Tensor | None = None) -> Tensor:
        """The entries' flat indices in a matrix of N columns, in which the problems have `rows`."""
        row = self.problem if rows is None else take_flat(rows, self.problem)
        return torch.add(self.sample, row, alpha=sample_count)

    def sum_entries(self, values: Tensor) -> Tensor:
        """Each problem's sum of its entries' `values`."""
        return values.new_zeros(len(self.groups)).scatter_add_(0, self.problem, values)

    def sum_rows(self, weights: Tensor, table: Tensor) -> Tensor:
        """Each problem's weighted sum of its samples' rows of a `(G, N, D)` table."""
        return embedding_bag(
            self.compute_indices(table.shape[1], self.groups),
            table.flatten(0, 1),
            self.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )


class Kernel:
    """Computes kernel values on demand from `(G, N, K)` samples."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.gather_width = x.shape[2]  # the values that `gather_blocks` copies for each sample

    @cached_property
    def max_value(self) -> Tensor:
        """Each group's largest kernel value."""
        return self.x.square().sum(2).amax(1) + 1

    @cached_property
    def _augmented(self) -> dict[torch.dtype, Tensor]:
        x = pad(self.x, (0, 1), value=1.0)
        return {torch.float64: x, torch.float32: x.float()}

    def compute_addresses(self, groups: Tensor, samples: Tensor) -> Tensor:
        """The `(..., Q, M)` argument of `gather_blocks` for `(Q, M)` sample indices."""
        return torch.add(samples, groups[:, None], alpha=self.x.shape[1])[None]

    def gather_blocks(self, addresses: Tensor) -> Tensor:
        """The `(Q, M, M)` kernel among each problem's samples. Only the upper triangle is valid."""
        table = self._augmented[torch.float64].flatten(0, 1)
        vectors = table.index_select(0, addresses.flatten()).unflatten(0, addresses.shape[1:])
        return matmul(vectors, vectors.mT)

    def multiply_sparse(self, support: Support, dual: Tensor, dtype: torch.dtype) -> Tensor:
        """`(Q, N)`: kernel·β at every sample, for the duals of each problem's `support`."""
        weights, groups = support.sum_rows(dual, self._augmented[torch.float64]), support.groups
        # Each group's problems fill a matrix from the top, so that they share one product.
        height, table = support.max_group_size, self._augmented[dtype]
        rows = torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)
        rows += height * groups
        stacked = table.new_zeros(len(table), height, table.shape[2])
        stacked.flatten(0, 1).index_copy_(0, rows, weights.to(dtype))
        return matmul(stacked, table.mT).flatten(0, 1).index_select(0, rows)

    def multiply_dense(self, dual: Tensor) -> Tensor:
        """`(G, P, N)`: kernel·β, for the duals of all samples."""
        return matmul(matmul(dual, x := self._augmented[torch.float64]), x.mT)


class StoredKernel(Kernel):
    """Looks kernel values up in a `(G, N, N)` table.

    It downdates and overwrites the tables of a `previous` kernel, whose samples had more of the
    same columns and so were divided by a larger norm.
    """

    table: Tensor
    table_float32: Tensor

    def __init__(self, x: Tensor, previous: Kernel | None) -> None:
        self.x, self.gather_width = x, 0
        if isinstance(previous, StoredKernel):
            # With s = (norm / previous norm)², table = (previous − dropped·droppedᵀ − (1 − s)) / s.
            old, new = (t[..., :1].square().sum(1, keepdim=True) for t in (previous.x, x))
            ratio = (old / new).nan_to_num(1)
            dropped = pad(previous.x[..., x.shape[2] :], (0, 1))
            dropped[..., -1:] = (1 - ratio).clamp_min(0).sqrt()
            self.table = previous.table.baddbmm_(dropped, dropped.mT, alpha=-1).mul_(1 / ratio)
            self.table_float32 = previous.table_float32.copy_(self.table)
        else:
            self.table = compute_gram(x).add_(1)
            self.table_float32 = self.table.float()

    @cached_property
    def max_value(self) -> Tensor:
        return self.table.diagonal(0, 1, 2).amax(1)

    def compute_addresses(self, groups: Tensor, samples: Tensor) -> Tensor:
        row_offsets = super().compute_addresses(groups, samples).mul_(self.table.shape[1])
        return torch.cat([row_offsets, samples[None]]).int().unsqueeze(3)

    def gather_blocks(self, addresses: Tensor) -> Tensor:
        row_offsets, samples = addresses.unbind()
        indices = row_offsets + samples.mT
        if is_untracked(self.table):  # reading one triangle halves the cache misses
            indices.mul_(indices.new_ones(indices.shape[1:]).triu_())
        return take_flat(self.table, indices.view(-1)).view_as(indices)

    def multiply_sparse(self, support: Support, dual: Tensor, dtype: torch.dtype) -> Tensor:
        table = self.table if dtype == torch.float64 else self.table_float32
        return support.sum_rows(dual.to(dtype), table)

    def multiply_dense(self, dual: Tensor) -> Tensor:
        return matmul(dual, self.table)


def choose_kernel(x: Tensor, problem_count: int, previous: Kernel | None = None) -> Kernel:
    """Store the kernel if `problem_count` problems in a group read enough of it, and if it fits."""
    group_count, sample_count, feature_count = x.shape
    if feature_count < MIN_STORED_FEATURES or sample_count**2 > READS_PER_PROBLEM * problem_count:
        return Kernel(x)
    table_bytes = 12 * group_count * sample_count**2
    # The upper limit keeps the table's indices within int32.
    fits = table_bytes <= 2**27 or table_bytes <= min(2**34, get_free_bytes(x.device) // 16)
    return StoredKernel(x, previous) if fits else Kernel(x)


def solve_free_duals(
    kernel: Kernel,
    free: Support,
    sizes: np.ndarray,
    diagonal: Tensor,
    target: Tensor,
    fixed_sum: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The free duals, each problem's bias, and whether its system had a solution.

    `sizes` is the host's copy of each problem's number of entries.
    """
    # Systems of similar size are solved together, so that little work is spent on padding.
    order = free.offsets.diff().argsort(stable=True)
    rows, sizes, max_size = order.argsort(), np.sort(sizes), int(sizes.max())
    indices = take_flat(rows * max_size - free.offsets[:-1], free.problem)
    indices += torch.arange(len(indices), device=indices.device)

    def pad_entries(values: Tensor, fill: float) -> Tensor:
        padded = values.new_full((len(sizes) * max_size,), fill)
        return padded.scatter_(0, indices, values).view(len(sizes), max_size)

    addresses = kernel.compute_addresses(take_flat(free.groups, order), pad_entries(free.sample, 0))
    diagonal = pad_entries(diagonal, PENALTY)
    # With A·u = target and A·v = 1, β = u − b·v, and Σβ = −fixed_sum gives b.
    right_sides = torch.stack([pad_entries(target, 0), torch.ones_like(diagonal)], 1).mT
    solutions = torch.zeros_like(right_sides)
    infos = [order.new_ones(int((sizes == 0).sum()), dtype=torch.int32)]
    for chunk, size in _split_by_size(sizes, kernel.gather_width, target.device):
        system = kernel.gather_blocks(addresses[:, chunk, :size])
        system.diagonal(0, 1, 2).add_(diagonal[chunk, :size])
        factor, info = torch.linalg.cholesky_ex(system.mT)
        # Unlike `cholesky_solve`, these are batched on a GPU for two right-hand sides.
        intermediate = solve_triangular(factor, right_sides[chunk, :size], upper=False)
        solutions[chunk, :size] = solve_triangular(factor.mT, intermediate, upper=True)
        infos.append(info)
    (u, v), (u_sum, v_sum) = solutions.unbind(2), solutions.sum(1).unbind(1)
    has_free = v_sum > 1e10 / PENALTY
    bias = (u_sum + take_flat(fixed_sum, order)) / v_sum.where(has_free, torch.inf)
    return (
        take_flat(torch.addcmul(u, bias[:, None], v, value=-1), indices),
        take_flat(bias, rows),
        take_flat(has_free & (torch.cat(infos) == 0), rows),
    )


def _split_by_size(
    sizes: np.ndarray, gather_width: int, device: torch.device
) -> Iterator[tuple[slice, int]]:
    """Chunks of the ascending, positive `sizes` and their maxima. Size and padding are bounded."""
    system_bytes, start = 8 * sizes * (sizes + gather_width), int((sizes == 0).sum())
    total_bytes = PADDING_DIVISOR * len(sizes) * int(system_bytes[-1])
    max_bytes = get_chunk_bytes(total_bytes, device, CHUNK_BYTES)
    while len(remaining := system_bytes[start:]):
        padded_bytes = remaining * np.arange(1, len(remaining) + 1)
        cost = np.maximum(padded_bytes, PADDING_DIVISOR * (padded_bytes - remaining.cumsum()))
        stop = start + max(1, int(cost.searchsorted(max_bytes, "right")))
        yield slice(start, stop), int(sizes[stop - 1])
        start = stop


def choose_free_duals(
    support: Support, slack: Tensor, max_free: Tensor, exceeded: np.ndarray, sample_count: int
) -> Tensor:
    """A mask of up to `max_free` entries for each problem: those with the largest `slack`.

    `exceeded` is the host's copy of `max_free`, for the problems with more non-zero slacks.
    """
    is_free = slack.bool()
    if not len(exceeded):
        return is_free
    rows = find_nonzero(support.sum_entries(is_free.long()) > max_free, len(exceeded))
    indices, width = support.compute_indices(sample_count), int(exceeded.max())
    table = slack.new_zeros(len(max_free), sample_count, dtype=torch.float32)
    table.view(-1).scatter_(0, indices, slack.clamp(TINY, 1e30).mul_(is_free).float())
    slacks = table.index_select(0, rows)
    is_allowed = torch.arange(width, device=rows.device) < take_flat(max_free, rows)[:, None]
    kept = torch.zeros_like(slacks).scatter_(1, slacks.topk(width).indices, is_allowed.float())
    return take_flat(table.index_copy_(0, rows, kept), indices).bool()


def attach_gradient(problems: Problems, solution: Solution) -> tuple[Tensor, Tensor]:
    """The solution's weights and biases, as differentiable functions of `problems`.

    This is implicit differentiation. A small change of x or C keeps each sample's state: zero duals
    stay zero, bounded ones follow C, and free ones move so as to stay on their margins. So the new
    solution is one linear solve away. That step is computed here with the value zero, and autograd
    then obtains the solution's derivatives of every order from it.
    """
    if is_untracked(problems.x, problems.bound):
        return solution.weight, solution.bias
    dual, (_, problem_count, sample_count) = solution.dual, solution.dual.shape
    with torch.no_grad():
        slack = problems.compute_slack(dual)
        slack = slack * (slack > LIMIT_TOLERANCE * dual.abs().amax(-1, keepdim=True))
        is_bounded = (slack == 0) & (2 * dual.abs() > problems.bound.abs())
        free, sizes = _find_free_support(problems, slack)
        indices = free.compute_indices(sample_count)

    # The effect of the change on the conditions, if the free duals and the bias stay constant.
    dual = dual + is_bounded * _isolate_gradient(problems.bound)
    kernel = choose_kernel(problems.x, problem_count)
    imbalance = _isolate_gradient(dual.sum(-1))  # Σβ, which the kernel's 1 adds to every margin
    margin_bias = problems.y - kernel.multiply_dense(dual)
    diagonal = dual.new_full(indices.shape, GRADIENT_DAMPING)
    if problems.ridge is not None:
        margin_bias = margin_bias - problems.ridge * dual
        diagonal = diagonal + take_flat(problems.ridge.expand_as(dual), indices)
    margin_error = _isolate_gradient(take_flat(margin_bias, indices))

    # The step that cancels it.
    d_free, d_bias, _ = solve_free_duals(
        kernel, free, sizes, diagonal, margin_error, imbalance.flatten()
    )
    weight = matmul(dual.flatten().index_add(0, indices, d_free).view_as(dual), problems.x)
    d_bias = d_bias.view_as(solution.bias)
    if not sizes.all():  # without a free support vector, the bias is its interval's midpoint
        midpoint = compute_bias_midpoint(problems, dual, margin_bias + imbalance[..., None])
        d_bias = torch.where(slack.any(-1), d_bias, _isolate_gradient(midpoint))
    return solution.weight + _isolate_gradient(weight), solution.bias + d_bias


def _isolate_gradient(value: Tensor) -> Tensor:
    """Zero, with the gradient of `value`."""
    return value - value.detach()


def _find_free_support(problems: Problems, slack: Tensor) -> tuple[Support, np.ndarray]:
    """The samples with a non-zero `slack`, and their number in each problem."""
    group_count, problem_count, sample_count = slack.shape
    groups = torch.arange(group_count * problem_count, device=slack.device) // problem_count
    problem, sample = slack.flatten(0, 1).nonzero().T.contiguous()
    support = Support.from_entries(groups, problem, sample, problem_count)
    # Apart from duplicate samples, K + 1 free duals determine the hinge's solution.
    max_free = 4 * (problems.x.shape[2] + 1) if problems.ridge is None else sample_count
    sizes = copy_to_host(support.offsets.diff())
    is_free = choose_free_duals(
        support,
        take_flat(slack, support.compute_indices(sample_count)),
        torch.full_like(groups, max_free),
        np.full((sizes > max_free).sum(), max_free),
        sample_count,
    )
    sizes = sizes.clip(max=max_free)
    return support.select_entries(find_nonzero(is_free, int(sizes.sum()))), sizes
