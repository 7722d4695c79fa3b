"""The schedule with the least arithmetic: many small products, each within one pass band.

Planes are laid out as `(H, B, W)`, so that a product along either axis is one matrix product for
the batch. Magnitudes are written in place, chunk by chunk. Autograd records only the responses,
which for compressed filters are a few coefficients: their expansion to pixels is several times the
size of the output, and is faster to recompute than to read back.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.linalg import matmul, write_modulus
from torchface.backend.memory import split_chunks
from torchface.backend.precision import dequantize_images
from torchface.backend.threads import can_use_threads, map_in_threads, split_for_threads
from torchface.image.gabor.filters import BandedFilters, Synthesis, Tile

CHUNK_BYTES = 2**22  # the maximum size of a chunk of images on a CPU


class Region(NamedTuple):
    """A tile of the image, and its filters for each scale. The finest scale comes first."""

    y: Tile
    x: Tile
    filters: list[BandedFilters]


class _Block(NamedTuple):
    """One scale of one chunk of the batch, in one region."""

    output_index: tuple[Any, ...]  # selects its `(orientations, B, H, W)` in the output
    strip_bases: tuple[Tensor, Tensor] | None
    parts: list[Tensor]  # each orientation's real and then imaginary `(H, B, W)` response


def compute_spectrum(planes: Tensor, filters: BandedFilters) -> Tensor:
    """The `(H, B, W)` spectrum of `(B, H, W)` planes, for these filters and all coarser ones."""
    rows = matmul(planes.contiguous(), filters.analysis_x.mT).transpose(0, 1)
    return matmul(filters.analysis_y, rows.flatten(1)).unflatten(1, rows.shape[1:])


def compute_responses(spectrum: Tensor, filters: BandedFilters) -> list[tuple[Tensor, Tensor]]:
    """The real and imaginary `(n, H, B, W)` responses of each group, in the order of channels."""
    # Slice once for all groups: the gradient of each slice has the size of its source.
    spectrum, responses = spectrum[: len(filters.analysis_y), :, : len(filters.analysis_x)], {}
    dc = None if filters.dc is None else _compute_products(spectrum, *filters.dc)["rr"]
    for channel, mirror_channel, along_y, along_x in filters.groups:
        # (Y_r + iY_i)·S·(X_r + iX_i)ᵀ has four real products, named by Y's part and then X's.
        products = _compute_products(spectrum, along_y, along_x)
        rr = products["rr"] if dc is None else products["rr"] - dc
        if "ii" not in products:  # the wave runs along an axis, so one filter is real
            responses[channel] = rr, products["ir" if "ir" in products else "ri"]
            continue
        ir, ri, ii = products["ir"], products["ri"], products["ii"]
        responses[channel] = rr - ii, ir + ri
        if mirror_channel is not None:  # its x filter is the conjugate
            responses[mirror_channel] = rr + ii, ir - ri
    return [responses[channel] for channel in sorted(responses)]


def _compute_products(
    spectrum: Tensor, along_y: Synthesis, along_x: Synthesis
) -> dict[str, Tensor]:
    """For each part of Y and each part of X, the `(n, H, B, W)` product `Y @ spectrum @ Xᵀ`."""
    band = spectrum[along_y.band, :, along_x.band]
    count, part_count, height, _ = along_y.parts.shape
    rows = matmul(along_y.parts.flatten(0, 2), band.flatten(1))
    rows = rows.view(count, part_count * height * band.shape[1], band.shape[2])
    shape = count, part_count, height, band.shape[1], along_x.parts.shape[2]
    return {
        part_y + part_x: product
        for part_x, x in zip("ri", along_x.parts.unbind(1), strict=False)
        for part_y, product in zip("ri", matmul(rows, x.mT).view(shape).unbind(1), strict=False)
    }


def write_banded_magnitudes(
    planes: Tensor, regions: list[Region], out: Tensor, records_grad: bool
) -> Tensor:
    """Fill `(scales, orientations, B, H, W)`. With `records_grad`, the result has gradients."""
    jobs, count, device = [], len(planes), planes.device
    for region in regions:
        plane_bytes = 4 * region.y.axis.length * region.x.axis.length
        chunks = (
            split_chunks(count, plane_bytes // region.y.axis.stride, device, CHUNK_BYTES // 4)
            if records_grad  # autograd builds one graph, so there are no worker threads
            else split_for_threads(count, plane_bytes, device, CHUNK_BYTES // 2, CHUNK_BYTES)
        )
        jobs += [_generate_blocks(planes, chunk, region) for chunk in chunks]
    if records_grad:
        blocks = [block for job in jobs for block in job]
        return _Magnitudes.apply([out], blocks, *(part for block in blocks for part in block.parts))

    def write_blocks(job: Iterator[_Block]) -> None:
        for block in job:
            _write_block(block, out[block.output_index], may_overwrite=True)

    list(map_in_threads(write_blocks, jobs, can_use_threads(planes)))
    return out


def _generate_blocks(planes: Tensor, chunk: slice, region: Region) -> Iterator[_Block]:
    y, x = region.y, region.x
    tile = dequantize_images(planes[chunk, y.inputs, x.inputs])
    spectrum = compute_spectrum(tile, region.filters[0])
    for scale, filters in enumerate(region.filters):
        parts = [
            part
            for reals, imags in compute_responses(spectrum, filters)
            for pair in zip(_unbind_group(reals), _unbind_group(imags), strict=True)
            for part in pair
        ]
        yield _Block((scale, slice(None), chunk, y.outputs, x.outputs), filters.strip_bases, parts)


def _unbind_group(group: Tensor) -> tuple[Tensor, ...]:
    return group.unbind() if len(group) > 1 else (group.squeeze(0),)  # `unbind`'s gradient copies


class _Magnitudes(torch.autograd.Function):
    """`_write_block` for all blocks. Their `parts` are passed again, so that autograd sees them."""

    @staticmethod
    def forward(context: Any, outs: list[Tensor], blocks: list[_Block], *parts: Tensor) -> Tensor:
        (out,) = outs  # wrapped in a list, since it is not an input
        for block in blocks:
            _write_block(block, out[block.output_index], may_overwrite=False)
        context.save_for_backward(*parts)
        context.blocks = [block._replace(parts=[]) for block in blocks]
        return out.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, gradients = iter(context.saved_tensors), []
        for block in context.blocks:
            parts = [next(saved) for _ in range(2 * gradient.shape[1])]
            gradients += _backpropagate_block(
                block._replace(parts=parts), gradient[block.output_index]
            )
        return None, None, *gradients


def _write_block(block: _Block, out: Tensor, may_overwrite: bool) -> None:
    """Fill `(orientations, B, H, W)`. With `may_overwrite`, the block's parts are destroyed."""
    if block.strip_bases is None:
        for real, imag, target in zip(block.parts[::2], block.parts[1::2], out, strict=True):
            write_modulus(real if may_overwrite else real.clone(), imag, target.transpose(0, 1))
        return
    strip_length, width = len(block.strip_bases[0]), out.shape[3]
    strip_count, remainder = divmod(out.shape[2], strip_length)
    for chunk, *pixels in _expand_strips(block.parts, block.strip_bases, out):
        # To (orientation, B, strip, row of the strip, W).
        real, imag = (part.permute(2, 3, 1, 0, 4)[..., :width] for part in pixels)
        target = out[chunk, :, : strip_count * strip_length].unflatten(2, (-1, strip_length))
        write_modulus(real[:, :, :strip_count], imag[:, :, :strip_count], target)
        if remainder:
            real, imag = (part[:, :, -1, :remainder] for part in (real, imag))
            write_modulus(real, imag, out[chunk, :, -remainder:])


