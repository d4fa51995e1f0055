"""I/O binding in host memory, against ONNX Runtime's."""

from pathlib import Path
from types import ModuleType

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import hipwright


@pytest.mark.parametrize("ort", [hipwright, onnxruntime])
def test_bound_buffers_are_read_and_written_in_each_run(
    ort: ModuleType, example: Path, images: np.ndarray, expected: np.ndarray
) -> None:
    session = ort.InferenceSession(example, providers=["CPUExecutionProvider"])
    image, result = np.zeros_like(images), np.zeros_like(expected)
    binding = session.io_binding()
    binding.bind_input("image", "cpu", 0, np.float32, image.shape, image.ctypes.data)
    binding.bind_output("probabilities", "cpu", 0, np.float32, result.shape, result.ctypes.data)
    image[...] = images
    session.run_with_iobinding(binding)
    assert_allclose(result, expected, rtol=1e-4)

    binding.bind_ortvalue_input("image", ort.OrtValue.ortvalue_from_numpy(images[:1]))
    binding.clear_binding_outputs()
    binding.bind_output("probabilities")
    session.run_with_iobinding(binding)
    (value,) = binding.get_outputs()
    assert (value.shape(), value.data_type(), value.device_name()) == (
        [1, 10],
        "tensor(float)",
        "cpu",
    )
    assert_allclose(binding.copy_outputs_to_cpu()[0], expected[:1], rtol=1e-4)


def test_a_buffer_of_another_shape_is_refused(example: Path, images: np.ndarray) -> None:
    session = hipwright.InferenceSession(example, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("image", images[:1])
    buffer = hipwright.OrtValue.ortvalue_from_shape_and_type([3, 10], np.float32)
    binding.bind_ortvalue_output("probabilities", buffer)
    with pytest.raises(ValueError, match="does not suit"):
        session.run_with_iobinding(binding)
