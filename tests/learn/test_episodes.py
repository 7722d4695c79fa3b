"""Labels of `(..., N)`: all episodes in one call equal a loop over them."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.svm import SVC
from support import gradcheck

import torchface as tf
from torchface.measures import default_sigma, information


def wrap_module(build_module):
    return lambda x, labels: build_module().fit(x, labels)(x)


FUNCTIONS = {
    "LinearSVM": wrap_module(tf.LinearSVM),
    "weighted LinearSVM": wrap_module(lambda: tf.LinearSVM(0.3, "squared_hinge", "balanced")),
    "FLD": wrap_module(lambda: tf.FLD(shrinkage=0.1)),
    "NDA": wrap_module(lambda: tf.NDA(2, k=3, shrinkage=0.1)),
    "J1": tf.fisher_criterion,
    "J2": partial(tf.nda_criterion, k=2, criterion="J2"),
    "information": tf.quadratic_mutual_information,
    "default_sigma": default_sigma,
}


def draw_episodes(count, classes, features, samples=14):
    """Episodes that differ in their label values, class sizes and sample order."""
    index = torch.randint(classes, (count, samples))
    index[:, : 2 * classes] = torch.arange(classes).repeat(2)
    index = index.gather(1, torch.rand(count, samples).argsort(1))
    labels = torch.rand(count, 50).argsort(1).gather(1, index)
    x = torch.randn(50, features)[labels] + torch.randn(count, samples, features)
    return x.double(), labels


@pytest.mark.parametrize(("classes", "features"), [(2, 3), (4, 5), (3, 40)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_episodes_equal_a_loop(name, classes, features, monkeypatch, device):
    monkeypatch.setattr(information, "BLOCK_ROWS", 4)
    x, labels = draw_episodes(4, classes, features)
    x, function = x.to(device).requires_grad_(), FUNCTIONS[name]
    batched = function(x.unflatten(0, (2, 2)), labels.view(2, 2, -1)).flatten(0, 1)
    looped = torch.stack([function(*episode) for episode in zip(x, labels, strict=True)])
    torch.testing.assert_close(batched, looped, atol=1e-7, rtol=1e-7)
    weights = torch.randn_like(looped)
    gradients = [torch.autograd.grad(actual, x, weights) for actual in (batched, looped)]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(function(x.detach(), labels), looped, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("features", [4, 640])
def test_each_episode_equals_libsvm(features, monkeypatch, device):
    monkeypatch.setattr("torchface.learn.svm.module.BLOCK_BYTES", 2000)  # several blocks
    x, labels = draw_episodes(6, 5, features, 25)
    svm = tf.LinearSVM(0.1).fit(x.to(device), labels)
    for samples, episode_labels, classes, scores in zip(
        x, labels, svm.classes.cpu(), svm(x.to(device)).cpu(), strict=True
    ):
        assert classes.equal(episode_labels.unique())
        for name, actual in zip(classes, scores.T, strict=True):
            peer = SVC(kernel="linear", C=0.1, tol=1e-6).fit(samples, episode_labels == name)
            np.testing.assert_allclose(actual, peer.decision_function(samples), atol=1e-4)


@pytest.mark.parametrize("name", ["LinearSVM", "FLD", "J1", "information"])
def test_gradcheck_and_channels_that_share_an_episode(name, device):
    x, labels = draw_episodes(2, 3, 4)
    assert gradcheck(partial(FUNCTIONS[name], labels=labels), x, device, fast_mode=True)
    channels = torch.stack([x, x.square()], 1)
    actual = FUNCTIONS[name](channels, labels[:, None])
    torch.testing.assert_close(actual[:, 1], FUNCTIONS[name](x.square(), labels))
    assert FUNCTIONS[name](x[:0], labels[:0]).shape[0] == 0


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: labels.numpy().astype(np.uint8),
        lambda labels: labels.tolist(),
        lambda labels: list(labels / 2),
        lambda labels: [[f"zoë {n:02}" for n in row] for row in labels.tolist()],
        lambda labels: pd.DataFrame(labels.numpy()).map("s{:02}".format),
    ],
)
def test_labels_of_any_type(convert):
    x, labels = draw_episodes(3, 3, 6)
    for function in (FUNCTIONS["LinearSVM"], FUNCTIONS["NDA"], FUNCTIONS["information"]):
        torch.testing.assert_close(function(x, convert(labels)), function(x, labels))
    restored = tf.LinearSVM()
    restored.load_state_dict(tf.LinearSVM().fit(x, convert(labels)).state_dict())
    expected = [np.unique(row).tolist() for row in np.array(convert(labels)).tolist()]
    assert restored.classes.tolist() == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([[0, 0, 1, 1], [0, 1, 2, 2]], "same number of classes, got 2 to 3"),
        ([[0, 0, 1, 1], [0, 1]], "ragged"),
        ([[0, 0, 1, 1]] * 3, r"shape \(4,\) or \(2, 4\), got \(3, 4\)"),
        (["ann", None, "bo", "bo"], "none missing"),
        (pd.Series(["ann", None, "bo", "bo"]), "none missing"),
        ([0, 0, 1, torch.nan], "none missing"),
    ],
)
def test_bad_labels(labels, message):
    for function in (FUNCTIONS["LinearSVM"], FUNCTIONS["J1"]):
        with pytest.raises(ValueError, match=message):
            function(torch.rand(2, 4, 3), labels)
