import math

import numpy as np
import oracles
import pytest
import torch
from support import gradcheck

from torchface import GaborBank
from torchface.image.gabor import bank as bank_module


@pytest.fixture
def dense_schedule(monkeypatch):
    """Select the schedule of a GPU on any device."""
    monkeypatch.setattr(bank_module, "prefers_few_launches", lambda device: True)


@pytest.fixture(params=["default", "dense", "dense and compressed"])
def schedule(request, monkeypatch):
    if request.param != "default":
        request.getfixturevalue("dense_schedule")
    if request.param == "dense and compressed":
        monkeypatch.setattr(bank_module, "MIN_COMPRESSED_ELEMENTS", 0)
        monkeypatch.setattr(bank_module, "MAX_SINGLE_GROUP_ELEMENTS", 2**17)
        monkeypatch.setattr("torchface.image.gabor.dense.MAX_CHUNK_ELEMENTS", 2**16)


def assert_close_to_convolution(actual, expected, image, bound=1e-4):
    error = np.linalg.norm(actual - expected, axis=(1, 2))
    reference_norm = np.maximum(np.linalg.norm(expected, axis=(1, 2)), 0.1 * np.linalg.norm(image))
    assert (error <= bound * reference_norm).all()


@pytest.mark.parametrize("border", ["symmetric", "zeros", "wrap"])
@pytest.mark.parametrize("size", [(128, 128), (1, 1), (5, 7), (2, 90), (33, 20), (330, 207)])
def test_magnitudes_equal_the_untruncated_convolution(size, border, device):
    image = torch.rand(size)
    actual = GaborBank(border=border)(image[None, None].to(device))[0].cpu().numpy()
    assert_close_to_convolution(
        actual, abs(oracles.compute_gabor_responses(image, border=border)), image
    )


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("border", ["symmetric", "zeros", "wrap"])
@pytest.mark.parametrize(
    "settings",
    [
        {"sigma": math.pi},
        {"orientations": 5, "scales": 2},
        {"orientations": 1, "scales": 1},
        {"orientations": 2, "max_frequency": math.pi, "sigma": 2.0},
    ],
)
def test_complex_responses_for_other_banks(settings, border, learnable, device, request):
    image = torch.rand(24, 31, dtype=torch.float64)
    bank = GaborBank(**settings, border=border, output="complex", learnable=learnable).to(device)
    actual = bank(image[None, None].to(device))[0].detach().cpu().numpy()
    expected = oracles.compute_gabor_responses(image, border=border, **settings)
    assert_close_to_convolution(actual, expected, image, 1e-5 if learnable else 1e-11)
    request.getfixturevalue("dense_schedule")
    actual = bank(image[None, None].to(device))[0].detach().cpu().numpy()
    assert_close_to_convolution(actual, expected, image, 1e-5 if learnable else 1e-11)


@pytest.mark.parametrize("frequency", [0.0, 0.05, 0.25, 0.75, 1.45, 2.9, math.pi])
def test_gratings_outside_the_pass_bands(frequency):
    image = (0.5 * torch.cos(frequency * (torch.arange(96) + 0.5))).expand(64, 96)
    actual = GaborBank()(image[None, None])[0].numpy()
    assert_close_to_convolution(actual, abs(oracles.compute_gabor_responses(image)), image)


@pytest.mark.parametrize("size", [(9, 12), (131, 70)])
def test_gratings_at_the_edge_of_each_pass_band(size, monkeypatch):
    """There the dropped frequencies and strip coefficients are largest relative to the response."""
    monkeypatch.setattr(bank_module, "MIN_COMPRESSED_ELEMENTS", 0)
    monkeypatch.setattr(bank_module, "MAX_SINGLE_GROUP_ELEMENTS", 0)
    bank = GaborBank()
    y, x = torch.meshgrid(*map(torch.arange, size), indexing="ij")
    for scale in range(5):
        frequency, width = math.pi / 2 ** (1 + scale / 2), 4 * 2 ** (scale / 2)
        for distance in (4.6, 5.3, 5.6):
            image = torch.cos(frequency * x + distance / width * y + 1)
            expected = abs(oracles.compute_gabor_responses(image))
            for is_dense in (False, True):
                monkeypatch.setattr(bank_module, "prefers_few_launches", lambda _, x=is_dense: x)
                assert_close_to_convolution(bank(image[None, None])[0].numpy(), expected, image)


