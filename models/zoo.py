"""Export many architectures with seeded weights and symbolic sizes, as ONNX test-data folders.

Usage: python models/zoo.py [--into FOLDER] [MODEL...]

It needs torchvision besides what export.py needs, and no network. The transformers of export.py
have their full size; the others are cut down to two narrow layers.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from export import Axes, Function, export, transformers_from, with_both_exporters
from fetch import Inputs, main, noise

Options = dict[str, object]
# The inputs of the first data set, which is exported, or of the second.
InputMaker = Callable[[bool], Inputs]

FULL_SIZES = {
    "google/vit-base-patch16-224": {"num_labels": 1000},
    "distilbert/distilgpt2": {"n_layer": 6},
}
# Each architecture takes those of these that it has.
NARROW = {
    **dict.fromkeys(["hidden_size", "d_model", "embedding_size", "n_embd"], 32),
    **dict.fromkeys(["intermediate_size", "d_ff", "hidden_dim", "ffn_dim"], 48),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 48),
    **dict.fromkeys(["num_hidden_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(
        ["num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"], 4
    ),
    **{"num_decoder_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "d_kv": 8},
    # Wider than usual, so that attention is far from uniform.
    **{"initializer_range": 0.15, "init_std": 0.15, "vocab_size": 99, "pad_token_id": 1},
}


def seeded(kind: transformers.PreTrainedModel, name: str, **options: str) -> torch.nn.Module:
    torch.manual_seed(0)
    return kind(kind.config_class(**FULL_SIZES.get(name, {}), **options)).eval()


def text(is_first: bool) -> Inputs:
    ids = np.random.default_rng(0).integers(3, 99, (2, 9) if is_first else (3, 14))
    mask = np.ones_like(ids)
    mask[1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def two_texts(is_first: bool) -> Inputs:
    inputs = text(is_first)
    return inputs | {"decoder_input_ids": inputs["input_ids"][:, 4:].copy()}


def images(is_first: bool) -> Inputs:
    return {"pixel_values": noise(2, 3, 64, 96) if is_first else noise(1, 3, 128, 64)}


def squares(is_first: bool) -> Inputs:
    return {"pixel_values": noise(2 if is_first else 1, 3, 224, 224)}


def sound(is_first: bool) -> Inputs:
    return {"input_values": noise(2, 4000) if is_first else noise(1, 6333)}


def exported(network: Function, make: InputMaker, model: Path, dynamo: bool) -> list[Inputs]:
    """The axes on which the two data sets differ are symbolic."""
    first, second = make(True), make(False)
    axes: Axes = {
        name: {
            axis: f"n{a}_{b}"
            for axis, (a, b) in enumerate(zip(first[name].shape, second[name].shape, strict=True))
            if a != b
        }
        for name in first
    }
    # Batch norms take the statistics of this input, or a deep network's outputs would vanish.
    for module in network.eval().modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 0.9
    with torch.no_grad():
        network(*map(torch.from_numpy, first.values()))
    export(network, first, axes, model, dynamo)
    return [first, second]


def transformer(
    kind: str, make: InputMaker, options: Options, model: Path, dynamo: bool
) -> list[Inputs]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind)
    names = {config.attribute_map.get(name, name): value for name, value in NARROW.items()}
    narrow = {name: value for name, value in names.items() if name in vars(config)}
    config = transformers.AutoConfig.for_model(kind, **narrow | options, use_cache=False)

    def forward(network: torch.nn.Module, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [network(**dict(zip(make(True), tensors, strict=True)))[0]]

    return exported(
        Function(transformers.AutoModel.from_config(config), forward), make, model, dynamo
    )


def vision(
    name: str, make: InputMaker, options: Options, model: Path, dynamo: bool
) -> list[Inputs]:
    def forward(network: torch.nn.Module, image: torch.Tensor) -> list[torch.Tensor]:
        result = network(image)
        return list(result.values()) if isinstance(result, dict) else [result]

    torch.manual_seed(0)
    network = torchvision.models.get_model(name, num_classes=7, **options)
    return exported(Function(network, forward), make, model, dynamo)


SPEECH: Options = {
    "conv_dim": [16] * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
STAGES: Options = {"depths": [1, 1, 2, 1], "hidden_sizes": [8, 16, 40, 32]}
BACKBONE = transformers.ResNetConfig(**STAGES, embedding_size=8, out_features=["stage4"])
TRANSFORMERS: list[tuple[str, InputMaker, Options]] = [
    *((kind, text, {}) for kind in ("bert", "distilbert", "roberta", "mpnet", "albert")),
    *((kind, text, {}) for kind in ("llama", "qwen3", "gemma2", "phi", "bloom", "opt", "gpt_neox")),
    *((kind, two_texts, {}) for kind in ("t5", "bart", "marian")),
    *((kind, sound, SPEECH) for kind in ("wav2vec2", "wavlm")),
    ("deberta-v2", text, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    ("modernbert", text, {"local_attention": 4}),
    ("dinov2", images, {"patch_size": 16}),
    ("beit", squares, {"use_relative_position_bias": True}),
    ("clip_vision_model", squares, {}),
    ("convnextv2", images, STAGES),
    ("segformer", images, STAGES | {"num_attention_heads": [1, 2, 5, 8]}),
    ("swinv2", squares, {"embed_dim": 12, "depths": [2, 2], "num_heads": [2, 3]}),
    ("mobilevit", images, {"hidden_sizes": [16, 24, 32], "initializer_range": 0.02}),
    ("detr", images, {"backbone_config": BACKBONE, "num_queries": 9}),
]
VISION: list[tuple[str, InputMaker, Options]] = [
    *((name, images, {}) for name in ("efficientnet_b0", "shufflenet_v2_x0_5", "squeezenet1_1")),
    ("googlenet", images, {"aux_logits": False, "init_weights": False}),
    ("lraspp_mobilenet_v3_large", images, {"weights_backbone": None}),
]

if __name__ == "__main__":
    small = {row[0]: partial(transformer, *row) for row in TRANSFORMERS}
    small |= {row[0]: partial(vision, *row) for row in VISION}
    full = {f"seeded_{name}": write for name, write in transformers_from(seeded).items()}
    models = full | with_both_exporters(dict(small))
    # PyTorch 2.11 cannot decompose it.
    del models["t5_dynamo"]
    main(models, __doc__)
