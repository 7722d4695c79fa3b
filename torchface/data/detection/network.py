"""Load YuNet (Yu et al., through kornia), and run it on batches of grey images."""

import copy
import pickle
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from torchface.backend.linalg import select_onednn
from torchface.backend.memory import split_chunks
from torchface.backend.precision import disable_autocast
from torchface.errors import InputError

WEIGHTS_FILE = "yunet_final.pth"
LOAD_ERRORS = OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError
MIN_INPUT_SIDE = 64  # the network halves its input six times
ACTIVATION_BYTES_PER_PIXEL = 64
CHUNK_BYTES = 2**25  # smaller chunks pay the overhead of 43 convolutions more often
SINGLE_PASS_MIN_SCORE = 0.9


class Detections(NamedTuple):
    """The prediction of each of the network's A anchors, in the pixels of B images."""

    score: Tensor  # (B, A), from 0 to 1
    centre: Tensor  # (B, A, 2)
    size: Tensor  # (B, A, 2): the width and height of the bounding box
    landmarks: Tensor  # (B, A, 5, 2): right eye, left eye, nose, right and left mouth corner


class Network(nn.Module):
    """The network and anchors of kornia's `FaceDetector`, which decodes one image at a time.

    Attributes:
        get_single_pass_detector: Gives that `FaceDetector` on a device, for models of format 1.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.anchor_sizes, self.steps = detector.min_sizes, detector.steps
        self.centre_variance, self.size_variance = detector.variance
        self.model = _optimize_for_grey_images(copy.deepcopy(detector.model))
        detector.confidence_threshold = SINGLE_PASS_MIN_SCORE
        self.get_single_pass_detector = detector.to  # not a child, so it moves only if used

    @torch.no_grad()
    def forward(self, images: Tensor) -> Detections:
        """`images` are `(B, 1, H, W)`, from 0 to 255, with sides of at least `MIN_INPUT_SIDE`."""
        image_bytes = ACTIVATION_BYTES_PER_PIXEL * images[0].numel()
        chunks = split_chunks(len(images), image_bytes, images.device, CHUNK_BYTES)
        with disable_autocast(images.device):  # half precision makes the landmarks imprecise
            outputs = [self.model(images[chunk]) for chunk in chunks]
        offsets, probability, overlap = (
            torch.cat([output[name] for output in outputs]) for name in ("loc", "conf", "iou")
        )
        centre, size = self._make_anchors(images)
        # A last dimension of x and y alone would not be vectorised on a CPU.
        positions = torch.addcmul(centre.repeat(1, 7), self.centre_variance * size, offsets)
        return Detections(
            score=(probability[..., 1] * overlap[..., 0].clamp(0, 1)).sqrt(),
            centre=positions[..., :2],
            size=size * (self.size_variance * offsets[..., 2:4]).exp(),
            landmarks=positions[..., 4:].unflatten(-1, (5, 2)),
        )

    def _make_anchors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return `(A, 2)` centres and `(A, 1)` sides, in the order of the network's outputs."""
        levels = []
        for step, sides in zip(self.steps, self.anchor_sizes, strict=True):
            y, x = (step * (torch.arange((n + 1) // step) + 0.5) for n in images.shape[2:])
            levels.append(torch.cartesian_prod(y, x, torch.tensor(sides, dtype=y.dtype)))
        anchors = torch.cat(levels).to(images.device)
        return anchors[:, :2].flip(1), anchors[:, 2:]


@cache
def load_network(weights: Path | None, device: torch.device) -> Network:
    """Load the network from the file `weights`, or from kornia's download if that is None."""
    with torch.inference_mode(False):
        return select_onednn(Network(load_detector(weights)).to(device))


def load_detector(weights: Path | None) -> nn.Module:
    """Build kornia's detector on the CPU, so that no device error is reported as a bad file."""
    if weights is None:
        try:
            return _build_detector()
        except LOAD_ERRORS as error:
            raise InputError(
                f"these images need the face detector, and its {WEIGHTS_FILE} cannot be "
                "downloaded. Give its path as data.detector_weights or --detector-weights, or set "
                "data.landmarks=none if the images are face crops "
                f"({str(error).partition('\n')[0]})"
            ) from None
    # kornia reads weights only from torch's download cache, so a temporary cache is set up.
    hub_directory = torch.hub.get_dir()
    with tempfile.TemporaryDirectory() as temporary_hub:
        try:
            torch.load(weights, "cpu", weights_only=True)  # kornia would download over a bad file
            Path(temporary_hub, "checkpoints").mkdir()
            shutil.copyfile(weights, Path(temporary_hub, "checkpoints", WEIGHTS_FILE))
            torch.hub.set_dir(temporary_hub)
            return _build_detector()
        except LOAD_ERRORS:
            raise InputError(
                f"{weights} is missing, or is not the detector's {WEIGHTS_FILE}. Correct "
                "data.detector_weights, or set data.landmarks=none if the images are face crops"
            ) from None
        finally:
            torch.hub.set_dir(hub_directory)


def _build_detector() -> nn.Module:
    from kornia.contrib import FaceDetector

    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        return FaceDetector().float().eval()


def _optimize_for_grey_images(model: nn.Module) -> nn.Module:
    """Fuse the batch normalisations and sum the colour weights, which halves the run time."""
    for block in [module for module in model.modules() if isinstance(module, nn.Sequential)]:
        for index in range(1, len(block)):
            previous, layer = block[index - 1], block[index]
            if isinstance(previous, nn.Conv2d) and isinstance(layer, nn.BatchNorm2d):
                block[index - 1], block[index] = fuse_conv_bn_eval(previous, layer), nn.Identity()
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    first.weight, first.in_channels = nn.Parameter(first.weight.sum(1, keepdim=True)), 1
    return model.to(memory_format=torch.channels_last)
