"""Gabor face verification and class-separability analysis in batched, differentiable PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchface.data import load_faces
    from torchface.errors import ConvergenceWarning, DataWarning, InputError, NotFittedError
    from torchface.experiment.api import evaluate
    from torchface.image import (
        AlignEyes,
        BandPass,
        BlackmanHarrisWindow,
        Equalize,
        GaborBank,
        LBPHistograms,
        Resize,
        TanTriggs,
        WeberFilter,
    )
    from torchface.learn import FLD, NDA, PCA, PLDA, KernelFisher, KernelPCA, LinearSVM, ScoreFusion
    from torchface.measures import (
        equal_error_rate,
        fisher_criterion,
        nda_criterion,
        quadratic_mutual_information,
    )
    from torchface.verifier import Verifier

__version__ = "0.2.0"
__all__ = [
    "FLD",
    "NDA",
    "PCA",
    "PLDA",
    "AlignEyes",
    "BandPass",
    "BlackmanHarrisWindow",
    "ConvergenceWarning",
    "DataWarning",
    "Equalize",
    "GaborBank",
    "InputError",
    "KernelFisher",
    "KernelPCA",
    "LBPHistograms",
    "LinearSVM",
    "NotFittedError",
    "Resize",
    "ScoreFusion",
    "TanTriggs",
    "Verifier",
    "WeberFilter",
    "equal_error_rate",
    "evaluate",
    "fisher_criterion",
    "load_faces",
    "nda_criterion",
    "quadratic_mutual_information",
]


def __getattr__(name: str) -> Any:
    # Names load on first use, so that `torchface --help` does not wait for torch.
    packages = ("errors", "image", "measures", "learn", "data", "verifier")
    if name in packages:
        return import_module(f"{__name__}.{name}")
    if name in __all__:
        for package in (*packages, "experiment.api"):
            if hasattr(module := import_module(f"{__name__}.{package}"), name):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
