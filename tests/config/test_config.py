import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from torchface import InputError
from torchface.config import (
    ImageSizeConfig,
    VerificationConfig,
    load_config,
    serialize_config,
    validate_settings,
)


def test_overrides_are_typed_and_names_stay_as_typed():
    config = load_config(
        "verification",
        [
            "methods=[pgpca,dgpca]", "components=[60,all]", "tests=[007,1.50,no]", "seed=3",
            "classifier.C=1e-2", "data.path=a #b: c", "false_match_rate=null", "degradations=blur",
        ],
    )  # fmt: skip
    assert (config.methods, config.components) == (["pgpca", "dgpca"], [60, "all"])
    assert (config.tests, config.degradations) == (["007", "1.50", "no"], ["blur"])
    assert (config.seed, config.classifier.C, config.false_match_rate) == (3, 0.01, None)
    assert config.data.path == Path("a #b: c").absolute()


def test_module_arguments_are_typed():
    overrides = ["features={module: a.b, arguments: {n: 3, on: true, name: x, weights: null}}"]
    arguments = load_config("verification", overrides).features.arguments
    assert arguments == {"n": 3, "on": True, "name": "x", "weights": None}


def test_numpy_values_equal_python_values():
    def build_settings(integer, real, sequence):
        return {
            "size": integer(32),
            "components": sequence([5, 6]),
            "tests": (integer(1), integer(2)),
            "fmr": real(0.25),
            "classifier": {"C": real(2), "class_weight": integer(3)},
            "data": {"landmarks": {"reye": sequence([1, 2]), "leye": (real(3), integer(4))}},
            "methods": [{"name": "a", "base": "pgpca", "bank": {"scales": integer(2)}}],
            "sweep": {"seed": sequence([1, 2])},
        }

    expected = validate_settings(VerificationConfig, build_settings(int, float, list))
    config = validate_settings(VerificationConfig, build_settings(np.uint8, np.float32, np.array))
    assert serialize_config(config) == serialize_config(expected)
    assert ImageSizeConfig(sizes=np.arange(10, 7, -1), half=np.False_).sizes == [8, 9, 10]


def get_error_message(*overrides):
    with pytest.raises(InputError) as caught:
        load_config("verification", overrides, "evaluate")
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("methods", "one of pca, fgpca, dgpca, pgpca, robust, wild, custom, or a variant, as in"),
        ("components", "a positive integer or 'all'"),
        ("classifier.class_weight", "'balanced', a positive number or null"),
        ("data.landmarks", "'auto', 'given', 'detect', 'none' or positions, as in"),
        ("features", "one of pixels, fiducial, downsampled"),
        ("device", "'auto', 'cpu', 'cuda' or 'cuda:N'"),
    ],
)
@pytest.mark.parametrize("value", ["gabor", "0", "-1.5", "nan", "true", "ALL", "1,5"])
def test_union_error_names_key_value_and_alternatives_once(key, expected, value):
    message = get_error_message(f"{key}={value}")
    assert message.startswith(f"{key}={value}: input should be {expected}")
    assert message.count("should be") == 1


@pytest.mark.parametrize("value", ["[]", "[[a]]", "[a, b]", "{a: 1}", "[{a: [1]}]", "x", "-1"])
def test_no_error_shows_a_pydantic_type(value):
    for key in VerificationConfig.model_fields.keys() - {"sweep"}:
        try:
            load_config("verification", [f"{key}={value}"])
        except InputError as error:
            assert str(error).startswith(key)  # noqa: PT017 (a value is valid for some keys)
            pattern = r"literal\[|function-|constrained-|<class|instance of|tagged|validation"
            assert not re.search(pattern, str(error))  # noqa: PT017


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("componets=[5]", "componets: unknown key (did you mean components?)"),
        ("data.pth=x", "data.pth: unknown key (did you mean path?)"),
        ("data.landmarks.rey=[1,2]", "data.landmarks.rey: unknown key (did you mean reye?)"),
        ("features.modul=x", "features.modul: unknown key (did you mean module?)"),
        ("methods=[pca, {name: x}]", "methods[1].base: field required"),
        (
            "methods=[{name: x, base: pgpca, bank: {scale: 2}}]",
            "methods[0].bank.scale: unknown key (did you mean scales?)",
        ),
        (
            "methods=[{name: x, base: pgpca, bank: {scales: 0}}]",
            "methods[0].bank.scales=0: input should be greater than or equal to 1",
        ),
        (
            "data.landmarks={reye: 1, leye: [2, 3]}",
            "data.landmarks.reye=1: input should be two numbers, [x, y]",
        ),
        ("classifier.C=1,5", "classifier.C=1,5: input should be a valid number"),
        ("classifier=3", "classifier=3: input should be a mapping with keys of scorer, C, loss"),
        ("bank.wavelets=[]", "bank.wavelets=[]: value should have at least 1 item"),
        ("seed", "expected key=value, got 'seed'"),
        ("tests=[a", "tests=[a, line 1: not valid YAML"),
        (
            "study=size",
            "study must be one of verification, wavelets, image_size, frequency_tuning, not",
        ),
        ("split.column=shot", "split: column and gallery must be set together"),
    ],
)
def test_error_message(override, expected):
    assert get_error_message(override).startswith(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_encodings_and_line_endings(encoding, tmp_path):
    (tmp_path / "a.yaml").write_bytes("tests: [Zoë]\r\nseed: 4  \r\n\r\n".encode(encoding))
    config = load_config(tmp_path / "a.yaml")
    assert (config.tests, config.seed) == (["Zoë"], 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"seed: 1\nseed: 2\n", "line 2.*duplicate key"),
        (b"data:\n\tpath: x\n", "line 2"),
        (b"- a\n", "key: value"),
        (b"", "key: value"),
        (b"tests: [Zo\xeb]\n", "UTF-8"),
        (b"#" * (2**20 + 1), "too large"),
    ],
    ids=["duplicate", "tab", "list", "empty", "latin-1", "oversized"],
)
def test_invalid_file_error_names_the_cause(content, message, tmp_path):
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "a.yaml")


def test_help_and_configs_do_not_import_torch():
    code = (
        "import sys, contextlib; from torchface import config; config.load_config('train')\n"
        "from torchface.commands.main import main\n"
        "with contextlib.suppress(SystemExit): main(['--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "evaluate" in process.stdout
