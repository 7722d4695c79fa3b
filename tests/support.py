"""Small generated face sets, and functions that run torchface on them."""

import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image

from torchface import load_faces
from torchface.config import VerificationConfig, validate_settings
from torchface.experiment.loading import load_config_faces
from torchface.studies import study_verification

CPU = torch.device("cpu")


def generate_images(subject_count=6, images_per_subject=6, side=32, noise=0.6, seed=0):
    """Return uint8 images and labels, sorted by subject: its smooth pattern plus smooth noise."""
    rng = np.random.default_rng(seed)

    def generate_pattern():
        blurred = cv2.GaussianBlur(rng.normal(size=(side, side)), (0, 0), 1.2)
        return blurred / blurred.std()

    patterns = [generate_pattern() for _ in range(subject_count)]
    faces = [
        pattern + noise * generate_pattern()
        for pattern in patterns
        for _ in range(images_per_subject)
    ]
    images = (128 + 28 * np.stack(faces) / max(1, noise)).clip(0, 255).astype(np.uint8)
    return images, [
        f"p{row // images_per_subject}" for row in range(subject_count * images_per_subject)
    ]


def generate_tensors(**settings):
    images, labels = generate_images(**settings)
    return torch.tensor(images)[:, None] / 255, labels


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(
        path, None if path.suffix.lower() in (".png", ".pgm", ".ppm", ".jpg") else "GIF"
    )


def write_dataset(directory, names=None, eyes=False, **settings):
    """Write a directory per subject, and return the path of their manifest.

    A subject's first three images are the gallery. The others alternate between two tests.
    """
    images, labels = generate_images(**settings)
    image_count, rows = labels.count("p0"), []
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        image_index = row % image_count
        save_image(directory / (path := f"{label}/{image_index}.png"), image)
        condition = "gallery" if image_index < 3 else ("side-light", "large-turn")[image_index % 2]
        subject = (names or {}).get(label, label)
        rows.append({"path": path, "subject": subject, "condition": condition, "shot": image_index})
        rows[-1]["site"] = "north" if row // image_count % 2 else "south"
        if eyes:
            rows[-1] |= {"reye_x": 9.25, "reye_y": 12.5, "leye_x": 23.5, "leye_y": 11.75}
    pd.DataFrame(rows).to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def run_verification(path=None, device=CPU, faces=None, **settings):
    """Run the verification study without its report, by default on faces of 32×32."""
    values = {"size": 32, "resamples": 100, "components": ["all"], **settings}
    config = validate_settings(VerificationConfig, {"data": {"path": path}, **values})
    faces = load_config_faces(config, CPU) if faces is None else faces
    return study_verification(faces, config, torch.device(device))


def are_faces_equal(a, b):
    a, b = (load_faces(x, size=32) if not hasattr(x, "table") else x for x in (a, b))
    columns = ["path", "subject", "condition"]
    return torch.equal(a.images, b.images) and np.array_equal(a.table[columns], b.table[columns])


def gradcheck(function, inputs, device, second_order=False, **options):
    """Run torch's gradcheck on `device`. On a GPU, atomic sums are not bitwise reproducible."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    moved = tuple(x.detach().to(device).requires_grad_() for x in inputs)
    check_gradients = torch.autograd.gradgradcheck if second_order else torch.autograd.gradcheck
    return check_gradients(function, moved, nondet_tol=0 if device == "cpu" else 1e-9, **options)
