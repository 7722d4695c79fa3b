"""Matrix products at full precision, also under autocast and TF32, and matrix decompositions.

Large float32 products on a CPU use oneDNN, which on AMD processors is twice as fast as the BLAS
behind `@`. torch exposes it only as private operators, so `@` is the fallback.
"""

import math
from functools import cache, reduce
from operator import iadd
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchface.backend.memory import allocate_empty, split_chunks
from torchface.backend.precision import disable_autocast, get_matmul_bits
from torchface.backend.threads import map_in_threads
from torchface.backend.tracing import is_traced, is_untracked, needs_grad

MAX_SUM_LENGTH = 2048  # tensor cores round a running sum towards zero, so longer sums are split
MAX_LAUNCH_BOUND_SIZE = 2**23  # elements that a GPU copies in about the time of a few launches
# For `compute_gram`: the minimum number of columns from which panels pay, and the panel width.
GRAM_PANELS = {torch.float32: (2048, 64), torch.float64: (256, 96)}
ONEDNN_OPERATORS = (
    "_linear_pointwise",
    "_convolution_pointwise",
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
)
MIN_ONEDNN_MULTIPLICATIONS = 2**21  # below this, its set-up costs more than it saves
MIN_ONEDNN_CHANNELS = 17  # with fewer inputs, it selects a convolution that is three times slower
MIN_TRUNCATED_SIZE = 1000  # rows from which the Lanczos method finds up to 1/5 of the eigenpairs
LANCZOS_BLOCK_SIZE = 32
MAX_BATCHED_LU_SIZE = 128


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for matrices or batches of matrices."""
    with disable_autocast(a.device):
        if not is_traced():
            return _Product.apply(a, b) if needs_grad(a, b) else _multiply_exactly(a, b)
        is_reduced = a.dtype == torch.float32 and get_matmul_bits(a.device) < 24
        return _TracedProduct.apply(a, b) if is_reduced else _multiply_natively(a, b)


def _multiply_exactly(a: Tensor, b: Tensor) -> Tensor:
    """float32 accuracy from products that keep fewer bits, without float64 (Ootomo and Yokota).

    With a = a₀ + a₁ and b = b₀ + b₁ in terms that those bits hold exactly, ab ≈ a₀b₁ + a₁b₀ + a₀b₀.
    """
    if a.dtype != torch.float32 or (bits := get_matmul_bits(a.device)) == 24 or a.shape[-1] < 2:
        return _multiply_natively(a, b)
    if a.ndim == b.ndim > 2 and len(a) == len(b) > 1:  # the terms are copies: bound their memory
        item_bytes = 4 * max(a[0].numel(), b[0].numel())
        if len(chunks := list(split_chunks(len(a), item_bytes, a.device))) > 1:
            return torch.cat([_multiply_exactly(a[chunk], b[chunk]) for chunk in chunks])

    def multiply_terms(left: Tensor, right: Tensor) -> Tensor:
        lefts, rights = _split_significand(left, bits), _split_significand(right, bits)
        orders = reversed(range(len(lefts)))  # from the smallest product to the largest
        pairs = [(lefts[i], rights[n - i]) for n in orders for i in range(n + 1)]
        if not _prefers_concatenation(left, right):
            return reduce(iadd, (x @ y for x, y in pairs))
        return torch.cat([x for x, _ in pairs], -1) @ torch.cat([y for _, y in pairs], -2)

    segments = a.split(MAX_SUM_LENGTH, -1), b.split(MAX_SUM_LENGTH, -2)
    return reduce(iadd, map(multiply_terms, *segments))


def _prefers_concatenation(a: Tensor, b: Tensor) -> bool:
    """Whether copying the terms into one longer product is cheaper than adding several results."""
    if is_traced():  # comparing sizes would specialise an exported program on them
        return False
    result_size = max(a.shape[:-1].numel() * b.shape[-1], b.numel() // b.shape[-2] * a.shape[-2])
    return a.numel() + b.numel() <= max(result_size, 0 if a.is_cpu else MAX_LAUNCH_BOUND_SIZE)


def _split_significand(x: Tensor, bits: int) -> list[Tensor]:
    """Terms of `bits` significant bits whose sum is the float32 `x`, from the largest."""
    terms, step = [], 1 << (24 - bits)
    for _ in range(math.ceil(22 / bits) - 1):
        terms.append(((x.view(torch.int32) + step // 2) & -step).view(torch.float32))
        x = x - terms[-1]
    return [*terms, x]


def _multiply_natively(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` at the precision of the device's current setting."""
    if a.shape[-1] == 1:  # torch 2.14 sends this `bmm` to Triton, which needs a C compiler
        return a * b
    if is_traced():  # comparing sizes would specialise an exported program on them
        return a @ b
    if a.ndim == b.ndim > 2 and a.shape[0] == b.shape[0] == 1:
        return _multiply_natively(a[0], b[0])[None]
    if b.ndim == 2 and _prefers_onednn(a.numel() * b.shape[-1], a, b):
        b = b if b.mT.is_contiguous() else b.contiguous()  # other strides get a reference kernel
        return torch.ops.mkldnn._linear_pointwise(a, b.mT, None, "none", [], "")
    # oneDNN takes one matrix at a time, so a batch uses it only if each product is large.
    size = a.shape[-2] * a.shape[-1] * b.shape[-1]
    if not (b.ndim > 2 and a.shape[:-2] == b.shape[:-2] and len(a) and _prefers_onednn(size, a, b)):
        return a @ b
    out = allocate_empty(a, *a.shape[:-1], b.shape[-1])
    list(
        map_in_threads(
            lambda index: out[index].copy_(_multiply_natively(a[index], b[index])),
            range(len(a)),
            allowed=size >= 2**28,
        )
    )
    return out


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and all(
        hasattr(torch.ops.mkldnn, name) for name in ONEDNN_OPERATORS
    )


