"""Decode an image to one grey plane: uint8, or float32 in [0, 1] if it has over 8 bits.

With `keeps_colour`, a colour image is decoded to `(H, W, 3)` RGB instead.
"""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError

from torchface.data.names import resolve_unicode_path
from torchface.errors import InputError

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "PPM", "BMP", "GIF", "TIFF", "WEBP")
SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".pgm", ".ppm", ".pbm", ".pnm", ".bmp", ".gif",
    ".tif", ".tiff", ".webp",
}  # fmt: skip
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
# By EXIF orientation. Pillow's `exif_transpose` also rewrites the tags, and fails on invalid ones.
EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
DIM_LEVEL = 0.25  # an image of over 8 bits that stays under this would keep too few of 256 levels
HOT_PIXEL_QUANTILE = 0.995  # brighter pixels may be sensor defects


def read_image(path: str | Path, keeps_colour: bool = False) -> np.ndarray:
    """Read the file's first frame as a grey plane, with its EXIF orientation applied."""
    size_error = InputError(f"the image has over {MAX_PIXELS:,} pixels, the limit")
    try:
        path = path if os.path.exists(path) else resolve_unicode_path(Path(path))  # noqa: PTH110
        # Given a name, Pillow maps a raw TIFF into memory, and then misreads a rotated one.
        with open(path, "rb") as file, Image.open(file, formats=FORMATS) as image:  # noqa: PTH123
            if image.width * image.height > MAX_PIXELS:
                raise size_error
            return _decode_image(image, keeps_colour)
    except (InputError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise size_error from None
    except FileNotFoundError:
        raise InputError("no such file") from None
    except UnidentifiedImageError:
        raise InputError(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # a decoder can raise nearly any exception for a damaged file
        raise InputError(f"cannot read the image: {error}") from None


def _decode_image(image: Image.Image, keeps_colour: bool) -> np.ndarray:
    tiff_tags, is_high_depth = getattr(image, "tag_v2", {}), image.mode.startswith(("I", "F"))
    decoder_arguments = str([tile[3] for tile in getattr(image, "tile", ())])
    loses_low_byte = not is_high_depth and re.search(r";16[BLN]|65535", decoder_arguments)
    if image.mode == "L" and 2 in tiff_tags.get(ExifTags.Base.SampleFormat, ()):
        raise InputError("the image has signed 8-bit pixels; save it with unsigned ones")
    image.load()  # this applies a TIFF's orientation
    transpose = EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    plane = _convert_pixels(
        image if transpose is None else image.transpose(transpose), keeps_colour
    )
    if loses_low_byte and np.quantile(plane, HOT_PIXEL_QUANTILE) < 255 * DIM_LEVEL:
        raise InputError(
            "the image has 16-bit colour, of which only the top 8 bits can be read, and it hardly "
            "uses those: save it as 16-bit grey, or stretch it to the full range"
        )
    # Pillow applies a TIFF's "white is zero" only up to 8 bits.
    is_inverted = is_high_depth and tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return 1 - plane if is_inverted else plane


def _convert_pixels(image: Image.Image, keeps_colour: bool) -> np.ndarray:
    if image.mode.startswith("I"):  # Pillow's conversion would clip these, not scale them
        return _check_unit_range(np.asarray(image).astype(np.float32) / 65535, "0 to 65535")
    if image.mode == "F":
        return _check_unit_range(np.array(image), "0 to 1")
    if image.mode == "LAB" and not keeps_colour:
        image = image.getchannel("L")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "L" else image.convert("RGB" if keeps_colour else "L"))


def estimate_white_level(plane: np.ndarray) -> float:
    """Return the maximum of a dim image of over 8 bits, ignoring hot pixels, and otherwise 1.

    Without a stretch to this level, 12 bits in a 16-bit file would keep 16 of the 256 levels.
    """
    if plane.dtype == np.uint8:
        return 1
    quantile = np.quantile(plane, HOT_PIXEL_QUANTILE)
    maximum = float(plane[plane <= 4 * quantile].max()) if 0 < quantile < DIM_LEVEL else 1
    return maximum if maximum < DIM_LEVEL else 1


def _check_unit_range(pixels: np.ndarray, expected_range: str) -> np.ndarray:
    if not np.isfinite(pixels).all():
        raise InputError("the image has NaN or infinite pixels")
    if pixels.min() < -1e-4 or pixels.max() > 1 + 1e-4:
        raise InputError(f"pixels of this type must run from {expected_range}")
    return pixels


def to_plane(image: Any, keeps_colour: bool = False) -> np.ndarray:
    """Decode a path, a PIL image, or an array or tensor: `(H, W)`, `(C, H, W)` or `(H, W, C)`."""
    if isinstance(image, str | Path):
        return read_image(image, keeps_colour)
    if isinstance(image, Image.Image):
        return _decode_image(image, keeps_colour)
    if isinstance(image, torch.Tensor):  # NumPy has no bfloat16
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)):
        raise InputError(f"expected a grey or colour image, got the shape {tuple(pixels.shape)}")
    if pixels.dtype == np.uint8:
        return _convert_pixels(Image.fromarray(pixels), keeps_colour)
    if pixels.dtype != np.uint16 and pixels.dtype.kind != "f":
        raise InputError(f"pixels must be uint8, uint16 or floats, not {pixels.dtype}")
    pixels = pixels.astype(np.float32) / (65535 if pixels.dtype == np.uint16 else 1)
    if pixels.ndim == 3:
        if pixels.shape[2] in (2, 4):  # composite the alpha channel on white
            pixels = 1 + pixels[..., -1:] * (pixels[..., :-1] - 1)
        if pixels.shape[2] == 1:
            pixels = pixels[..., 0]
        elif not keeps_colour:
            pixels = pixels @ LUMA_WEIGHTS
    return _check_unit_range(pixels, "0 to 1")


def stack_planes(planes: list[np.ndarray]) -> torch.Tensor:
    """Return `(B, 1, H, W)` floats from 0 to 255, a range in which 8-bit images need no scaling."""
    images = np.stack(planes, dtype=np.float32)
    if planes[0].dtype != np.uint8:
        images *= 255
    return torch.from_numpy(images)[:, None]
