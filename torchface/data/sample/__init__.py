"""The ORL faces that ship with the package. README.md beside this file gives their origin."""

from pathlib import Path

import numpy as np

from torchface.data.images import read_image
from torchface.data.layouts import make_orl_record
from torchface.data.manifest import Manifest

SOURCE_NAME = "the sample set"
CREDIT = "The ORL faces are by AT&T Laboratories Cambridge (Samaria and Harter, 1994)."
HEIGHT, WIDTH = 112, 92
DAMAGED = {(8, 10), (9, 8)}  # subject and image numbers
# Measured on the mean face. Only the image-size study uses them.
NOMINAL_LANDMARKS = {"reye": (28.0, 52.0), "leye": (64.0, 52.0), "mouth": (46.0, 88.0)}


def load_sample_manifest() -> Manifest:
    mosaic = read_image(Path(__file__).with_name("orl.png"))
    tiles = np.ascontiguousarray(mosaic.reshape(40, HEIGHT, 10, WIDTH).swapaxes(1, 2))
    images = {
        f"s{subject}/{number}.pgm": tiles[subject - 1, number - 1]
        for subject in range(1, 41)
        for number in range(1, 11)
        if (subject, number) not in DAMAGED
    }
    records = [{"path": path, **make_orl_record(Path(path))} for path in images]
    return Manifest.from_records(
        SOURCE_NAME, records, reader=lambda path, keeps_colour=False: images[path]
    )
