"""The memory plan against measured peaks."""

import pytest
import torch
from peak import PeakMemoryTracker
from support import generate_tensors

import torchface as tf
from torchface.backend.distributed import SINGLE_PROCESS, DistributedContext
from torchface.data import FaceBatch
from torchface.pipeline import SubjectLabels
from torchface.pipeline.pipeline import PipelineGroup


@pytest.fixture
def medium_matmul_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("method", "reduced_precision"),
    [("robust", False), ("pgpca", False), ("pgpca", True), ("fgpca", False)],
)
def test_the_memory_plan_bounds_the_measured_peak(method, reduced_precision, monkeypatch, request):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    if reduced_precision:
        request.getfixturevalue("medium_matmul_precision")
    images, labels = generate_tensors(subject_count=30, images_per_subject=4, side=128)
    pipeline, gallery = tf.Verifier(method, 100).pipeline, FaceBatch(images)
    estimate = PipelineGroup([pipeline], gallery).plan.estimate_fit_bytes(120, 30, [100])
    with torch.no_grad(), PeakMemoryTracker() as peak:
        pipeline.fit_gallery(gallery, SubjectLabels.from_names(labels, sorted(set(labels))))
    assert peak.bytes <= estimate <= 2 * peak.bytes


def test_a_pipeline_group_keeps_no_view_of_the_gallery():
    gallery = FaceBatch(torch.rand(4, 1, 16, 16))
    group = PipelineGroup([tf.Verifier("pca").pipeline], gallery)
    assert group.like.untyped_storage().nbytes() == 0


def plan_memory(method, components, side=128, context=SINGLE_PROCESS):
    example = FaceBatch(torch.zeros(1, 1, side, side))
    return PipelineGroup([tf.Verifier(method, components).pipeline], example, context).plan


def test_the_estimate_excludes_components_that_a_study_discards():
    estimate_bytes = plan_memory("pgpca", 200).estimate_fit_bytes
    assert estimate_bytes(436, 109, [200], 1199) < estimate_bytes(436, 109, [200]) - 2.5e8


def test_probes_are_projected_during_the_fit_only_while_that_saves_memory():
    assert plan_memory("pgpca", 200).should_project_probes(436, 1199)
    assert not plan_memory("pgpca", 200).should_project_probes(436, 11990)
    assert not plan_memory("dgpca", 200).should_project_probes(436, 1)


def test_ranks_with_different_free_memory_use_the_same_plan(monkeypatch):
    plan = plan_memory("pgpca", 20, side=32, context=DistributedContext(0, 2))
    monkeypatch.setattr(DistributedContext, "gather_objects", lambda _, value: [value, value])
    assert (plan.split_probes(30), plan.should_project_probes(40, 30)) == ([slice(0, 30)], True)
    monkeypatch.setattr(DistributedContext, "gather_objects", lambda _, value: [value, 3])
    assert plan.split_probes(30) == [slice(0, 10), slice(10, 20), slice(20, 30)]
    monkeypatch.setattr(DistributedContext, "gather_objects", lambda _, value: [value, False])
    assert not plan.should_project_probes(40, 30)
