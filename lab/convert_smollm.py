"""Make a real GGUF from SmolLM2-135M-Instruct's safetensors, without torch.

    python lab/convert_smollm.py smollm.gguf
    rigfit run smollm.gguf

With `--model granite` it converts Granite 3.1 1B-A400M, a small mixture of experts. For any other model, use
llama.cpp's convert_hf_to_gguf.py.

For Granite, all 242 tensors that this writes were found to be byte for byte those of that script's `--outtype q8_0`.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray

# The repository, and the engine's name for its pre-tokenizer (conversion/base.py, get_vocab_base_pre).
MODELS = {
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"),
    "granite": ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
}
Config = dict[str, Any]
Weights = NDArray[np.float32]


def read_safetensors(path: Path) -> Iterator[tuple[str, Weights]]:
    """The safetensors package cannot give BF16 to numpy. BF16 is the upper half of a float32."""
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    entries = json.loads(data[8:start].tobytes())
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        if entry["dtype"] != "BF16":
            raise ValueError(f"{path}: {name} is {entry['dtype']}, but only BF16 is read")
        first, last = entry["data_offsets"]
        halves = np.asarray(data[start + first : start + last]).view("<u2")
        yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def pair_rotary_rows(weights: Weights, heads: int) -> Weights:
    """Transformers rotates a head's first half against its second; the engine rotates neighbours."""
    return weights.reshape(heads, 2, -1, weights.shape[-1]).swapaxes(1, 2).reshape(weights.shape)


def engine_tensors(folder: Path, config: Config, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, Weights]]:
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for path in sorted(folder.glob("*.safetensors")):
        for name, weights in read_safetensors(path):
            if name.endswith("input_linear.weight"):
                block = name.split(".")[2]
                gate, up = np.split(weights, 2, axis=1)
                yield f"blk.{block}.ffn_gate_exps.weight", gate
                yield f"blk.{block}.ffn_up_exps.weight", up
                continue
            if name.endswith("q_proj.weight"):
                weights = pair_rotary_rows(weights, config["num_attention_heads"])
            elif name.endswith("k_proj.weight"):
                weights = pair_rotary_rows(weights, config["num_key_value_heads"])
            yield names[name.removesuffix(".weight")] + ".weight", weights


def add_shapes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if config["model_type"] == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, pre_tokenizer: str) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()} | added
    numbers = range(len(texts))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([texts[number] for number in numbers])
    writer.add_token_types([gguf.TokenType.CONTROL if number in added else gguf.TokenType.NORMAL for number in numbers])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def convert(model: str, output: Path) -> None:
    """Download one of MODELS, and write it as Q8_0."""
    repository, pre_tokenizer = MODELS[model]
    folder = Path(snapshot_download(repository, allow_patterns=["config.json", "tokenizer*.json", "*.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config["model_type"])
    writer = gguf.GGUFWriter(output, config["model_type"], use_temp_file=True)
    writer.add_name(repository.split("/")[1])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_shapes(writer, config)
    add_tokenizer(writer, folder, pre_tokenizer)
    for name, weights in engine_tensors(folder, config, architecture):
        exact = weights.ndim == 1 or "ffn_gate_inp" in name  # the engine keeps norms and routers in F32
        kind = gguf.GGMLQuantizationType.F32 if exact else gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the GGUF file to write")
    parser.add_argument("--model", choices=MODELS, default="smollm")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists; name a new file")
    if not options.output.parent.is_dir():
        parser.error(f"{options.output.parent} is not a folder")
    convert(options.model, options.output)
    print(options.output)


if __name__ == "__main__":
    main()
