import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.optimize
import torch
from sklearn.svm import SVC
from support import gradcheck
from torch.overrides import TorchFunctionMode

from torchface import ConvergenceWarning, LinearSVM
from torchface.backend.linalg import RepeatedProduct
from torchface.learn.pca import fit_pca
from torchface.learn.svm import active_set, fit_nested_svms, interior, kkt, module, solver
from torchface.learn.svm.problem import Problems

CASES = [
    "separable", "inseparable", "duplicated", "contradictory", "rank_deficient", "far", "wide",
    "few_features", "lattice", "tiny", "large", "stretched", "constant", "singletons",
]  # fmt: skip


def generate_problem(case, seed):
    rng = np.random.default_rng(seed)
    classes, features = rng.integers(2, 7), rng.integers(3, 25)
    features = {"wide": 150, "few_features": rng.integers(1, 3)}.get(case, features)
    labels = np.arange(classes if case == "singletons" else rng.integers(20, 90)) % classes
    spread = 4 if case == "separable" else 0 if case == "inseparable" else rng.uniform(0, 1.5)
    x = spread * rng.normal(size=(classes, features))[labels]
    x = x + rng.normal(size=x.shape)
    if case in ("duplicated", "contradictory"):
        repeated_labels = labels if case == "duplicated" else rng.permutation(labels)
        x, labels = np.r_[x, x], np.r_[labels, repeated_labels]
    x = {
        "rank_deficient": x[:, :2] @ rng.normal(size=(min(2, features), features)),
        "far": x + 1e4,
        "lattice": x.round(),
        "tiny": x * 1e-3,
        "large": x * 100,
        "stretched": x * np.logspace(-3, 2, features),
        "constant": np.ones_like(x),
    }.get(case, x)
    return x, labels, 10 ** rng.uniform(-2, 2)


def compute_objective(x, sign, weight, bias, cost, power=1):
    return weight @ weight / 2 + np.sum(
        cost * np.maximum(0, 1 - sign * (x @ weight + bias)) ** power
    )


def fit_hyperplanes(x, labels, device="cpu", **settings):
    svm = LinearSVM(**settings).fit(torch.tensor(x, device=device), torch.tensor(labels))
    return zip(svm.classes.tolist(), svm.weight.cpu().numpy(), svm.bias.cpu().numpy(), strict=True)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("case", CASES)
def test_objective_is_no_worse_than_libsvm(case, seed, device):
    x, labels, C = generate_problem(case, seed)
    centred = x - x.mean(0)  # libsvm is inaccurate far from the origin
    for label, weight, bias in fit_hyperplanes(x, labels, device, C=C):
        sign = np.where(labels == label, 1, -1)
        peer = SVC(kernel="linear", C=C, tol=1e-9, max_iter=300_000).fit(centred, sign)
        expected = compute_objective(centred, sign, peer.coef_[0], peer.intercept_[0], C)
        assert compute_objective(x, sign, weight, bias, C) <= expected * (1 + 1e-6)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("case", CASES)
def test_every_code_path_gives_the_same_objective(case, loss, monkeypatch, device):
    x, labels, C = generate_problem(case, 8)
    x, power = x - x.mean(0), 1 if loss == "hinge" else 2

    def compute_objectives():
        return [
            compute_objective(x, np.where(labels == label, 1, -1), weight, bias, C, power)
            for label, weight, bias in fit_hyperplanes(x, labels, device, C=C, loss=loss)
        ]

    expected = compute_objectives()
    with monkeypatch.context() as patch:
        patch.setattr(interior, "prefers_few_launches", lambda device: True)
        assert compute_objectives() == pytest.approx(expected, rel=1e-7)
    for setting, value in (
        ("solver.MAX_BATCHED_LU_SIZE", 0),  # disables `solve_dense`
        ("kkt.CHUNK_BYTES", 2000),
        ("active_set.MAX_PENALISED_DUALS", -1),
        ("kkt.MIN_STORED_FEATURES", 1),
        ("active_set.MAX_PENALISED_DUALS", 1000),
        ("solver.MANY_SAMPLES", 1),
        ("active_set.MANY_SAMPLES", 1),
    ):
        monkeypatch.setattr(f"torchface.learn.svm.{setting}", value)
        assert compute_objectives() == pytest.approx(expected, rel=1e-7)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("features", [6, 40])
