"""Small random Qwen3.5 checkpoints in the published layout, with an MTP head made of transformers' own layers."""

import copy
import importlib

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn

from tiny_omni import make_tokenizer
from tiny_thinkers import randomize

TEXT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 64}
TEXT |= {"layer_types": ["linear_attention", "full_attention"] * 2, "max_position_embeddings": 2048}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "Qwen3_5": {"intermediate_size": 48, "attention_bias": True, "rope_parameters": ROPE | YARN},
    "Qwen3_5Moe": EXPERTS | {"shared_expert_intermediate_size": 40, "rope_parameters": ROPE},
}
# As the published one, it leaves the empty thought out of past turns.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is false %}<|im_start|>\n<|im_end|>\n{% endif %}"
)


def randomize_recurrent(model, seed=0):
    """Its states decay slowly, so that a wrong one shows for many tokens."""
    for name, parameter in randomize(model, seed).named_parameters():
        if name.endswith("A_log"):
            parameter.data -= 3
        elif "norm" in name and name.endswith("weight") and "linear_attn" not in name:
            parameter.data -= 0.9  # these are stored as their difference from 1
    return model


class MtpHead(nn.Module):
    """transformers has none for these models. It is laid out and wired as in vLLM."""

    def __init__(self, family, config):
        super().__init__()
        module = importlib.import_module(getattr(hf, f"{family}TextModel").__module__)
        config = copy.deepcopy(config)
        config.layer_types = ["full_attention"]
        width = config.hidden_size
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([getattr(module, f"{family}DecoderLayer")(config, 0)])
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            setattr(self, name, getattr(module, f"{family}RMSNorm")(width, config.rms_norm_eps))

    def forward(self, decoder, tokens, hidden):
        """`hidden` is the decoder's normed output for the token before each."""
        embeddings = self.pre_fc_norm_embedding(decoder.embed_tokens(tokens))
        x = self.fc(torch.cat([embeddings, self.pre_fc_norm_hidden(hidden)], -1))
        count = tokens.shape[1]
        angles = decoder.rotary_emb(x, torch.arange(count).expand(3, 1, -1))
        mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
        return self.norm(self.layers[0](x, angles, attention_mask=mask))


def write_qwen3_5(folder, family, likely_tokens=0):
    """Returns the text model, its MTP head and the tokenizer. With few likely tokens, drafts are often right."""
    tokenizer = make_tokenizer(1)
    tokenizer.chat_template = TEMPLATE
    text = TEXT | copy.deepcopy(FAMILIES[family]) | {"vocab_size": len(tokenizer), "mtp_num_hidden_layers": 1}
    config = getattr(hf, f"{family}Config")(text_config=text | {"eos_token_id": tokenizer.eos_token_id})
    model = randomize_recurrent(hf.AutoModelForCausalLM.from_config(config.text_config))
    if likely_tokens:
        likely = tokenizer.convert_tokens_to_ids(list("abcdefgh"[:likely_tokens]))
        rows = model.lm_head.weight[likely]
        model.lm_head.weight.zero_()[likely] = 4 * (rows - rows.mean(0))
    head = randomize_recurrent(MtpHead(family, model.config), seed=5)
    tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in model.state_dict().items()}
    tensors |= {f"mtp.{name}": tensor for name, tensor in head.state_dict().items()}
    tensors["model.visual.pos_embed.weight"] = torch.zeros(4, 4)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, head, tokenizer
