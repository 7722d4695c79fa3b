"""The held-out EER that fine-tuning logs."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve
from support import generate_tensors

from torchface import Verifier
from torchface.config import Finetune
from torchface.data import FaceBatch
from torchface.pipeline import SubjectLabels
from torchface.verifier.finetuning import finetune_verifier


def test_the_held_out_eer_is_logged_without_changing_the_training(tmp_path):
    images, labels = generate_tensors(subject_count=14, images_per_subject=2, side=16, noise=1.5)
    is_member = SubjectLabels.from_names(labels, list(dict.fromkeys(labels))).is_member

    def finetune(name, is_held_out=is_member[4:], **settings):
        verifier, eers = Verifier("pgpca"), {}

        def log_scalar(tag, value, step):
            if tag == "held_out_eer":
                eers[step] = value

        losses = finetune_verifier(
            verifier, FaceBatch(images), is_member[:4], Finetune(checkpoint_every=2, **settings),
            0, tmp_path / name, "", log_scalar, is_held_out,
        )  # fmt: skip
        return verifier, losses, eers

    verifier, losses, eers = finetune("whole", steps=3)
    assert list(eers) == [0, 2, 3]
    unlogged, unlogged_losses, no_eers = finetune("unlogged", (), steps=3)
    assert (unlogged_losses, no_eers) == (losses, {})
    torch.testing.assert_close(unlogged.state_dict(), verifier.state_dict(), atol=0, rtol=0)
    assert finetune("resumed", steps=2)[2] | finetune("resumed", steps=3, resume=True)[2] == eers

    rng = np.random.default_rng([0])
    queries, support = np.array([8 + 2 * i + rng.permutation(2) for i in rng.permutation(10)]).T
    scores = verifier.fit(images[support], list(range(10))).score(images[queries])
    fmr, true_match_rate, _ = roc_curve(np.eye(10).flatten(), scores.flatten())
    assert eers[3] == pytest.approx(np.interp(0, fmr - (1 - true_match_rate), fmr))
    assert eers[3] > 0
