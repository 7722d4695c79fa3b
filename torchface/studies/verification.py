"""Serrano et al.: error rates by method, test and component count, and for each wavelet alone."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
import torch

from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.config import (
    CustomFeatures,
    Degradation,
    MethodConfig,
    Preparation,
    StudyMethod,
    VerificationConfig,
    resolve_methods,
)
from torchface.config.methods import has_paper_channels, resolve_illumination
from torchface.config.schema import get_default_components, get_method_preparation
from torchface.data import FaceBatch, Faces, protocols
from torchface.data.degradations import RANDOM_NUMBERS, degrade_images
from torchface.data.external import read_embeddings, read_trial_scores
from torchface.data.loading import equalize_faces, find_column, select_view
from torchface.data.names import clean_name
from torchface.data.protocols import Fold
from torchface.errors import InputError
from torchface.files import hash_file
from torchface.image import equalize
from torchface.pipeline import (
    FacePipeline,
    FeatureExtractor,
    ProbeSet,
    ProjectionCache,
    Scores,
    SubjectLabels,
    build_pipelines,
    fit_pipelines,
    score_probes,
)
from torchface.pipeline.extractors import PrecomputedExtractor
from torchface.pipeline.factory import import_features
from torchface.pipeline.pipeline import precompute_features
from torchface.progress import track_progress
from torchface.studies import findings, fixed_thresholds, metrics
from torchface.studies.rates import ErrorRateAccumulator, compare_methods
from torchface.studies.results import StudyResult, Tables, Trials, TrialsByKey, format_test_name
from torchface.verifier import Verifier

UPPER_FACE_CATEGORIES = ("occlusion", "large-turn")  # the tests in which the mouth is unreliable


class Test(NamedTuple):
    name: str
    source: str  # the test whose probes it uses
    degradation: Degradation | None


class MethodRun(NamedTuple):
    """One pipeline of a method. `fgpca` has a second one, for the tests of the upper face."""

    method: MethodConfig
    pipeline: FacePipeline
    test_names: set[str]


class MethodGroup(NamedTuple):
    """Methods that take the same faces, and the same user's features if any."""

    key: Hashable  # equal for equal inputs, at any point of a sweep
    faces: Faces  # not yet equalised, unless loading did that
    equalizes: bool
    custom: FeatureExtractor | None
    embeddings: FaceBatch | None  # from a file, in place of the faces
    methods: list[MethodConfig]


@torch.no_grad()
def study_verification(
    faces: Faces,
    config: VerificationConfig,
    device: torch.device,
    context: DistributedContext = SINGLE_PROCESS,
    model: Verifier | None = None,
    cache: ProjectionCache | None = None,
) -> StudyResult:
    """Fit and score every method in every fold. With a `model`, only score that.

    The points of a sweep pass the same `cache`, while they have the same faces.
    """
    study = _VerificationStudy(faces, config, device, model)
    if model:
        study.score_model(model)
        return study.build_result()
    if cache:
        cache.begin_point()
    # Every file is read and every module is built first, so that an error in one wastes no fit.
    methods = [method for method in study.study_methods if not method.scores]
    groups = group_methods(faces, config, methods, study.list_used_rows(), cache is not None)
    study.add_score_files()
    while groups:  # a finished group's module and embeddings are freed
        study.run_methods(groups.pop(0), context, cache)
    return study.build_result()


def group_methods(
    faces: Faces,
    config: VerificationConfig,
    methods: Sequence[StudyMethod],
    used_rows: np.ndarray,
    hashes_files: bool = False,
) -> list[MethodGroup]:
    """Build the methods' modules, and read their embeddings, which must cover the `used_rows`.

    The groups with the user's features come first, since they are the likeliest to fail.
    """
    groups: dict[Hashable, MethodGroup] = {}
    for method in sorted(methods, key=lambda method: method.source is None):
        source, preparation = method.source, get_method_preparation(config, method)
        equalizes, resolved = resolve_illumination(method, config.equalize)
        source_key = source and (_get_source_key(source, hashes_files), resolved.light)
        if (key := (preparation.sampling, equalizes, source_key)) not in groups:
            if source and source.file:
                embeddings = read_embeddings(source.file, faces, used_rows)
                groups[key] = MethodGroup(key, faces, False, PrecomputedExtractor(), embeddings, [])
            else:
                view = select_view(faces, preparation)
                _check_faces(view.preparation, preparation, method)
                custom = import_features(source, config.seed)
                groups[key] = MethodGroup(key, view, equalizes, custom, None, [])
        groups[key].methods.append(resolved)
    return list(groups.values())


