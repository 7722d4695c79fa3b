"""Normalise subject names and file names, which systems and users spell in different ways."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from torchface.errors import InputError


def escape_undecodable(text: str) -> str:
    r"""Replace the bytes of a file name that are not UTF-8 by escapes such as `\xe9`."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def clean_name(name: object) -> str:
    """Return the canonical spelling of a name: in NFC, and without outer whitespace."""
    return unicodedata.normalize("NFC", escape_undecodable(str(name))).strip()


def get_name_key(name: object) -> str:
    """Return a key that is equal for names that differ only in case, spacing or Unicode form."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return re.sub(r"[\s\u200b-\u200d\ufeff]|(?<=\D)_(?=\D)|[.,;]$", "", text)


def find_spelling_errors(names: Iterable[object]) -> list[str]:
    """Return an error message for each group of names that may be spellings of one name."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[get_name_key(name)].append(repr(name))
    return [
        f"{' and '.join(group)} differ only in case or spacing: use one spelling if they mean "
        "the same, and distinct names otherwise"
        for group in spellings.values()
        if len(group) > 1
    ]


def normalize_labels(labels: Any) -> list[int | str | None]:
    """Convert labels to built-in integers or cleaned names, and missing ones to None."""
    return [_normalize_label(label) for label in _to_builtin(labels)]


def _to_builtin(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _normalize_label(label: Any) -> int | str | None:
    if isinstance(label := _to_builtin(label), list):
        if len(label) != 1:
            raise InputError(f"a label must be one name or number, not {len(label)} values")
        return _normalize_label(label[0])
    if pd.isna(label) is True:
        return None
    # One missing value turns a column of integers into floats.
    is_integer = type(label) is int or (isinstance(label, float) and label.is_integer())
    return int(label) if is_integer else clean_name(label)


def resolve_unicode_path(path: Path) -> Path:
    """Return `path` in the Unicode form that exists on disk. macOS stores NFD; users type NFC."""
    if path.exists() or path.parent == path:
        return path
    directory = resolve_unicode_path(path.parent)
    candidates = (directory / unicodedata.normalize(form, path.name) for form in ("NFC", "NFD"))
    return next(filter(os.path.lexists, candidates), path)
