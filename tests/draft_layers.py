"""Qwen3.5's layer for multi-token prediction and Gemma 4's assistants: generated weights, GGUF forms and references."""

import copy
import json
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from generated_models import randomize
from gguf_conventions import Keys, architecture_keys, converted, rope_tensors
from gguf_export import add_keys, finish
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

Tensors = Iterator[tuple[str, torch.Tensor]]

ASSISTANT_ARCHITECTURE = "gemma4-assistant"
MTP_NAMES = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}
ASSISTANT_NAMES = {
    "pre_projection.weight": "nextn.pre_projection.weight",
    "post_projection.weight": "nextn.post_projection.weight",
    "masked_embedding.centroids.weight": "masked_embd_centroids.weight",
    "masked_embedding.token_ordering": "masked_embd_ordering",
}


def mtp_layer(config: Any) -> Any:
    """transformers has none for Qwen3.5, so this is its text model with one layer, under the checkpoints' names."""
    own = copy.deepcopy(config)
    own.layer_types, own.num_hidden_layers = ["full_attention"], 1
    layer, width = AutoModel.from_config(own), config.hidden_size
    del layer.embed_tokens
    layer.fc = torch.nn.Linear(2 * width, width, bias=False)
    layer.pre_fc_norm_embedding, layer.pre_fc_norm_hidden = copy.deepcopy(layer.norm), copy.deepcopy(layer.norm)
    return layer.eval()


def add_mtp_layer(folder: Path) -> Any:
    layer = mtp_layer(AutoConfig.from_pretrained(folder))
    randomize(layer)
    file = folder / "model.safetensors"
    save_file(load_file(file) | {f"mtp.{name}": values for name, values in layer.state_dict().items()}, file)
    return layer


def mtp_keys(config: Any) -> Keys:
    return {"block_count": config.num_hidden_layers + 1, "nextn_predict_layers": 1}


def mtp_tensors(config: Any, layer: Any) -> Tensors:
    block = f"blk.{config.num_hidden_layers}."
    for name, values in layer.state_dict().items():
        if name in MTP_NAMES:
            yield block + MTP_NAMES[name], values + ("norm" in name)
        else:
            for own, tensor in converted(config, f"model.{name}", values):
                yield own.replace("blk.0.", block), tensor


def mtp_logits(model: Any, layer: Any, output: Any, tokens: Sequence[int], computed: int) -> torch.Tensor:
    """As vLLM's Qwen3_5MultiTokenPredictor. `output` is the model's for at least the `computed` tokens."""
    states = output.last_hidden_state[:, :computed]
    for end in range(computed + 1, len(tokens) + 1):
        embedded = model.model.embed_tokens(torch.tensor([tokens[1:end]]))
        joined = torch.cat([layer.pre_fc_norm_embedding(embedded), layer.pre_fc_norm_hidden(states)], -1)
        states = torch.cat(
            [states, layer(inputs_embeds=layer.fc(joined), use_cache=False).last_hidden_state[:, -1:]], 1
        )
    return model.lm_head(states[0, -1])


def assistant_for(config: Any, sizes: Keys, **settings: Any) -> Any:
    """`sizes` are those of its text config. Its KV heads are the model's unless they say otherwise."""
    local, whole = (
        config.per_layer_config[config.layer_types.index(kind)] for kind in ("sliding_attention", "full_attention")
    )
    text = {
        "model_type": config.model_type,
        "vocab_size": config.vocab_size,
        "sliding_window": config.sliding_window,
        "head_dim": local.head_dim,
        "global_head_dim": whole.head_dim,
        "num_key_value_heads": local.num_key_value_heads,
        "num_global_key_value_heads": whole.num_key_value_heads,
        "attention_k_eq_v": config.attention_k_eq_v,
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_hidden_layers": len(sizes["layer_types"]),
    }
    kind = config.model_type.replace("_text", "_assistant")
    own = AutoConfig.for_model(
        kind, text_config=text | sizes, **{"backbone_hidden_size": config.hidden_size} | settings
    )
    return AutoModelForCausalLM.from_config(own, attn_implementation="eager").eval()


def assistant_keys(config: Any) -> Keys:
    own = {
        "embedding_length_out": config.backbone_hidden_size,
        "nextn_predict_layers": config.text_config.num_hidden_layers,
    }
    return architecture_keys(config.text_config) | own


def assistant_tensors(assistant: Any) -> Tensors:
    for name, values in assistant.state_dict().items():
        if name in ASSISTANT_NAMES:
            yield ASSISTANT_NAMES[name], values
        elif name != "lm_head.weight":
            yield from converted(assistant.config.text_config, name, values)


def export_assistant(assistant: Any, path: Path) -> Path:
    writer = gguf.GGUFWriter(path, ASSISTANT_ARCHITECTURE)
    add_keys(
        writer, {f"{ASSISTANT_ARCHITECTURE}.{key}": value for key, value in assistant_keys(assistant.config).items()}
    )
    for name, values in assistant_tensors(assistant):
        writer.add_tensor(name, values.numpy())
    for name, divisors in rope_tensors(assistant.config.text_config):
        writer.add_tensor(name, divisors)
    finish(writer)
    return path


def assistant_logits(model: Any, assistant: Any, output: Any, tokens: Sequence[int], computed: int) -> torch.Tensor:
    """As transformers' SinglePositionMultiTokenCandidateGenerator. The window counts the last token too."""
    first = {"full_attention": 0, "sliding_attention": max(0, computed + 1 - model.config.sliding_window)}
    shared = {
        kind: tuple(each[:, :, at:computed] for each in output.shared_kv_states[kind]) for kind, at in first.items()
    }
    state = output.last_hidden_state[:, computed - 1 : computed]
    for token in tokens[computed:]:
        joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), state], -1)
        result = assistant(inputs_embeds=joined, position_ids=torch.tensor([[computed]]), shared_kv_states=shared)
        state = result.last_hidden_state
    return result.logits[0, 0]


def layer_replies(build_dir: Path, jobs: Sequence[Keys], **options: Any) -> Any:
    """The options are those of tests/drivers/runner/layer_replies.cc."""
    given = json.dumps(options | {"jobs": jobs}, default=str)
    done = subprocess.run([build_dir / "layer_replies"], input=given, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout)
