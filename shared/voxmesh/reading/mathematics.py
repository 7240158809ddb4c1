"""Simple mathematics in words, from LaTeX or from plain symbols."""

import re
from functools import partial

from voxmesh.reading.rules import Rule, any_of, apply_rules
from voxmesh.reading.vocabulary import SYMBOLS, word_for

# As in Pandoc, a pair of dollar signs has no space on its inside and no digit after it, which tells it from prices.
FORMULA = re.compile(
    r"\$\$([^$]+)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)"
    r"|(?<![\w$\\])\$(?=[^\s$])([^$\n]*[^\s$\\])\$(?![\w{])"
    r"|(?<!\S)\$( [^$\n]*[=\\][^$\n]* )\$(?!\w)",
    re.DOTALL,
)
# A formula is probably under way after one of these. A price such as $5 or $5m and a variable such as $HOME are not.
FORMULA_START = re.compile(
    r"\n *\$\$(?!\$)|\$\$(?=[\w\\(]| \\| \w\b)|"
    r"\\[\[(]|(?<!\w)\$(?:\\|[(|]?-?[A-Za-z](?![A-Za-z])|[\d.]+(?:[a-jln-z^]| ?[+=\\<*]))"
)
PROSE_WORDS = re.compile(r"[\w,.] [^\W\d_]{2}|[^\W\d_]{3},? \w|^ [^\W\d_]{2,} $")
COMMAND_SYMBOLS = {
    "times": "×", "cdot": "×", "ast": "×", "div": "÷", "pm": "±", "le": "≤", "leq": "≤", "ge": "≥", "geq": "≥",
    "lt": "<", "gt": ">", "ne": "≠", "neq": "≠", "approx": "≈", "infty": "∞", "sum": "∑", "prod": "∏", "int": "∫",
    "in": "∈", "to": "→", "rightarrow": "→", "Rightarrow": "⇒", "implies": "⇒", "dots": "…", "ldots": "…",
    "cdots": "…", "sqrt": "√", "equiv": "=", "pmod": "mod", "bmod": "mod", "vert": "|", "lvert": "|", "rvert": "|",
}  # fmt: skip
FUNCTIONS = ("sin", "cos", "tan", "lim")
LAYOUT = (
    r"\\(?:(?:begin|end)\{[a-z]+\*?\}|(?:left|right|[bB]igg?|q?quad|displaystyle|boxed|operatorname|text[a-z]{0,2}"
    r"|math[a-z]{2,3})(?![A-Za-z])|[,;:! ])|(?<!\\)&"
)
ARGUMENT = r"(?:\{([^{}]*)\}|(\w))"
SHORT_WORD = "of|we|i[fnst]|to|o[nr]"  # Any other two letters in a formula are two variables.
SCRIPT = rf"(?:\{{([^{{}}]*)\}}|(-?\d+|\\[A-Za-z]+|[^\W\d_]{{3,}}|{SHORT_WORD}|[^\s{{}}\\()]))"
# Outside a formula, these are LaTeX only if they are not a folder in a Windows path.
BARE_COMMAND = re.compile(
    rf"(?<!\S)(?![^\s\\]*:\\)[^\s\\]{{0,3}}\\(?:[dt]?frac|boxed|text|{any_of([*COMMAND_SYMBOLS, *FUNCTIONS])})"
    r"(?![A-Za-z]|\\[a-z]*\.)(?:\[\w+\])?(?:[_^]?\{(?:[^{}]|\{[^{}]*\})*\})*"
)
BEFORE_STRUCTURES: list[Rule] = [
    (r"\\\\", ", "),
    (r"\{,\}", ","),
    # Two letters are a product, unless they are a word of \text{...}, which is the first alternative.
    (
        r"\\(?:text[a-z]{0,2}|mathrm|operatorname) ?\{([^{}]*)\}"
        rf"|(?<![\\A-Za-z])(?!{SHORT_WORD})([a-z])([a-z])(?![A-Za-z])",
        lambda m: f"{m[2]} {m[3]}" if m[2] else f" {m[1]} ",
    ),
    (LAYOUT, " "),
    (r"(\\(?:sum|prod|int))(\^(?:\{[^{}]*\}|\w))(_(?:\{[^{}]*\}|\w))", r"\1\3\2"),
]
MAX_NESTING = 8


def has_open_formula(text: str) -> bool:
    return ("$" in text or "\\" in text) and (
        bool(FORMULA_START.search(FORMULA.sub("", text))) or ("\\" in text and text.count("{") > text.count("}"))
    )


def read_latex(text: str, language: str) -> str:
    def read_match(match: re.Match[str]) -> str:
        formula = next(filter(None, match.groups()))
        is_prose = PROSE_WORDS.search(formula) and not re.search(r"[\\=^]", formula)
        is_citation = match[2] and formula.isdigit()  # Some programs escape every bracket.
        if is_citation:
            return f"[{formula}]"
        return match[0] if is_prose else f" {_read_formula(formula, language)} "

    if "$" not in text and "\\" not in text:
        return text
    text = FORMULA.sub(read_match, text)
    return BARE_COMMAND.sub(lambda match: f"{_read_formula(match[0], language)} ", text)


