"""Export pretrained transformers with both of PyTorch's exporters, as ONNX test-data folders.

Usage: python models/export.py [--into FOLDER] [MODEL...]

It needs torch, transformers and onnxscript besides what fetch.py needs. zoo.py writes the same
models with seeded weights, which need no download.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from fetch import Inputs, Writer, main, noise

TOKENS = 32
# For each input, the names of its symbolic axes.
Axes = dict[str, dict[int, str]]
# Gives a network of a class, from its name on Hugging Face and its options.
Loader = Callable[..., torch.nn.Module]


def pretrained(kind: transformers.PreTrainedModel, name: str, **options: str) -> torch.nn.Module:
    return kind.from_pretrained(name, **options)


def export(network: torch.nn.Module, inputs: Inputs, axes: Axes, model: Path, dynamo: bool) -> None:
    arguments = tuple(map(torch.from_numpy, inputs.values()))
    shapes = tuple(dict.fromkeys(axes.get(name, ()), torch.export.Dim.DYNAMIC) for name in inputs)
    dynamic = {"dynamic_shapes": {"tensors": shapes}} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(
        network.eval(), arguments, model, input_names=list(inputs), dynamo=dynamo, **dynamic
    )


class Function(torch.nn.Module):
    """A function of a model and plain tensors."""

    def __init__(self, model: torch.nn.Module, function: Callable[..., list[torch.Tensor]]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.function(self.model, *tensors)


def vit(model: Path, dynamo: bool, load: Loader) -> list[Inputs]:
    network = load(transformers.ViTForImageClassification, "google/vit-base-patch16-224")
    data_sets = [{"image": noise(batch, 3, 224, 224)} for batch in (2, 1)]
    logits = Function(network, lambda network, image: [network(image).logits])
    export(logits, data_sets[0], {"image": {0: "batch"}}, model, dynamo)
    return data_sets


def filled(past: tuple[torch.Tensor, ...]) -> transformers.DynamicCache:
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    return cache


def contents(cache: transformers.DynamicCache) -> list[torch.Tensor]:
    return [part for layer in cache.layers for part in (layer.keys, layer.values)]


def decoder(
    step: Function, prompt: list[int], fixed: Inputs, cache: list[int], model: Path, dynamo: bool
) -> list[Inputs]:
    """Exports one step, and gives each step's inputs in greedy decoding from an empty cache."""
    parts, heads, size = cache

    def inputs(tokens: list[int], past: list[np.ndarray]) -> Inputs:
        positions = past[0].shape[2] + np.arange(len(tokens))
        named = {f"past_{number}": part for number, part in enumerate(past)}
        return {"tokens": np.array([tokens]), "positions": positions[None], **fixed, **named}

    example = inputs(prompt, [noise(1, heads, 7, size) for _ in range(parts)])
    axes: Axes = {name: {2: "past"} for name in example if name.startswith("past")}
    export(step, example, axes | {"tokens": {1: "new"}, "positions": {1: "new"}}, model, dynamo)
    data_sets = [inputs(prompt, [noise(1, heads, 0, size)] * parts)]
    while len(data_sets) < TOKENS:
        with torch.no_grad():
            logits, *past = step(*map(torch.from_numpy, data_sets[-1].values()))
        data_sets.append(inputs([int(logits[0, -1].argmax())], [part.numpy() for part in past]))
    return data_sets


def distilgpt2(model: Path, dynamo: bool, load: Loader) -> list[Inputs]:
    def step(network: torch.nn.Module, *tensors: torch.Tensor) -> list[torch.Tensor]:
        cache = filled(tensors[2:])
        logits = network(tensors[0], position_ids=tensors[1], past_key_values=cache).logits
        return [logits, *contents(cache)]

    network = load(
        transformers.GPT2LMHeadModel, "distilbert/distilgpt2", attn_implementation="eager"
    )
    return decoder(Function(network, step), [464, 26450, 5667], {}, [12, 12, 64], model, dynamo)


def whisper(load: Loader) -> torch.nn.Module:
    return load(
        transformers.WhisperForConditionalGeneration,
        "openai/whisper-tiny",
        attn_implementation="eager",
    )


def whisper_encoder(model: Path, dynamo: bool, load: Loader) -> list[Inputs]:
    encode = Function(whisper(load).get_encoder(), lambda network, sound: [network(sound)[0]])
    inputs = {"spectrogram": noise(1, 80, 3000) / 2}
    export(encode, inputs, {}, model, dynamo)
    return [inputs]


def whisper_decoder(model: Path, dynamo: bool, load: Loader) -> list[Inputs]:
    def step(network: torch.nn.Module, *tensors: torch.Tensor) -> list[torch.Tensor]:
        cache = transformers.EncoderDecoderCache(filled(tensors[3:]), transformers.DynamicCache())
        logits = network(
            decoder_input_ids=tensors[0],
            decoder_position_ids=tensors[1],
            encoder_outputs=(tensors[2],),
            past_key_values=cache,
        ).logits
        return [logits, *contents(cache.self_attention_cache)]

    network = whisper(load)
    with torch.no_grad():
        heard = network.get_encoder()(torch.from_numpy(noise(1, 80, 3000) / 2))[0].numpy()
    prompt = [50258, 50259, 50359, 50363]
    return decoder(Function(network, step), prompt, {"heard": heard}, [8, 6, 64], model, dynamo)


def with_both_exporters(writers: dict[str, Callable[..., list[Inputs]]]) -> dict[str, Writer]:
    return {
        f"{name}_{exporter}": partial(write, dynamo=exporter == "dynamo")
        for name, write in writers.items()
        for exporter in ("dynamo", "torchscript")
    }


def transformers_from(load: Loader) -> dict[str, Writer]:
    writers = vit, distilgpt2, whisper_encoder, whisper_decoder
    return with_both_exporters({write.__name__: partial(write, load=load) for write in writers})


if __name__ == "__main__":
    main(transformers_from(pretrained), __doc__)
