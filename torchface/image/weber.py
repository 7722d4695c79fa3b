"""The Weber filter of Keil et al., after Gross and Brajovic.

The luminance solves `L_a + Σ_b w_ab (L_a − L_b) = I_a` on the pixel grid. There are two solvers:
conjugate gradients need the least arithmetic, and block cyclic reduction has a fixed sequence of
few operations, which suits small batches on a GPU, CUDA graphs and exported programs.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.devices import prefers_few_launches
from torchface.backend.memory import split_chunks
from torchface.backend.tracing import disable_compile, is_capturing_graph
from torchface.errors import ConvergenceWarning
from torchface.image.checks import (
    ImageModule,
    accept_transform_inputs,
    check_images,
    check_pixel_range,
)

EPSILON = 1 / 255
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-9}  # of the residual, relative to each pixel
MAX_ITERATIONS = 10_000
CHECK_INTERVAL = 6  # iterations between convergence checks, each of which makes the host wait
MAX_FLOAT32_DEGREE = 5e4  # with larger sums of weights, float32 would lose the 1 on the diagonal
MAX_FLOAT32_REDUCTION = 1e-6  # iterations in float32 reduce the true residual no further
MAX_DIRECT_ELEMENTS = 2**26  # in the direct solver's diagonal blocks: 32 images of 128×128


def weber_filter(images: Tensor, smoothness: float = 5.0, epsilon: float = EPSILON) -> Tensor:
    """The Weber contrast `(I − L) / max(L, ε)` of each channel of `(B, C, H, W)` images.

    The luminance `L` is the image smoothed everywhere but across edges. At each pixel `a`, with
    its neighbours `b`, `L_a + λ Σ w_ab (L_a − L_b) = I_a`, where λ is `smoothness` and
    `w_ab = max(min(I_a, I_b), ε) / max(|I_a − I_b|, ε)`. The system is solved in float64.
    Pixels down to −0.25 count as black, and lower ones are invalid.
    """
    images = check_images(images)
    if torch.compiler.is_exporting() or _prefers_direct_solver(images):
        return _compute_contrast(images, smoothness, epsilon, None)
    return _compute_contrast_eagerly(images, smoothness, epsilon, TOLERANCE[images.dtype])


def _prefers_direct_solver(images: Tensor) -> bool:
    is_small = 0 < images.numel() * min(images.shape[2:]) <= MAX_DIRECT_ELEMENTS
    return prefers_few_launches(images.device) and (is_small or is_capturing_graph())


def filter_weber_batches(batches: Sequence[Tensor], smoothness: float = 5.0) -> list[Tensor]:
    """`weber_filter` of several `(B, C, H, W)` batches of different sizes, in one solve.

    The batches are packed in rows on one canvas, with zero weights between them.
    """
    if len(batches) == 1:
        return [weber_filter(batches[0], smoothness)]
    width = 3 * max(batch.shape[3] for batch in batches) // 2
    boxes, top, left, bottom = [], 0, 0, 0
    for batch in batches:
        if left + batch.shape[3] > width:
            top, left = bottom, 0
        boxes.append((..., slice(top, top + batch.shape[2]), slice(left, left + batch.shape[3])))
        left, bottom = left + batch.shape[3], max(bottom, top + batch.shape[2])
    canvas = batches[0].new_zeros(*batches[0].shape[:2], bottom, width)
    labels = canvas.new_zeros(bottom, width)
    for label, (batch, box) in enumerate(zip(batches, boxes, strict=True), 1):
        canvas[box] = batch
        labels[box].fill_(label)
    contrast = _compute_contrast(canvas, smoothness, EPSILON, TOLERANCE[canvas.dtype], labels)
    return [contrast[box] for box in boxes]


def _compute_contrast(
    images: Tensor,
    smoothness: float,
    epsilon: float,
    tolerance: float | None,
    labels: Tensor | None = None,
) -> Tensor:
    """`tolerance=None` selects the direct solver. Pixels of different `labels` are not coupled."""
    if not (smoothness >= 0 and epsilon > 0):
        raise ValueError(
            f"expected smoothness >= 0 and epsilon > 0, got {smoothness=} and {epsilon=}"
        )
    low, _ = check_pixel_range(images)
    planes = images.clamp_min(0).masked_fill(low.isnan(), math.nan).flatten(0, 1)

    def compute_weights(intensity: Tensor, dim: int) -> Tensor:
        """λ·w between each pixel and the next along `dim`."""
        a, b = (intensity.narrow(dim, start, intensity.shape[dim] - 1) for start in (1, 0))
        weights = (
            smoothness * torch.minimum(a, b).clamp_min(epsilon) / (a - b).abs().clamp_min(epsilon)
        )
        return weights if labels is None else weights * (labels.diff(dim=dim) == 0)

    contrasts = []
    for chunk in split_chunks(planes.shape[0], 32 * planes.shape[1:].numel(), planes.device, 2**23):
        intensity = planes[chunk].double()
        weights = compute_weights(intensity, -1), compute_weights(intensity, -2)
        luminance = _Diffusion.apply(*weights, intensity, tolerance, epsilon)
        contrasts.append(((intensity - luminance) / luminance.clamp_min(epsilon)).to(images.dtype))
    return torch.cat(contrasts).view(images.shape)


_compute_contrast_eagerly = disable_compile(_compute_contrast)


class _Diffusion(torch.autograd.Function):
    """Solves for `L`. Its gradient takes one more solve of the same symmetric system.

    `source` is `(B, H, W)` in float64. `weights_x` `(B, H, W − 1)` and `weights_y` `(B, H − 1, W)`
    couple neighbours. The residual is bounded by `tolerance · max(|source|, floor)`.
    """

    @staticmethod
    def forward(
        weights_x: Tensor, weights_y: Tensor, source: Tensor, tolerance: float | None, floor: Any
    ) -> Tensor:
        degree = pad(weights_x, (1, 0)) + pad(weights_x, (0, 1)) + pad(weights_y, (0, 0, 1, 0))
        diagonal = degree.add_(pad(weights_y, (0, 0, 0, 1))).add_(1)
        if tolerance is None:
            return _solve_directly(diagonal, weights_x, weights_y, source)
        max_residual = tolerance * source.abs().clamp_min(floor)
        return _solve_iteratively(diagonal, weights_x, weights_y, source, max_residual)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.save_for_backward(*inputs[:2], output)
        context.tolerance = inputs[3]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights_x, weights_y, solution = context.saved_tensors
        floor = gradient.detach().abs().mean((1, 2), keepdim=True).clamp_min(1e-150)
        adjoint = _Diffusion.apply(weights_x, weights_y, gradient, context.tolerance, floor)
        weight_gradients = (-adjoint.diff(dim=dim) * solution.diff(dim=dim) for dim in (2, 1))
        return *weight_gradients, adjoint, None, None


def _solve_directly(
    diagonal: Tensor, weights_x: Tensor, weights_y: Tensor, source: Tensor
) -> Tensor:
    """Treat the system as block tridiagonal, with a block for each line of the shorter side."""
    if source.shape[2] > source.shape[1]:
        return _solve_directly(diagonal.mT, weights_y.mT, weights_x.mT, source.mT).mT
    blocks = diagonal.diag_embed() - weights_x.diag_embed(-1) - weights_x.diag_embed(1)
    couplings = pad(-weights_y, (0, 0, 0, 1)).diag_embed()
    return _solve_block_tridiagonal(blocks, couplings, source[..., None])[..., 0]


def _solve_block_tridiagonal(blocks: Tensor, couplings: Tensor, source: Tensor) -> Tensor:
    """Block cyclic reduction: eliminate the odd rows, recurse on the even ones, and substitute.

    `blocks` and `couplings` are `(B, rows, W, W)`, and `source` is `(B, rows, W, 1)`.
    `couplings[:, i]` couples row i to row i + 1, and the last is zero.
    """
    row_count, width = blocks.shape[1:3]
    factors = torch.linalg.cholesky_ex(blocks[:, min(1, row_count - 1) :: 2]).L
    if row_count == 1:
        solution = torch.linalg.solve_triangular(factors, source, upper=False)
        return torch.linalg.solve_triangular(factors.mT, solution, upper=True)
    odd_count = row_count // 2
    columns = torch.cat([couplings[:, :-1:2].mT, couplings[:, 1::2], source[:, 1::2]], 3)
    columns = torch.linalg.solve_triangular(factors, columns, upper=False)
    to_previous, to_next, odd_source = columns.split(width, 3)

    # The Schur complement, as `[block | coupling | source]` for each even row.
    reduced = torch.cat([blocks[:, ::2], torch.zeros_like(blocks[:, ::2]), source[:, ::2]], 3)
    reduced[:, :odd_count] -= to_previous.mT @ columns
    update = (to_next.mT @ columns[..., width:])[:, : (row_count - 1) // 2]
    reduced[:, 1:, :, :width] -= update[..., :width]
    reduced[:, 1:, :, -1:] -= update[..., -1:]
    even = _solve_block_tridiagonal(*reduced.split(width, 3))

    following = pad(even, (0, 0, 0, 0, 0, 1))[:, 1 : odd_count + 1]
    odd = odd_source - columns[..., :-1] @ torch.cat([even[:, :odd_count], following], 2)
    solution = source.new_empty(source.shape)
    solution[:, ::2] = even
    solution[:, 1::2] = torch.linalg.solve_triangular(factors.mT, odd, upper=True)
    return solution


def _solve_iteratively(
    diagonal: Tensor, weights_x: Tensor, weights_y: Tensor, source: Tensor, max_residual: Tensor
) -> Tensor:
    """Conjugate gradients with red-black ordering.

    Each pixel's neighbours have the other colour, so the black pixels can be eliminated, which
    halves the unknowns and the iterations. With an odd width, the colours alternate along the
    flattened image, and every neighbour is a shift. The iterations run in float32, on corrections
    to a solution whose residual is checked in float64.
    """
    batch_size, height, width = source.shape
    if not batch_size:
        return source.clone()
    rows, columns = height + height % 2, width + 1 - width % 2

    def split_colours(image: Tensor) -> tuple[Tensor, ...]:
        padded = pad(image, (0, columns - image.shape[2], 0, rows - image.shape[1]))
        return padded.reshape(batch_size, -1, 2).unbind(2)

    scale = diagonal.rsqrt()  # gives the system a unit diagonal
    right = split_colours(weights_x * scale[..., 1:] * scale[..., :-1])
    below = split_colours(weights_y * scale[:, 1:] * scale[:, :-1])
    weights = torch.stack([right[0], below[0], right[1], below[1]])
    system = _RedSystem(weights, columns)
    uses_float32 = bool(diagonal.amax() < MAX_FLOAT32_DEGREE)
    inner_system = _RedSystem(weights.float(), columns) if uses_float32 else system
    red_source, black_source = split_colours(source * scale)
    error_scale = split_colours(1 / (max_residual * scale))[0].contiguous()

    # Start from L = I, which is exact wherever the image is constant.
    solution, iteration, converged = split_colours(source / scale)[0].contiguous(), 0, False
    while True:
        system.red.copy_(solution)
        residual = red_source - system.apply_matrix(black_source)
        if converged or (error := _get_max_error(residual, error_scale)) <= 1:
            break
        if iteration >= MAX_ITERATIONS:
            warnings.warn(
                f"the Weber filter did not converge in {MAX_ITERATIONS} iterations: check that "
                "the pixels are in [0, 1], or reduce smoothness",
                ConvergenceWarning,
                stacklevel=2,
            )
            break
        target_error = max(0.8, MAX_FLOAT32_REDUCTION * error) if uses_float32 else 1.0
        norm = residual.abs().amax(1, keepdim=True).clamp_min_(1e-300)
        correction, iteration = inner_system.run_conjugate_gradients(
            residual.div_(norm), error_scale * (norm / target_error), iteration
        )
        solution.addcmul_(correction, norm)
        converged = not uses_float32 and iteration < MAX_ITERATIONS
    interleaved = torch.stack([solution, system.black], -1).view(batch_size, rows, columns)
    return interleaved[:, :height, :width] * scale


def _get_max_error(residual: Tensor, error_scale: Tensor) -> float:
    # An image with a NaN never converges, and must not keep the others iterating.
    return float((residual * error_scale).abs_().amax(1).nan_to_num_(0, 0).amax())


class _RedSystem:
    """The system on the red pixels. Each of the `(4, B, pixels)` weights is at its lower index."""

    def __init__(self, weights: Tensor, columns: int) -> None:
        self.red, self.black, self.product = torch.empty_like(weights[:3])
        self.unshifted_weights, count = weights[0], weights.shape[2]
        self.to_black, self.to_red = [], []
        # Red pixel i is adjacent to the black pixels i and i + shift.
        for weight, shift in zip(weights[1:], (columns // 2, -1, -(columns // 2) - 1), strict=True):
            lower, upper = slice(count - abs(shift)), slice(abs(shift), count)
            red, black = (lower, upper) if shift >= 0 else (upper, lower)
            self.to_black.append((self.black[:, black], weight[:, lower], self.red[:, red]))
            self.to_red.append((self.product[:, red], weight[:, lower], self.black[:, black]))

    def apply_matrix(self, black_source: Tensor | None = None) -> Tensor:
        """The matrix times `red`, minus the term of `black_source`. It also solves for `black`."""
        torch.mul(self.unshifted_weights, self.red, out=self.black)
        if black_source is not None:
            self.black += black_source
        for target, weight, values in self.to_black:
            target.addcmul_(weight, values)
        torch.addcmul(self.red, self.unshifted_weights, self.black, value=-1, out=self.product)
        for target, weight, values in self.to_red:
            target.addcmul_(weight, values, value=-1)
        return self.product

    def run_conjugate_gradients(
        self, source: Tensor, error_scale: Tensor, iteration: int
    ) -> tuple[Tensor, int]:
        """Iterate until `|residual · error_scale| <= 1`. Return the solution and `iteration`."""
        residual, error_scale = source.to(self.red.dtype), error_scale.to(self.red.dtype)
        solution, direction = torch.zeros_like(residual), self.red.copy_(residual)
        floor = torch.finfo(residual.dtype).tiny ** 0.5  # avoids 0/0 for a converged image

        def compute_dot(a: Tensor, b: Tensor) -> Tensor:
            return (a * b).sum(1, keepdim=True).add_(floor)  # autocast would round `vecdot`

        energy = compute_dot(residual, residual)
        while iteration < MAX_ITERATIONS:
            for _ in range(CHECK_INTERVAL):
                step_size = energy / compute_dot(direction, self.apply_matrix())
                solution.addcmul_(direction, step_size)
                residual.addcmul_(self.product, step_size, value=-1)
                energy, previous_energy = compute_dot(residual, residual), energy
                torch.addcmul(residual, direction, energy / previous_energy, out=direction)
            iteration += CHECK_INTERVAL
            if _get_max_error(residual, error_scale) <= 1:
                break
        return solution, iteration


class WeberFilter(ImageModule):
    """`weber_filter` as a module.

    Example:
        >>> WeberFilter(smoothness=1)(torch.tensor([[[[100.0, 200.0]]]]) / 255).flatten()
        tensor([-0.2500,  0.2000])
    """

    output_settings = ("smoothness", "epsilon")

    def __init__(self, smoothness: float = 5.0, epsilon: float = EPSILON) -> None:
        super().__init__()
        self.smoothness, self.epsilon = float(smoothness), float(epsilon)

    @accept_transform_inputs
    def forward(self, images: Tensor) -> Tensor:
        return weber_filter(images, self.smoothness, self.epsilon)
