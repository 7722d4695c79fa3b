import cv2
import numpy as np
import oracles
import pytest
import scipy.signal
import torch
from PIL import Image
from support import gradcheck

from torchface import (
    AlignEyes,
    BandPass,
    BlackmanHarrisWindow,
    ConvergenceWarning,
    Equalize,
    Resize,
    WeberFilter,
)
from torchface.image import align_points, estimate_nose


@pytest.fixture(params=["iterative", "direct"])
def weber_solver(request, monkeypatch):
    if request.param == "direct":
        monkeypatch.setattr("torchface.image.weber.prefers_few_launches", lambda device: True)
        monkeypatch.setattr("torchface.image.weber.MAX_DIRECT_ELEMENTS", 2**20)
    else:
        monkeypatch.setattr("torchface.image.weber.MAX_DIRECT_ELEMENTS", 0)


def create_smooth_image(height, width):
    return torch.tensor(cv2.GaussianBlur(torch.rand(height, width).numpy(), (0, 0), 2))


@pytest.mark.parametrize("seed", range(20))
def test_equalize_equals_opencv(seed, device):
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, 256, 2)
    image = rng.integers(levels.min(), levels.max() + 1, rng.integers(1, 70, 2)).astype(np.uint8)
    image[:] = image[0, 0] if seed == 0 else image
    actual = Equalize()(torch.tensor(image / 255, device=device).float()[None, None])
    np.testing.assert_array_equal((actual[0, 0] * 255).round().cpu(), cv2.equalizeHist(image))


def test_equalize_gradients_and_nan():
    images = torch.rand(1, 1, 4, 4, requires_grad=True)
    assert not torch.autograd.grad(Equalize()(images).sum(), images)[0].any()
    assert torch.autograd.grad(Equalize(straight_through=True)(images).sum(), images)[0].eq(1).all()
    with pytest.raises(ValueError, match="NaN"):
        Equalize()(images * torch.nan)


