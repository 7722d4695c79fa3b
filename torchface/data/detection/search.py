"""Detect every face in a batch of images, in two stages.

The first stage proposes candidates in the whole image. The second refines each candidate in
upright views of known scale, where YuNet is far more accurate. A real face gives the same landmarks
in every view, unlike noise, furniture or a head without a face.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchface.backend.linalg import matmul
from torchface.backend.precision import disable_autocast
from torchface.data.detection.geometry import MIRRORED, Face, fit_eyes, to_complex, to_coordinates
from torchface.data.detection.network import MIN_INPUT_SIDE, Detections, Network
from torchface.errors import AcquisitionError
from torchface.image import align_eyes, resize

# The first stage. An input side is the longer side of the image that the network receives.
FIRST_INPUT_SIDE, FULL_FRAME_INPUT_SIDE, MAX_INPUT_SIDE = 320, 96, 2560
MIN_INPUT_SCALE = 24 / 40  # a face of 40 pixels, the smallest supported, is easy to detect at 24
MIN_CANDIDATE_SCORE = 0.45
NMS_THRESHOLD = 0.3  # the intersection over union above which two boxes are one face
MAX_CANDIDATES = 32  # per image
SINGLE_PASS_INPUT_SIDES = (320, 640, 160)  # tried in this order

# The second stage.
VIEW_SIDE = 160
VIEW_CENTRE = (VIEW_SIDE - 1) / 2
VIEW_EYE_DISTANCES = (37, 49)  # in pixels; each gives a view and its mirror image
EYES_ABOVE_CENTRE = 0.35  # this and the next three are in eye distances
MAX_BOX_OFFSET = 0.6  # a box further from the view's centre belongs to a neighbouring face
MAX_SPREAD = 0.11  # of the views' landmarks. Faces stay under 0.1, other objects mostly over 0.2
CONVERGENCE_TOLERANCE = 0.15  # if the eyes move further, the views are extracted again
MIN_CONFIDENCE = 0.78  # the views' mean score minus their spread. Most faces reach 0.85
MAX_INVERTED_CONFIDENCE = 0.935  # an upside-down face that is taken for upright reaches 0.926
MIN_ROTATED_CONFIDENCE = 0.72  # before refinement
DECISIVE_SPREAD_RATIO = 0.7  # of the rotated to the upright face. Upright faces of LFW reach 0.8
MAX_UPRIGHT_ROLL = 45  # degrees
TILT = np.exp(1j * np.radians(20))
MIN_SCORE_TO_ITERATE = 0.4
MAX_ITERATIONS = 3
SOFTMAX_TEMPERATURE = 0.03  # anchors within about this of the best score contribute landmarks
MAX_GAIN = 4  # for a dark face


def detect_faces(network: Network, images: Tensor) -> list[list[Face]]:
    """Return the faces in each of the `(B, 1, H, W)` images, whose pixels run from 0 to 255."""
    faces: list[list[Face]] = [[] for _ in range(len(images))]
    for input_side in _list_input_sides(max(images.shape[2:])):
        if not (rows := [row for row, detected in enumerate(faces) if not detected]):
            break
        remaining = images[rows] if len(rows) < len(images) else images
        indices, landmarks = _select_candidates(detect_candidates(network, remaining, input_side))
        candidate_rows = np.array(rows)[indices]
        for start in range(0, len(indices), len(images)):  # each candidate copies its image
            chunk = slice(start, start + len(images))
            confirmed = _confirm_faces(network, images[candidate_rows[chunk]], landmarks[chunk])
            for row, face in zip(candidate_rows[chunk], confirmed, strict=True):
                if face and not any(_is_same_face(face, other) for other in faces[row]):
                    faces[row].append(face)
    return faces


def _list_input_sides(longer_side: int) -> list[int]:
    """Return the input sides to try in turn. Most images need only the first."""
    sides = [min(FIRST_INPUT_SIDE, max(longer_side, 2 * FULL_FRAME_INPUT_SIDE))]
    while sides[-1] < min(MAX_INPUT_SIDE, longer_side * MIN_INPUT_SCALE):
        sides.append(2 * sides[-1])
    return [sides[0], FULL_FRAME_INPUT_SIDE, *sides[1:]]


def _resize_input(images: Tensor, input_side: int) -> tuple[Tensor, np.ndarray]:
    """Return the resized and padded images, and the factors that scale x and y back."""
    size = np.array(images.shape[2:])
    height, width = (max(1, round(side * input_side / size.max())) for side in size.tolist())
    padding = 0, max(0, MIN_INPUT_SIDE - width), 0, max(0, MIN_INPUT_SIDE - height)
    return pad(resize(images, (height, width)), padding), size[::-1] / (width, height)


def detect_candidates(network: Network, images: Tensor, input_side: int) -> Detections:
    """Run the network at `input_side`. The result is in the pixels of `images`."""
    inputs, _ = _resize_input(images, input_side)
    gain = 255 / inputs.amax((2, 3), keepdim=True).clamp_min(1)  # for a dark image
    score, *geometry = network(inputs * gain)
    return Detections(score, *(field * (max(images.shape[2:]) / input_side) for field in geometry))


def _select_candidates(detections: Detections) -> tuple[list[int], np.ndarray]:
    """Return the image index and the `(5,)` landmarks of each candidate, by descending score."""
    from kornia.geometry.bbox import nms  # importing torchvision's would take over a second

    indices = (detections.score > MIN_CANDIDATE_SCORE).nonzero()
    score, centre, size, landmarks = (field[indices.unbind(1)].cpu() for field in detections)
    boxes = torch.cat([centre - size / 2, centre + size / 2], 1)
    image_indices, selected = indices[:, 0].cpu(), []
    for image_index in image_indices.unique():
        (rows,) = (image_indices == image_index).nonzero(as_tuple=True)
        selected += rows[nms(boxes[rows], score[rows], NMS_THRESHOLD)[:MAX_CANDIDATES]].tolist()
    return image_indices[selected].tolist(), to_complex(landmarks[selected])


def _is_same_face(face: Face, other: Face) -> bool:
    distance = abs(face.landmarks.mean() - other.landmarks.mean())
    return distance < max(face.width, other.width) / 3


def _confirm_faces(network: Network, images: Tensor, landmarks: np.ndarray) -> list[Face | None]:
    """Return the face near each image's `(5,)` approximate landmarks, or None if there is none."""
    faces, confidences = refine_landmarks(network, images, fit_eyes(landmarks))
    uncertain = {
        row: face.eyes
        for row, face in enumerate(faces)
        if face and confidences[row] < MAX_INVERTED_CONFIDENCE
    }
    if rows := list(uncertain):
        eyes = np.stack(list(uncertain.values()))
        rotated_faces = _find_rotated_faces(network, images[rows], eyes, -1, confidences[rows])
        for index, face in rotated_faces.items():
            faces[rows[index]] = face
    return faces


