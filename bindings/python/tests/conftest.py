import os
from pathlib import Path

import numpy as np
import onnxruntime
import pytest


@pytest.fixture
def example(pytestconfig: pytest.Config) -> Path:
    return pytestconfig.rootpath / "models/example.onnx"


@pytest.fixture
def images() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((3, 3, 64, 64), np.float32)


@pytest.fixture
def expected(example: Path, images: np.ndarray) -> np.ndarray:
    return onnxruntime.InferenceSession(example).run(None, {"image": images})[0]


def existing(variable: str, default: str) -> Path:
    """The path that a variable names, or else one in the repository. The test skips without it."""
    path = Path(os.environ.get(variable, Path(__file__).parents[3] / default))
    if not path.exists():
        assert os.environ.get("HIPWRIGHT_REQUIRE_ALL") != "1", f"{path} is missing"
        pytest.skip(f"{path} is missing; scripts/test sets it up")
    return path


@pytest.fixture
def models() -> Path:
    return existing("HIPWRIGHT_MODELS", "models")
