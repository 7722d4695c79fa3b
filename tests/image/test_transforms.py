"""The image modules among torchvision's and kornia's transforms, and `Faces` as a dataset."""

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import generate_images
from torch.utils.data import DataLoader, StackDataset, default_collate, random_split
from torchvision import tv_tensors
from torchvision.transforms import v2

import torchface as tf

MODULES = [
    tf.GaborBank(2, 2), tf.Equalize(), tf.Resize((5, 7)), tf.BlackmanHarrisWindow(),
    tf.WeberFilter(), tf.BandPass(3), tf.TanTriggs(), tf.LBPHistograms(cells=2),
]  # fmt: skip
every_module = pytest.mark.parametrize("module", MODULES, ids=lambda m: type(m).__name__)


@every_module
def test_one_image_in_compose(module):
    levels = torch.randint(256, (3, 14, 11), dtype=torch.uint8)
    expected = module(levels[None] / 255)[0]
    for image in (levels, levels / 255, tv_tensors.Image(levels), tv_tensors.Image(levels / 255)):
        torch.testing.assert_close(v2.Compose([module])(image), expected)
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(0), module, v2.RandomVerticalFlip(1)]
    pil_image = Image.fromarray(levels.permute(1, 2, 0).numpy())
    torch.testing.assert_close(v2.Compose(steps)(pil_image), expected.flip(1))
    with pytest.raises(TypeError, match="ToImage"):
        module(pil_image)
    with pytest.raises(TypeError, match="floats in"):
        module(levels.long())


def test_one_image_with_its_landmarks():
    image, eyes = torch.rand(1, 20, 20), torch.tensor([[5.0, 8], [14, 9]])
    for module, landmarks in ((tf.AlignEyes(9), eyes), (tf.BlackmanHarrisWindow(), eyes[0])):
        torch.testing.assert_close(
            module(image, landmarks), module(image[None], landmarks[None])[0]
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@every_module
def test_in_kornia_image_sequential(module, device):
    from kornia.augmentation import ImageSequential, RandomHorizontalFlip

    images = torch.rand(2, 1, 14, 11, device=device)
    actual = ImageSequential(RandomHorizontalFlip(p=1), module)(images)
    torch.testing.assert_close(actual, module(images.flip(3)))


def test_pixels_slightly_out_of_range_give_a_valid_result():
    levels = torch.randint(100, (1, 16, 16), dtype=torch.uint8)
    centred = v2.Normalize([0.2], [1.0])(levels / 255)  # half of it is negative
    actual = (255 * tf.Equalize()(centred)[0]).numpy()
    assert abs(actual - cv2.equalizeHist(levels[0].numpy())).max() < 8  # a few levels merge
    assert tf.WeberFilter()(centred).equal(tf.WeberFilter()(centred.clamp_min(0)))


class TransformedDataset(StackDataset):
    transform = v2.Compose([tf.Resize(12), tf.Equalize(), tf.WeberFilter(), tf.GaborBank(1, 2)])

    def __getitems__(self, rows):
        return [
            (self.transform(image), subject) for ((image, subject),) in super().__getitems__(rows)
        ]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:This DataLoader will")
def test_faces_are_a_dataset_also_in_workers():
    source_images, labels = generate_images(subject_count=3, images_per_subject=4)
    faces = tf.load_faces(source_images, labels, size=16, equalize=False)
    images, subjects = next(iter(DataLoader(faces, 32)))
    assert images.equal(faces.images)
    assert list(subjects) == faces.labels == labels
    assert tf.LinearSVM().fit(images.flatten(1), subjects).classes.tolist() == ["p0", "p1", "p2"]
    assert default_collate(list(faces.where(subject="p1")))[0].equal(images[4:8])
    assert [len(subset) for subset in random_split(faces + faces, [0.75, 0.25])] == [18, 6]
    faces[np.int64(-1)][0].zero_()  # as a transform in place would
    assert faces[11][0].equal(images[11])
    with pytest.raises(IndexError):
        faces[12]

    expected = TransformedDataset.transform(
        images
    )  # the workers inherit the filters that this builds
    actual = [
        batch for batch, _ in DataLoader(TransformedDataset(faces), 5, num_workers=2, timeout=60)
    ]
    torch.testing.assert_close(torch.cat(actual), expected, atol=1e-3, rtol=0)
