"""PyTorch's tensors, on a real GPU: `pytest -m torch`."""

import graphs
import pytest

import hipwright

pytestmark = pytest.mark.torch

# About 50 ms of a GPU's clock, for which a missing wait would run ahead.
DELAY = 100_000_000


def test_tensors_pass_both_ways_without_a_copy_and_in_stream_order() -> None:
    import torch

    session = hipwright.InferenceSession(graphs.DOUBLE)
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            x = torch.zeros(1 << 20, device="cuda")
            assert hipwright.DeviceArray(x).data_ptr() == x.data_ptr()
            session.run(None, {"x": x})
            torch.cuda._sleep(DELAY)
            x += 3
            (result,) = session.run(None, {"x": x})
            y = torch.from_dlpack(result)
            assert y.is_cuda and y.data_ptr() == result.data_ptr()

            torch.cuda._sleep(DELAY)
            total = y.sum()
            del y, result
            session.run(None, {"x": torch.zeros(1 << 20)})
            assert total.item() == 6 * len(x)


def test_an_asynchronous_run_writes_a_tensor_without_waiting() -> None:
    import torch

    program = hipwright.parse_onnx_buffer(graphs.DOUBLE)
    program.compile(hipwright.get_target("gpu"), offload_copy=False)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        x, y = torch.zeros(2, 1 << 20, device="cuda")
        for value in 1, 2, 3:
            torch.cuda._sleep(DELAY)
            x.fill_(value)
            program.run_async({"x": x, "main:#output_0": y}, stream.cuda_stream, "ihipStream_t")
            is_waiting = not stream.query()
            assert y.sum().item() == 2 * value * len(x)
        assert is_waiting


def test_views_are_copied_or_refused() -> None:
    import torch

    session, x = hipwright.InferenceSession(graphs.DOUBLE), torch.arange(9.0, device="cuda")
    assert torch.equal(torch.from_dlpack(session.run(None, {"x": x[1:]})[0]), 2 * x[1:])
    with pytest.raises(ValueError, match="contiguous"):
        session.run(None, {"x": x[::2]})


def test_other_types_and_empty_tensors_pass_both_ways() -> None:
    import torch

    for dtype in torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2:
        for shape in (), (0, 3), (2, 3):
            x = torch.ones(shape, device="cuda").to(dtype)
            y = torch.from_dlpack(hipwright.DeviceArray(x))
            assert y.dtype == dtype and torch.equal(y.float(), x.float())


def test_a_symbolic_size_may_pass_32_bit_indices() -> None:
    import torch

    model = graphs.model("g (uint8[n] x) => (uint8[n] y) { y = Add(x, x) }")
    session = hipwright.InferenceSession(model)
    for length in 5, (1 << 31) + 1000, 7:
        x = torch.randint(100, (length,), dtype=torch.uint8, device="cuda")
        assert torch.equal(torch.from_dlpack(session.run(None, {"x": x})[0]), x + x)
