"""`LinearSVM`, and the functions that fit one-against-the-rest hyperplanes to features."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Real
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchface.backend.devices import prefers_few_launches
from torchface.backend.memory import split_chunks
from torchface.backend.threads import can_use_threads, map_in_threads, split_for_threads
from torchface.backend.tracing import disable_compile
from torchface.learn.fitted import Fitted
from torchface.learn.svm.kkt import attach_gradient, choose_kernel
from torchface.learn.svm.problem import Problems
from torchface.learn.svm.solver import can_solve_dense, solve_dense, solve_padded, solve_problems
from torchface.measures.samples import Classes, Labels, check_samples

Loss = Literal["hinge", "squared_hinge"]
ClassWeight = float | Literal["balanced"] | None
Hyperplanes = tuple[Tensor, Tensor]  # (G, P, K) weights and (G, P) biases

BLOCK_BYTES = 2**23  # of one float64 value for each problem and sample
# A block makes thousands of torch calls whatever its size, and their overhead holds the GIL. So
# further cores are better used as intra-op threads of larger blocks.
MAX_WORKERS = 4


class LinearSVM(Fitted):
    """Vapnik's linear C-SVM for each class against the rest, solved to optimality.

    Each class minimises `½‖w‖² + C Σ loss(y (w·x + b))` with the bias unpenalised, as
    scikit-learn's `SVC(kernel="linear")` does. Calling the module gives the signed decision
    values, `(..., N, classes)`, in the order of the sorted `classes`. `fit` is differentiable in
    the features and in `C`. A problem that stops with a relative duality gap above 1e-6 emits a
    `ConvergenceWarning`.

    Args:
        C: The weight of the loss: a number, or a scalar tensor or parameter.
        loss: `hinge` or `squared_hinge`.
        class_weight: A factor on `C` for the positive samples, or `balanced`, which gives the
            positive and the negative samples the same total weight.

    Example:
        >>> x, labels = torch.tensor([[0.0], [2.0]]), torch.tensor([7, 9])
        >>> LinearSVM().fit(x, labels)(torch.tensor([[3.0]]))
        tensor([[-2.,  2.]])
    """

    weight: Tensor  # (..., classes, D)
    mean: Tensor  # (..., D): subtracted first, so that scores stay accurate far from the origin
    offset: Tensor  # (..., classes): the score of the mean
    class_codes: Tensor  # (..., classes) numbers, or strings as uint8 (..., classes, bytes)

    def __init__(
        self, C: float | Tensor = 10.0, loss: Loss = "hinge", class_weight: ClassWeight = None
    ) -> None:
        super().__init__("weight", "mean", "offset", "class_codes")
        self.class_codes = self.class_codes.long()
        if loss not in get_args(Loss):
            raise ValueError(f"loss must be one of {get_args(Loss)}, got {loss!r}")
        if class_weight not in (None, "balanced") and not (
            isinstance(class_weight, Real) and 0 < float(class_weight) < math.inf
        ):
            raise ValueError(f"class_weight must be positive or 'balanced', got {class_weight!r}")
        self.loss, self.class_weight = loss, class_weight
        if isinstance(C, Tensor) and not isinstance(C, nn.Parameter):
            self.register_buffer("C", C, persistent=False)
        else:
            self.C = C
        self._check_cost()

    @property
    def bias(self) -> Tensor:
        """`b`, of shape `(..., classes)`."""
        return self.offset - (self.weight * self.mean.unsqueeze(-2)).sum(-1)

    @property
    def classes(self) -> Tensor | np.ndarray:
        """The sorted labels, `(..., classes)`: a tensor of numbers, or an array of strings."""
        if self.class_codes.dtype != torch.uint8:
            return self.class_codes
        codes = self.class_codes.numpy(force=True)
        return np.char.decode(codes.view(f"S{codes.shape[-1]}")[..., 0], "utf-8")

    @disable_compile
    def fit(self, x: Tensor, labels: Labels) -> Self:
        """Fit `(..., N, D)` features to `(N,)` labels, or to `(..., N)` labels for each episode."""
        x = check_samples(x)
        classes = Classes(labels, x)
        # Two classes give the same problem twice, unless one side is weighted.
        is_mirrored = len(classes) == 2 and self.class_weight in (None, "balanced")
        positives = torch.arange(1 if is_mirrored else 0, len(classes), device=x.device)
        index = classes.index.expand(x.shape[:-1]) if classes.index.ndim > 1 else classes.index
        member = index.reshape(-1, 1, x.shape[-2]) == positives[:, None]
        samples = x.double().reshape(-1, *x.shape[-2:])
        mean = samples.detach().mean(1, keepdim=True)  # any origin gives the same scores
        cost = self._check_cost().to(x.device) if isinstance(self.C, Tensor) else self._check_cost()
        weight, offset = fit_svms(samples - mean, member, cost, self.loss, self.class_weight)
        if is_mirrored:
            weight, offset = torch.cat([-weight, weight], 1), torch.cat([-offset, offset], 1)
        rounded_mean = mean.to(x.dtype)
        offset = offset + (weight * (rounded_mean - mean)).sum(-1)
        fields = (
            field.to(x.dtype).reshape(*x.shape[:-2], *field.shape[1:])
            for field in (weight, rounded_mean[:, 0], offset)
        )
        if isinstance(labels, Tensor) and labels.dtype == torch.long and labels.device == x.device:
            return self._store_fit(*fields, labels.gather(-1, classes.first_indices))  # no transfer
        return self._store_fit(*fields, _encode_labels(classes.names).to(x.device))

    def solve_nested(
        self, x: Tensor, is_member: Tensor, counts: Sequence[int], dtype: torch.dtype | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """The weights and biases on each of the increasing `counts` of leading PCA coefficients.

        Unlike in `fit`, `C` applies to coefficients divided by their root mean squared norm, so
        that it means the same in every channel and at every count.

        Args:
            x: `(channels, N, K)` coefficients, whose columns are centred and orthogonal.
            is_member: `(classes, N)`. A sample may belong to no class, and is then only negative.
            counts: The numbers of leading columns to use.
            dtype: The dtype of the results, by default that of `x`.
        """
        settings = float(self.C), self.loss, self.class_weight
        return fit_nested_svms(x, is_member, counts, *settings, dtype or x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        scores = self._project_features(x, self.mean, self.weight)
        return self._cast_output(scores + self.offset.to(scores.dtype).unsqueeze(-2))

    def _check_cost(self) -> Tensor:
        cost = torch.as_tensor(self.C, dtype=torch.float64)
        if cost.numel() != 1 or not 0 < cost.item() < math.inf:
            raise ValueError(f"C must be one positive, finite number, got {self.C}")
        return cost.reshape(())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        codes = self.class_codes
        super()._apply(fn, recurse)
        if self.class_codes.dtype != codes.dtype:  # a cast would round float labels
            self.class_codes = codes.to(self.weight.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (labels := state_dict.pop(prefix + "classes", None)) is not None:  # version 0.1
            state_dict[prefix + "class_codes"] = _encode_labels(labels.numpy(force=True))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        cost = self._check_cost().item()
        return f"C={cost:g}, loss={self.loss!r}, class_weight={self.class_weight!r}"


def _encode_labels(labels: np.ndarray) -> Tensor:
    """Labels as a tensor, which a `state_dict` can store. Only strings become uint8."""
    if labels.dtype.kind == "U":
        return torch.tensor(np.char.encode(labels, "utf-8")[..., None].view(np.uint8))
    return torch.tensor(labels.astype(np.int64) if labels.dtype.kind == "u" else labels)


def fit_svms(
    x: Tensor, member: Tensor, C: Tensor, loss: Loss, class_weight: ClassWeight
) -> Hyperplanes:
    """Weights `(G, P, D)` and biases `(G, P)` for centred float64 `(G, N, D)` samples.

    `member` masks each problem's positive samples: `(G, P, N)`, or `(1, P, N)` for all groups.
    """
    # Dividing x by this and multiplying C by its square gives an equivalent problem.
    norm = _compute_rms_norm(x.detach())
    x, squared = x / norm, loss == "squared_hinge"
    y, cost = (field.expand(len(x), -1, -1) for field in _compute_targets(member, C, class_weight))

    def build_problems(samples: Tensor, groups: slice, classes: slice) -> Problems:
        scaled_cost = cost[groups, classes] * norm[groups].square()
        return Problems.from_costs(samples[groups], y[groups, classes], scaled_cost, squared)

    if can_solve_dense(y, x.shape[2]):
        problems = build_problems(x, slice(None), slice(None))
        if solution := solve_dense(problems.map_fields(Tensor.detach)._replace(x=x.detach())):
            weight, bias = attach_gradient(problems, solution)
            return weight / norm, bias

    coordinates, surplus = x.detach(), x.shape[2] - x.shape[1]
    if surplus > 0:  # solve in the samples' span: with xᵀ = Q·R, their coordinates are Rᵀ
        reflectors, scales = torch.geqrf(coordinates.mT)
        coordinates = reflectors[:, : x.shape[1]].mT.tril()
    weight, bias = x.new_empty(*y.shape[:2], x.shape[2]), x.new_empty(y.shape[:2])

    def fit_block(groups: slice, classes: slice) -> None:
        problems = build_problems(x, groups, classes)
        kernel = choose_kernel(coordinates[groups].contiguous(), problems.y.shape[1])
        reduced = problems.map_fields(Tensor.detach)._replace(
            x=kernel.x, rank=problems.rank.clamp_max(x.shape[1])
        )
        solution, _ = solve_problems(reduced, kernel)
        if surplus > 0:  # w = Q·(its coordinates)
            padded = pad(solution.weight, (0, surplus)).mT
            solution = solution._replace(
                weight=torch.ormqr(reflectors[groups], scales[groups], padded).mT
            )
        weight[groups, classes], bias[groups, classes] = attach_gradient(problems, solution)

    _fit_in_blocks(fit_block, x, cost)
    return weight / norm, bias


def fit_nested_svms(
    coefficients: Tensor,
    member: Tensor,
    counts: Sequence[int],
    C: float,
    loss: Loss,
    class_weight: ClassWeight,
    dtype: torch.dtype,
) -> list[Hyperplanes]:
    """For each of the ascending `counts`, the hyperplanes on that many leading PCA `coefficients`.

    `C` applies to coefficients divided by their RMS norm. The hyperplanes are returned in the
    coefficients' original scale, as `dtype`.

    There are two schedules. Sequentially, each count starts from the solution of the next larger
    one. Stacked, all counts are padded with zeros and solved at once: that takes about twice the
    arithmetic, and a tenth of the launches.
    """
    y, cost = _compute_targets(member[None], float(C), class_weight)
    shape, squared = (len(coefficients), len(member)), loss == "squared_hinge"
    outputs = [
        (y.new_empty(*shape, count, dtype=dtype), y.new_empty(shape, dtype=dtype))
        for count in counts
    ]
    is_stacked = len(counts) > 1 and prefers_few_launches(y.device)
    fit_counts = _fit_stacked if is_stacked else _fit_sequentially

    def fit_block(groups: slice, classes: slice) -> None:
        descending = [int(count) for count in reversed(counts)]
        results = fit_counts(
            coefficients[groups], descending, y[:, classes], cost[:, classes], squared
        )
        for (weight, bias), hyperplanes in zip(reversed(outputs), results, strict=True):
            weight[groups, classes], bias[groups, classes] = hyperplanes

    _fit_in_blocks(fit_block, coefficients, cost, len(counts) if is_stacked else 1)
    return outputs


def _fit_sequentially(
    coefficients: Tensor, counts: list[int], y: Tensor, cost: Tensor, squared: bool
) -> Iterator[Hyperplanes]:
    """The hyperplanes of the descending `counts`."""
    start = kernel = None
    for count in counts:
        norm = _compute_rms_norm(x := coefficients[..., :count])
        problems = Problems.from_costs(x / norm, y, cost, squared)
        with torch.no_grad():
            kernel = choose_kernel(problems.x.detach(), y.shape[1] * len(counts), kernel)
            solution, start = solve_problems(problems, kernel, start, orthogonal=True)
        weight, bias = attach_gradient(problems, solution)
        yield weight / norm, bias


def _fit_stacked(
    coefficients: Tensor, counts: list[int], y: Tensor, cost: Tensor, squared: bool
) -> Iterator[Hyperplanes]:
    """`_fit_sequentially` as one batch, with a group for each count and each original group."""
    group_count = len(coefficients)
    ranks = [count for count in counts for _ in range(group_count)]
    rank = torch.tensor(ranks, device=y.device)
    is_used = torch.arange(counts[0], device=y.device) < rank[:, None, None]
    x = coefficients[..., : counts[0]].repeat(len(counts), 1, 1) * is_used
    problems = Problems.from_costs(x / (norm := _compute_rms_norm(x)), y, cost, squared, rank)
    with torch.no_grad():
        solution = solve_padded(problems, ranks)
    weight, bias = attach_gradient(problems, solution)
    splits = zip(counts, (weight / norm).split(group_count), bias.split(group_count), strict=True)
    return ((weights[..., :count], biases) for count, weights, biases in splits)


def _compute_rms_norm(x: Tensor) -> Tensor:
    mean_square = x.square().sum((1, 2), keepdim=True) / x.shape[1]
    return mean_square.where(mean_square > 0, 1).sqrt()


def _compute_targets(
    member: Tensor, C: Tensor | float, class_weight: ClassWeight
) -> tuple[Tensor, Tensor]:
    """Each sample's sign y and its cost, both `(..., P, N)`."""
    positive = member.double()
    if class_weight == "balanced":
        prior = positive.mean(-1, keepdim=True)
        weight = 0.5 / prior.where(member, 1 - prior)
    else:
        weight = torch.ones_like(positive).masked_fill_(member, float(class_weight or 1))
    return 2 * positive - 1, weight * C


def _fit_in_blocks(
    fit_block: Callable[[slice, slice], None], x: Tensor, cost: Tensor, copy_count: int = 1
) -> None:
    """Call `fit_block(groups, classes)` on blocks of the problems, so that memory is bounded."""
    class_count, problem_bytes = cost.shape[-2], 8 * copy_count * cost.shape[-1]
    group_chunks = split_for_threads(
        len(x), class_count * problem_bytes, x.device, BLOCK_BYTES // 16, BLOCK_BYTES, MAX_WORKERS
    )
    # Adjacent channels are about equally hard, so strided slices balance the load.
    blocks = [
        (slice(first, None, len(group_chunks)), classes)
        for classes in split_chunks(class_count, problem_bytes, x.device, BLOCK_BYTES)
        for first in range(min(len(x), len(group_chunks)))
    ]
    list(map_in_threads(lambda block: fit_block(*block), blocks, can_use_threads(x, cost)))
