"""The modules work with the standard tools of torch training code."""

import copy
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import torchface as tf
from torchface.backend.linalg import matmul
from torchface.measures import information

LABELS = torch.arange(12) % 3


class FewShot(nn.Module):
    """A learnable bank, and classifiers that are fitted in every call."""

    def __init__(self):
        super().__init__()
        self.bank, self.norm = tf.GaborBank(2, 2, stride=4, learnable=True), nn.BatchNorm2d(4)
        self.pca, self.svm = tf.PCA(4), tf.LinearSVM(nn.Parameter(torch.tensor(0.1)))

    def forward(self, images):
        class_count = len(images) // 4
        labels, features = (
            torch.arange(4 * class_count) % class_count,
            self.norm(self.bank(images)).flatten(1),
        )
        embeddings = self.pca.fit(features[:-class_count])(features)
        scores = self.svm.fit(embeddings[:-class_count], labels[:-class_count])(
            embeddings[-class_count:]
        )
        loss = nn.functional.cross_entropy(scores, labels[-class_count:].to(scores.device))
        return loss - tf.quadratic_mutual_information(embeddings, labels)


def create_episode(seed, class_count=3):
    return torch.rand(4 * class_count, 1, 12, 12, generator=torch.Generator().manual_seed(seed))


def compute_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*autograd.function.Function:DeprecationWarning")
def test_autocast_checkpointing_and_func_grad_give_the_plain_gradients(monkeypatch, device):
    monkeypatch.setattr(information, "BLOCK_ROWS", 4)
    model, images = FewShot().to(device).eval(), create_episode(0).to(device).requires_grad_()
    expected = compute_gradients(model, model(images))
    assert all(gradient.any() for gradient in expected)
    with torch.autocast(device):
        assert_close(compute_gradients(model, model(images)), expected)
    for reentrant in (False, True):
        assert_close(
            compute_gradients(model, checkpoint(model, images, use_reentrant=reentrant)), expected
        )
    if torch.__version__ >= "2.14":  # before, torch.func cannot read out values
        actual = torch.func.grad(lambda values: torch.func.functional_call(model, values, images))
        assert_close(list(actual(dict(model.named_parameters())).values()), expected)
        assert_close(compute_gradients(model, model(images)), expected)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaged_model_while_episodes_change_their_shape(use_buffers, device):
    model = FewShot().to(device)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=use_buffers)
    optimizer, angles = torch.optim.Adam(model.parameters(), 0.01), []
    for step in range(3):
        compute_gradients(model, model(create_episode(step, 2 + step).to(device)))
        optimizer.step()
        with torch.no_grad():  # validation
            for module in (model, average):
                assert module(create_episode(9, 5).to(device)).isfinite()
        average.update_parameters(model)
        angles.append(model.bank.angle.detach().clone())
    assert_close(average.module.bank.angle, (angles[0] + angles[1]) / 4 + angles[2] / 2)
    model.load_state_dict(dict(average.module.named_parameters()), strict=False)
    assert_close(average(create_episode(5).to(device)), model(create_episode(5).to(device)))


def train_as_rank(rank, directory):
    distributed.init_process_group("gloo", f"file://{directory}/group", world_size=2, rank=rank)
    local_model, ddp_model = FewShot(), nn.parallel.DistributedDataParallel(FewShot())
    for step in range(3):
        episodes = [
            create_episode(step, 2 + step),
            create_episode(10 + step, 3),
        ]  # different shapes on the ranks
        expected = compute_gradients(local_model, sum(map(local_model, episodes)) / 2)
        assert_close(compute_gradients(ddp_model, ddp_model(episodes[rank])), expected)
    distributed.barrier()


def test_ddp_gives_the_mean_gradient(tmp_path):
    settings = {**os.environ, "OMP_NUM_THREADS": "1"}
    ranks = [
        subprocess.Popen([sys.executable, __file__, rank, tmp_path], env=settings) for rank in "01"
    ]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def fit_module(module):
    x = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)).double()
    return module.fit(x) if isinstance(module, tf.PCA) else module.fit(x, LABELS)


