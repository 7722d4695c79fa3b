"""Manifests as users and spreadsheets save them."""

import re
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import are_faces_equal, run_verification, write_dataset

from torchface import InputError, load_faces
from torchface.data import tables

NAMES = {"p0": "007", "p1": "NA", "p2": "Zoë", "p3": "1.50"}


@pytest.fixture
def manifest(tmp_path):
    return write_dataset(tmp_path, NAMES, eyes=True, subject_count=4, images_per_subject=4)


def use_decimal_commas(text):
    return re.sub(r"(\d)\.(\d+)(?=;\d|\n)", r"\1,\2", text.replace(",", ";"))


def edit_header(change):
    return lambda text: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bars": lambda text: text.replace(",", "|"),
    "decimal commas": use_decimal_commas,
    "quoted decimal commas": lambda text: text.replace("9.25", '"9,25"').replace("12.5", '"12,5"'),
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "header case": edit_header(lambda line: line.upper().replace("_", " ").replace(",", " , ")),
    "long names": edit_header(
        lambda line: line.replace("reye", "Right Eye").replace("leye", "left-eye")
    ),
    "viewer's side": edit_header(
        lambda h: h.replace("reye", "#").replace("leye", "reye").replace("#", "leye")
    ),
    "blank rows": lambda text: text.replace("\np1/", "\n\n,,,\np1/") + "\n\n",
    "title": lambda text: 'Faces, 5" prints; by subject\n\n' + text,
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "backslashes": lambda text: text.replace("/", "\\"),
    "spaces": lambda text: text.replace(",", ", ").replace("NA,", "NA ,"),
    "trailing separators": lambda text: text.replace("\n", ",,\n"),
    "index column": lambda text: "".join(
        f"{n or ''},{line}" for n, line in enumerate(text.splitlines(True))
    ),
    "all quoted": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "Gallery": lambda text: text.replace("gallery", "Gallery"),
    "decomposed": lambda text: text.replace("Zoë", unicodedata.normalize("NFD", "Zoë"), 1),
}


@pytest.mark.parametrize("change", VARIANTS)
def test_variants_give_the_clean_result(manifest, change):
    variant = manifest.with_name("variant.csv")
    variant.write_bytes(VARIANTS[change](manifest.read_text()).encode())
    assert are_faces_equal(manifest, variant)
    assert sorted(set(load_faces(variant).labels)) == sorted(NAMES.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.replace("9.25", "9,25", 1), "row 2: more cells"),
        (lambda t: t.replace("9.25", '"9,250"', 1), "row 2: reye_x is '9,250', which is ambiguous"),
        (lambda t: t.replace("9.25", "left", 1), "row 2: reye_x is 'left', not a number"),
        (lambda t: t.replace("9.25", "", 1), r"row 2 \(p0/0.png\): the eye positions are missing"),
        (lambda t: t.replace("9.25", "inf", 1), "row 2 .*a landmark is infinite"),
        (lambda t: t.replace("9.25", "30", 1), r"row 2 .*named the other way round"),
        (lambda t: t.replace("23.5", "40", 1), r"row 2 .*outside the 32×32 image"),
        (lambda t: t.replace("9.25,12.5,23.5,11.75", ".3,.4,.7,.4"), "landmarks in pixels"),
        (lambda t: t.replace("leye_y", "other"), "need the columns leye_y"),
        (lambda t: t.replace("reye", "eye1").replace("leye", "eye2"), "columns named reye_x"),
        (lambda t: t.replace("subject", "who"), "no header with the columns path, subject"),
        (lambda t: t.replace("site", "Subject"), "two columns are named subject"),
        (lambda t: t.replace(",007,", ",,", 1), "row 2 .*subject is empty"),
        (lambda t: t.replace(",007,", ',"007,', 1), "quotation mark"),
        (lambda t: t.split("\n")[0], "no rows"),
        (lambda t: t.replace("p0/3", "p0/0"), "same image, in the gallery and among the probes"),
        (lambda t: t.replace("p1/0", "p0/0"), "same image, filed under different subjects"),
    ],
)
def test_errors_name_their_row_and_cause(manifest, change, message):
    manifest.write_text(change(manifest.read_text()))
    with pytest.raises(InputError, match=message):
        load_faces(manifest)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_named(manifest, encoding):
    manifest.write_bytes(manifest.read_text().encode(encoding))
    with pytest.raises(InputError, match="not UTF-8"):
        load_faces(manifest)


def test_all_errors_are_reported_at_once(manifest):
    text = manifest.read_text().replace("p1/1", "p1/gone").replace("Zoë,gallery", "Zoë,probe")
    manifest.write_text("A title\n" + text.replace("23.5", "99", 1))
    with pytest.raises(InputError, match=r": 3 \w+\n") as caught:
        run_verification(manifest)
    assert "row 3 (p0/0.png): a landmark lies outside" in str(caught.value)
    assert "row 8 (p1/gone.png): no such file" in str(caught.value)
    assert "row 11 (p2/0.png): Zoë has no gallery image" in str(caught.value)


@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_COLUMNS"])
def test_limits(manifest, limit, monkeypatch):
    monkeypatch.setattr(tables, limit, 5)
    with pytest.raises(InputError, match="the limit"):
        load_faces(manifest)


def test_a_huge_file_is_rejected_without_reading(manifest):
    with manifest.open("r+b") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="bytes, the limit"):
        load_faces(manifest)


@pytest.mark.parametrize(
    "cells", [["1,234.5", "2.25"], ["1.234,5", "2,25"], ["1 234,5", "2,250"], ["1234.5", "225e-2"]]
)
def test_numbers(cells):
    values, errors = tables.parse_numbers(pd.DataFrame({"x": cells}))
    assert (values["x"].tolist(), errors) == ([1234.5, 2.25], [])


def test_formulas_stay_text_in_spreadsheets(tmp_path):
    table = pd.DataFrame({"name": ["=1+1", "@a", "-b", "c=d"], "score": [-1.5, 2, 3, 4]})
    tables.write_table(table, tmp_path / "a.csv")
    lines = (tmp_path / "a.csv").read_text().split()
    assert lines[1:] == ["'=1+1,-1.5", "'@a,2.0", "'-b,3.0", "c=d,4.0"]


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
@pytest.mark.parametrize("rotated_count", [1, 16])
def test_rotated_images_with_a_mouth_are_aligned_upright(manifest, quarter_turns, rotated_count):
    table = pd.read_csv(manifest, keep_default_na=False).assign(mouth_x=16.0, mouth_y=26.0)
    table.to_csv(manifest, index=False)
    expected = load_faces(manifest, size=32, equalize=False).images
    for row in range(rotated_count):
        path = manifest.parent / table.loc[row, "path"]
        Image.fromarray(np.rot90(np.array(Image.open(path)), quarter_turns)).save(path)
        for name in ["reye", "leye", "mouth"] * quarter_turns:
            x, y = table.loc[row, [f"{name}_x", f"{name}_y"]]
            table.loc[row, [f"{name}_x", f"{name}_y"]] = y, 31 - x
    table.to_csv(manifest, index=False)
    torch.testing.assert_close(load_faces(manifest, size=32, equalize=False).images, expected)
