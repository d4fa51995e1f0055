"""Write a Llama in the com.microsoft operators, as ONNX Runtime's model builder lays it out."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
import torch
import transformers
from onnx import TensorProto, helper

MICROSOFT = "com.microsoft"


class Graph:
    """Nodes, with weights that go straight to a file."""

    def __init__(self, data: BinaryIO) -> None:
        self.data = data
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []

    def weight(self, tensor: torch.Tensor) -> str:
        name, start = f"weight{len(self.weights)}", self.data.tell()
        tensor.half().contiguous().numpy().tofile(self.data)
        weight = TensorProto(name=name, data_type=TensorProto.FLOAT16, dims=tensor.shape)
        weight.data_location = TensorProto.EXTERNAL
        place = {
            "location": Path(self.data.name).name,
            "offset": start,
            "length": 2 * tensor.numel(),
        }
        for key, value in place.items():
            weight.external_data.add(key=key, value=str(value))
        self.weights.append(weight)
        return name

    def several(self, op: str, inputs: list[str], outputs: list[str], **attributes: object) -> None:
        domain, _, name = op.rpartition(".")
        node = helper.make_node(name, inputs, outputs, outputs[0], domain=domain)
        node.attribute.extend(helper.make_attribute(*it) for it in attributes.items())
        self.nodes.append(node)

    def one(self, op: str, *inputs: str, **attributes: object) -> str:
        name = f"{op}{len(self.nodes)}"
        self.several(op, list(inputs), [name], **attributes)
        return name

    def integers(self, value: int | list[int]) -> str:
        return self.one("Constant", value=onnx.numpy_helper.from_array(np.array(value, np.int64)))

    def linear(self, x: str, *layers: torch.nn.Linear) -> str:
        return self.one("MatMul", x, self.weight(torch.cat([it.weight for it in layers]).T))

    def skip_norm(self, x: str, added: str, norm: torch.nn.Module) -> tuple[str, str]:
        """The normalised sum, and the sum."""
        normal, total = f"normal{len(self.nodes)}", f"sum{len(self.nodes)}"
        self.several(
            f"{MICROSOFT}.SkipSimplifiedLayerNormalization",
            [x, added, self.weight(norm.weight)],
            [normal, "", "", total],
            epsilon=norm.variance_epsilon,
        )
        return normal, total


def add_layers(g: Graph, model: transformers.LlamaForCausalLM) -> None:
    config, body = model.config, model.model
    positions = torch.arange(config.max_position_embeddings)
    angles = torch.outer(positions.float(), body.rotary_emb.inv_freq)
    tables = [g.weight(angles.cos()), g.weight(angles.sin())]
    seen = g.one("Sub", g.one("ReduceSum", "attention_mask", g.integers([1])), g.integers([1]))
    total = g.one("Gather", g.one("Shape", "attention_mask"), g.integers(1))
    lengths = [g.one("Cast", it, to=TensorProto.INT32) for it in (seen, total)]

    x = g.one("Gather", g.weight(body.embed_tokens.weight), "input_ids")
    norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
    scale = g.weight(norms[0].weight)
    y = g.one("SimplifiedLayerNormalization", x, scale, epsilon=config.rms_norm_eps)
    for number, layer in enumerate(body.layers):
        attention, mlp = layer.self_attn, layer.mlp
        packed = g.linear(y, attention.q_proj, attention.k_proj, attention.v_proj)
        past, present = (
            [f"{prefix}.{number}.{part}" for part in ("key", "value")]
            for prefix in ("past_key_values", "present")
        )
        g.several(
            f"{MICROSOFT}.GroupQueryAttention",
            [packed, "", "", *past, *lengths, *tables],
            [f"mixed{number}", *present],
            num_heads=config.num_attention_heads,
            kv_num_heads=config.num_key_value_heads,
            do_rotary=1,
        )
        added = g.linear(f"mixed{number}", attention.o_proj)
        y, x = g.skip_norm(x, added, layer.post_attention_layernorm)
        gate, up = g.linear(y, mlp.gate_proj), g.linear(y, mlp.up_proj)
        gated = g.one("Mul", g.one("Mul", gate, g.one("Sigmoid", gate)), up)
        y, x = g.skip_norm(x, g.linear(gated, mlp.down_proj), norms[number + 1])
    g.several("MatMul", [y, g.weight(model.lm_head.weight.T)], ["logits"])


def write_contrib(model: transformers.LlamaForCausalLM, path: Path) -> None:
    config = model.config
    with path.with_suffix(".data").open("wb") as data:
        g = Graph(data)
        add_layers(g, model)

    def caches(prefix: str, length: str) -> list[onnx.ValueInfoProto]:
        shape = ["batch", config.num_key_value_heads, length, config.head_dim]
        return [
            helper.make_tensor_value_info(f"{prefix}.{n}.{part}", TensorProto.FLOAT16, shape)
            for n in range(config.num_hidden_layers)
            for part in ("key", "value")
        ]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "total"]),
        *caches("past_key_values", "past"),
    ]
    logits = ["batch", "sequence", config.vocab_size]
    outputs = [
        helper.make_tensor_value_info("logits", TensorProto.FLOAT16, logits),
        *caches("present", "total"),
    ]
    graph = helper.make_graph(g.nodes, "llama", inputs, outputs, g.weights)
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid(MICROSOFT, 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
