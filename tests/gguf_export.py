"""Writes a Hugging Face folder as a GGUF file, by the conventions of llama.cpp's converter."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf_conventions import ARCHITECTURES, architecture_keys, converted, rope_tensors
from transformers import AutoModelForCausalLM


def export_gguf(
    folder: Path,
    path: Path,
    matrix_type: str = "F32",
    metadata: Mapping[str, Any] | None = None,
    split_max_tensors: int = 0,
    extra_tensors: Mapping[str, np.ndarray] | None = None,
) -> Path:
    """`metadata` adds or replaces keys. The vocabulary and chat template are included if the folder is SmolLM2's."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    name = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]]
    writer = gguf.GGUFWriter(path, name, split_max_tensors=split_max_tensors)
    keys = {f"{name}.{key}": value for key, value in architecture_keys(model.config).items()} | dict(metadata or {})
    add_keys(writer, keys)
    if (folder / "tokenizer.json").exists():
        add_smollm_vocabulary(writer, folder)
    for tensor, values in (*tensors(model), *(extra_tensors or {}).items()):
        kind = gguf.GGMLQuantizationType[matrix_type if is_matrix(tensor, values.ndim) else "F32"]
        writer.add_tensor(tensor, gguf.quants.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    finish(writer)
    return path


def is_matrix(name: str, dimensions: int) -> bool:
    return dimensions > 1 and "ffn_gate_inp" not in name and "conv1d" not in name


def add_keys(writer: gguf.GGUFWriter, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, value_type(value))


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def value_type(value: Any) -> gguf.GGUFValueType:
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def tensors(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, tensor in model.state_dict().items():
        for gguf_name, values in converted(model.config, name, tensor.float()):
            yield gguf_name, values.numpy()
    yield from rope_tensors(model.config)


def add_smollm_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int = 0) -> None:
    """With fillers up to `size` tokens."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    text_of = {token: text for text, token in tokenizer["model"]["vocab"].items()}
    kind_of = {added["id"]: gguf.TokenType.CONTROL for added in tokenizer["added_tokens"]}
    tokens = range(max(size, len(text_of)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_add_bos_token(False)
    writer.add_token_list([text_of.get(token, f"Ġfiller{token}") for token in tokens])
    writer.add_token_types([kind_of.get(token, gguf.TokenType.NORMAL) for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)
