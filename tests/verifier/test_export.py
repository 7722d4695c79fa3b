"""Export of a fitted Verifier through `torch.export` and ONNX, and its use as a loss."""

import pytest
import torch
from support import generate_tensors
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

from torchface import Verifier

SMALL_BANK = {"scales": 2, "orientations": 2}
MODELS = {
    "robust": lambda: Verifier("robust", bank=SMALL_BANK),
    "pgpca": lambda: Verifier("pgpca", 4, bank=SMALL_BANK, fusion="median"),
    "dgpca": lambda: Verifier(
        "dgpca", bank=SMALL_BANK, light="tan-triggs", subspace="kfa", scorer="plda"
    ),
    "fgpca": lambda: Verifier("fgpca", bank=SMALL_BANK, scorer="cosine", normalize=True),
    "complex": lambda: Verifier("dgpca", bank=SMALL_BANK | {"output": "complex"}),
    "pca": lambda: Verifier("pca", scorer="euclidean"),
}


@pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)
@pytest.mark.parametrize("name", MODELS)
def test_onnxruntime_gives_a_verifiers_scores_for_any_batch(name, tmp_path):
    import onnxruntime

    images, labels = generate_tensors(images_per_subject=4)
    model = MODELS[name]().fit(images[::2], labels[::2]).eval()
    batch = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (images[:3],), dynamic_shapes=batch)
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images[-1] = 0.5  # a constant image, whose features have no variance
    for probes in (images[1:2], images[1::2].contiguous()):
        (actual,) = session.run(None, {"images": probes.numpy()})
        for scores in (torch.tensor(actual), program.module()(probes)):
            torch.testing.assert_close(scores, model(probes), atol=1e-3, rtol=0)


def test_a_verifier_as_a_loss(device):
    images, labels = generate_tensors(images_per_subject=2)
    model, images = (
        Verifier("dgpca", bank=SMALL_BANK).to(device).fit(images, labels),
        images.to(device),
    )

    def compute_gradient(function):
        return torch.autograd.grad(function(x := images.clone().requires_grad_())[:, 0].sum(), x)[0]

    average = AveragedModel(model)
    average.update_parameters(model)
    with torch.autocast(device):
        autocast_gradient = compute_gradient(model)
    for actual in (
        autocast_gradient,
        compute_gradient(average),
        compute_gradient(lambda x: checkpoint(model, x, use_reentrant=False)),
        torch.func.grad(lambda x: model(x)[:, 0].sum())(images),
    ):
        torch.testing.assert_close(actual, compute_gradient(model), atol=1e-4, rtol=1e-3)