@pytest.mark.parametrize("size", [(22, 22), (100, 37)])
def test_resize_equals_pillow(size):
    image = torch.rand(64, 80)
    expected = Image.fromarray(image.numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_allclose(Resize(size)(image[None, None])[0, 0], expected, atol=1e-5)


def test_alignment_equals_opencv(device):
    image, eyes = create_smooth_image(150, 110), np.array([[20.0, 60.5], [85.0, 45.0]])
    matrix, _ = cv2.estimateAffinePartial2D(eyes, np.array([[36.0, 48], [92, 48]]))
    expected = cv2.warpAffine(image.numpy(), matrix, (128, 128), borderMode=cv2.BORDER_REPLICATE)
    actual = AlignEyes()(image[None, None].to(device), torch.tensor(eyes[None]))
    np.testing.assert_allclose(actual[0, 0].cpu(), expected, atol=2e-3)
    aligned_points = align_points(torch.tensor([[[50.0, 100.0]]]), torch.tensor(eyes[None]))
    np.testing.assert_allclose(aligned_points[0, 0], matrix @ [50, 100, 1], atol=1e-4)


def test_a_shrinking_warp_neither_aliases_nor_shifts():
    stripes = (torch.arange(1200.0) % 3 == 0).float().expand(1300, -1)
    ramp = (torch.arange(1200.0) / 1200).expand(1300, -1)
    eyes = torch.tensor([[[350.0, 500], [851, 500]]] * 2 + [[[350.0, 500], [406, 500]]])
    actual = AlignEyes()(torch.stack([stripes, ramp, stripes])[:, None], eyes)[:, 0]
    assert (actual[0] - 1 / 3).abs().max() < 0.02
    assert actual[1, 48, [36, 92]] * 1200 == pytest.approx([350, 851], abs=0.1)
    assert actual[2].std() > 0.4


def test_alignment_on_the_device_equals_alignment_from_the_host(monkeypatch, device):
    images = torch.rand(5, 2, 60, 47, device=device)
    eyes = torch.tensor([[5.0, 20], [5, 20]]) + torch.rand(5, 2, 2)
    eyes[:, 1, 0] += torch.tensor([4, 9, 14, 35, 600])  # reductions from 0.6 to 86
    expected = AlignEyes(16)(images.cpu(), eyes)
    monkeypatch.setattr("torchface.image.align.prefers_few_launches", lambda device: True)
    torch.testing.assert_close(
        AlignEyes(16)(images, eyes.to(device)).cpu(), expected, atol=1e-4, rtol=0
    )
    eyes[0], eyes[1, 0, 0] = 1, torch.nan
    actual = AlignEyes(16)(images, eyes.to(device)).cpu()
    assert actual[:2].isnan().all()
    torch.testing.assert_close(actual[2:], expected[2:], atol=1e-4, rtol=0)


def test_alignment_gradcheck_and_bad_eyes(device):
    images = torch.rand(1, 1, 9, 9, dtype=torch.float64, requires_grad=True)
    eyes = torch.tensor([[[2.317, 3.129], [5.243, 3.771]]], dtype=torch.float64, requires_grad=True)
    assert gradcheck(AlignEyes(6), (images, eyes), device=device)
    with pytest.raises(ValueError, match="two different"):
        AlignEyes()(images, torch.ones(1, 2, 2))


def test_nose_rounds_halves_away_from_zero():
    eyes, mouth = torch.tensor([[55.0, 64], [105, 64]]), torch.tensor([[81.0, 117], [80, 116]])
    # x: 80.5 → 81. y: 90.5 → 91 → 86.45 → 86, and 90 → 85.5 → 86.
    assert estimate_nose(eyes, mouth).tolist() == [[81, 86], [80, 86]]


def test_window_equals_scipy_and_follows_each_centre():
    centres = torch.tensor([[16.0, 10], [19, 10]])
    actual = BlackmanHarrisWindow()(torch.ones(2, 1, 20, 32, dtype=torch.float64), centres)[:, 0]
    along_y, along_x = (scipy.signal.windows.blackmanharris(n, sym=False) for n in (20, 32))
    np.testing.assert_allclose(actual[0], np.outer(along_y, along_x), atol=1e-12)
    np.testing.assert_allclose(actual[1, :, 3:], actual[0, :, :-3], atol=1e-12)
    assert not actual[1, :, :3].any()
    radial = BlackmanHarrisWindow(radial=True)(torch.ones(1, 1, 32, 32), torch.tensor([16, 16]))
    assert radial[0, 0, 16 + 3, 16 + 4] == pytest.approx(along_x[16 + 5], abs=1e-6)


@pytest.mark.parametrize("radial", [False, True])
def test_window_gradcheck(radial, device):
    images = torch.rand(2, 1, 6, 7, dtype=torch.float64, requires_grad=True)
    centres = torch.tensor([[2.23, 3.31], [3.17, 2.43]], dtype=torch.float64, requires_grad=True)
    assert gradcheck(BlackmanHarrisWindow(radial), (images, centres), device=device)


@pytest.mark.parametrize(("cycles", "gain"), [(8, 1), (4, 0), (16, 0), (5, 0.239), (20, 0)])
def test_band_pass_gain(cycles, gain):
    wave = torch.cos(2 * torch.pi * cycles * (torch.arange(64) + 0.5) / 64).expand(1, 1, 48, 64)
    for image in (wave, wave[..., :1, :].expand(1, 1, 64, 64).mT):
        torch.testing.assert_close(BandPass(8, 2)(image), gain * image, atol=5e-3, rtol=0)


def create_weber_cases(height, width):
    face, spot = create_smooth_image(height, width), torch.zeros(height, width)
    spot[height // 2, width // 2] = 1
    step = (torch.arange(width) > width // 2).float().expand(height, -1)
    ramp = torch.linspace(0.5, 1, width).expand(height, -1)
    windowed = BlackmanHarrisWindow()(torch.stack([face, torch.ones_like(face)])[:, None])[:, 0]
    noise = torch.rand_like(face)
    return torch.stack([face, 0 * face, 0 * face + 0.7, spot, step, ramp, *windowed, noise])


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (8, 1), (2, 2), (22, 22), (17, 31), (128, 128)])
@pytest.mark.usefixtures("weber_solver")
def test_weber_equals_a_sparse_solve(size, device):
    images = create_weber_cases(*size)
    for image in images:  # one at a time, or the slowest would make the rest converge
        actual = WeberFilter()(image[None, None].to(device))[0, 0].cpu()
        np.testing.assert_allclose(
            actual, oracles.apply_weber_filter(image.numpy()), atol=1e-4, rtol=0
        )
    expected = [oracles.apply_weber_filter(image.numpy()) for image in images]
    actual = WeberFilter()(images[None].double().to(device))[0].cpu()
    np.testing.assert_allclose(actual, expected, atol=1e-8, rtol=0)


@pytest.mark.parametrize(("smoothness", "white"), [(0, 1), (45, 1), (1000, 1), (5, 255)])
@pytest.mark.usefixtures("weber_solver")
def test_weber_with_small_and_large_weights(smoothness, white, device):
    images = white * create_weber_cases(40, 33)
    expected = [oracles.apply_weber_filter(image.numpy(), smoothness) for image in images]
    actual = WeberFilter(smoothness)(images[None].to(device))[0].cpu()
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("smoothness", [5, 1000])
def test_weber_warns_if_it_does_not_converge(smoothness, monkeypatch):
    monkeypatch.setattr("torchface.image.weber.MAX_ITERATIONS", 6)
    with pytest.warns(ConvergenceWarning, match="Weber"):
        WeberFilter(smoothness)(create_weber_cases(22, 22)[None])


@pytest.mark.usefixtures("weber_solver")
def test_weber_is_unaffected_by_float16_autocast(device):
    images = create_weber_cases(22, 22)[None].to(device)
    expected = WeberFilter()(images)
    with torch.autocast(device, torch.float16):
        assert torch.equal(WeberFilter()(images), expected)


def test_weber_worked_value():
    actual = WeberFilter(1.0)(torch.tensor([[[[100.0, 200.0]]]], dtype=torch.float64) / 255)
    assert actual.flatten().tolist() == pytest.approx([-0.25, 0.2])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.usefixtures("weber_solver")
def test_weber_confines_a_non_finite_gradient_to_its_image(value):
    images, output_gradient = (
        torch.rand(2, 1, 12, 12, requires_grad=True),
        torch.randn(2, 1, 12, 12),
    )
    (expected,) = torch.autograd.grad(WeberFilter()(images), images, output_gradient)
    output_gradient[0, 0, 3, 3] = value
    (actual,) = torch.autograd.grad(WeberFilter()(images), images, output_gradient)
    assert not actual[0].isfinite().all()
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=1e-3)


@pytest.mark.usefixtures("weber_solver")
def test_weber_gradients(device):
    images = torch.rand(2, 1, 5, 4, dtype=torch.float64, requires_grad=True)
    assert gradcheck(WeberFilter(), images, device=device)
    flat = create_weber_cases(8, 8)[:, None].requires_grad_()
    WeberFilter()(flat).square().sum().backward()
    assert flat.grad.isfinite().all()


@pytest.mark.parametrize("module", [Equalize(), WeberFilter()])
def test_normalised_images_raise(module):
    images = torch.rand(2, 1, 8, 8)
    assert module(1.1 * images - 0.05).isfinite().all()
    with pytest.raises(ValueError, match="Normalize"):
        module(2 * images - 1)
