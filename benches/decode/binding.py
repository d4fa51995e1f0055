"""Time decoding through Python's I/O binding, as benches/decode.rs does through Rust.

Usage: python benches/decode/binding.py FOLDER FORM
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import hipwright

BANDWIDTH = 3.35e12
MOST_ERROR = 1e-2


class Decoder:
    def __init__(self, session: hipwright.InferenceSession, prompt: list[int]) -> None:
        self.session, self.binding, self.length = session, session.io_binding(), 0
        inputs = {it.name: it.shape or [] for it in session.get_inputs()}
        self.has_positions = "position_ids" in inputs
        self.pasts = [name for name in inputs if name.startswith("past")]
        for name in self.pasts:
            empty = np.zeros(
                (1, int(inputs[name][1] or 0), 0, int(inputs[name][3] or 0)), np.float16
            )
            self.binding.bind_cpu_input(name, empty)
        for output in session.get_outputs():
            self.binding.bind_output(output.name, "cuda")
        self.feed(prompt)
        self.binding.bind_output("logits")

    def feed(self, tokens: list[int]) -> hipwright.OrtValue:
        binding, first = self.binding, self.length
        self.length += len(tokens)
        binding.bind_cpu_input("input_ids", np.array([tokens]))
        binding.bind_cpu_input("attention_mask", np.ones((1, self.length), np.int64))
        if self.has_positions:
            binding.bind_cpu_input("position_ids", np.arange(first, self.length)[None])
        self.session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for name, present in zip(self.pasts, presents, strict=True):
            binding.bind_ortvalue_input(name, present)
        return logits


def main(folder: Path, form: str) -> None:
    session = hipwright.InferenceSession(folder / form / "model.onnx")
    facts = json.loads((folder / "facts.json").read_text())
    for prompt in facts["prompts"]:
        tokens, steps = facts["tokens"], facts["steps"]
        expected = np.fromfile(folder / f"logits_{prompt}.f32", np.float32).reshape(steps, -1)
        found = np.ones(expected.shape, np.float16)
        # The first pass warms up.
        for _ in range(2):
            decoder = Decoder(session, tokens[:prompt])
            start = time.perf_counter()
            for step in range(steps):
                found[step] = decoder.feed([tokens[prompt + step]]).numpy()[0, 0]
            mean = (time.perf_counter() - start) / steps
        error = (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
        if not error <= MOST_ERROR:
            sys.exit(f"after {prompt} tokens the error is {error}")
        read = facts["weight_bytes"] + facts["bytes_per_position"] * (prompt + steps // 2)
        print(
            f"after {prompt} tokens: {mean * 1e6:.0f} us a token, "
            f"{read / mean / BANDWIDTH:.1%} of the bandwidth, error {error:.1e}",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
