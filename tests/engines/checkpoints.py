"""Small models with random weights, and the check of an engine's tokens against transformers."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

# Near-ties flip, so texts cannot be compared. Right engines stay well under these gaps, and one
# that misses a key goes far over. An fp8 cache keeps three bits of each value.
MAX_GAP, MAX_FP8_GAP = 0.25, 0.75
VOCABULARY, WINDOW = 256, 24

_SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2,
    "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "hidden_act": "silu",
    "tie_word_embeddings": False, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_GQA = _SIZES | {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
_MLA = _SIZES | {
    "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": 512, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 2,
    "n_routed_experts": 8, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2,
    "moe_layer_freq": 1,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 2048,
    },
}  # fmt: skip
_INDEXER = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}


@dataclass
class Checkpoint:
    folder: Path
    reference: torch.nn.Module

    def gap(self, prompts, outputs):
        """The furthest that a chosen token lies below the best logit, given the ones before it."""
        worst = 0.0
        for prompt, output in zip(prompts, outputs, strict=True):
            with torch.no_grad():
                tokens = torch.tensor([prompt + output[:-1]])
                logits = self.reference(tokens, logits_to_keep=len(output)).logits[0]
            chosen = logits.gather(1, torch.tensor(output)[:, None])[:, 0]
            worst = max(worst, float((logits.amax(1) - chosen).max()))
        return worst

    def over_nvfp4(self):
        """Four bits change the tokens, so the reference must round its keys and values too."""
        self.reference.set_attn_implementation("nvfp4")
        return self


def _as_nvfp4(states):
    groups = states.unflatten(-1, (-1, 16))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).to(torch.float8_e4m3fn).float()
    codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = torch.bucketize(groups.abs() / scales, (codes[1:] + codes[:-1]) / 2)
    return (codes[nearest] * groups.sign() * scales).flatten(-2)


def _attend_over_nvfp4(module, q, k, v, mask, scaling, **_):
    out = torch.nn.functional.scaled_dot_product_attention(
        q, _as_nvfp4(k), _as_nvfp4(v), is_causal=True, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


transformers.AttentionInterface.register("nvfp4", _attend_over_nvfp4)


def fetch_smollm():
    """Downloads it, or finds the download when offline."""
    names = "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"
    files = [hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    return Path(files[0]).parent


def pretrained(folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return Checkpoint(Path(folder), reference)


def random_prompts(longest):
    """Short and long ones, and three that share their start."""
    draw = random.Random(0)

    def tokens(count):
        return draw.choices(range(3, VOCABULARY), k=count)

    shared = tokens(longest // 2)
    return [tokens(3), shared + tokens(9), tokens(longest), shared + tokens(40), shared + tokens(1)]


def prompts_with_one_start(count, length):
    draw = random.Random(1)
    start = draw.choices(range(3, VOCABULARY), k=length)
    return [start + draw.choices(range(3, VOCABULARY), k=1 + index) for index in range(count)]


def make(kind, folder, engine):
    """Writes the model of a kind: "gqa", "sinks" (with windows), "mla" or "sparse"."""
    if kind == "gqa":
        config = transformers.LlamaConfig(**_GQA)
    elif kind == "sinks":
        layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
        # The engines' model finds no base in a config of today's form, and takes its default.
        rope = {"rope_type": "default", "rope_theta": {"vllm": 1e6, "sglang": 1e4}[engine]}
        config = transformers.GraniteSWAConfig(
            **_GQA, **layers, attention_multiplier=128**-0.5, rope_parameters=rope
        )
    else:
        config = transformers.DeepseekV3Config(**_MLA)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    weights = _draw_weights(reference.eval())
    settings = config.to_dict() | {"architectures": [type(reference).__name__]}
    if kind == "sinks":
        settings = _as_mimo(weights, engine)
    elif kind == "sparse":
        settings = _with_indexer(weights, settings)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings | {"dtype": "bfloat16"}))
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return Checkpoint(folder, reference)


def _draw_weights(model):
    """Scaled so that attention decides the token."""
    torch.manual_seed(0)
    gains = {"embed_tokens": 4, "q_proj": 2, "q_b_proj": 2, "o_proj": 2, "down_proj": 0.3}
    for name, weight in model.state_dict().items():
        if name.endswith("sinks"):
            # The engines' model has sinks in its window layer alone.
            weight.copy_(torch.linspace(2, 7, len(weight)) if ".0." in name else -torch.inf)
        elif weight.dim() == 2:
            weight.normal_(std=gains.get(name.split(".")[-2], 1) / weight.shape[1] ** 0.5)
        weight.copy_(weight.bfloat16())
    return {name: weight.bfloat16() for name, weight in model.state_dict().items()}


def _as_mimo(weights, engine):
    """MiMo-V2 is the same network, and every engine release runs it on any backend."""
    weights["model.layers.0.self_attn.attention_sink_bias"] = weights.pop(
        "model.layers.0.self_attn.sinks"
    )
    del weights["model.layers.1.self_attn.sinks"]
    heads = {
        name: _GQA[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
    }
    heads["v_head_dim"] = _GQA["head_dim"]
    return _SIZES | heads | {f"swa_{name}": value for name, value in heads.items()} | {
        "architectures": ["MiMoV2FlashForCausalLM"], "model_type": "llama",
        "layernorm_epsilon": _SIZES["rms_norm_eps"], "hybrid_layer_pattern": [1, 0],
        "add_swa_attention_sink_bias": True, "moe_layer_freq": [0, 0],
        "n_routed_experts": int(engine == "sglang"),  # no layer has any, but SGLang needs a count
        # SGLang takes this for the keys before a query, and vLLM for all that it sees.
        "sliding_window_size": WINDOW - (engine == "sglang"), "sliding_window": WINDOW,
    }  # fmt: skip


def _with_indexer(weights, settings):
    """Below `index_topk` tokens the indexer lists every key, so the dense model stays the judge."""
    heads, width, hidden = _INDEXER["index_n_heads"], _INDEXER["index_head_dim"], 512
    for layer in range(_SIZES["num_hidden_layers"]):
        parts = {
            "wq_b.weight": torch.randn(heads * width, _MLA["q_lora_rank"]) / 16,
            "wk.weight": torch.randn(width, hidden) / 16,
            "weights_proj.weight": torch.randn(heads, hidden) / 16,
            "k_norm.weight": torch.ones(width),
            "k_norm.bias": torch.zeros(width),
        }
        for name, weight in parts.items():
            weights[f"model.layers.{layer}.self_attn.indexer.{name}"] = weight.bfloat16()
    return settings | _INDEXER | {"architectures": ["DeepseekV32ForCausalLM"]}


if __name__ == "__main__":
    fetch_smollm()
