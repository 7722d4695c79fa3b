"""`Verifier`: a pipeline with subject names, thresholds and a model file."""

from torchface.pipeline import ModuleFeatures
from torchface.verifier.verifier import Decision, Identity, Verifier

__all__ = ["Decision", "Identity", "ModuleFeatures", "Verifier"]
