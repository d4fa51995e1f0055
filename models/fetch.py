"""Fetch pretrained models and write them as ONNX test-data folders, with ONNX Runtime's outputs.

Usage: python models/fetch.py [--into FOLDER] [MODEL...]
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import resnet
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Inputs = dict[str, np.ndarray]

SENTENCES = [
    "The ferry leaves at dawn.",
    "A compiler that sees the whole graph can choose the layout of every intermediate tensor.",
    "Knead the dough for ten minutes, cover it, and let it rise somewhere warm. " * 9,
]


def minilm(model: Path) -> list[Inputs]:
    """A sentence encoder whose batch size and sequence length are symbolic."""
    repository = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), model)
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))

    def encode(sentences: list[str], length: int) -> Inputs:
        tokenizer.enable_padding(length=length)
        tokenizer.enable_truncation(length)
        rows = tokenizer.encode_batch(sentences)
        return {
            "input_ids": np.array([row.ids for row in rows], np.int64),
            "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
            "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
        }

    return [encode(SENTENCES[2:], 128), encode(SENTENCES, 37), encode(SENTENCES[:2], 7)]


def resnet50(model: Path) -> list[Inputs]:
    """An image classifier whose batch size is symbolic and whose batch norms are not folded."""
    weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    onnx.save(resnet.from_weights(weights), model)
    random = np.random.default_rng(0)
    return [{"image": random.standard_normal((n, 3, 224, 224), np.float32)} for n in (1, 2)]


MODELS: dict[str, Callable[[Path], list[Inputs]]] = {"minilm": minilm, "resnet50": resnet50}


def write_data_sets(folder: Path, data_sets: list[Inputs]) -> None:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    for number, inputs in enumerate(data_sets):
        data = folder / f"test_data_set_{number}"
        data.mkdir()
        ordered = {info.name: inputs[info.name] for info in session.get_inputs()}
        names = [info.name for info in session.get_outputs()]
        outputs = dict(zip(names, session.run(names, inputs), strict=True))
        for side, tensors in ("input", ordered), ("output", outputs):
            for position, (name, array) in enumerate(tensors.items()):
                tensor = onnx.numpy_helper.from_array(array, name)
                onnx.save_tensor(tensor, data / f"{side}_{position}.pb")


def write_folder(destination: Path, write_model: Callable[[Path], list[Inputs]]) -> None:
    """The folder appears only once it is whole, so an interrupted fetch can be run again."""
    with tempfile.TemporaryDirectory(dir=destination.parent) as scratch:
        folder = Path(scratch) / destination.name
        folder.mkdir()
        write_data_sets(folder, write_model(folder / "model.onnx"))
        folder.rename(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument("--into", type=Path, default=Path(__file__).parent)
    args = parser.parse_args()
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"unknown models {sorted(unknown)}: choose from {list(MODELS)}")
    onnxruntime.disable_telemetry_events()
    args.into.mkdir(parents=True, exist_ok=True)
    for name in args.models or MODELS:
        if not (args.into / name).exists():
            write_folder(args.into / name, MODELS[name])
        print(args.into / name)


if __name__ == "__main__":
    main()
