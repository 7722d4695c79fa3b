"""From prepared faces to scores. This package knows no files, subject names or thresholds.

Shapes: C channels, N gallery rows, B probes, S enrolled subjects, D features, K components.
"""

from torchface.pipeline.extractors import FeatureExtractor, ModuleFeatures
from torchface.pipeline.factory import build_pipelines
from torchface.pipeline.labels import SubjectLabels
from torchface.pipeline.matcher import Matcher
from torchface.pipeline.pipeline import (
    FacePipeline,
    FitResult,
    ProbeSet,
    ProjectionCache,
    Scores,
    fit_folds,
    fit_pipelines,
    score_probes,
)

__all__ = [
    "FacePipeline",
    "FeatureExtractor",
    "FitResult",
    "Matcher",
    "ModuleFeatures",
    "ProbeSet",
    "ProjectionCache",
    "Scores",
    "SubjectLabels",
    "build_pipelines",
    "fit_folds",
    "fit_pipelines",
    "score_probes",
]
