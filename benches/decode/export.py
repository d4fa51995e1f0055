"""Write a Llama with seeded weights as exporters write it, and PyTorch's logits for seeded tokens.

Usage: python benches/decode/export.py FOLDER [--size 1b|tiny] [FORM...]

Each form becomes FOLDER/FORM/model.onnx. FOLDER/facts.json has the tokens. For each prompt
length N, FOLDER/logits_N.f32 has the logits after each of the next tokens, computed in f32 from
the f16 weights.
"""

import argparse
import json
import multiprocessing as mp
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import transformers
from contrib import write_contrib

# The first is Llama 3.2 1B.
SIZES = {
    "1b": {"hidden": 2048, "wide": 8192, "layers": 16, "heads": 32, "shared": 8, "words": 128256},
    "tiny": {"hidden": 256, "wide": 512, "layers": 2, "heads": 4, "shared": 2, "words": 1000},
}
PROMPTS = {"1b": [16, 2048, 8192], "tiny": [3, 250]}
STEPS = {"1b": 128, "tiny": 8}
# With SDPA, TorchScript's exporter turns all but the first layer into f32.
FORMS = ["dynamo-sdpa", "dynamo-eager", "torchscript-eager", "contrib"]


def llama(size: str, attention: str = "sdpa") -> transformers.LlamaForCausalLM:
    counts = SIZES[size]
    config = transformers.LlamaConfig(
        hidden_size=counts["hidden"],
        intermediate_size=counts["wide"],
        num_hidden_layers=counts["layers"],
        num_attention_heads=counts["heads"],
        num_key_value_heads=counts["shared"],
        vocab_size=counts["words"],
        max_position_embeddings=PROMPTS[size][-1] + STEPS[size],
        attn_implementation=attention,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).half()
    model.to_empty(device="cpu").requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)

    def fill(seed: int, weight: torch.Tensor) -> None:
        mean, spread = (1.0, 0.1) if weight.dim() == 1 else (0.0, weight.shape[1] ** -0.5)
        noise = torch.rand(weight.shape, generator=torch.Generator().manual_seed(seed))
        weight.copy_(noise.sub_(0.5).mul_(12**0.5 * spread).add_(mean))

    weights = list(model.parameters())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fill, range(len(weights)), weights))
    return model.eval()


class Step(torch.nn.Module):
    """The model, with its cache as plain tensors."""

    def __init__(self, model: transformers.LlamaForCausalLM) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, places: torch.Tensor, past: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, past[::2], past[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(ids, mask, places, cache, use_cache=True).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


def write_traced(model: transformers.LlamaForCausalLM, path: Path, dynamo: bool) -> None:
    config = model.config
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim).half() for _ in parts]
    ids, mask = torch.ones(2, 3).long(), torch.ones(2, 8).long()
    new, cached = {0: "batch", 1: "sequence"}, {0: "batch", 2: "past"}
    axes = {"input_ids": new, "attention_mask": {0: "batch", 1: "total"}, "position_ids": new}
    shapes = (*axes.values(), [cached] * len(parts))
    axes |= {f"past_key_values.{part}": cached for part in parts}
    torch.onnx.export(
        Step(model).eval(),
        (ids, mask, torch.arange(5, 8).repeat(2, 1), past),
        str(path),
        input_names=list(axes),
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamo=dynamo,
        verbose=False,
        **({"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": axes}),
    )


def write_form(folder: Path, size: str, form: str) -> None:
    warnings.simplefilter("ignore")
    path = folder / form / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if form == "contrib":
        write_contrib(llama(size), path)
    else:
        exporter, attention = form.split("-")
        write_traced(llama(size, attention), path, exporter == "dynamo")
    print("wrote", path, flush=True)


def write_expected(folder: Path, size: str) -> None:
    model = llama(size).to("cuda" if torch.cuda.is_available() else "cpu").float()
    config, steps = model.config, STEPS[size]
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=PROMPTS[size][-1] + steps)
    for prompt in PROMPTS[size]:
        ids = torch.from_numpy(tokens[None, : prompt + steps]).to(model.device)
        logits = model(ids, logits_to_keep=steps, use_cache=False).logits
        logits.cpu().numpy().tofile(folder / f"logits_{prompt}.f32")
    cached = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    facts = {
        "tokens": tokens.tolist(),
        "prompts": PROMPTS[size],
        "steps": steps,
        "weight_bytes": 2 * model.num_parameters(exclude_embeddings=True),
        "bytes_per_position": 2 * cached,
    }
    (folder / "facts.json").write_text(json.dumps(facts))
    print("wrote the logits", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("forms", nargs="*", default=FORMS, help=", ".join(FORMS))
    parser.add_argument("--size", choices=SIZES, default="1b")
    given = parser.parse_intermixed_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with mp.get_context("fork").Pool(len(given.forms) + 1) as pool:
        jobs = [pool.apply_async(write_expected, (given.folder, given.size))]
        jobs += [pool.apply_async(write_form, (given.folder, given.size, it)) for it in given.forms]
        for job in jobs:
            job.get()


if __name__ == "__main__":
    main()
