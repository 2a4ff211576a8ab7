"""Make a real embedder or reranker as a GGUF, from a BERT model's safetensors, without torch.

    python -m lab.convert_bert embedder minilm.gguf
    rigfit serve minilm.gguf

For any other model, use llama.cpp's convert_hf_to_gguf.py.
"""

import argparse
import functools
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

from lab.cache import made

MODELS = {
    "embedder": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
# A reranker's score is its classifier's output for the pooled first token (src/llama-graph.cpp, build_pooling).
_RERANKER_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def engine_tensors(folder: Path, blocks: int, *, reranker: bool) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the weights under the engine's names."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, blocks)
    for name, weights in load_file(folder / "model.safetensors").items():
        stem, _, suffix = name.removeprefix("bert.").rpartition(".")
        if stem in _RERANKER_HEAD:
            if reranker:
                yield f"{_RERANKER_HEAD[stem]}.{suffix}", weights
        elif suffix != "position_ids":
            yield f"{names[stem]}.{suffix}", weights


def add_shapes(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_causal_attention(False)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    """WordPiece marks the pieces that continue a word, and the engine those that start one."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    numbers: dict[str, int] = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    texts, types = [], []
    for text in sorted(numbers, key=numbers.__getitem__):
        types.append(gguf.TokenType.CONTROL if text in special else gguf.TokenType.NORMAL)
        starts_word = text not in special and not text.startswith("##")
        texts.append(f"\u2581{text}" if starts_word else text.removeprefix("##"))
    writer.add_tokenizer_model("bert")
    writer.add_token_list(texts)
    writer.add_token_types(types)
    writer.add_bos_token_id(numbers["[CLS]"])
    writer.add_eos_token_id(numbers["[SEP]"])
    writer.add_sep_token_id(numbers["[SEP]"])
    writer.add_unk_token_id(numbers["[UNK]"])
    writer.add_pad_token_id(numbers["[PAD]"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)


def convert(kind: str, output: Path) -> None:
    """Download one of MODELS, and write it in F16."""
    repository, reranker = MODELS[kind], kind == "reranker"
    folder = Path(snapshot_download(repository, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, "bert", use_temp_file=True)
    writer.add_name(repository.split("/")[1])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_pooling_type(gguf.PoolingType.RANK if reranker else gguf.PoolingType.MEAN)
    add_shapes(writer, config)
    add_tokenizer(writer, folder)
    for name, weights in engine_tensors(folder, config["num_hidden_layers"], reranker=reranker):
        exact = weights.ndim == 1 or name.startswith(("position_embd", "token_types"))  # the engine adds these in F32
        writer.add_tensor(name, weights.astype(np.float32 if exact else np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def bert_model(kind: str) -> Path:
    """Return the lab's "embedder" or "reranker", which is made on first use."""
    edition = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:12]
    name = MODELS[kind].split("/")[1]
    return made(f"models/{edition}/{name}-F16.gguf", functools.partial(convert, kind))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=MODELS)
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; name a new file")
    convert(options.kind, options.output)
    print(options.output)


if __name__ == "__main__":
    main()
