"""The Gabor bank. `filters` builds matrices, and `banded` and `dense` are its two schedules."""

from torchface.image.gabor.bank import GaborBank

__all__ = ["GaborBank"]
