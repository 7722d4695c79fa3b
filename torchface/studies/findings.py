"""Test the claims of Serrano et al. on the given faces, with paired bootstrap intervals."""

import re
from collections.abc import Collection, Iterable, Iterator

import pandas as pd
import torch
from torch import Tensor

from torchface.config import PAPER_METHODS, VerificationConfig
from torchface.studies.rates import Difference, ErrorRateAccumulator
from torchface.studies.results import Finding, Tables

# The first pattern that matches a test's name gives its category.
CATEGORY_PATTERNS = {
    "occlusion": r"occlu|scarf|sunglass",
    "large-turn": r"(large|strong).?turn|turn.?(large|30)|30.*turn|profile",
    "small-turn": r"turn|pose",
    "side-light": r"(side|grazing|lateral|left|right).?light|darkened",
    "top-light": r"top.?light|zenith",
}
OBLIQUE_ORIENTATIONS, AXIAL_ORIENTATIONS = [2, 3, 5, 6], [0, 4]
EXPECTED_ORIENTATIONS = {"side-light": 0, "top-light": 4}

# A label, and an EER difference with its resamples. The claim is that the difference is negative.
type Contrast = tuple[str, Tensor]


def get_test_category(test: str, degradation: str | None, config: VerificationConfig) -> str | None:
    if degradation:
        return "occlusion" if degradation == "occlusion" else None
    matches = (name for name, regex in CATEGORY_PATTERNS.items() if re.search(regex, test, re.I))
    return config.kinds.get(test) or next(matches, None)


def build_wavelet_tables(wavelets: ErrorRateAccumulator) -> Tables:
    """Tabulate each wavelet's EER, and the differences between mirrored orientations."""
    table = wavelets.build_table(wavelets.keys).drop(columns="method")
    position = table.pop("position")
    table.insert(1, "nu", position // 8)
    table.insert(2, "mu", position % 8)
    mirror_pairs = [
        (test, nu, mu, 8 - mu, *Difference.from_resamples(rates[nu, mu] - rates[nu, 8 - mu]))
        for test, rates in _get_wavelet_rates(wavelets).items()
        for nu in range(5)
        for mu in (1, 2, 3)
    ]
    columns = ["test", "nu", "mu", "mirror_mu", "difference", "low", "high"]
    return {"wavelets": table, "mirror_pairs": pd.DataFrame(mirror_pairs, columns=columns)}


def _get_wavelet_rates(wavelets: ErrorRateAccumulator) -> dict[str, Tensor]:
    """Return `(ν, μ, 1 + resamples)` rates for each test that has an EER."""
    by_test = {key[1]: wavelets.get_rates(key).view(5, 8, -1) for key in wavelets.keys}
    return {test: rates for test, rates in by_test.items() if not rates[0, 0, 0].isnan()}


def evaluate_serrano_claims(
    methods: ErrorRateAccumulator,
    wavelets: ErrorRateAccumulator,
    categories: dict[str, str | None],
    synthetic_tests: Collection[str] = (),
) -> list[Finding]:
    """Give a verdict on each claim. `categories` maps each test to its category.

    Synthetic tests count only for the claim on occlusion, since the edges of the occluding square
    would favour oblique wavelets.
    """

    def select_tests(*selected_categories: str) -> list[str]:
        return [test for test, category in categories.items() if category in selected_categories]

    real_tests = [test for test in categories if test not in synthetic_tests]
    by_test = {
        test: rates for test, rates in _get_wavelet_rates(wavelets).items() if test in real_tests
    }
    # (μ, 1 + resamples) means over the high frequencies, ν ≤ 2
    by_orientation = {test: rates[:3].mean(0) for test, rates in by_test.items()}
    return [
        _evaluate_claim(
            "pgpca leads at 60 to 70 components",
            _contrast_methods(methods, "pgpca", real_tests, range(60, 71)),
            "pgpca and another of the paper's methods, at 60 to 70 components",
        ),
        _evaluate_claim(
            "pgpca leads under occlusion",
            _contrast_methods(methods, "pgpca", select_tests("occlusion")),
            "pgpca and another of the paper's methods, and an occlusion test such as "
            "degradations=[occlusion]",
        ),
        _evaluate_claim(
            "dgpca leads on turns and side light",
            _contrast_methods(
                methods, "dgpca", select_tests("small-turn", "large-turn", "side-light")
            ),
            "dgpca and another of the paper's methods, and a test with turns or side light",
        ),
        _evaluate_claim(
            "High frequencies (ν ≤ 2) beat low ones",
            (
                (test, rates[:3].mean((0, 1)) - rates[3:].mean((0, 1)))
                for test, rates in by_test.items()
            ),
            "the wavelet study",
        ),
        _evaluate_claim(
            "Among ν ≤ 2, oblique wavelets beat horizontal and vertical ones",
            (
                (test, rates[OBLIQUE_ORIENTATIONS].mean(0) - rates[AXIAL_ORIENTATIONS].mean(0))
                for test, rates in by_orientation.items()
            ),
            "the wavelet study",
        ),
        _evaluate_claim(
            "The best orientation follows the light",
            (
                _contrast_orientations(test, rates, EXPECTED_ORIENTATIONS[category])
                for test, rates in by_orientation.items()
                if (category := categories[test]) in EXPECTED_ORIENTATIONS
            ),
            "the wavelet study, and a test with side or top light",
        ),
    ]


def _contrast_methods(
    methods: ErrorRateAccumulator,
    method: str,
    tests: Iterable[str],
    component_counts: range | None = None,
) -> Iterator[Contrast]:
    """Contrast `method` with the best other method of the paper.

    Rates are means over `component_counts`, or else those at each method's largest count.
    """
    for test in tests:
        means: dict[str, Tensor] = {}
        for key in {(name, test) for name in PAPER_METHODS} & set(methods.keys):
            counts = methods.get_component_counts(key)
            positions = [
                position
                for position, count in enumerate(counts)
                if count in (component_counts or counts[-1:])
            ]
            if positions:
                means[key[0]] = methods.get_rates(key)[positions].mean(0)
        if others := sorted(means.keys() - {method}) if method in means else []:
            best_other = min(others, key=lambda name: float(means[name][0]))
            yield f"{test}, against {best_other}", means[method] - means[best_other]


def _contrast_orientations(test: str, rates: Tensor, expected_mu: int) -> Contrast:
    """Contrast the best orientation within one step of `expected_mu` with the best other one."""
    is_near = (torch.arange(8) - expected_mu + 1) % 8 <= 2
    return (
        f"{test}, where the light gives μ = {expected_mu} and the best is {rates[:, 0].argmin()}",
        rates[is_near].amin(0) - rates[~is_near].amin(0),
    )


def _evaluate_claim(claim: str, contrasts: Iterable[Contrast], requirement: str) -> Finding:
    lines, verdicts = [], set()
    for label, differences in contrasts:
        value, low, high = Difference.from_resamples(differences)
        verdict = "holds" if high < 0 else "does not hold" if low > 0 else "undecided"
        verdicts.add(verdict)
        lines.append(
            f"{label}: {100 * value:+.2f} ({100 * low:+.2f} to {100 * high:+.2f}), {verdict}"
        )
    evidence = "\n".join(lines)
    if not lines:
        return Finding(claim, "not tested", f"It needs {requirement}.")
    if "does not hold" in verdicts:
        return Finding(claim, "mixed" if "holds" in verdicts else "does not hold", evidence)
    if "holds" in verdicts:
        return Finding(claim, "holds in part" if "undecided" in verdicts else "holds", evidence)
    return Finding(claim, "undecided", evidence)