def _find_rotated_faces(
    network: Network,
    images: Tensor,
    eyes: np.ndarray,
    rotation: complex | np.ndarray,
    upright_confidences: np.ndarray,
) -> dict[int, Face]:
    """By row, return the faces that are really rotated by about `rotation` from `eyes`.

    YuNet often takes an upside-down face for an upright one whose eyes are the mouth, and with as
    high a score. But only the true landmarks follow a tilt of the view, so that decides. A
    close result counts only if the rotated face also has the higher confidence.
    """
    rotated_eyes = _rotate_eyes(eyes, rotation)
    # The two larger views suffice to rule out most faces.
    landmarks, scores, _ = _detect_in_views(network, images, rotated_eyes, VIEW_EYE_DISTANCES[1:])
    rows = np.flatnonzero(scores - _measure_spread(landmarks) >= MIN_ROTATED_CONFIDENCE).tolist()
    if not rows:
        return {}
    faces, confidences = refine_landmarks(network, images[rows], rotated_eyes[rows])
    rotated_faces = {}
    for row, face, confidence in zip(rows, faces, confidences, strict=True):
        if face is None:
            continue
        if abs(np.angle(np.diff(face.eyes) / np.diff(eyes[row]), deg=True)) > MAX_UPRIGHT_ROLL:
            both_eyes, both_images = np.stack([face.eyes, eyes[row]]), images[[row, row]]
            tilted = [
                _detect_in_views(network, both_images, _rotate_eyes(both_eyes, tilt))[0]
                for tilt in (TILT, TILT.conjugate())
            ]
            spread, upright_spread = _measure_spread(np.concatenate(tilted))
            max_ratio = 1 if confidence > upright_confidences[row] else DECISIVE_SPREAD_RATIO
            if spread <= max_ratio * upright_spread:
                rotated_faces[row] = face
    return rotated_faces


def _rotate_eyes(eyes: np.ndarray, rotation: complex | np.ndarray) -> np.ndarray:
    """Rotate `(B, 2)` eyes about the centre of their face, by a complex factor."""
    centre = eyes.mean(1, keepdims=True) + 1j * EYES_ABOVE_CENTRE * np.diff(eyes)
    return centre + (eyes - centre) * rotation


def _measure_spread(landmarks: np.ndarray) -> np.ndarray:
    """Return the mean deviation of `(views, B, 5)` landmarks from their mean, in eye distances."""
    mean = landmarks.mean(0)
    return abs(landmarks - mean).mean((0, 2)) / abs(np.diff(fit_eyes(mean))[:, 0])


