"""Chat templates with each form of tool call, and with reasoning."""

import json

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken
from transformers import AutoTokenizer

from helpers import SMOL


def chatml(call, ending=""):
    return (
        "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls %}{% set f = call.function %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant{{ '\\n' }}" + ending
    )


JSON_CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"
TEMPLATES = {
    "JSON": chatml(JSON_CALL),
    "XML": chatml(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "BARE_JSON": chatml('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "PROMPTED": chatml("[CALL]{{ f.name }}"),
}
THINKING = chatml(JSON_CALL, "{% if not quick %}<think>\n{% endif %}{# it ends with </think> #}")
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def tokenizer_with(template, marker_tokens=False):
    """SmolLM2's, with a token for each marker as in Qwen's if asked."""
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    if marker_tokens:
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.chat_template = template
    return tokenizer


def smol_template():
    with open(hf_hub_download(SMOL, "tokenizer_config.json")) as file:
        return json.load(file)["chat_template"]
