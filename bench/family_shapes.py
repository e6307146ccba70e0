#!/usr/bin/env python3
"""Writes a GGUF file with random weights in the shape of a published model, for timing only.

It needs the tests' packages, and tests/ in PYTHONPATH. The embedding and the head are always Q8_0.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import draft_layers
import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf_conventions import ARCHITECTURES, architecture_keys, converted, rope_tensors
from gguf_export import add_keys, add_smollm_vocabulary, finish, is_matrix
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM


def shape(family: str, layers: int, width: int, inner: int, heads: int, kv_heads: int, **more: Any) -> dict[str, Any]:
    return more | {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


SHAPES = {
    "gemma3-1b": shape("gemma3_text", 26, 1152, 6912, 4, 1, sliding_window=512, vocab_size=262144),
    "gemma4-e2b": shape(
        "gemma4_text",
        35,
        1536,
        6144,
        8,
        1,
        layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        final_logit_softcapping=30.0,
    ),
    "qwen3-30b-a3b": shape("qwen3_moe", 48, 2048, 6144, 32, 4, head_dim=128),
    "qwen3.5-0.8b": shape("qwen3_5_text", 24, 1024, 3584, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True),
}
E2B_ASSISTANT = {
    "hidden_size": 256,
    "intermediate_size": 2048,
    "num_attention_heads": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
}
POOL_BLOCKS = 100_003  # a prime, so that repeating the pool gives no two rows alike


@cache
def block_pool(kind: Type, deviation: float) -> np.ndarray:
    random = np.random.default_rng(0)
    if kind != Type.Q4_K:
        return np.asarray(gguf.quants.quantize(deviation * random.standard_normal((POOL_BLOCKS, 32), np.float32), kind))
    # The gguf package cannot round to Q4_K. These are uniform codes around 0, with every sub-block's scales at 63.
    blocks = random.integers(0, 256, (POOL_BLOCKS, 144), np.uint8)
    blocks[:, :4] = (np.array([1, 7.5]) * deviation / 63 / 4.6).astype(np.float16).view(np.uint8)
    blocks[:, 4:16] = 255
    return blocks


def random_tensor(
    name: str, size: torch.Size, kind: Type, tied: bool, random: np.random.Generator
) -> tuple[np.ndarray, Type]:
    if name.endswith(".ssm_a"):
        return np.full(size, -0.1, np.float32), Type.F32
    if name == "masked_embd_ordering":
        return random.permutation(size[0]).astype(np.float32), Type.F32
    if not is_matrix(name, len(size)):
        return (np.ones(size) if len(size) == 1 else 0.05 * random.standard_normal(size)).astype(np.float32), Type.F32
    if name in ("token_embd.weight", "output.weight"):
        kind = Type.Q8_0
    # A token's own embedding must outweigh what attention adds to all alike, or all would choose the same experts.
    pool = block_pool(kind, 8.0 if name == "token_embd.weight" and not tied else 0.02)
    blocks = np.roll(pool, random.integers(POOL_BLOCKS), axis=0)
    return np.resize(blocks, gguf.quant_shape_to_byte_shape(size, kind)), kind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("type", choices=["Q8_0", "Q4_0", "Q4_K"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--mtp", action="store_true", help="with Qwen3.5's layer for multi-token prediction")
    parser.add_argument("--assistant", choices=["clustered", "dense"], help="write E2B's assistant, with this head")
    args = parser.parse_args()

    config = AutoConfig.for_model(**SHAPES[args.shape] | ({"num_hidden_layers": args.layers} if args.layers else {}))
    with torch.device("meta"):
        if args.assistant:
            model = draft_layers.assistant_for(
                config, E2B_ASSISTANT, use_ordered_embeddings=args.assistant == "clustered"
            )
            architecture, config = draft_layers.ASSISTANT_ARCHITECTURE, model.config.text_config
            keys, tensors = draft_layers.assistant_keys(model.config), list(draft_layers.assistant_tensors(model))
        else:
            state = AutoModelForCausalLM.from_config(config).state_dict()
            architecture, keys = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]], architecture_keys(config)
            tensors = [each for name, empty in state.items() for each in converted(config, name, empty)]
        if args.mtp:
            keys |= draft_layers.mtp_keys(config)
            tensors += draft_layers.mtp_tensors(config, draft_layers.mtp_layer(config))
    writer = gguf.GGUFWriter(args.out, architecture, use_temp_file=True)
    add_keys(writer, {f"{architecture}.{key}": value for key, value in keys.items()})
    vocabulary = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json"])
    add_smollm_vocabulary(writer, Path(vocabulary), config.vocab_size)
    random = np.random.default_rng(0)
    for name, tensor in tensors:
        values, kind = random_tensor(name, tensor.shape, Type[args.type], config.tie_word_embeddings, random)
        writer.add_tensor(name, values, raw_dtype=kind)
    for name, values in rope_tensors(config):
        writer.add_tensor(name, values)
    finish(writer)


if __name__ == "__main__":
    main()