def get_component_counts(config: VerificationConfig) -> list[int | None]:
    """The requested counts, increasing. None is the gallery's rank."""
    requested = config.components or get_default_components(config)
    counts: list[int | None] = [*sorted(count for count in requested if isinstance(count, int))]
    return [*counts, None] if "all" in requested else counts


class _VerificationStudy:
    """Collects the scores of a config's methods, and builds the tables from those alone."""

    def __init__(
        self, faces: Faces, config: VerificationConfig, device: torch.device, model: Verifier | None
    ) -> None:
        self.faces, self.config, self.device, self.model = faces, config, device, model
        self.folds = _make_folds(faces, config, model)
        sources = dict.fromkeys(name for fold in self.folds for name in fold.tests)
        self.tests = [
            Test(format_test_name(source, degradation), source, degradation)
            for degradation in (None, *config.degradations)
            for source in sources
        ]
        self.categories = {
            test.name: findings.get_test_category(test.source, test.degradation, config)
            for test in self.tests
        }
        for key, names in (("threshold_from", [config.threshold_from]), ("kinds", config.kinds)):
            if unknown := set(names) - {None, *self.categories}:
                known = ", ".join(self.categories)
                raise InputError(f"{key}: there is no test {unknown.pop()!r}, only {known}")
        if config.threshold_from and len(sources) == 1:
            raise InputError("threshold_from has no effect, since all tests use the same images")
        self.group_by = config.group_by and find_column(faces.table, config.group_by, "group_by")

        self.study_methods = [] if model else resolve_methods(config)
        if config.scores_pairs:
            self.study_methods = [_adapt_to_pairs(method) for method in self.study_methods]
        self.methods: list[MethodConfig] = [model.description] if model else [*self.study_methods]
        self.subject_indices, subjects = pd.factorize(faces.table["subject"], sort=True)
        self.rates, self.wavelet_rates = (
            ErrorRateAccumulator(len(subjects), config.resamples, config.seed) for _ in range(2)
        )
        self.trials: TrialsByKey = defaultdict(list)
        self.pair_thresholds: dict[tuple[str, int], float] = {}  # for LFW, by method and fold
        self.model_thresholds: fixed_thresholds.ModelThresholds | None = None
        self.conclusions: list[str] = []

    def score_model(self, model: Verifier) -> None:
        (fold,), run = (
            self.folds,
            MethodRun(model.description, model.pipeline, set(self.categories)),
        )
        probe_sets = self._build_probe_sets(self._list_face_sets(self.faces), fold)
        (scores,) = score_probes([model.pipeline], probe_sets, [self._keeps_channels(run.method)])
        try:
            self.model_thresholds = fixed_thresholds.ModelThresholds.from_model(model)
        except InputError as error:
            self.conclusions.append(f"There are no rates at the model's thresholds: {error}.")
        else:
            for table in (scores.fused, scores.channels):
                if table is not None:
                    table += self.model_thresholds.score_shifts.to(table)
        self._record_scores(run.method, fold, scores, run.test_names)

    def add_score_files(self) -> None:
        for method in self.study_methods:
            if not method.scores:
                continue
            tables = read_trial_scores(method.scores, self.faces, self.folds)
            for fold, table in zip(self.folds, tables, strict=True):
                scores = Scores(table[None].to(self.device), None, [0])
                self._record_scores(method, fold, scores, set(self.categories))
            # LFW's rule: each fold's threshold comes from the other folds' pairs.
            for fold in self.folds if self.config.is_lfw else ():
                others = (
                    trials.split_scores()
                    for trials in self.trials[method.method, "pairs"]
                    if trials.fold is not fold
                )
                threshold = fixed_thresholds.find_best_threshold(
                    *map(torch.cat, zip(*others, strict=True))
                )
                self.pair_thresholds[method.method, fold.split] = threshold

    def run_methods(
        self, group: MethodGroup, context: DistributedContext, cache: ProjectionCache | None
    ) -> None:
        """Fit and score a group of methods in every fold."""
        faces = equalize_faces(group.faces) if group.equalizes else group.faces
        runs, face_sets = self._build_runs(group), self._list_face_sets(faces)
        unfitted = [run.pipeline.to(self.device) for run in runs]
        settings = group.key, self.config.seed, *self.config.degradations
        extractor, *other_extractors = dict.fromkeys(pipeline.extractor for pipeline in unfitted)
        tables = [] if group.embeddings is None else [group.embeddings]
        is_reusable = not (tables or other_extractors) and extractor.copy_count == 1
        if is_reusable and (group.custom or self.config.is_lfw):
            sets = list(face_sets.values())
            compute = partial(precompute_features, extractor, sets, self.device, context)
            key = (
                settings,
                unfitted[0].extractor_key,
                *(np.asarray(face_set.rows).tobytes() for face_set in sets),
            )
            tables = cache.get_or_compute(key, compute, "features") if cache else compute()
        if tables:
            extractor = PrecomputedExtractor()
            unfitted = [FacePipeline(extractor, p.matcher, p.extractor_key) for p in unfitted]
            for (degradation, face_set), table in zip(face_sets.items(), tables, strict=True):
                face_sets[degradation] = ProbeSet(table, face_set.rows)
                if group.custom:
                    _check_finite(table, self.list_used_rows(degradation), faces, group.methods[0])
        keeps_channels = [self._keeps_channels(run.method) for run in runs]
        for fold in track_progress(self.folds, "Fitting and scoring"):
            pipelines = [pipeline.clone_unfitted() for pipeline in unfitted]
            names = faces.table["subject"].iloc[fold.gallery].tolist()
            probe_sets, pairs = self._build_probe_sets(face_sets, fold), None
            if fold.reference_indices is not None:
                pair_rows = np.stack([*fold.tests.values(), fold.reference_indices])
                pairs = np.searchsorted(probe_sets[0].rows, pair_rows)
            rows = fold.gallery, *(probe_set.rows for probe_set in probe_sets)
            fit_result = fit_pipelines(
                pipelines,
                face_sets[None].faces.select(fold.gallery),
                SubjectLabels.from_names(names, fold.subjects),
                context,
                probe_sets=probe_sets,
                projects_probes=pairs is not None,
                cache=cache,
                cache_key=(settings, *(np.asarray(indices).tobytes() for indices in rows)),
            )
            all_scores = score_probes(pipelines, probe_sets, keeps_channels, fit_result, pairs)
            for run, pipeline, scores in zip(runs, pipelines, all_scores, strict=True):
                self._record_scores(run.method, fold, scores, run.test_names)
                if self.config.is_lfw:
                    threshold = fixed_thresholds.estimate_pair_threshold(pipeline, fit_result)
                    self.pair_thresholds[run.method.method, fold.split] = threshold
            del pipeline, pipelines, fit_result  # so that memory never holds two folds

    def _build_runs(self, group: MethodGroup) -> list[MethodRun]:
        pipelines = build_pipelines(group.methods, get_component_counts(self.config), group.custom)
        upper_tests = {
            n for n, category in self.categories.items() if category in UPPER_FACE_CATEGORIES
        }
        runs = []
        for method, pipeline in zip(group.methods, pipelines, strict=True):
            test_names = set(self.categories)
            if upper_tests and (extractor := pipeline.extractor.build_upper_face_variant()):
                upper = FacePipeline(extractor, pipeline.matcher, (pipeline.extractor_key, "upper"))
                runs.append(MethodRun(method, upper, upper_tests))
                test_names -= upper_tests
            runs.append(MethodRun(method, pipeline, test_names))
        return runs

    def _get_fold_tests(self, fold: Fold) -> list[Test]:
        return [test for test in self.tests if test.source in fold.tests]

    def list_used_rows(self, degradation: Degradation | None = None) -> np.ndarray:
        """The rows that any fold uses with this degradation."""
        rows = [probes for fold in self.folds for probes in fold.tests.values()]
        for fold in self.folds if degradation is None else ():
            rows.append(fold.gallery)
            if fold.reference_indices is not None:
                rows.append(fold.reference_indices)
        return np.unique(np.concatenate(rows))

    def _list_face_sets(self, faces: Faces) -> dict[Degradation | None, ProbeSet]:
        """The faces of all folds, as they are and under each degradation."""
        face_sets: dict[Degradation | None, ProbeSet] = {
            None: ProbeSet(faces.stored, self.list_used_rows())
        }
        for degradation in self.config.degradations:
            # An image is degraded in the same way in every fold and chunk.
            seed = [self.config.seed, get_args(Degradation).index(degradation)]
            uniforms = np.random.default_rng(seed).random((len(faces), RANDOM_NUMBERS))
            transform = partial(_degrade_faces, degradation, uniforms, faces.preparation.equalize)
            face_sets[degradation] = ProbeSet(
                faces.stored, self.list_used_rows(degradation), transform
            )
        return face_sets

    def _build_probe_sets(
        self, face_sets: dict[Degradation | None, ProbeSet], fold: Fold
    ) -> list[ProbeSet]:
        """The probes of all tests of a fold, in their order, with one set for each degradation."""
        rows = np.concatenate(
            [fold.tests[test.source] for test in self._get_fold_tests(fold) if not test.degradation]
        )
        if fold.reference_indices is not None:
            rows = np.union1d(rows, fold.reference_indices)
        return [face_set._replace(rows=rows) for face_set in face_sets.values()]

    def _studies_wavelets(self, method: MethodConfig) -> bool:
        return self.config.wavelets and method.method == "pgpca" and has_paper_channels(method)

    def _keeps_channels(self, method: MethodConfig) -> bool:
        return "channels" in self.config.save_scores or self._studies_wavelets(method)

    def _record_scores(
        self, method: MethodConfig, fold: Fold, all_scores: Scores, test_names: set[str]
    ) -> None:
        """Add a method's scores on the probes of all tests of a fold."""
        tests, counts = self._get_fold_tests(fold), all_scores.component_counts
        subjects = self.faces.table["subject"].to_numpy()
        for test, end in zip(
            tests, accumulate(len(fold.tests[t.source]) for t in tests), strict=True
        ):
            if test.name not in test_names:
                continue
            rows, key = fold.tests[test.source], (method.method, test.name)
            fused, channels, _ = all_scores.select_probes(slice(end - len(rows), end))
            if fold.reference_indices is None:
                labels = SubjectLabels.from_names(subjects[rows].tolist(), fold.subjects)
                mated = labels.is_member.T.contiguous()
            else:
                mated = torch.tensor(subjects[rows] == subjects[fold.reference_indices])[:, None]
            non_mated = ~mated
            if fold.non_enrolled_group is not None:  # only non-enrolled subjects count
                non_mated = ~mated.any(1, keepdim=True).expand_as(mated)
            probe_subjects = torch.tensor(self.subject_indices[rows], device=fused.device)
            trial_info = (
                mated.to(fused.device),
                non_mated.to(fused.device),
                probe_subjects,
                fold.split,
            )
            positions = [sorted(set(counts)).index(count) for count in counts]
            self.rates.add_scores(key, fused, *trial_info, positions, counts)
            if channels is not None and self._studies_wavelets(method):
                self.wavelet_rates.add_scores(
                    key, channels, *trial_info, None, counts[-1:] * len(channels)
                )
            saves_channels = channels is not None and "channels" in self.config.save_scores
            saved_channels = channels.cpu() if channels is not None and saves_channels else None
            scores = fused[-1].to("cpu", copy=True)
            self.trials[key].append(Trials(fold, rows, scores, mated, non_mated, saved_channels))

    def build_result(self) -> StudyResult:
        keys = [(method.method, test.name) for method in self.methods for test in self.tests]
        trials = {key: self.trials[key] for key in keys if key in self.trials}
        synthetic_tests = [test.name for test in self.tests if test.degradation]
        tables = self._build_tables(trials, synthetic_tests)
        if self.model_thresholds:
            fixed_thresholds.add_open_set_rates(tables, trials, self.model_thresholds)
        if self.config.is_lfw:
            fixed_thresholds.add_accuracy(tables, trials, self.pair_thresholds)
            note = fixed_thresholds.describe_protocol(
                self.config, self.methods, self.faces.preparation
            )
            self.conclusions.append(note)
        if self.wavelet_rates.keys:
            tables |= findings.build_wavelet_tables(self.wavelet_rates)
        if self.config.study == "wavelets":
            tables["fused"], tables["results"] = tables["results"], tables.pop("wavelets")
        tables = {name: table for name, table in tables.items() if len(table)}
        if self.faces.preparation.landmarks == "detect" or len(self.faces.failures):
            sources = {test.name: test.source for test in self.tests}
            metrics.add_failure_counts(tables, self.folds, sources, self.group_by)
        claims = findings.evaluate_serrano_claims(
            self.rates, self.wavelet_rates, self.categories, synthetic_tests
        )
        return StudyResult(tables, claims, self.conclusions, trials=trials, folds=self.folds)

    def _build_tables(self, trials: TrialsByKey, synthetic_tests: list[str]) -> Tables:
        rates = self.rates.build_table(list(trials)).drop_duplicates(
            ["method", "test", "components"]
        )
        if not self.model and len(undefined := rates[rates["eer"].isna()]):
            raise InputError(
                f"the test {undefined['test'].iloc[0]} needs mated and non-mated trials"
            )
        rates["synthetic"] = rates["test"].isin(synthetic_tests)
        threshold = self.model_thresholds.verify if self.model_thresholds else None
        tables = {
            "results": rates.drop(columns="position"),
            "summary": metrics.build_summary(trials, rates, self.faces, self.config, threshold),
            "operating_points": metrics.build_operating_points(trials, self.config.fmr),
            "comparisons": compare_methods(self.rates, list(trials)),
            "groups": metrics.build_group_table(trials, self.faces, self.group_by, threshold),
            "worst_errors": metrics.find_worst_errors(trials, self.faces),
        }
        if self.config.split.repeats > 1:
            tables["splits"] = self.rates.build_split_table(list(trials))
        return tables


