"""Modules on `(B, C, H, W)` images with values in [0, 1]."""

from torchface.image.align import AlignEyes, Resize, align_eyes, align_points, resize
from torchface.image.equalize import Equalize, equalize
from torchface.image.gabor import GaborBank
from torchface.image.lbp import LBPHistograms, lbp_histograms
from torchface.image.tan_triggs import TanTriggs, tan_triggs
from torchface.image.weber import WeberFilter, weber_filter
from torchface.image.windows import (
    BandPass,
    BlackmanHarrisWindow,
    band_pass,
    blackman_harris,
    estimate_nose,
)

__all__ = [
    "AlignEyes",
    "BandPass",
    "BlackmanHarrisWindow",
    "Equalize",
    "GaborBank",
    "LBPHistograms",
    "Resize",
    "TanTriggs",
    "WeberFilter",
    "align_eyes",
    "align_points",
    "band_pass",
    "blackman_harris",
    "equalize",
    "estimate_nose",
    "lbp_histograms",
    "resize",
    "tan_triggs",
    "weber_filter",
]