IMAGES, FEATURES = (1, 1, 7, 6), (12, 5)
ALIGN_EYES = "vmap jvp" if torch.__version__ >= "2.16" else "vmap"  # as `grid_sample`
# Each function, its input's shape, and the transforms that docs/api.md lists for it.
TRANSFORMED = {
    "GaborBank": (tf.GaborBank(1, 2, learnable=True), IMAGES, "vmap jvp"),
    "Resize": (tf.Resize(4), IMAGES, "vmap jvp"),
    "window": (tf.BlackmanHarrisWindow(), IMAGES, "vmap jvp"),
    "BandPass": (tf.BandPass(2), IMAGES, "vmap jvp"),
    "AlignEyes": (lambda x: tf.AlignEyes(4)(x, [[[1.2, 2.1], [4.3, 2.6]]]), IMAGES, ALIGN_EYES),
    "Equalize": (tf.Equalize(straight_through=True), IMAGES, "jvp"),
    "WeberFilter": (tf.WeberFilter(), IMAGES, ""),
    "fitted PCA": (fit_module(tf.PCA(2, whiten=True)), FEATURES, "vmap jvp"),
    "fitted LinearSVM": (fit_module(tf.LinearSVM()), FEATURES, "vmap jvp"),
    "fitted FLD": (fit_module(tf.FLD()), FEATURES, "vmap jvp"),
    "LinearSVM.fit": (lambda x: tf.LinearSVM().fit(x, LABELS)(x), FEATURES, "jvp"),
    "PCA.fit": (lambda x: tf.PCA(2).fit(x)(x), FEATURES, ""),
    "NDA.fit": (lambda x: tf.NDA(2).fit(x, LABELS)(x), FEATURES, ""),
    "J1": (lambda x: tf.fisher_criterion(x, LABELS), FEATURES, ""),
    "J3": (lambda x: tf.nda_criterion(x, LABELS, criterion="J3"), FEATURES, "jvp"),
    "information": (lambda x: tf.quadratic_mutual_information(x, LABELS), FEATURES, ""),
}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch.func cannot read out values")
@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@pytest.mark.parametrize("name", TRANSFORMED)
def test_vmap_and_jvp_are_right_or_raise(name):
    function, shape, supported = TRANSFORMED[name]
    x, tangent = both = torch.rand(2, *shape, dtype=torch.float64)
    jacobian = torch.autograd.functional.jacobian(function, x)
    assert_close(torch.func.grad(lambda x: function(x).sum())(x), jacobian.view(-1, *shape).sum(0))
    with nullcontext() if "vmap" in supported else pytest.raises(RuntimeError):
        assert_close(torch.func.vmap(function)(both), torch.stack([function(x), function(tangent)]))
    with nullcontext() if "jvp" in supported else pytest.raises(RuntimeError):
        expected = torch.tensordot(jacobian, tangent, len(shape))
        assert_close(torch.func.jvp(function, (x,), (tangent,))[1], expected)


@pytest.mark.parametrize(
    ("saved", "other", "setting"),
    [
        (fit_module(tf.PCA(2, whiten=True)), tf.PCA(2), "whiten"),
        (tf.GaborBank(sigma=3.0), tf.GaborBank(), "sigma"),
        (tf.GaborBank(stride=2, learnable=True), tf.GaborBank(), "stride"),
        (tf.GaborBank(border="wrap", learnable=True), tf.GaborBank(learnable=True), "border"),
        (tf.Resize((8, 9)), tf.Resize(8), "size"),
        (tf.AlignEyes(160), tf.AlignEyes.keil(), "target"),
        (tf.BandPass(4), tf.BandPass(5), "cycles"),
        (tf.WeberFilter(1), tf.WeberFilter(), "smoothness"),
        (tf.BlackmanHarrisWindow(True), tf.BlackmanHarrisWindow(), "radial"),
    ],
)
def test_a_state_dict_with_other_settings_raises(saved, other, setting):
    state = nn.Sequential(saved).state_dict()
    with pytest.raises(RuntimeError, match=f"0.{setting} was saved as"):
        nn.Sequential(other).load_state_dict(state)
    averaged = {key: (value + value + value) / 3 for key, value in state.items()}
    nn.Sequential(copy.deepcopy(saved)).load_state_dict(averaged)


