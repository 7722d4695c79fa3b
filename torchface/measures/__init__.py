"""Functions from tensors to numbers."""

from torchface.measures.chi_square import chi_square_distances
from torchface.measures.information import default_sigma, quadratic_mutual_information
from torchface.measures.intervals import draw_people, percentile_interval, resampled_eer
from torchface.measures.rates import (
    area_under_roc,
    cmc_curve,
    d_prime,
    det_curve,
    equal_error_rate,
    error_rates,
    fnmr_at_fmr,
    half_total_error_rate,
    rank1,
    roc_curve,
)
from torchface.measures.scatter import fisher_criterion, nda_criterion

__all__ = [
    "area_under_roc",
    "chi_square_distances",
    "cmc_curve",
    "d_prime",
    "default_sigma",
    "det_curve",
    "draw_people",
    "equal_error_rate",
    "error_rates",
    "fisher_criterion",
    "fnmr_at_fmr",
    "half_total_error_rate",
    "nda_criterion",
    "percentile_interval",
    "quadratic_mutual_information",
    "rank1",
    "resampled_eer",
    "roc_curve",
]
