"""Score a Parquet data set with Ray Data, on workers that each load one saved program.

Usage: python examples/ray_scoring.py PROGRAM INPUT_FOLDER OUTPUT_FOLDER [--workers N] [--gpus G]

The data has a column for each of the program's inputs. The result keeps the other columns, and has
one for each output. On a cluster, every node must reach all three paths.
"""

import argparse

import numpy as np
import ray.data

import hipwright

Batch = dict[str, np.ndarray]


class Scorer:
    """One worker. It keeps nothing between batches, so Ray can restart it and repeat a batch."""

    def __init__(self, program: str, threads: int) -> None:
        options = hipwright.SessionOptions(intra_op_num_threads=threads)
        self.session = hipwright.InferenceSession(program, options)
        self.inputs = [it.name for it in self.session.get_inputs()]
        self.outputs = [it.name for it in self.session.get_outputs()]

    def __call__(self, batch: Batch) -> Batch:
        results = self.session.run(None, {name: batch[name] for name in self.inputs})
        kept = {name: column for name, column in batch.items() if name not in self.inputs}
        return kept | dict(zip(self.outputs, results, strict=True))


def score(
    data: ray.data.Dataset,
    program: str,
    workers: int = 2,
    gpus: float = 0,
    batch_size: int = 64,
    scorer: type[Scorer] = Scorer,
) -> ray.data.Dataset:
    """Each worker gets one core and `gpus` GPUs."""
    return data.map_batches(
        scorer,
        fn_constructor_args=(program, 1),
        compute=ray.data.ActorPoolStrategy(size=workers),
        batch_size=batch_size,
        num_cpus=1,
        num_gpus=gpus,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "program", "input", "output":
        parser.add_argument(name)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpus", type=float, default=0, help="for each worker")
    given = parser.parse_args()
    data = ray.data.read_parquet(given.input)
    score(data, given.program, given.workers, given.gpus).write_parquet(given.output)


if __name__ == "__main__":
    main()
