"""The peers: each gives a case's outputs, and the milliseconds that a run takes."""

import time
from collections.abc import Callable

import numpy as np
import onnxruntime
import torch
from case import Case

# These read a count back from the device, which a CUDA graph cannot hold.
UNCAPTURABLE = {"NonZero", "NonMaxSuppression"}
RUNS = 30


def mean_ms(run: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    """As `hipwright test --time` does: runs queued one after another, and the best of 5 means."""
    means = []
    for _ in range(5):
        wait()
        start = time.perf_counter()
        for _ in range(RUNS):
            run()
        wait()
        means.append((time.perf_counter() - start) * 1e3 / RUNS)
    return min(means)


class OnnxRuntime:
    def __init__(self, case: Case, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(case.model().SerializeToString(), options)
        self.inputs = case.inputs()

    def outputs(self) -> list[np.ndarray]:
        return self.session.run(None, self.inputs)

    def milliseconds(self) -> float:
        return mean_ms(self.outputs)


class PyTorch:
    """Eager kernels replayed as a CUDA graph, so that Python does not count. TF32 is off."""

    def __init__(self, case: Case) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        tensors = [torch.from_numpy(array).cuda() for array in case.arrays()]
        self.run = lambda: case.in_torch(*tensors)
        self.can_replay = case.node.op_type not in UNCAPTURABLE

    def outputs(self) -> list[np.ndarray]:
        results = self.run()
        return [y.cpu().numpy() for y in (results if isinstance(results, tuple) else [results])]

    def milliseconds(self) -> float:
        self.run()
        return replay_ms(self.run) if self.can_replay else mean_ms(self.run, torch.cuda.synchronize)


def replay_ms(run: Callable[[], object]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        graph.capture_begin()
        run()
        graph.capture_end()
        return mean_ms(graph.replay, torch.cuda.synchronize)


def copy_ms(moved: int) -> float:
    """A kernel that moves this many bytes, half in and half out. `copy_` in a graph is slower."""
    source, target = torch.zeros(2, moved // 1024, 128, device="cuda")
    return replay_ms(lambda: torch.neg(source, out=target))