def _get_source_key(source: CustomFeatures, hashes_files: bool) -> str:
    """Text that is equal for equal features. A file can change between the points of a sweep."""
    values = source.model_dump()
    if not isinstance(source.module, str | None):
        values["module"] = id(source.module)
    digest = hash_file(source.file or source.weights or "") if hashes_files else None
    return repr((values, digest))


def _check_faces(actual: Preparation, expected: Preparation, method: StudyMethod) -> None:
    """Refuse faces that a caller loaded, if they lack what the method requires explicitly."""
    requirements = {
        "mode": True,
        "size": method.source and method.source.size,
        "frame": method.frame or expected.frame != "tight",
        "equalize": not expected.equalize,
    }
    for key, is_required in requirements.items():
        if is_required and getattr(actual, key) != getattr(expected, key):
            raise InputError(
                f"the method {method.method} takes faces from load_faces(..., "
                f"{key}={getattr(expected, key)!r}), but these have {key}={getattr(actual, key)!r}"
            )


def _check_finite(table: FaceBatch, rows: np.ndarray, faces: Faces, method: MethodConfig) -> None:
    is_finite = table.images.flatten(1).sum(1).isfinite().cpu().numpy()[rows]
    if not is_finite.all():
        path = faces.table["path"].iat[rows[is_finite.argmin()]]
        raise InputError(f"the method {method.method} gives NaN or infinite features for {path}")