def test_small_classes_among_many_samples(features, device):
    labels = torch.arange(1200) // 3
    x = torch.randn(400, 60)[labels] + 0.6 * torch.randn(1200, 60)
    coefficients = fit_pca(x.double()[None].to(device), 50).coefficients
    member = (labels == torch.arange(12)[:, None]).to(device)
    counts = [features, 50]
    hyperplanes = fit_nested_svms(coefficients, member, counts, 10.0, "hinge", None, torch.float64)
    for count, (weights, biases) in zip(counts, hyperplanes, strict=True):
        leading = coefficients[0, :, :count].cpu().numpy()
        norm = np.sqrt(np.square(leading).sum(1).mean())
        for is_positive, weight, bias in zip(
            member.cpu(), weights[0].cpu(), biases[0].cpu(), strict=True
        ):
            sign = np.where(is_positive, 1, -1)
            peer = SVC(kernel="linear", C=10, tol=1e-6, max_iter=100_000).fit(leading / norm, sign)
            expected = compute_objective(
                leading / norm, sign, peer.coef_[0], peer.intercept_[0], 10
            )
            actual = compute_objective(leading / norm, sign, weight.numpy() * norm, float(bias), 10)
            assert actual <= expected * (1 + 1e-8)


@pytest.mark.parametrize("class_weight", ["balanced", 3.0])
def test_class_weights_follow_scikit_learn(class_weight):
    x, labels, _ = generate_problem("inseparable", 1)
    peer_weight = class_weight if class_weight == "balanced" else {True: class_weight}
    for label, weight, bias in fit_hyperplanes(x, labels, C=1.0, class_weight=class_weight):
        peer = SVC(kernel="linear", C=1, tol=1e-9, class_weight=peer_weight).fit(x, labels == label)
        np.testing.assert_allclose(x @ weight + bias, peer.decision_function(x), atol=1e-4)


@pytest.mark.parametrize("case", CASES)
def test_squared_hinge_is_no_worse_than_a_general_optimiser(case):
    x, labels, C = generate_problem(case, 7)
    x = x - x.mean(0)
    for label, weight, bias in fit_hyperplanes(x, labels, C=C, loss="squared_hinge"):
        sign = np.where(labels == label, 1, -1)
        peer = scipy.optimize.minimize(
            lambda plane, sign=sign: compute_objective(x, sign, plane[1:], plane[0], C, 2),
            np.r_[bias, weight] * 0.9,
            method="L-BFGS-B",
        )
        assert compute_objective(x, sign, weight, bias, C, 2) <= peer.fun * (1 + 1e-6)


def test_an_undetermined_bias_is_the_midpoint_of_its_interval():
    # Every dual is at C, so w = 0.01·(5 + 7 − 0 − 1); any b in [−1, 1 − 7w] is optimal.
    x, labels = np.array([[0.0], [1], [5], [7]]), np.array([0, 0, 1, 1])
    _, (_, weight, bias) = fit_hyperplanes(x, labels, C=0.01)
    assert weight == pytest.approx([0.11])
    assert bias == pytest.approx((-1 + 0.23) / 2)


