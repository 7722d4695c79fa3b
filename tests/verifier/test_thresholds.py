"""Every decision holds the error rate that it states, or is refused."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy import ndimage
from support import generate_tensors

from torchface import DataWarning, InputError, Verifier, load_faces
from torchface.verifier.thresholds import (
    CohortScores,
    OperatingPoint,
    estimate_identification_point,
    estimate_threshold,
    estimate_verification_point,
)

IMAGES, NAMES = generate_tensors(subject_count=260, images_per_subject=5, side=16, noise=0.5)
NO_TRIALS = CohortScores.concatenate([])


def select_subjects(first, last, images=IMAGES):
    return images[5 * first : 5 * last], NAMES[5 * first : 5 * last]


def fit_model(scorer="cosine", **options):
    model = Verifier("pca", 60, scorer=scorer)
    return model.fit(*select_subjects(0, 60), false_match_rate=0.01, **options)


@pytest.fixture(scope="module")
def sample():
    return load_faces(size=32)


def select_sample(sample, subjects):
    return sample.select(sample.table["subject"].isin([f"s{index}" for index in subjects]))


@pytest.mark.parametrize(
    ("count", "rate", "rank"), [(99, 0.01, 99), (300, 0.01, 298), (19, 0.1, 18)]
)
def test_the_threshold_lies_just_above_the_order_statistic(count, rate, rank):
    scores = torch.randperm(count).double() + 1
    assert rank < estimate_threshold(scores, rate) < rank + 1e-3


def test_tied_scores_are_rejected():
    assert estimate_threshold(torch.full((500,), -1.0), 0.01) > -1


def test_the_identification_bound_counts_subjects_and_not_probes():
    # Of 19 subjects with 20 probes each, one has the 2 scores above the 378th smallest of 380.
    probes = CohortScores.from_probes(torch.arange(380.0), torch.arange(380) // 20)
    point = estimate_identification_point(NO_TRIALS, probes, 0.01, -math.inf)
    assert point.false_accept_rate == pytest.approx((1 + 2 / 20) / (19 + 1))
    few = CohortScores.from_probes(torch.arange(500.0), torch.arange(500) // 100)
    assert "12 subjects" in estimate_identification_point(NO_TRIALS, few, 0.01, -math.inf)


def test_intervals_cover_the_rates_of_new_subjects():
    rng, covered_count = np.random.default_rng(0), 0
    subjects = torch.arange(90) // 3
    is_non_mated = (subjects[:, None] != subjects).triu()

    def draw_scores(subject_count):
        centres = np.repeat(rng.normal(size=(subject_count, 6)), 3, 0)
        embeddings = torch.tensor(centres + 0.5 * rng.normal(size=centres.shape))
        return -torch.cdist(embeddings, embeddings)

    population = draw_scores(600)[::3, 1::3].fill_diagonal_(-math.inf)
    for _ in range(60):
        trials = CohortScores.from_table(draw_scores(30), is_non_mated, subjects, subjects)
        point = estimate_verification_point(NO_TRIALS, trials, 0.02)
        low, high = point.false_accept_interval
        covered_count += low <= (population >= point.threshold).double().mean() <= high
    assert covered_count >= 54


def test_there_is_no_decision_without_calibration():
    model = fit_model().enrol("new", IMAGES[300:304])
    probe, score = IMAGES[304], float(model.score(IMAGES[304])[0, model.people.index("new")])
    for call in (lambda: model.verify("new", probe), lambda: model.identify(probe)):
        with pytest.raises(InputError, match=rf"{score:.4f}.*torchface calibrate"):
            call()
    for call in (lambda: model.match(probe, probe), model.thresholds_by_person):
        with pytest.raises(InputError, match="torchface calibrate"):
            call()
    assert model.verify("new", probe, threshold=score).accepted
    assert model.identify(probe, threshold=score + 0.01)[0].name is None
    assert model.match(probe, IMAGES[300], threshold=0.1).accepted
    assert model.identify(IMAGES[0])[0].name == "p0"
    with pytest.raises(InputError, match="finite"):
        model.verify("new", probe, threshold=math.nan)


@pytest.mark.parametrize("scorer", ["cosine", "euclidean", "plda"])
@pytest.mark.parametrize("source", ["calibration", "enrolment", "training"])
def test_rates_hold_for_the_source_of_the_cohort(scorer, source):
    # A common component makes all subjects of another camera more alike.
    images = IMAGES if source == "training" else IMAGES.lerp(IMAGES[0], 0.3)
    model = fit_model(scorer, enrol=False)
    if source == "training":
        model.calibrate(same_source=True, verbose=False)
    elif source == "calibration":
        model.calibrate(*select_subjects(60, 90, images), verbose=False)
    for subject in range(90, 115):
        model.enrol(subject, images[5 * subject : 5 * subject + 4], force=True)
    assert model.thresholds.cohort_source == source
    scores, (verify, identify) = model.score(images[600:]), model.thresholds_by_person()
    assert 0.001 < (scores >= verify).double().mean() < 0.02
    false_positive_rate = (scores >= identify).any(1).double().mean()
    assert false_positive_rate <= 1.5 * model.thresholds.false_identification_rate
    assert (model.score(images[454:575:5]).diagonal() >= verify).double().mean() > 0.9
    embeddings = model.pipeline.embed_faces(model._prepare_probes(images[600::5])[0])
    pairs = model.pipeline.matcher.score_references(embeddings, embeddings).fill_diagonal_(
        -math.inf
    )
    assert 0.001 < (pairs >= model.thresholds.match).double().mean() < 0.02


def test_a_cohort_that_is_too_small_is_refused_with_the_size_that_would_do():
    model = fit_model()
    before = model.description
    with pytest.raises(InputError, match=r"15 subjects.*300 pairs.*has 14 with 70"):
        model.calibrate(*select_subjects(60, 74))
    with pytest.raises(InputError, match="has 20 with 20"):
        model.calibrate(IMAGES[300:400:5], NAMES[300:400:5])
    with pytest.raises(InputError, match="45 subjects"):
        model.calibrate(*select_subjects(60, 90), false_match_rate=0.001)
    with pytest.warns(DataWarning, match="omits.*p50"), pytest.raises(InputError, match="has 10"):
        model.calibrate(*select_subjects(50, 70))
    assert model.description == before


def test_a_cohort_omits_training_images_under_any_name(sample, capsys):
    model = Verifier("pca", 30, scorer="cosine").fit(
        select_sample(sample, range(1, 16)), enrol=False
    )
    cohort = select_sample(sample, range(15, 31))
    with pytest.warns(DataWarning, match="omits.*: xs15"):
        model.calibrate(cohort, [f"x{name}" for name in cohort.labels])
    assert len(model.description.cohort_subjects) == 15
    assert "match: threshold" in capsys.readouterr().out


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_random_enrolments_and_removals_lock_nobody_out(is_calibrated):
    rng, model, decision_count = np.random.default_rng(0), fit_model(), 0
    if is_calibrated:
        model.calibrate(*select_subjects(60, 76), verbose=False)
    candidates = list(rng.permutation(range(70, 130)))  # some are in the cohort
    for _ in range(40):
        if rng.random() < 0.3:
            model.remove(rng.choice(model.people))
        else:
            first = 5 * (subject := candidates.pop())
            name = f"p{subject}" if rng.random() < 0.5 else f"alias{subject}"
            model.enrol(name, IMAGES[first : first + rng.integers(1, 5)], force=True)
        if not (is_calibrated or model.thresholds.cohort):
            continue
        rows = [5 * int(name.strip("palis")) + 4 for name in model.people]
        scores, decision_count = model.score(IMAGES[rows]).diagonal(), decision_count + 1
        for thresholds in model.thresholds_by_person():
            assert thresholds.abs().max() <= 1
            assert (scores >= thresholds).double().mean() > 0.9
    assert decision_count == 40 if is_calibrated else decision_count > 0


def test_a_threshold_that_rejects_most_enrolment_images_is_refused():
    images, labels = generate_tensors(subject_count=20, images_per_subject=4, side=16, noise=30)
    with pytest.raises(InputError, match=r"would reject \d+ of the 80"):
        Verifier("pca", 2, scorer="cosine").fit(images, labels, false_match_rate=0.01)


def test_identify_is_refused_where_verify_still_holds():
    model = Verifier("pca").fit(*select_subjects(0, 40), false_match_rate=0.001)
    assert isinstance(model.thresholds.trained_verify, OperatingPoint)
    assert model.verify("p0", IMAGES[0]).accepted
    assert model.thresholds_by_person()[1].isinf().all()
    with pytest.raises(InputError, match=r"identify has no threshold.*112 subjects"):
        model.identify(IMAGES[0])


@pytest.mark.parametrize("same_source", [False, True])
@pytest.mark.parametrize("blur", [0, 3])
def test_images_without_a_face_do_not_match(sample, same_source, blur):
    gallery = select_sample(sample, range(1, 26)).where(condition="gallery")
    model = Verifier("pca", 40, scorer="plda").fit(gallery, false_match_rate=0.01)
    cohort = (
        None if same_source else select_sample(sample, range(26, 41)).where(condition="gallery")
    )
    model.calibrate(cohort, same_source=same_source, verbose=False)
    noise = ndimage.gaussian_filter(
        np.random.default_rng(0).random((20, 2, 112, 92)), blur, axes=(2, 3)
    )
    noise = np.interp(noise, (noise.min(), noise.max()), (0, 255)).astype(np.uint8)
    for pair in noise:
        with pytest.raises(InputError, match="no face found"):
            model.match(*pair, threshold=-1e6)
    with pytest.raises(InputError, match="no face found"):
        model.enrol("noise", noise[0])
    assert model.match(*sample.where(subject="s40").images[-2:], threshold=-1e6).accepted


class TestLabelErrors:
    @pytest.fixture
    def gallery(self, sample):
        faces = select_sample(sample, range(1, 13))
        return faces, np.array(faces.labels, object)

    def test_a_clean_gallery_has_none(self, gallery):
        with warnings.catch_warnings(action="error"):
            assert Verifier("pca", 10).fit(*gallery).is_fitted

    @pytest.mark.parametrize("rate", [None, 0.01])
    def test_two_subjects_under_one_name(self, gallery, rate):
        faces, labels = gallery
        labels[labels == "s2"] = "s1"
        with pytest.warns(DataWarning, match="images of s1 seem to show two"):
            Verifier("pca").fit(faces, labels, false_match_rate=rate)

    def test_most_mislabelled_images_are_named(self, gallery):
        faces, labels = gallery
        found_count = 0
        for row in range(15, 120, 11):
            with warnings.catch_warnings(record=True, action="always") as notes:
                Verifier("pca", 10).fit(faces, [*labels[:row], "s1", *labels[row + 1 :]])
            expected = (
                f"{faces.table['path'].iat[row]} is labelled s1, but seems to show {labels[row]}."
            )
            assert all(str(note.message).startswith(expected) for note in notes)
            found_count += len(notes)
        assert found_count >= 8