def _degrade_faces(
    degradation: Degradation,
    uniforms: np.ndarray,
    equalizes: bool,
    batch: FaceBatch,
    rows: np.ndarray,
) -> FaceBatch:
    images = degrade_images(batch.images, degradation, torch.from_numpy(uniforms[rows]))
    return batch._replace(images=equalize(images) if equalizes else images)


def _adapt_to_pairs(method: StudyMethod) -> StudyMethod:
    """No subject is enrolled, so there can be no SVM, and no scores to normalise over."""
    update = {"scorer": "cosine" if method.scorer == "svm" else method.scorer, "normalize": False}
    return method.model_copy(update={"classifier": method.classifier.model_copy(update=update)})


def _make_folds(faces: Faces, config: VerificationConfig, model: Verifier | None) -> list[Fold]:
    if config.pairs:
        return [protocols.make_pair_fold(faces, config.pairs)]
    if config.is_lfw:
        return protocols.make_lfw_folds(faces, config.data, config.protocol == "lfw-dev")
    if model is None:
        holds_out_subjects = config.protocol == "strangers"
        return protocols.make_folds(
            faces, config.split, config.seed, config.tests, holds_out_subjects
        )
    if not model.people:
        raise InputError(f"no subject is enrolled in {config.model or 'the model'} yet")
    names = [clean_name(name) for name in model.people]
    return [protocols.make_model_fold(faces, config.split, config.tests, names, model.knows(faces))]