def _power(exponent: str, language: str) -> str:
    exponent = exponent.strip()
    if exponent in ("2", "3"):
        return f" {word_for('squared' if exponent == '2' else 'cubed', language)} "
    if exponent == r"\circ":
        return f" {word_for('°', language)} "
    return f" {word_for('power', language)} {_set_off(exponent)} "


def _set_off(term: str) -> str:
    """Pauses show where a sum or a difference starts and ends."""
    return f", {term}," if re.search(r"\S.*(?:[-+±]|\\pm)", term) else term


def _read_formula(formula: str, language: str) -> str:
    word = partial(word_for, language=language)

    def argument(match: re.Match[str], index: int) -> str:
        """Each argument has two groups: with braces and without."""
        return match[2 * index + 1] or match[2 * index + 2] or ""

    # Each of these matches only the innermost braces, so they are applied until nothing changes.
    structures: list[Rule] = [
        (
            rf"\\(?:sum|prod|int)_{SCRIPT}\^{SCRIPT}",
            lambda m: (
                f"{m[0].partition('_')[0]} {word('from')} {argument(m, 0)} {word('to')} {argument(m, 1)} {word('of')} "
            ),
        ),
        (r"(?<=\\lim)_\{([^{}]*)\}", rf" \1 {word('of')} "),
        (rf"\^{SCRIPT}", lambda m: _power(argument(m, 0), language)),
        (rf"_{SCRIPT}", lambda m: f" {word('subscript')} {argument(m, 0)} "),
        (
            rf"\\[dt]?frac ?{ARGUMENT} ?{ARGUMENT}",
            lambda m: f" {_set_off(argument(m, 0))} {word('over')} {_set_off(argument(m, 1))} ",
        ),
        (r"\\sqrt\[(\w+)\]\{([^{}]*)\}", lambda m: f" {word('root')} {m[1]} {word('of')} {_set_off(m[2])} "),
        (r"\\sqrt ?\{([^{}]*)\}", lambda m: f" √ {_set_off(m[1])} "),
    ]
    last_comma = "," if formula.rstrip().endswith(",") else ""
    formula = apply_rules(BEFORE_STRUCTURES, formula)
    for _ in range(MAX_NESTING):
        before = formula
        formula = apply_rules(structures, formula)
        if formula == before:
            break
    rules: list[Rule] = [
        (r"\\([A-Za-z]+)", lambda m: f" {word(m[1]) if m[1] in FUNCTIONS else COMMAND_SYMBOLS.get(m[1], m[1])} "),
        (r"\|([^|]*\w[^|]*)\|", lambda m: f" {word('absolute value')} {_set_off(m[1])} "),
        (r"\b([fgh]'*)\(([^()]*)\)", rf"\1 {word('of')} \2 "),
        (r"(?<=\b[A-Za-z])'(?![A-Za-z])", f" {word('prime')} "),
        (r"\(([^()]*[\w)] *[-+][^()]*)\)", rf" {word('open')} \1 {word('close')} "),
        (r"(?<=[\w)])!(?!=)", f" {word('factorial')} "),
        (r"(?<=\d)(?=[A-Za-z])", " "),
        (r"(?<![^\W\d_]{2})-|-(?![^\W\d_]{2})", "−"),
        (r"\*", "×"),
        ("<=", "≤"),
        (">=", "≥"),
        ("!=", "≠"),
        ("/", f" {word('over')} "),
        (any_of(SYMBOLS), lambda m: f" {word(m[0])} "),
        (r"\\(?=[%$])", ""),
        (r"[{}\\\s]+", " "),
        (r"(?: ?,)+(?!\d)", ","),
        (r"[, ]+(?=\.(?!\d))", ""),
    ]
    formula = apply_rules(rules, formula).strip(" ,") + last_comma
    if language.startswith("en"):
        formula = re.sub(r"\b[aA](?= \w)", "A-", formula)  # Without the hyphen, espeak-ng reads the article.
        formula = re.sub(r"(?<![\d.])[1-9]\d{6,14}\b", lambda m: f"{int(m[0]):,}", formula)  # This is no identifier.
    return formula


def read_symbols(text: str, language: str) -> str:
    """Read the symbols of plain text that espeak-ng would skip or misread."""
    word = partial(word_for, language=language)
    rules: list[Rule] = [
        (r"(?:(?<=\d)|(?<=\b[a-ln-z])|(?<=\)))([²³])", lambda m: _power("2" if m[1] == "²" else "3", language)),
        (r"(?<=[\w)]) ?\^ ?(\d+|[a-z]\b|(?=[-(]))", lambda m: _power(m[1], language)),
        (r"(?<=\b[a-z]) - (?=\d|[a-z]\b(?! [a-z]{2}))|(?<=\d[a-z]) - (?=\d)|(?<=\d) - (?=[\d.]+ ?=)", f" {word('−')} "),
        (r"(?<![<=-])<=(?![=>])", f" {word('≤')} "),
        (r"(?<![>=-])>=(?![=<])", f" {word('≥')} "),
        (r"(?<=\S) ([<>]) (?=\S)|(?<![<>=-])([<>])(?=[$€£]?\d)(?![^<>]*>)", lambda m: f" {word(m[1] or m[2])} "),
    ]
    return apply_rules(rules, text)