def test_tiles_and_chunks_do_not_change_the_result(monkeypatch):
    images, bank = torch.rand(5, 1, 150, 277), GaborBank(2)
    expected = bank(images.double()).float()
    monkeypatch.setattr("torchface.image.gabor.filters.TILE_LENGTH", 40)
    monkeypatch.setattr("torchface.image.gabor.banded.CHUNK_BYTES", 2**17)
    torch.testing.assert_close(bank(images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("size", [(30, 41), (270, 301), (20, 900)])
@pytest.mark.parametrize("stride", [2, 3, 4, 200])
def test_stride_takes_every_nth_pixel(size, stride):
    images = torch.rand(2, 1, *size)
    expected = GaborBank()(images)[..., ::stride, ::stride]
    torch.testing.assert_close(GaborBank(stride=stride)(images), expected, atol=1e-5, rtol=0)


def test_channels_are_ordered_by_colour_then_wavelet():
    images = torch.rand(2, 3, 12, 10)
    torch.testing.assert_close(GaborBank()(images)[:, 40:80], GaborBank()(images[:, 1:2]))


def test_phase_and_kernels():
    image = torch.rand(16, 16, dtype=torch.float64)
    phase = GaborBank(2, output="phase")(image[None, None])[0].numpy()
    np.testing.assert_allclose(
        np.exp(1j * phase), np.exp(1j * np.angle(oracles.compute_gabor_responses(image, 2)))
    )
    kernel = oracles.build_wavelet(0, 3)
    np.testing.assert_allclose(GaborBank().kernels(len(kernel))[3], kernel, atol=1e-7)


@pytest.mark.parametrize("output", ["magnitude", "phase", "complex"])
def test_gradcheck_and_finite_gradients_at_zero(output, device):
    bank = GaborBank(2, 4, sigma=math.pi, output=output)
    images = torch.rand(1, 1, 6, 5, dtype=torch.float64, requires_grad=True)
    assert gradcheck(bank, images, fast_mode=True, device=device)
    black = torch.zeros(1, 1, 6, 5, requires_grad=True)
    response = bank(black)
    response.real.sum().backward()
    assert not response.any()
    assert black.grad.isfinite().all()


def test_gradcheck_of_the_wavelet_parameters(device):
    bank = GaborBank(2, 3, sigma=math.pi, learnable=True).double().to(device)
    images, names = torch.rand(1, 1, 7, 6, dtype=torch.float64), dict(bank.named_parameters())

    def compute_response(*values):
        return torch.func.functional_call(
            bank, dict(zip(names, values, strict=True)), images.to(device)
        )

    assert gradcheck(compute_response, tuple(names.values()), fast_mode=True, device=device)


def test_every_learnable_parameter_is_updated(device):
    bank, images = GaborBank(stride=4, learnable=True).to(device), torch.rand(4, 1, 32, 32)
    before = [parameter.detach().clone() for parameter in bank.parameters()]
    optimizer = torch.optim.Adam(bank.parameters(), 1e-2)
    bank(images.to(device)).square().mean().backward()
    optimizer.step()
    assert [tuple(old.shape) for old in before] == [(5, 8)] * 3
    assert all((new != old).all() for new, old in zip(bank.parameters(), before, strict=True))


@pytest.mark.usefixtures("schedule")
def test_filters_cached_in_inference_mode_work_with_autograd():
    bank, images = GaborBank(), torch.rand(1, 1, 9, 13, requires_grad=True)
    with torch.inference_mode():
        expected = bank(images.detach())
    actual = bank(images)
    actual.sum().backward()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((70, 131), {}),
        ((40, 33), {"border": "wrap", "orientations": 3}),
        ((66, 20), {"border": "zeros"}),
        ((150, 97), {"stride": 3}),
        ((30, 41), {"sigma": math.pi}),
    ],
)
@pytest.mark.usefixtures("schedule")
def test_gradients_of_magnitudes_equal_plain_autograd(
    size, settings, learnable, monkeypatch, device
):
    """Strips, tiles and chunks in float32, against one float64 `abs` of everything."""
    monkeypatch.setattr("torchface.image.gabor.filters.TILE_LENGTH", 20)
    monkeypatch.setattr("torchface.image.gabor.banded.CHUNK_BYTES", 2**16)
    settings = {"scales": 2, "orientations": 4, "learnable": learnable, **settings}
    bank, plain = GaborBank(**settings), GaborBank(**settings, output="complex").double()
    with torch.no_grad():
        for parameter, plain_parameter in zip(bank.parameters(), plain.parameters(), strict=True):
            plain_parameter.copy_(parameter.add_(0.05 * torch.randn_like(parameter)))
    images = torch.rand(3, 1, *size, device=device, requires_grad=True)
    results = []
    for module, x in ((bank.to(device), images), (plain.to(device), images.double())):
        out = module(x).abs() if module is plain else module(x).relu_()
        inputs = [images, *module.parameters()]
        first = torch.autograd.grad(out.pow(3).sum(), inputs, create_graph=True)
        results.append([out, *first, *torch.autograd.grad(first[0].square().sum(), inputs)])
    for actual, expected in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_learned_wavelets_far_from_the_grid_keep_their_pass_bands(dtype):
    bank, images = GaborBank(3, 4, sigma=8.0, learnable=True), torch.rand(1, 1, 90, 75, dtype=dtype)
    with torch.no_grad():
        bank.initial_wavelets[0].uniform_(-2, 1.1)
        bank.angle_offset.uniform_(-7, 7)
        bank.initial_wavelets[2, 1:].uniform_(1, 2.5)
        expected = torch.func.vmap(bank)(images)  # the dense schedule has no pass bands
        torch.testing.assert_close(bank(images), expected, atol=1e-5, rtol=0)
        bank.log_sigma_offset[0, 0] = torch.nan
        with pytest.raises(ValueError, match="NaN"):
            bank(images)


