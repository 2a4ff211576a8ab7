"""The keys and tensor shapes of some model families, as the engine's loaders in src/models/ expect them."""

from gguf_tools.families.deepseek import deepseek2, deepseek4, kimi_linear
from gguf_tools.families.parts import Blueprint, Shapes, Size
from gguf_tools.families.plain import gemma3, gemma4, gpt_oss, llama, qwen3moe
from gguf_tools.families.qwen import qwen4exp, qwen35

__all__ = [
    "Blueprint",
    "Shapes",
    "Size",
    "deepseek2",
    "deepseek4",
    "gemma3",
    "gemma4",
    "gpt_oss",
    "kimi_linear",
    "llama",
    "qwen3moe",
    "qwen4exp",
    "qwen35",
]
