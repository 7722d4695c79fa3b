"""Two Gabor banks in plain torch, as baselines for `GaborBank` on a GPU.

Both take `(B, 1, side, side)` images, use symmetric borders, and omit the DC term, which is 3e-9 at
the default sigma.
"""

import math

import torch
from torch import Tensor, nn

SIGMA = 2 * math.pi


class WaveletGrid(nn.Module):
    """The 40 default wavelets. The filters are cached unless they are learnable."""

    def __init__(self, side: int, learnable: bool = False) -> None:
        super().__init__()
        scale, orientation = torch.arange(40) // 8, torch.arange(40) % 8
        self.frequency = nn.Parameter(math.pi / 2 / 2 ** (scale / 2), learnable)
        self.angle = nn.Parameter(orientation * math.pi / 8, learnable)
        self.side, self.filters = side, None

    def compute_wave_numbers(self) -> Tensor:
        """Return `(2, 40, 1)` wave numbers: along y, then along x."""
        return (self.frequency * torch.stack([self.angle.sin(), self.angle.cos()]))[..., None]

    def build_filters(self) -> Tensor:
        raise NotImplementedError

    def get_filters(self) -> Tensor:
        if self.filters is None or self.frequency.requires_grad:
            self.filters = self.build_filters()
        return self.filters


class FFTBank(WaveletGrid):
    """A circular convolution after padding by 3 standard deviations of the widest envelope."""

    PADDING = 48

    def build_filters(self) -> Tensor:
        width = (SIGMA / self.frequency)[:, None]
        omega = 2 * math.pi * torch.fft.fftfreq(self.side + 2 * self.PADDING, device=width.device)
        gain_y, gain_x = torch.exp(-((omega - self.compute_wave_numbers()) * width).square() / 2)
        return 2 * math.pi * gain_y[:, :, None] * gain_x[:, None]

    def forward(self, images: Tensor) -> Tensor:
        index = torch.arange(-self.PADDING, self.side + self.PADDING, device=images.device)
        index = torch.minimum(index % (2 * self.side), (-1 - index) % (2 * self.side))
        spectrum = torch.fft.fft2(images[..., index, :][..., index])
        valid = slice(self.PADDING, -self.PADDING)
        return torch.fft.ifft2(spectrum * self.get_filters())[..., valid, valid].abs()


class SeparableBank(WaveletGrid):
    """`|A_y @ image @ A_xᵀ|` for all wavelets in two matrix products. Nothing is truncated."""

    def build_filters(self) -> Tensor:
        width, side, period = (SIGMA / self.frequency)[:, None], self.side, 2 * self.side
        offset = torch.arange(-period, period, device=width.device)
        envelope = (-(offset / width).square() / 2).expand(2, -1, -1)
        exponent = torch.complex(envelope, self.compute_wave_numbers() * offset)
        taps = (exponent.exp() / width).unflatten(-1, (2, period)).sum(-2)
        # A symmetric border makes each matrix Toeplitz plus Hankel. `unfold` has a cheap gradient.
        windows = torch.cat([taps, taps], -1).unfold(-1, side, 1)
        return windows[..., side + 1 : period + 1, :].flip(-1) + windows[..., 1 : side + 1, :]

    def forward(self, images: Tensor) -> Tensor:
        along_y, along_x = self.get_filters()
        batch_size, side = len(images), self.side
        rows = images[:, 0].transpose(0, 1).reshape(1, -1, side)  # (1, H·B, W)
        real_x = torch.view_as_real(along_x.mT.contiguous()).flatten(-2)  # (40, W, 2W)
        filtered_rows = torch.view_as_complex((rows @ real_x).view(40, side, batch_size * side, 2))
        return (along_y @ filtered_rows).abs().view(40, side, batch_size, side).permute(2, 0, 1, 3)
