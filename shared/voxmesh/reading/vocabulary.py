"""The words that stand for marks and symbols."""

LANGUAGES = ("en", "de", "fr", "es")
# Each entry has one reading for each of LANGUAGES.
PHRASES = {
    "code left out": (
        "Code block left out.",
        "Codeblock ausgelassen.",
        "Bloc de code omis.",
        "Bloque de código omitido.",
    ),
    "crossed out": ("crossed out", "durchgestrichen", "barré", "tachado"),
    "checked": ("checked", "abgehakt", "coché", "marcado"),
    "unchecked": ("not checked", "nicht abgehakt", "non coché", "sin marcar"),
    "yes": ("yes", "ja", "oui", "sí"),
    "no": ("no", "nein", "non", "no"),
    "# key": ("pound", "Raute", "dièse", "almohadilla"),
    "* key": ("star", "Stern", "étoile", "asterisco"),
    "over": ("over", "durch", "sur", "sobre"),
    "squared": ("squared", "Quadrat", "au carré", "al cuadrado"),
    "cubed": ("cubed", "hoch 3", "au cube", "al cubo"),
    "power": ("to the power of", "hoch", "puissance", "elevado a"),
    "subscript": ("sub", "Index", "indice", "sub"),
    "from": ("from", "von", "de", "de"),
    "to": ("to", "bis", "à", "a"),
    "of": ("of", "von", "de", "de"),
    "root": ("root", "Wurzel", "racine", "raíz"),
    "open": ("open bracket", "Klammer auf", "parenthèse ouvrante", "abre paréntesis"),
    "close": ("close bracket", "Klammer zu", "parenthèse fermante", "cierra paréntesis"),
    "absolute value": ("the absolute value of", "Betrag von", "la valeur absolue de", "el valor absoluto de"),
    "factorial": ("factorial", "Fakultät", "factorielle", "factorial"),
    "prime": ("prime", "Strich", "prime", "prima"),
    "sin": ("sine", "Sinus", "sinus", "seno"),
    "cos": ("cosine", "Kosinus", "cosinus", "coseno"),
    "tan": ("tangent", "Tangens", "tangente", "tangente"),
    "lim": ("the limit as", "Limes für", "la limite quand", "el límite cuando"),
}
# In any other language the symbol stays, since espeak-ng knows many of them.
SYMBOLS = {
    "+": ("plus", "plus", "plus", "más"),
    "−": ("minus", "minus", "moins", "menos"),
    "×": ("times", "mal", "fois", "por"),
    "÷": ("divided by", "geteilt durch", "divisé par", "dividido entre"),
    "±": ("plus or minus", "plus minus", "plus ou moins", "más o menos"),
    "=": ("equals", "gleich", "égale", "igual a"),
    "≠": ("is not equal to", "ungleich", "différent de", "distinto de"),
    "≈": ("is approximately", "ungefähr", "environ égal à", "aproximadamente"),
    "<": ("less than", "kleiner als", "inférieur à", "menor que"),
    ">": ("greater than", "größer als", "supérieur à", "mayor que"),
    "≤": ("less than or equal to", "kleiner oder gleich", "inférieur ou égal à", "menor o igual que"),
    "≥": ("greater than or equal to", "größer oder gleich", "supérieur ou égal à", "mayor o igual que"),
    "√": ("the square root of", "Wurzel aus", "racine carrée de", "raíz cuadrada de"),
    "∞": ("infinity", "unendlich", "l'infini", "infinito"),
    "∑": ("the sum", "Summe", "la somme", "la suma"),
    "∏": ("the product", "Produkt", "le produit", "el producto"),
    "∫": ("the integral", "Integral", "l'intégrale", "la integral"),
    "∈": ("in", "in", "appartient à", "pertenece a"),
    "→": ("goes to", "gegen", "tend vers", "tiende a"),
    "⇒": ("implies", "daraus folgt", "implique", "implica"),
    "°": ("degrees", "Grad", "degrés", "grados"),
    "…": ("and so on", "und so weiter", "et cetera", "etcétera"),
}


def word_for(key: str, language: str) -> str:
    """Return the reading of a key of PHRASES or SYMBOLS. A language without phrases gets the English ones."""
    if key == "# key" and language.startswith("en-gb"):
        return "hash"
    base = language.partition("-")[0]
    if base in LANGUAGES:
        return (PHRASES.get(key) or SYMBOLS[key])[LANGUAGES.index(base)]
    return PHRASES[key][0] if key in PHRASES else key
