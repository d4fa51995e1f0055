"""Run another project, unchanged, on one runtime, and print what it finds as JSON.

Usage: python clients.py onnxruntime|hipwright read|listen FILE
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np


def read(image: str) -> object:
    import rapidocr

    # Naming the models that its wheel holds keeps it from looking for them on the network.
    folder = Path(rapidocr.__file__).with_name("models")
    parts = ("Det", "Cls", "Rec")
    paths = {f"{it}.model_path": str(next(folder.glob(f"*_{it.lower()}_*.onnx"))) for it in parts}
    result = rapidocr.RapidOCR(params=paths | {"Det.limit_side_len": 128})(image)
    return {"text": result.txts, "boxes": result.boxes.tolist()}


def listen(audio: str) -> object:
    import silero_vad
    import torch

    model = silero_vad.load_silero_vad(onnx=True)
    return silero_vad.get_speech_timestamps(torch.from_numpy(np.load(audio)), model)


if __name__ == "__main__":
    runtime, client, file = sys.argv[1:]
    sys.modules["onnxruntime"] = importlib.import_module(runtime)
    print(json.dumps({"read": read, "listen": listen}[client](file)))