@pytest.mark.usefixtures("schedule")
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("border", ["symmetric", "zeros", "wrap"])
@pytest.mark.parametrize(("size", "stride"), [((1, 1), 1), ((75, 90), 1), ((70, 61), 3)])
def test_a_range_of_scales_equals_the_convolution(size, stride, border, learnable, device):
    levels = torch.randint(256, (2, *size), dtype=torch.uint8)
    bank = GaborBank(3, 3, border=border, learnable=learnable, device=device)
    expected = abs(oracles.compute_gabor_responses(levels[1] / 255, 3, 3, border))[
        3:, ::stride, ::stride
    ]
    out = torch.full((6, 2, *expected.shape[1:]), torch.nan, device=device)
    with torch.no_grad():
        actual = bank.compute_magnitudes(levels.to(device), range(1, 3), stride, out)
        last_scale = bank.compute_magnitudes(levels.to(device), range(2, 3), stride)
    assert actual.data_ptr() == out.data_ptr()
    np.testing.assert_allclose(actual[:, 1].cpu(), expected, atol=1e-5)
    np.testing.assert_allclose(last_scale[:, 1].cpu(), expected[3:], atol=1e-5)


@pytest.mark.usefixtures("dense_schedule")
def test_dense_schedule_gradcheck_zero_input_and_nan_parameter(device):
    bank = GaborBank(2, 3, sigma=math.pi, learnable=True, device=device, dtype=torch.float64)
    images = torch.rand(2, 1, 7, 6, dtype=torch.float64, device=device, requires_grad=True)
    names = [name for name, _ in bank.named_parameters()]

    def compute_response(images, *values):
        return torch.func.functional_call(bank, dict(zip(names, values, strict=True)), images)

    assert torch.autograd.gradcheck(compute_response, (images, *bank.parameters()), fast_mode=True)
    bank(0 * images).sum().backward()
    assert all(tensor.grad.eq(0).all() for tensor in (images, *bank.parameters()))
    with torch.no_grad():
        bank.log_sigma_offset[0, 1] = torch.nan
    assert bank(images)[:, 1].isnan().all()


