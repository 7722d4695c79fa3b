"""Rounding errors must not become signal in `TanTriggs` or in local binary patterns."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from torchface import AlignEyes, LBPHistograms, Resize, TanTriggs, load_faces
from torchface.image.lbp import UNIFORM

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def create_noisy_constants(level, device):
    """Constant images with the rounding errors of resizing and of a warp, in float32."""
    image = torch.full((1, 1, 112, 92), level, device=device)
    warped = AlignEyes(32)(image, torch.tensor([[[30.3, 50.1], [61.7, 48.2]]]))
    return torch.cat([Resize(32)(image), Resize(32)(Resize(201)(image)), warped])


@pytest.fixture(scope="module")
def levels():
    return (255 * load_faces(size=48, equalize=False).images[::25]).round().byte() // 2


@every_dtype
@pytest.mark.parametrize("level", [0.004, 0.3, 0.77, 1.0, 200.0])
def test_constant_images_have_no_features(level, dtype, device):
    images = create_noisy_constants(level, device).to(dtype)
    for module in (TanTriggs(), TanTriggs(gamma=1, inner=2, outer=5)):
        assert not module(images).any()
    if level <= 1 or dtype == torch.float32:
        for radius in (1, 2, 3):
            assert LBPHistograms(radius, 2)(images)[:, UNIFORM.index(255)].eq(1).all()


def test_tan_triggs_treats_rounding_errors_around_zero_as_black():
    images = 0.3 - create_noisy_constants(0.3, "cpu")
    assert images.any()
    assert not TanTriggs()(images).any()


@every_dtype
@pytest.mark.parametrize("level", [0.0, 0.3, 0.9])
def test_tan_triggs_on_a_constant_half_follows_exact_arithmetic(level, dtype, device):
    images = create_noisy_constants(level, device).repeat(1, 1, 2, 2)
    images[:, :, :32] = (texture := 1 + torch.rand(32, 64)).to(device)
    exact = np.concatenate([texture.double(), np.full((32, 64), level)]) ** 0.2
    edges = ndimage.gaussian_filter(exact, 1) - ndimage.gaussian_filter(exact, 2)
    edges[40:] = 0  # beyond the support of both filters
    edges /= np.mean(abs(edges) ** 0.1) ** 10
    edges /= np.mean(np.minimum(10, abs(edges)) ** 0.1) ** 10
    for actual in TanTriggs()(images.to(dtype))[:, 0].cpu():
        assert not actual[40:].any()
        np.testing.assert_allclose(actual, 10 * np.tanh(edges / 10), atol=0.05)


def test_tan_triggs_keeps_true_edges(levels):
    images = (levels.double() + 1) / 255
    torch.testing.assert_close(TanTriggs()(images), TanTriggs(tolerance=0)(images))
    one_level_step = torch.full((1, 1, 20, 20), 250 / 255)
    one_level_step[..., 10:] += 1 / 255
    assert TanTriggs()(one_level_step).abs().max() > 1


@pytest.mark.parametrize("radius", [1, 2, 3, 4])
def test_lbp_is_invariant_to_offset_gain_and_dtype(radius, levels, device):
    module, levels = LBPHistograms(radius), levels.to(device)
    expected = module(levels)
    variants = [levels + offset for offset in (1, 10, 37, 128)]
    variants += [2 * levels, levels / 255e3, levels + 0.1, levels.double() / 255 + 100]
    for images in variants:
        assert module(images).float().equal(expected)


def test_zero_tolerance_compares_exactly():
    images = create_noisy_constants(0.3, "cpu")
    assert TanTriggs(tolerance=0)(images).abs().max() > 1
    assert LBPHistograms(tolerance=0)(images)[:, UNIFORM.index(255)].min() < 1
