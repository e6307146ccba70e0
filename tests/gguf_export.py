"""Writes a Hugging Face folder as a GGUF file, by the conventions of llama.cpp's converter."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "attention_factor": "yarn_attn_factor"}


def export_gguf(
    folder: Path,
    path: Path,
    matrix_type: str = "F32",
    metadata: Mapping[str, Any] | None = None,
    split_max_tensors: int = 0,
) -> Path:
    """`metadata` adds or replaces keys. The vocabulary and chat template are included if the folder is SmolLM2's."""
    config = AutoConfig.from_pretrained(folder)
    name = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]]
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split_max_tensors)
    keys = {f"{name}.{key}": value for key, value in architecture_keys(config).items()} | dict(metadata or {})
    for key, value in keys.items():
        writer.add_key_value(key, value, value_type(value))
    if (folder / "tokenizer.json").exists():
        add_smollm_vocabulary(writer, folder)
    for tensor, values in tensors(folder, config):
        kind = gguf.GGMLQuantizationType[matrix_type if values.ndim == 2 else "F32"]
        writer.add_tensor(tensor, gguf.quants.quantize(values, kind), raw_dtype=kind)
    finish(writer)
    return path


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def value_type(value: Any) -> gguf.GGUFValueType:
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def architecture_keys(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": head_size(config),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if getattr(config, "sliding_window", None):
        keys["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "yarn":
        keys["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        keys |= {f"rope.scaling.{key}": float(rope[own]) for own, key in YARN_KEYS.items() if own in rope}
    return keys


def tensors(folder: Path, config: Any) -> Iterator[tuple[str, np.ndarray]]:
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    size = head_size(config)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            values = tensor.float().numpy()
            if architecture == gguf.MODEL_ARCH.LLAMA and name.split(".")[-2] in ("q_proj", "k_proj"):
                side_by_side = np.arange(len(values)).reshape(-1, 2, size // 2).transpose(0, 2, 1).ravel()
                values = values[side_by_side]
            yield str(names.get_name(name, try_suffixes=(".weight", ".bias"))), values
    if config.rope_parameters["rope_type"] == "llama3":
        unscaled = config.rope_parameters["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        yield "rope_freqs.weight", (unscaled / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()


def add_smollm_vocabulary(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    text_of = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    kind_of = {added["id"]: gguf.TokenType.CONTROL for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([text_of[token] for token in range(len(text_of))])
    writer.add_token_types([kind_of.get(token, gguf.TokenType.NORMAL) for token in range(len(text_of))])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
