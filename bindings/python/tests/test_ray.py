"""The Ray Data example, on a cluster of our own that listens only on loopback."""

import os
import runpy
import signal
from pathlib import Path
from typing import Any

import graphs
import numpy as np
import pyarrow
import pytest
from numpy.testing import assert_array_equal

import hipwright

ROWS = 512


def test_no_row_is_lost_when_a_worker_is_killed(
    tmp_path: Path, pytestconfig: pytest.Config, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Despite its name, this keeps Ray on loopback on Linux too.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file Ray probes the clouds' metadata services, even with statistics off.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    import ray.data

    example = runpy.run_path(str(pytestconfig.rootpath / "examples/ray_scoring.py"))
    program, victim = hipwright.parse_onnx_buffer(graphs.DOUBLE), tmp_path / "victim"
    program.compile(hipwright.get_target("cpu"))
    hipwright.save(program, saved := str(tmp_path / "double.hwp"))

    scorer: Any = example["Scorer"]

    class Doomed(scorer):
        def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
            if ROWS // 2 in batch["id"] and not victim.exists():
                victim.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch) | {"worker": np.full(len(batch["id"]), os.getpid())}

    ray.init(
        "local", num_cpus=3, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20
    )
    try:
        ids = np.arange(ROWS).reshape(-1, 32)
        blocks = [pyarrow.table({"id": it, "x": it.astype(np.float32)}) for it in ids]
        scored = example["score"](ray.data.from_arrow(blocks), saved, batch_size=32, scorer=Doomed)
        rows = sorted(scored.take_all(), key=lambda row: row["id"])
    finally:
        ray.shutdown()
    assert_array_equal([row["y"] for row in rows], 2 * np.arange(ROWS))
    assert victim.exists() and len({row["worker"] for row in rows} | {int(victim.read_text())}) >= 2
