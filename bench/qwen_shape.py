#!/usr/bin/env python3
"""Writes a model of Qwen3-0.6B's shape, with Qwen's real vocabulary and random weights. Needs PYTHONPATH=tests."""

import argparse
from pathlib import Path

import torch
import vocabularies
from transformers import AutoConfig, AutoModelForCausalLM

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    config = AutoConfig.for_model(
        "qwen3", num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, **sizes
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    source = vocabularies.package_file("qwen-agent", "qwen_agent/utils/qwen.tiktoken")
    pattern = vocabularies.published_pattern("qwen-agent", "qwen_agent/utils/tokenization_qwen.py", "PAT_STR")
    vocabularies.convert_tiktoken(source, pattern, "qwen2", ["<|endoftext|>", "<|im_end|>", "<|im_start|>"], folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


if __name__ == "__main__":
    main()