def _expand_strips(
    parts: list[Tensor], bases: tuple[Tensor, Tensor], out: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """The real and imaginary pixels of compressed responses, for chunks of orientations.

    They are `(row of the strip, strip, orientation, B, W)`, padded to whole strips on both axes.
    """
    (basis_y, basis_x), (orientations, batch_size, height, _) = bases, out.shape
    strip_length, rank = basis_y.shape

    def expand_parts(selected: list[Tensor]) -> Tensor:
        coefficients = torch.stack(selected, 1) if len(selected) > 1 else selected[0]
        rows = matmul(basis_y, coefficients.view(rank, -1))
        pixels = matmul(rows.view(-1, basis_x.shape[1]), basis_x.mT)
        return pixels.view(strip_length, -(-height // strip_length), len(selected), batch_size, -1)

    for chunk in split_chunks(orientations, 8 * out[0].numel(), out.device):
        yield chunk, expand_parts(parts[::2][chunk]), expand_parts(parts[1::2][chunk])


def _backpropagate_block(block: _Block, gradient: Tensor) -> list[Tensor]:
    """The gradient of each of the block's parts, from that of its magnitudes."""
    if block.strip_bases is None:
        triples = zip(block.parts[::2], block.parts[1::2], gradient.transpose(1, 2), strict=True)
        return [part for triple in triples for part in _backpropagate_modulus(*triple)]
    basis_y, basis_x = block.strip_bases
    gradients: list[Tensor] = []

    def contract_pixels(pixels: Tensor) -> tuple[Tensor, ...]:
        """The transpose of `expand_parts`."""
        strip_length, _, orientations, batch_size, _ = pixels.shape
        rows = matmul(pixels.reshape(-1, len(basis_x)), basis_x)
        coefficients = matmul(basis_y.mT, rows.view(strip_length, -1))
        return coefficients.view(len(block.parts[0]), orientations, batch_size, -1).unbind(1)

    margins = 0, -gradient.shape[3] % len(basis_x), 0, -gradient.shape[2] % len(basis_y)
    for chunk, real, imag in _expand_strips(block.parts, block.strip_bases, gradient):
        padded = pad(gradient[chunk], margins) if any(margins) else gradient[chunk]
        padded = padded.reshape(real.permute(2, 3, 1, 0, 4).shape).permute(3, 2, 0, 1, 4)
        pairs = zip(*map(contract_pixels, _backpropagate_modulus(real, imag, padded)), strict=True)
        gradients += [part for pair in pairs for part in pair]
    return gradients


def _backpropagate_modulus(real: Tensor, imag: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of |z| is z / |z|. Adding the smallest normal number makes that 0 at zero."""
    power = (real * real).addcmul_(imag, imag).add_(torch.finfo(real.dtype).tiny)
    factor = power.rsqrt_() * gradient
    return real * factor, imag * factor
