"""RapidOCR and silero-vad, with hipwright in place of ONNX Runtime."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from conftest import existing
from PIL import Image, ImageDraw, ImageFont

import hipwright

LINES = ["The ferry leaves at dawn", "Platform 27"]


def on_both_runtimes(python: Path | str, client: str, file: Path) -> list[Any]:
    packages = [str(Path(hipwright.__file__).parents[1]), sysconfig.get_path("purelib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(packages)}
    script = Path(__file__).with_name("clients.py")
    commands = ([python, script, runtime, client, file] for runtime in ("onnxruntime", "hipwright"))
    return [json.loads(subprocess.check_output(it, env=environment)) for it in commands]


def test_rapidocr_reads_the_same_text(tmp_path: Path) -> None:
    image = Image.new("RGB", (400, 128), "white")
    font = ImageFont.load_default(28)
    ImageDraw.Draw(image).multiline_text((20, 15), "\n".join(LINES), "black", font, spacing=24)
    image.save(tmp_path / "sign.png")
    theirs, ours = on_both_runtimes(sys.executable, "read", tmp_path / "sign.png")
    assert ours["text"] == theirs["text"] == LINES
    assert ours["boxes"] == theirs["boxes"]


def test_silero_vad_finds_the_same_speech(models: Path, tmp_path: Path) -> None:
    python = existing("HIPWRIGHT_TORCH_PYTHON", ".tools/torch/bin/python")
    # Piper's voice, from 22,050 samples a second to 16,000, twice between silences.
    voice = onnx.numpy_helper.to_array(
        onnx.load_tensor(models / "piper/test_data_set_0/output_0.pb")
    )
    voice = np.interp(np.arange(0, voice.size, 22050 / 16000), np.arange(voice.size), voice.ravel())
    silence = np.zeros(12000)
    np.save(tmp_path / "audio.npy", np.concatenate([silence, voice] * 2 + [silence], dtype="f"))
    theirs, ours = on_both_runtimes(python, "listen", tmp_path / "audio.npy")
    assert ours == theirs
    assert len(ours) >= 2 and ours[0]["start"] > len(silence) / 2