def test_the_state_dicts_of_the_first_release_load():
    x = torch.tensor([[3.0, 1.0]])
    state = {
        "1.components": torch.tensor([[1.0, 0]]), "1.mean": torch.tensor([1.0, 0]),
        "1.explained_variance": torch.tensor([4.0]), "2.weight": torch.tensor([[-2.0], [2]]),
        "2.mean": torch.zeros(1), "2.offset": torch.ones(2),
        "2.classes": torch.tensor([7, 9], dtype=torch.uint8),
    }  # fmt: skip
    model = nn.Sequential(tf.GaborBank(), tf.PCA(whiten=True), tf.LinearSVM())
    model.load_state_dict(state)
    assert model[1:](x).tolist() == [[-1, 3]]
    assert model[2].classes.tolist() == [7, 9]


def test_a_learned_bank_loads_into_a_fixed_one(device):
    learned, fixed = tf.GaborBank(2, 3, sigma=5.5, learnable=True), tf.GaborBank(2, 3)
    images, plain = torch.rand(2, 1, 40, 36, device=device), fixed.state_dict()
    before = fixed(images)
    with torch.no_grad():
        for parameter in learned.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    fixed.load_state_dict(learned.state_dict())
    (again := tf.GaborBank(2, 3)).load_state_dict(fixed.state_dict())
    for bank in (fixed, again):
        assert bank(images).equal(learned.to(device)(images))
        assert not list(bank.parameters())
    fixed.load_state_dict(plain)
    assert fixed(images).equal(before)
    with pytest.raises(RuntimeError, match="size mismatch"):
        tf.GaborBank().load_state_dict(dict(learned.named_parameters()))


def test_a_fitted_svm_loads_and_converts_like_any_module():
    x = torch.randn(2, 12, 5, requires_grad=True)
    svm, other = tf.LinearSVM().fit(x, LABELS), tf.LinearSVM().fit(x[0, :8], LABELS[:8] % 2)
    other.load_state_dict(svm.state_dict())
    assert other.double().weight.dtype == torch.float64
    assert_close(other(x), svm(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        svm.load_state_dict({})


class DeployedModel(nn.Module):
    def __init__(self, images):
        super().__init__()
        self.bank, self.learned = tf.GaborBank(2, 2, stride=4), tf.GaborBank(2, 2, learnable=True)
        self.mixing = nn.Buffer(torch.randn(2, 2, 2))
        embeddings = (pca := tf.PCA(5, whiten=True).fit(self.extract_features(images)))(
            self.extract_features(images)
        )
        self.pca, self.fld = pca, tf.FLD(shrinkage=0.1).fit(embeddings, LABELS)
        self.svm = tf.LinearSVM(0.1).fit(self.fld(embeddings), LABELS)

    def extract_features(self, images):
        """Two channels."""
        scale_magnitudes = self.learned.compute_magnitudes(images[:, 0], range(1, 2), 4).flatten(2)
        return torch.cat([scale_magnitudes, self.bank(images).flatten(1).expand(2, -1, -1)], 2)

    def forward(self, images):
        return self.svm(
            matmul(self.fld(self.pca(self.extract_features(images))), self.mixing)
        ).mean(0)


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
def test_onnxruntime_gives_the_same_output_for_any_batch_size(tmp_path):
    import onnxruntime

    model = DeployedModel(images := torch.rand(12, 1, 16, 20)).eval()
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (images,), dynamic_shapes=batch)
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for count in (1, 7):
        probes = torch.rand(count, 1, 16, 20)
        assert_close(program.module()(probes), model(probes))
        (actual,) = session.run(None, {"images": probes.numpy()})
        torch.testing.assert_close(torch.tensor(actual), model(probes), atol=1e-4, rtol=0)


if __name__ == "__main__":
    train_as_rank(int(sys.argv[1]), sys.argv[2])
    os._exit(0)  # gloo's threads can abort the interpreter's orderly exit
