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


@pytest.fixture
def models(pytestconfig: pytest.Config) -> Path:
    """The folder that `models/fetch.py` fills."""
    folder = Path(os.environ.get("HIPWRIGHT_MODELS", pytestconfig.rootpath / "models"))
    if not (folder / "minilm").is_dir():
        assert os.environ.get("HIPWRIGHT_REQUIRE_ALL") != "1", f"{folder} lacks the models"
        pytest.skip(f"{folder} lacks the models; scripts/test sets them up")
    return folder
