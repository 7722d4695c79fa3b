"""Fitted modules on `(..., N, D)` features, whose leading dimensions are independent problems."""

from torchface.learn.discriminants import FLD, NDA, PLDA, KernelFisher
from torchface.learn.fusion import ScoreFusion
from torchface.learn.pca import PCA, KernelPCA
from torchface.learn.svm import LinearSVM

__all__ = ["FLD", "NDA", "PCA", "PLDA", "KernelFisher", "KernelPCA", "LinearSVM", "ScoreFusion"]