def _prefers_onednn(multiplication_count: int, *operands: Tensor) -> bool:
    """Whether oneDNN supports these operands, and is faster for a product of this size."""
    return (
        is_untracked(*operands)
        and multiplication_count >= MIN_ONEDNN_MULTIPLICATIONS
        and all(type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 for x in operands)
        and bool(torch.backends.mkldnn.enabled)
        and _has_onednn()
    )


def select_onednn[Model: nn.Module](model: Model) -> Model:
    """Make a CPU model's 1×1 convolutions use oneDNN. On one thread, torch would use the BLAS."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.weight.is_cpu:
            layer.dilation = 2, 2  # which changes no value
    return model


class _Product(torch.autograd.Function):
    """`a @ b`, whose gradient is computed by `matmul` too."""

    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        context.save_for_backward(a, b)
        return _multiply_exactly(a, b).detach()  # autograd would forbid modifying a view in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (needs_a, needs_b) = context.saved_tensors, context.needs_input_grad
        a_gradient = _multiply_like(a, gradient, b.mT) if needs_a else None
        if needs_b and b.ndim == 2 and a.ndim > 2:  # `b` was broadcast over the batch
            row_count = a.shape[:-1].numel()  # `flatten` would fail in a vectorised Jacobian
            a, gradient = a.reshape(row_count, len(b)), gradient.reshape(row_count, b.shape[1])
        return a_gradient, _multiply_like(b, a.mT, gradient) if needs_b else None


def _multiply_like(operand: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` as the gradient of an `operand`: in its shape, and transposed in memory if it is."""
    is_transposed = operand.stride(-2) < operand.stride(-1) and a.ndim == b.ndim
    return (matmul(b.mT, a.mT).mT if is_transposed else matmul(a, b)).sum_to_size(operand.shape)


class _TracedProduct(_Product):
    """`_Product` in the form that `torch.func` needs, whose overhead equals a small product."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:  # type: ignore[override]
        # Compiled by torch 2.11, the result of an in-place operation would get a zero gradient.
        return _multiply_exactly(a, b).clone()

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        context.save_for_backward(*inputs)


def compute_gram(x: Tensor) -> Tensor:
    """`x @ x.mT`. On a CPU, a large one is assembled from panels of its lower triangle."""
    if needs_grad(x) and not is_traced():
        return _Gram.apply(x)
    row_count, (min_columns, min_width) = x.shape[-2], GRAM_PANELS[x.dtype]
    if not (x.is_cpu and is_untracked(x) and row_count >= 256 and x.shape[-1] >= min_columns):
        return matmul(x, x.mT)
    out, width = x.new_empty(*x.shape[:-1], row_count), min_width * max(1, row_count // 1024)
    for start in range(0, row_count, width):
        stop = start + width
        panel = matmul(x[..., start:, :], x[..., start:stop, :].mT)
        out[..., start:, start:stop], out[..., start:stop, stop:] = panel, panel[..., width:, :].mT
    return out


class _Gram(torch.autograd.Function):
    """`compute_gram`, whose gradient takes one product and not two."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return compute_gram(x).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        return _multiply_like(x, gradient + gradient.mT, x)