def test_a_class_surrounded_by_the_rest_has_zero_weights():
    x = np.r_[np.random.default_rng(0).normal(size=(200, 3)), np.zeros((2, 3))]
    _, (_, weight, bias) = fit_hyperplanes(x, np.arange(202) // 200)
    assert abs(weight).max() < 1e-8
    assert bias == pytest.approx(-1)


def test_leading_dimensions_are_independent():
    x, labels = torch.randn(2, 3, 30, 5), torch.arange(30) % 4
    x[1] *= 30
    batched = LinearSVM().fit(x, labels)(x)
    torch.testing.assert_close(batched[1, 2], LinearSVM().fit(x[1, 2], labels)(x[1, 2]))


@pytest.mark.parametrize("stacked", [False, True])
def test_a_warm_started_or_stacked_sweep_equals_separate_fits(stacked, monkeypatch):
    monkeypatch.setattr(module, "prefers_few_launches", lambda device: stacked)
    monkeypatch.setattr("torchface.learn.svm.module.BLOCK_BYTES", 4000)
    labels, counts = torch.arange(80) // 4, [1, 3, 10, 26, 28, 30]
    x = torch.randn(3, 20, 50)[:, labels] + torch.randn(3, 80, 50)
    coefficients = fit_pca(x, 30).coefficients
    member = labels == torch.arange(20)[:, None]
    hyperplanes = fit_nested_svms(coefficients, member, counts, 10.0, "hinge", None, torch.float64)
    for count, (weight, bias) in zip(counts, hyperplanes, strict=True):
        leading = coefficients[..., :count]
        scaled = leading / leading.square().sum(-1).mean(-1).sqrt()[:, None, None]
        expected = LinearSVM().fit(scaled, labels)(scaled)
        torch.testing.assert_close(leading @ weight.mT + bias[:, None], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize(
    ("features", "C"), [(3, 0.7), (20, 5.0), (2, 0.002), (30, 0.03), (30, 0.001)]
)
def test_gradcheck_in_features_and_cost(loss, features, C, device):
    labels = torch.arange(12) % (2 if C < 0.01 else 3)  # then no dual is free
    x = torch.randn(2, 12, features, dtype=torch.float64) + 2 * torch.eye(3, features)[labels]
    probes, cost = torch.randn(4, features, dtype=torch.float64), torch.tensor(C).double()

    def compute_scores(x, cost):
        return LinearSVM(cost, loss).fit(x, labels)(probes.to(device))

    inputs = x.requires_grad_(), cost.requires_grad_()
    assert gradcheck(compute_scores, inputs, fast_mode=True, device=device)
    assert gradcheck(compute_scores, inputs, fast_mode=True, device=device, second_order=True)


@pytest.mark.parametrize("case", CASES)
def test_gradients_are_finite_on_degenerate_problems(case):
    x, labels, C = generate_problem(case, 0)
    x, cost = torch.tensor(x, requires_grad=True), torch.tensor(C, requires_grad=True)
    LinearSVM(cost).fit(x, torch.tensor(labels))(x).square().sum().backward()
    assert x.grad.isfinite().all()
    assert cost.grad.isfinite()


def test_it_warns_if_it_does_not_converge(monkeypatch):
    monkeypatch.setattr(interior, "MAX_ITERATIONS", 2)
    monkeypatch.setattr(solver, "MAX_SEARCH_ITERATIONS", 1)
    x, labels, _ = generate_problem("inseparable", 0)
    with pytest.warns(ConvergenceWarning, match="from their optimum"):
        fit_hyperplanes(100 * x, labels)


def test_many_support_vectors_after_set_num_threads():
    code = """if True:
        import torch, torchface
        torch.set_num_threads(2)
        x, labels = torch.randn(240, 400), torch.arange(240) % 4
        assert torchface.LinearSVM().fit(x, labels)(x).argmax(1).equal(labels)
        # The interior-point method's factorisation, which this fit does not reach.
        from torchface.backend.linalg import factorise_lu
        a, b = torch.randn(4, 200, 200).double(), torch.randn(4, 200, 1).double()
        assert torch.allclose(a @ torch.linalg.lu_solve(*factorise_lu(a), b), b, atol=1e-6)"""
    assert subprocess.run([sys.executable, "-c", code], check=False, timeout=120).returncode == 0


@pytest.mark.parametrize(("stretch", "C"), [(1e4, 10), (1e5, 1e3)])
def test_one_large_feature_leaves_no_sample_inside_the_margin(stretch, C):
    x, labels = np.random.default_rng(0).normal(size=(12, 40)), np.arange(12) % 3
    x[:, 0] *= stretch
    for label, weight, bias in fit_hyperplanes(x, labels, C=C):
        energy = weight @ weight / 2  # the classes are separable, so this is the optimal objective
        assert compute_objective(x, np.where(labels == label, 1, -1), weight, bias, C) < energy * (
            1 + 1e-6
        )


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_gradients_in_deterministic_mode(loss):
    x, labels = torch.randn(30, 5, requires_grad=True), torch.arange(30) % 3
    expected = torch.autograd.grad(LinearSVM(loss=loss).fit(x, labels)(x).square().sum(), x)
    torch.use_deterministic_algorithms(True)
    try:
        actual = torch.autograd.grad(LinearSVM(loss=loss).fit(x, labels)(x).square().sum(), x)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(actual, expected)


def test_hard_margin_limit():
    x, labels, _ = generate_problem("separable", 0)
    with warnings.catch_warnings(action="error"):
        for label, weight, bias in fit_hyperplanes(x, labels, C=1e10):
            margins = np.where(labels == label, 1, -1) * (x @ weight + bias)
            assert margins.min() == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize(
    ("x", "labels", "message"),
    [
        (torch.rand(4, 2), [0, 0, 0, 0], "2 classes"),
        (torch.rand(4, 2), [0, 1], r"labels of shape \(4,\)"),
        (torch.full((4, 2), torch.nan), [0, 0, 1, 1], "NaN"),
    ],
)
def test_bad_input(x, labels, message):
    with pytest.raises(ValueError, match=message):
        LinearSVM().fit(x, labels)


def test_a_network_trains_through_the_svm(device):
    """Two of 20 inputs determine the class, the rest are noise. Each episode has new classes."""
    network = torch.nn.Linear(20, 8).to(device)
    labels = torch.arange(5, device=device).repeat(8)

    def draw_episodes(count):
        x = 2 * torch.randn(count, 40, 20)
        x[..., :2] = 2 * torch.randn(count, 5, 2).repeat(1, 8, 1) + 0.1 * torch.randn(count, 40, 2)
        return x.to(device)

    def score_queries(x):
        features = network(x)
        return LinearSVM(1.0).fit(features[:, :20], labels[:20])(features[:, 20:])

    def compute_accuracy():
        return (score_queries(held_out).argmax(-1) == labels[20:]).float().mean()

    held_out = draw_episodes(30)
    before, optimizer = compute_accuracy(), torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(60):
        scores = score_queries(draw_episodes(4)).flatten(0, 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(scores, labels[20:].repeat(4)).backward()
        optimizer.step()
    assert compute_accuracy() > before + 0.25


class SyncCounter(TorchFunctionMode):
    """Counts the calls after which a GPU's host would need a result."""

    NAMES = "nonzero numpy tolist item cpu unique __bool__ __int__ __float__ __index__"
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES.split()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("features", [4, 40])
def test_the_search_synchronises_once_in_each_iteration(features, squared, device):
    x = torch.randn(3, 90, features, dtype=torch.float64, device=device) / features**0.5
    y = (torch.arange(90) % 9 == torch.arange(9)[:, None]).to(x)[None] * 2 - 1
    problems, kernel = Problems.from_costs(x, y, 10 * y.abs(), squared), kkt.choose_kernel(x, 9)
    start, mask = y.expand(3, -1, -1).float(), x.new_ones(3, 9, dtype=torch.bool)
    counts = []
    for max_iterations in (1, 2, 3):
        with SyncCounter() as counter:
            active_set.search_active_sets(
                problems, kernel, torch.arange(3).to(device), start, mask, max_iterations
            )
        counts.append(counter.count)
    assert np.diff(counts).tolist() == [1, 1]


@pytest.mark.parametrize("shape", [(2, 3, 5, 7), (109, 4, 436, 11), (300, 3, 11, 436)])
def test_repeated_products_equal_einsum(shape, device):
    rows, groups, inputs, outputs = shape
    matrices = torch.randn(groups, outputs, inputs, device=device)
    x, total = (torch.randn(rows, groups, size, device=device) for size in (inputs, outputs))
    product = torch.einsum("pgn,gkn->pgk", x.double(), matrices.double()).float()
    multiply, expected = RepeatedProduct(matrices, rows), total + product
    torch.testing.assert_close(multiply(x), product, atol=2e-4, rtol=0)
    multiply.add_product(total, x)
    torch.testing.assert_close(total, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("free", "stored"), [(2**30, False), (2**33, True)])
def test_a_large_kernel_table_needs_free_memory(free, stored, monkeypatch):
    monkeypatch.setattr(kkt, "get_free_bytes", lambda device: free)
    x = torch.empty(1, 4000, 30, dtype=torch.float64, device="meta")
    assert isinstance(kkt.choose_kernel(x, 10_000), kkt.StoredKernel) == stored


def test_a_huge_cost_gives_the_hard_margin_solution():
    x, labels, _ = generate_problem("wide", 0)
    for label, weight, bias in fit_hyperplanes(x, labels, C=1e9):
        peer = SVC(kernel="linear", C=1e3, tol=1e-9).fit(x, labels == label)
        np.testing.assert_allclose(x @ weight + bias, peer.decision_function(x), atol=1e-6)


def test_duals_exactly_at_their_cost_stay_bounded(device):
    # The float32 nearest to this cost lies above it.
    x = torch.tensor([[[-1.0], [-0.5], [0.5], [1]]], dtype=torch.float64, device=device)
    y, cost = x.mT.sign(), torch.full_like(x.mT, 0.1)
    mask, groups = x.new_ones(1, 1, dtype=torch.bool), x.new_zeros(1, dtype=torch.long)
    problems = Problems.from_costs(x, y, cost, False)
    actual = active_set.search_active_sets(problems, kkt.Kernel(x), groups, y * cost, mask, 1)
    assert torch.equal(actual.solution.dual, y * cost)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch.func cannot copy values to the host")
def test_functional_gradients_equal_autograd():
    labels = torch.arange(60) % 4
    x = (torch.randn(60, 6) + 2 * torch.randn(4, 6)[labels]).double()

    def compute_loss(x):
        return LinearSVM().fit(x, labels).weight.square().sum()

    expected = torch.autograd.functional.vjp(compute_loss, x)[1]
    assert expected.abs().max() > 0.01
    torch.testing.assert_close(torch.func.grad(compute_loss)(x), expected)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("C", [0.005, 0.05, 10])
def test_the_dense_method_equals_the_general_one(C, loss, monkeypatch, device):
    labels = torch.arange(15) % 5
    x = torch.randn(3, 5, 40)[:, labels] + torch.randn(3, 15, 40)
    x = x.double().to(device)
    with monkeypatch.context() as patch:
        patch.delattr(module, "solve_problems")  # no fallback
        actual = LinearSVM(C, loss).fit(x, labels)(x)
    monkeypatch.setattr(module, "solve_dense", lambda problems: None)
    torch.testing.assert_close(actual, LinearSVM(C, loss).fit(x, labels)(x), atol=1e-8, rtol=0)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
@pytest.mark.parametrize("C", [1e-6, 1e6])
def test_a_cost_outside_the_range_of_float16_gives_the_same_sweep(C, loss, monkeypatch, device):
    labels = torch.arange(48) // 4
    x = 2 * torch.randn(2, 12, 40)[:, labels] + torch.randn(2, 48, 40)
    coefficients = fit_pca(x.to(device), 30).coefficients
    member, results = (labels == torch.arange(12)[:, None]).to(device), []
    for stacked in (False, True):
        monkeypatch.setattr(module, "prefers_few_launches", lambda device, s=stacked: s)
        results.append(
            fit_nested_svms(coefficients, member, [20, 30], C, loss, None, torch.float64)
        )
    torch.testing.assert_close(*results, atol=1e-7, rtol=1e-5)
