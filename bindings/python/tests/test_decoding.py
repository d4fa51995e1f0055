"""Caches that stay on the GPU between runs, against ONNX Runtime."""

import graphs
import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import hipwright

pytestmark = pytest.mark.gpu

MODEL = graphs.model(
    """
    g (float[1, new, 128] qkv, float[1, 2, past, 16] k0, float[1, 2, past, 16] v0,
       int64[1, total] mask) => (float[1, new, 64] y, float[1, 2, ?, 16] k1, float[1, 2, ?, 16] v1)
       <int64 one = {1}, int64[1] ones = {1}> {
        shape = Shape(mask)
        length = Gather(shape, one)
        total = Cast <to = 6> (length)
        count = ReduceSum <keepdims = 0> (mask, ones)
        last = Sub(count, one)
        seen = Cast <to = 6> (last)
        y, k1, v1 = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
            qkv, "", "", k0, v0, seen, total)
    }""",
    '"" : 21, "com.microsoft" : 1',
)


@pytest.mark.parametrize("shared_length", [0, 16])
def test_caches_grow_or_are_updated_on_the_gpu(shared_length: int) -> None:
    session, oracle = hipwright.InferenceSession(MODEL), onnxruntime.InferenceSession(MODEL)
    random, binding = np.random.default_rng(0), session.io_binding()
    keys = values = np.zeros((1, 2, 0, 16), np.float32)
    start = np.zeros((1, 2, shared_length, 16), np.float32)
    caches = [hipwright.OrtValue.ortvalue_from_numpy(start, "cuda") for _ in "kv"]
    binding.bind_output("y")
    for new in 3, 1, 1, 1, 1, 1:
        total = keys.shape[2] + new
        feed: dict[str, np.ndarray] = {
            "qkv": random.standard_normal((1, new, 128), np.float32),
            "mask": np.ones((1, total), np.int64),
        }
        expected, keys, values = oracle.run(None, feed | {"k0": keys, "v0": values})
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name, cache in zip("kv", caches, strict=True):
            binding.bind_ortvalue_input(f"{name}0", cache)
            if shared_length:
                binding.bind_ortvalue_output(f"{name}1", cache)
            else:
                binding.bind_output(f"{name}1", "cuda")
        session.run_with_iobinding(binding)
        found, *caches = binding.get_outputs()
        assert_allclose(found.numpy(), expected, atol=1e-5)
        assert_allclose(caches[1].numpy()[:, :, :total], values)
        if total == 6:
            # Whoever takes an address finds dense rows there.
            shape, address = caches[0].shape(), caches[0].data_ptr()
            seen = hipwright.DeviceArray.from_pointer(address, shape, np.dtype(np.float32))
            assert_allclose(seen.numpy()[:, :, :total], keys)