class RepeatedProduct:
    """Maps `(P, G, N)` rows to `(P, G, K)`, each group by its own of the `(G, K, N)` matrices.

    With oneDNN this is a grouped 1×1 convolution, whose weights are packed once for all calls.
    """

    def __init__(self, matrices: Tensor, row_count: int) -> None:
        self.matrices, self.packed = matrices, None
        # The convolution's padding, stride, dilation and groups.
        self.settings: tuple[Any, ...] = [0, 0], [1, 1], [1, 1], len(matrices)
        is_exact = get_matmul_bits(matrices.device) == 24
        if is_exact and _prefers_onednn(row_count * matrices.numel(), matrices):
            weight = _pad_channels(matrices).flatten(0, 1)[..., None, None].contiguous()
            self.packed = torch.ops.mkldnn._reorder_convolution_weight(
                weight, *self.settings, [1, len(matrices) * weight.shape[1], row_count, 1]
            )

    def __call__(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return matmul(x.transpose(0, 1), self.matrices.mT).transpose(0, 1)
        image = torch.ops.mkldnn._convolution_pointwise(
            _view_as_image(_pad_channels(x)), self.packed, None, *self.settings, "none", [], ""
        )
        return image.permute(0, 2, 3, 1).view(*x.shape[:2], -1)

    def add_product(self, total: Tensor, x: Tensor) -> None:
        """`total += self(x)`, for a contiguous `total`."""
        if self.packed is not None:
            torch.ops.mkldnn._convolution_pointwise_.binary(
                _view_as_image(total), _view_as_image(_pad_channels(x)), self.packed, None,
                *self.settings, "add", 1.0, None, [], None,
            )  # fmt: skip
        elif total.dtype == torch.float16:  # no precision to preserve, so the sum can be fused
            total.transpose(0, 1).baddbmm_(x.transpose(0, 1), self.matrices.mT)
        else:
            total.add_(self(x))


def _pad_channels(x: Tensor) -> Tensor:
    missing_count = MIN_ONEDNN_CHANNELS - x.shape[-1]
    return pad(x, (0, missing_count)) if missing_count > 0 else x


def _view_as_image(x: Tensor) -> Tensor:
    return x.view(1, len(x), 1, -1).permute(0, 3, 1, 2)


def write_modulus(real: Tensor, imag: Tensor, out: Tensor) -> None:
    """`out = √(real² + imag²)`, without gradients. It may overwrite `real`."""
    if out.is_cpu:
        # `reciprocal` and `rsqrt` together are faster than `sqrt` and `hypot`. The slow root comes
        # last, where it overlaps with the latency of the output's memory.
        torch.rsqrt(real.mul_(real).addcmul_(imag, imag).reciprocal_(), out=out)
    else:
        torch.hypot(real, imag, out=out)


def compute_leading_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest eigenvalues, descending, and their column eigenvectors, in float64."""
    size = matrix.shape[-1]
    truncates = size >= max(MIN_TRUNCATED_SIZE, 5 * count) and not needs_grad(matrix)
    if truncates and (pairs := _run_lanczos(matrix, count)):
        return pairs
    decompose = torch.linalg.eigh if is_untracked(matrix) else _Eigh.apply  # which has overhead
    values, vectors = decompose(matrix.double())
    return values[..., size - count :].flip(-1), vectors[..., size - count :].flip(-1)


def _run_lanczos(matrix: Tensor, count: int) -> tuple[Tensor, Tensor] | None:
    """The block Lanczos method (Golub and Underwood, 1977), with full reorthogonalisation.

    It returns None for a spectrum that is too flat to converge in a basis of `max_size` rows, or
    that repeats an eigenvalue in a whole block, since it cannot find further repetitions.
    """
    *batch_shape, size, _ = matrix.shape
    width, max_size = LANCZOS_BLOCK_SIZE, min(2 * size // 3, 8 * count + 1024)
    generator = torch.Generator("cpu").manual_seed(0)
    start = torch.randn(width, size, dtype=matrix.dtype, generator=generator, device="cpu")
    block = start.to(matrix.device).expand(*batch_shape, -1, -1)
    basis = matrix.new_empty(*batch_shape, max_size, size)  # orthonormal rows
    projected = matrix.new_zeros(*batch_shape, max_size, max_size)  # basis·matrix·basisᵀ, lower
    tolerance, next_check = 1e-6 if matrix.dtype == torch.float32 else 1e-13, 3 * count

    for stop in range(width, max_size + 1, width):
        rows, previous = slice(stop - width, stop), basis[..., : stop - width, :]
        block = torch.linalg.qr(block.mT).Q.mT
        if stop > width:  # normalising a rank-deficient block amplifies its rounding errors
            block = torch.linalg.qr((block - matmul(matmul(block, previous.mT), previous)).mT).Q.mT
        basis[..., rows, :], spanned = block, basis[..., :stop, :]
        product = matmul(block, matrix)
        projected[..., rows, :stop] = coordinates = matmul(product, spanned.mT)
        block = product - matmul(coordinates, spanned)
        if stop < next_check:
            continue
        values, vectors = torch.linalg.eigh(projected[..., :stop, :stop].double())
        values, rotation = values[..., -count:].flip(-1), vectors[..., -count:].flip(-1).mT
        rotation, next_check = rotation.to(matrix.dtype), 5 * stop // 4
        # The products of the earlier blocks lie in the basis, so only the last leaves a residual.
        residuals = matmul(rotation[..., rows], block).norm(dim=-1)
        if (residuals <= tolerance * values[..., :1]).all():
            is_repeated = values[..., width - 1 :] > 0.999 * values[..., : 1 - width]
            return None if is_repeated.any() else (values, matmul(rotation, spanned).mT.double())
    return None


class _Eigh(torch.autograd.Function):
    """`torch.linalg.eigh`, with a gradient that ignores rotations among equal eigenvalues."""

    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor) -> tuple[Tensor, Tensor]:
        return tuple(torch.linalg.eigh(matrix))

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        context.save_for_backward(*output)

    @staticmethod
    def backward(context: Any, value_gradient: Tensor, vector_gradient: Tensor) -> Tensor:
        values, vectors = context.saved_tensors
        gaps = values[..., None, :] - values[..., :, None]
        is_equal = gaps.abs() <= 1e-12 * values.abs().amax(-1)[..., None, None]
        rotation = matmul(vectors.mT, vector_gradient) / gaps.masked_fill(is_equal, torch.inf)
        inner = (rotation + rotation.mT) / 2 + value_gradient.diag_embed()
        return matmul(matmul(vectors, inner), vectors.mT)


def fix_signs(columns: Tensor) -> Tensor:
    """`(..., 1, K)` signs that make each column's largest entry positive, on any device.

    Among entries within 0.1% of the largest, the first is used, so that rounding has no effect.
    """
    magnitudes = columns.detach().abs()
    first = (magnitudes >= 0.999 * magnitudes.amax(-2, keepdim=True)).byte().argmax(-2, True)
    return 1 - 2 * (columns.detach().gather(-2, first) < 0).to(columns.dtype)


def factorise_lu(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The LU factors and pivots of `(B, M, M)` matrices, singular ones included."""
    # After `torch.set_num_threads`, torch's batched LU hangs or fails on a CPU from M = 150 on.
    if not matrices.is_cpu or matrices.shape[-1] < MAX_BATCHED_LU_SIZE:
        return tuple(torch.linalg.lu_factor_ex(matrices)[:2])
    factors, pivots, _ = zip(*map(torch.linalg.lu_factor_ex, matrices), strict=True)
    return torch.stack([factor.mT for factor in factors]).mT, torch.stack(pivots)
