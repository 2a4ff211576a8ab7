"""Time rigfit's header reader against the gguf package's, on Kimi-K2.5's shapes: python -m scripts.bench_header

The file is sparse, with a vocabulary of 163,840 tokens and as many merges. The goal is 100 times the speed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from gguf_tools.header import DEFAULT_ALIGNMENT, padded
from runtime.models.opening import open_model

GOAL = 100


def write_kimi(path: Path) -> None:
    model = open_model("example:kimi-k2.5")
    writer = gguf.GGUFWriter(path, model.architecture)
    for key, value in model.metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    tokens = [f"w{number:x}" for number in range(model.vocab_size)]
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.NORMAL.value] * len(tokens))
    writer.add_token_merges([f"{token[0]} {token[1:]}" for token in tokens])
    for tensor in model.tensors:
        kind = gguf.GGMLQuantizationType(tensor.type.id)
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.float32), tensor.size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    sizes = [path.stat().st_size, *(tensor.size for tensor in model.tensors)]
    with path.open("r+b") as file:
        file.truncate(sum(padded(size, DEFAULT_ALIGNMENT) for size in sizes))


def median_seconds(action: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of GGUFReader; rigfit gets five times as many")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kimi.gguf")
        write_kimi(path)
        ours = median_seconds(lambda: open_model(str(path)), 5 * runs)
        theirs = median_seconds(lambda: gguf.GGUFReader(path), runs)
    print(f"rigfit {ours * 1000:.0f} ms, GGUFReader {theirs:.1f} s: {theirs / ours:.0f} times as fast (goal: {GOAL})")
    return 0 if theirs / ours >= GOAL else 1


if __name__ == "__main__":
    sys.exit(main())
