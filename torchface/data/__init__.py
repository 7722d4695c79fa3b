"""From files, arrays and datasets to prepared faces."""

from torchface.data.faces import FaceBatch, Faces
from torchface.data.loading import load_faces, read_manifest

__all__ = ["FaceBatch", "Faces", "load_faces", "read_manifest"]
