"""Chat templates with each form of tool call, and with reasoning."""

import json

from tokenizers import AddedToken
from transformers import AutoTokenizer

from helpers import SMOL
from voxmesh.weights.hub import hub_file, hub_folder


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


def smol_tokenizer(**options):
    """Reads a folder, since each load by the model's name asks the hub several questions."""
    folder = hub_folder(SMOL, "config.json", "tokenizer.json", "tokenizer_config.json")
    return AutoTokenizer.from_pretrained(folder, **options)


def tokenizer_with(template, marker_tokens=False):
    """SmolLM2's, with a token for each marker as in Qwen's if asked."""
    tokenizer = smol_tokenizer()
    if marker_tokens:
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    tokenizer.chat_template = template
    return tokenizer


def smol_template():
    with open(hub_file(SMOL, "tokenizer_config.json")) as file:
        return json.load(file)["chat_template"]


def refuse(condition):
    """A check of each message `m`, with the roles `before` and `after` it, for the start of a template."""
    return (
        "{% for m in messages %}{% set before = '' if loop.first else loop.previtem.role %}"
        "{% set after = '' if loop.last else loop.nextitem.role %}"
        "{% if " + condition + " %}{{ raise_exception('against the rules') }}{% endif %}{% endfor %}"
    )


RULES = {
    "no system": refuse("m.role == 'system'"),
    "system only first": refuse("m.role == 'system' and before"),
    "a user turn": "{% if 'user' not in messages | map(attribute='role') %}{{ raise_exception('no user') }}{% endif %}",
    "the user first": refuse(
        "m.role in ('assistant', 'tool') and 'user' not in messages[: loop.index0] | map(attribute='role')"
    ),
    "no role twice": refuse("m.role == before and m.role in ('user', 'assistant')"),
    "nothing blank": refuse("not (m.content or m.tool_calls)"),
    "one call": refuse("m.tool_calls | length > 1"),
    "a result after each call": refuse(
        "messages[loop.index : loop.index + m.tool_calls | length] | selectattr('role', 'eq', 'tool')"
        " | map(attribute='tool_call_id') | sort != m.tool_calls | map(attribute='id') | sort"
        " or (m.role == 'tool' and before != 'tool' and not (before and loop.previtem.tool_calls))"
    ),
    "no user after a result": refuse("m.role == 'tool' and after == 'user'"),
}
STRICT_TEMPLATES = {name: rule + TEMPLATES["JSON"] for name, rule in RULES.items()} | {
    "every rule": "".join(RULES.values()) + TEMPLATES["JSON"],
    "alternation, and no tools": (
        "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
        "{% for m in turns %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
        "{% endif %}{% endfor %}" + TEMPLATES["PROMPTED"]
    ),
    # These two raise nothing, and leave words out.
    "drops late systems": TEMPLATES["JSON"].replace(
        "{{ m.content }}", "{{ m.content if loop.first or m.role != 'system' }}"
    ),
    "drops a call's text": TEMPLATES["JSON"].replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"),
}

# Each form of reasoning: its template, its special tokens, and a reply with {reasoning} and an {answer}.
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]
REASONING_FORMS = {
    "think": (
        TEMPLATES["JSON"] + "{# </think> #}",
        ["<think>", "</think>"],
        "<think>\n{reasoning}\n</think>\n\n{answer}",
    ),
    "Gemma 4": (
        TEMPLATES["PROMPTED"] + "{# <channel|> #}",
        ["<|channel>", "<channel|>"],
        "<|channel>thought\n{reasoning}\n<channel|>{answer}",
    ),
    "gpt-oss": (
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant",
        HARMONY_TOKENS,
        "<|channel|>analysis<|message|>{reasoning}<|end|><|start|>assistant<|channel|>final<|message|>{answer}",
    ),
}
