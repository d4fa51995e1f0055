"""Write the CPU benchmark's models as ONNX test-data folders, with ONNX Runtime's outputs.

Usage: python benches/cpu/workloads.py FOLDER [WORKLOAD...]
"""

import argparse
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download

sys.path.insert(0, str(Path(__file__).parents[2] / "models"))
import fetch
from fetch import Inputs, noise


def whole_numbers(low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, shape)


def minilm(file: str, batch: int, length: int, model: Path) -> list[Inputs]:
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), model)
    ids = whole_numbers(1000, 30000, batch, length)
    return [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}]


def first(write: fetch.Writer, model: Path) -> list[Inputs]:
    return write(model)[:1]


def mobilenet(model: Path) -> list[Inputs]:
    """Seeded weights, with batch norms fitted to the input so that activations keep their scale."""
    torch.manual_seed(0)
    network, image = torchvision.models.mobilenet_v2(), noise(1, 3, 224, 224)
    torch.optim.swa_utils.update_bn([torch.from_numpy(image)], network)
    arguments = (torch.from_numpy(image),)
    torch.onnx.export(network.eval(), arguments, model, input_names=["image"], dynamo=False)
    return [{"image": image}]


class DecodingStep(torch.nn.Module):
    """One token of a language model, with its cache as plain tensors."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="eager"
        )

    def forward(
        self, token: torch.Tensor, position: torch.Tensor, *past: torch.Tensor
    ) -> list[torch.Tensor]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(token, position_ids=position, past_key_values=cache).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


def distilgpt2(model: Path) -> list[Inputs]:
    past = {f"past_{number}": noise(1, 12, 127, 64) for number in range(12)}
    inputs = {"token": np.array([[464]]), "position": np.array([[127]]), **past}
    torch.onnx.export(
        DecodingStep("distilbert/distilgpt2").eval(),
        tuple(map(torch.from_numpy, inputs.values())),
        model,
        input_names=list(inputs),
        dynamic_axes={name: {2: "past"} for name in past},
        dynamo=False,
    )
    return [inputs]


WORKLOADS: dict[str, Callable[[Path], list[Inputs]]] = {
    "minilm_1x16": partial(minilm, "model", 1, 16),
    "minilm_1x128": partial(minilm, "model", 1, 128),
    "minilm_8x128": partial(minilm, "model", 8, 128),
    "minilm_int8": partial(minilm, "model_quantized", 1, 128),
    "resnet50": partial(first, fetch.resnet50),
    "mobilenet_v2": mobilenet,
    "ocr_detector": partial(first, fetch.MODELS["ocr_detector"]),
    "ocr_recogniser": partial(first, fetch.MODELS["ocr_recogniser"]),
    "piper": partial(first, fetch.piper),
    "silero_vad": partial(first, partial(fetch.silero, file="silero_vad_16k_op15")),
    "distilgpt2_step": distilgpt2,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(WORKLOADS)}")
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.workloads or WORKLOADS:
        if not (args.folder / name).exists():
            fetch.write_folder(args.folder / name, WORKLOADS[name])
        print(args.folder / name)


if __name__ == "__main__":
    main()
