"""Small random chat checkpoints of real architectures."""

import json

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import MtpModel

from helpers import SMOL
from templates import smol_tokenizer

MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
ARCHITECTURES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3},
    },
    "qwen2": {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    "qwen3": {
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen3_moe": {**MOE, "head_dim": 12, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "mellum": {
        **MOE,
        "head_dim": 16,
        "sliding_window": 20,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
        "num_mtp_layers": 1,
        "mtp_layer_types": ["full_attention"],
        "mtp_mlp_layer_types": ["sparse"],
    },
}


def randomize(model, seed=0):
    """The default initialisation has zero biases and unit norms, which would hide their misuse."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
            parameter.data = (noise * 1.5 * inputs**-0.5).half().float()  # so that packing is lossless
        else:
            parameter.data = 0.2 * noise + ("norm" in name and "bias" not in name)
    return model.eval()


def write_thinker(folder, architecture, tokenizer=None, **changes):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 49152, "eos_token_id": 2}
    config = AutoConfig.for_model(architecture, **sizes | heads | ARCHITECTURES[architecture] | changes)
    model = randomize(AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, max_shard_size="100KB" if tokenizer else "2MB")
    (tokenizer or smol_tokenizer()).save_pretrained(folder)
    return model, AutoTokenizer.from_pretrained(folder)


def write_mtp_head(folder, model):
    """Adds mtp.* tensors, which save_pretrained leaves out."""
    rename = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    rename |= {"post_norm": "norm", "mtp_block": "layers.0"}
    tensors = {}
    for name, tensor in randomize(MtpModel(model, 1).layers[0], seed=5).state_dict().items():
        first, _, rest = name.partition(".")
        prefix, fused, kind = f"mtp.{rename[first]}.{rest}".partition(".experts.")
        if not fused:
            tensors[prefix] = tensor
            continue
        parts = ["gate", "up"] if kind == "gate_up_proj" else ["down"]
        for expert, joined in enumerate(tensor):
            for part, weight in zip(parts, joined.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.experts.{expert}.{part}_proj.weight"] = weight.clone()
    save_file(tensors, folder / "mtp.safetensors")
    index = json.loads((path := folder / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
    path.write_text(json.dumps(index))


def reference_tokens(model, tokenizer, text, count, **options):
    turns = [{"role": "user", "content": text}]
    inputs = tokenizer.apply_chat_template(
        turns, add_generation_prompt=True, return_tensors="pt", enable_thinking=False
    )
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, **options)
    return output[0, inputs.input_ids.shape[1] :].tolist()


def write_smol_with_tools(folder):
    """The real weights, with tools in Qwen's form. A prompt without tools is rendered as before."""
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        (folder / name).symlink_to(hf_hub_download(SMOL, name))
    tokenizer = smol_tokenizer()
    tokenizer.chat_template = (
        "{% if tools %}<|im_start|>system\nCall these as <tool_call>JSON</tool_call>: {{ tools | tojson }}<|im_end|>\n"
        "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}"
        "{% if m.tool_call_id %} #{{ m.tool_call_id }}{% endif %}"
        "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant{{ '\\n' }}{% else %}" + tokenizer.chat_template + "{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return folder
