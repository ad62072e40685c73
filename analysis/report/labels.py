"""What variants are called wherever people read of them, and how a user's text is kept from acting as markup."""

import unicodedata
from collections.abc import Collection, Mapping

from analysis.sources.names import listing
from attnres_jax.base.catalogue import BUILT_IN_SCHEMES
from attnres_jax.base.errors import UserError

_LATEX_ESCAPES = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "\N{MINUS SIGN}": r"\ensuremath{-}",
    "\N{GREEK SMALL LETTER LAMDA}": r"\ensuremath{\lambda}",
    "\N{GREEK CAPITAL LETTER LAMDA}": r"\ensuremath{\Lambda}",
    **{character: "\\" + character for character in "&%$#_{}"},
    # At the start of a row these would be read as an argument of the line break or rule before it.
    **{character: "{" + character + "}" for character in "[]*("},
}
_SMALL_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa mu nu xi pi rho sigma tau phi chi psi omega"
_CAPITAL_GREEK = "Gamma Delta Theta Xi Pi Sigma Phi Psi Omega"
# pdfLaTeX knows no Greek in text, and names such as "μP" are common.
_LATEX_ESCAPES |= {
    unicodedata.lookup(f"GREEK {case} LETTER {letter.upper()}"): rf"\ensuremath{{\{letter}}}"
    for case, letters in (("SMALL", _SMALL_GREEK), ("CAPITAL", _CAPITAL_GREEK))
    for letter in letters.split()
}


class DisplayNames:
    """Gives each variant the name that the user chose, or else the one that papers use, or else its own."""

    def __init__(self, variants: Collection[str], chosen: Mapping[str, str] | None = None) -> None:
        self._chosen = dict(chosen or {})
        check_variants("--name", self._chosen, variants)
        # A scheme keeps its short name where another variant already goes by the long one.
        self._of_schemes = {
            scheme: entry.display_name
            for scheme, entry in BUILT_IN_SCHEMES.items()
            if entry.display_name not in variants
        }

    def __getitem__(self, variant: str | None) -> str:
        if variant is None:
            return "the baseline"
        return printable(self._chosen.get(variant) or self._of_schemes.get(variant, variant))


def check_variants(option: str, named: Collection[str], variants: Collection[str]) -> None:
    """Refuses a name or a colour for a variant that does not exist, which is most often a typing mistake."""
    unknown = [name for name in named if name not in variants]
    if unknown:
        raise UserError(f"{option}: there is no variant '{unknown[0]}'. Choose from: {listing(variants, 30)}.")


def printable(text: object) -> str:
    """Returns the text on one line, with control characters spelled out so that a terminal does not obey them."""
    one_line = " ".join(str(text).split())
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in one_line)


def escape_latex(text: str) -> str:
    """Returns LaTeX that prints `text` as it is."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in text)