def refine_landmarks(
    network: Network, images: Tensor, eyes: np.ndarray
) -> tuple[list[Face | None], np.ndarray]:
    """Iterate from each image's `(2,)` approximate eyes. Return its face and a confidence."""
    faces: list[Face | None] = [None] * len(images)
    rows, confidences = np.arange(len(images)), np.zeros(len(images))
    for _ in range(MAX_ITERATIONS):
        view_landmarks, scores, widths = _detect_in_views(network, images[rows.tolist()], eyes)
        landmarks, spread = view_landmarks.mean(0), _measure_spread(view_landmarks)
        previous_eyes, eyes = eyes, fit_eyes(landmarks)
        confidences[rows] = scores - spread
        is_face = (spread < MAX_SPREAD) & (confidences[rows] >= MIN_CONFIDENCE)
        for index, row in enumerate(rows):
            faces[row] = (
                Face(landmarks[index], eyes[index], widths[index]) if is_face[index] else None
            )
        has_moved = (abs(eyes - previous_eyes) > CONVERGENCE_TOLERANCE * abs(np.diff(eyes))).any(1)
        if not (is_active := has_moved & (scores >= MIN_SCORE_TO_ITERATE)).any():
            break
        rows, eyes = rows[is_active], eyes[is_active]
    return faces, confidences


def _detect_in_views(
    network: Network,
    images: Tensor,
    eyes: np.ndarray,
    distances: tuple[int, ...] = VIEW_EYE_DISTANCES,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `(views, B, 5)` landmarks in the images, and the views' mean score and box width."""
    views = torch.stack([_extract_view(images, eyes, distance) for distance in distances])
    detections = network(torch.cat([views, views.flip(-1)]).flatten(0, 1))
    eye_distances = np.repeat(2 * distances, len(images))
    max_offset = MAX_BOX_OFFSET * torch.from_numpy(eye_distances).to(detections.score)[:, None]
    is_central = (detections.centre - VIEW_CENTRE).norm(dim=-1) < max_offset
    is_large = detections.size[..., 0] > 2 * max_offset  # a small box is an eye or a nostril
    scores = detections.score.where(is_central & is_large, 0)
    weights = (scores / SOFTMAX_TEMPERATURE).softmax(1)
    landmarks = to_complex(matmul(weights[:, None], detections.landmarks.flatten(2)).view(-1, 5, 2))
    box_widths = (detections.size[..., 0] * weights).sum(1)
    best_scores, widths = torch.stack([scores.amax(1), box_widths]).numpy(force=True)

    mirrored = slice(len(landmarks) // 2, None)
    landmarks[mirrored] = 2 * VIEW_CENTRE - landmarks[mirrored, MIRRORED].conj()
    # In units in which the eyes that the view was aligned by lie at 0 and 1.
    centred = (landmarks - VIEW_CENTRE * (1 + 1j)) / eye_distances[:, None]
    normalized = centred + 0.5 + EYES_ABOVE_CENTRE * 1j
    eye_vector, shape = np.diff(eyes), (-1, len(images))
    return (
        eyes[:, :1] + eye_vector * normalized.reshape(*shape, 5),
        best_scores.reshape(shape).mean(0),
        (widths / eye_distances).reshape(shape).mean(0) * abs(eye_vector[:, 0]),
    )


def _extract_view(images: Tensor, eyes: np.ndarray, eye_distance: int) -> Tensor:
    """Align the images by `eyes`, and scale the centre of each face to a mean of 128."""
    y = VIEW_CENTRE - EYES_ABOVE_CENTRE * eye_distance
    target = (VIEW_CENTRE - eye_distance / 2, y), (VIEW_CENTRE + eye_distance / 2, y)
    view = align_eyes(images, to_coordinates(eyes), VIEW_SIDE, target)
    inner = slice(*(round(VIEW_CENTRE + offset * eye_distance) for offset in (-0.75, 0.75)))
    gain = 128 / view[..., inner, inner].mean((2, 3), keepdim=True).clamp_min(128 / MAX_GAIN)
    return (view * gain).clamp_max_(255)


@torch.no_grad()
def detect_single_pass(network: Network, image: Tensor) -> Face:
    """Detect the one face in a `(1, 1, H, W)` image without refinement, as model format 1 did.

    The probes of such a model must be aligned as its gallery was, so a rotated face is rejected.
    """
    for input_side in SINGLE_PASS_INPUT_SIDES:
        inputs, scale = _resize_input(image, input_side)
        with disable_autocast(image.device):
            detector = network.get_single_pass_detector(inputs.device)
            boxes = detector(inputs.expand(-1, 3, -1, -1))[0].cpu()
        if len(boxes):
            break
    if len(boxes) != 1:
        raise AcquisitionError(f"{len(boxes)} faces found" if len(boxes) else "no face found")
    landmarks = to_complex((boxes[0, 4:14].view(5, 2) + 0.5) * torch.from_numpy(scale) - 0.5)
    # These landmarks give an imprecise scale, so the half turn is tried at two scales.
    eyes, rotations = fit_eyes(np.tile(landmarks, (4, 1))), np.array([[1j], [-1j], [-1], [-1.3]])
    is_sideways = abs(np.angle(landmarks[1] - landmarks[0], deg=True)) > MAX_UPRIGHT_ROLL
    images = image.expand(4, -1, -1, -1)
    if is_sideways or _find_rotated_faces(network, images, eyes, rotations, np.zeros(4)):
        raise AcquisitionError("no upright face found")
    return Face(landmarks, landmarks[:2], float((boxes[0, 2] - boxes[0, 0]) * scale[0]))
