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