def test_weight_decay_does_not_change_the_initial_wavelets():
    bank, images = GaborBank(2, 4, learnable=True), torch.rand(1, 1, 12, 12)
    expected, optimizer = bank(images), torch.optim.AdamW(bank.parameters(), 0.1, weight_decay=1)
    for _ in range(5):
        optimizer.zero_grad()
        (0 * bank(images)).sum().backward()
        optimizer.step()
    assert bank.angle[0].rad2deg().tolist() == pytest.approx([0, 45, 90, 135])
    assert bank(images).equal(expected)


def test_factory_arguments_and_reset_parameters():
    images = torch.rand(1, 3, 9, 9, dtype=torch.float64)
    bank = GaborBank(2, 3, learnable=True, device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in bank.parameters()} == {("meta", torch.float64)}
    for tensor in (*bank.to_empty(device="cpu").parameters(), *bank.buffers()):
        torch.nn.init.normal_(tensor)
    bank.reset_parameters()
    fixed = GaborBank(2, 3, device="cpu", dtype=torch.float64)
    fixed.reset_parameters()
    torch.testing.assert_close(bank(images), fixed(images), atol=1e-12, rtol=0)
    assert bank(images).shape[1] == 3 * bank.out_channels == 18
    assert torch.nn.utils.skip_init(GaborBank, learnable=True).angle.shape == (5, 8)


def test_bfloat16_keeps_the_initial_wavelets():
    expected = GaborBank(learnable=True).angle
    for bank in (
        GaborBank(learnable=True).bfloat16(),
        GaborBank(learnable=True, dtype=torch.bfloat16),
    ):
        assert bank.angle_offset.dtype == torch.bfloat16
        assert bank.angle.equal(expected)


@pytest.mark.parametrize("learnable", [False, True])
def test_absolute_wavelets_of_release_0_2_load(learnable):
    """Its state held `log_frequency`, `angle` and `log_sigma`."""
    image, bank = torch.rand(20, 17), GaborBank(1, 3, learnable=learnable)
    state = {
        "log_frequency": torch.full((1, 3), math.log(0.9)),
        "angle": torch.arange(3.0)[None] * math.pi / 3,
        "log_sigma": torch.full((1, 3), math.log(4)),
    }
    bank.load_state_dict(state)
    expected = abs(oracles.compute_gabor_responses(image, 1, 3, sigma=4, max_frequency=0.9))
    np.testing.assert_allclose(bank(image[None]).detach(), expected, atol=1e-5)
    assert bank.log_sigma.equal(state["log_sigma"])


@pytest.mark.usefixtures("schedule")
@pytest.mark.parametrize("learnable", [False, True])
def test_tf32_keeps_the_accuracy_of_float32(learnable, device, monkeypatch):
    """On a CPU, products round their operands as tensor cores do."""

    def multiply_tf32(*operands):
        return torch.matmul(*((x.view(torch.int32) & -8192).view(x.dtype) for x in operands))

    bank = GaborBank(2, 3, learnable=learnable, device=device)
    images = torch.rand(3, 1, 70, 80, device=device, requires_grad=True)

    def compute_results(x):
        output = bank(x)
        return output, *torch.autograd.grad(output.pow(3).sum(), [images, *bank.parameters()])

    expected = compute_results(images.double())
    if device == "cpu":
        monkeypatch.setattr("torchface.backend.precision._get_matmul_bits", lambda _: 11)
        monkeypatch.setattr(torch.Tensor, "__matmul__", multiply_tf32)
    torch.set_float32_matmul_precision("high")
    try:
        actual = compute_results(images)
    finally:
        torch.set_float32_matmul_precision("highest")
    for result, reference in zip(actual, expected, strict=True):
        assert (result - reference).norm() <= 2e-5 * reference.norm()
