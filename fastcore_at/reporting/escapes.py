"""Keeps users' text from becoming markup, commands or formulas."""

import re
import unicodedata

# An underscore between letters cannot start emphasis. The last two would start a link.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)
_MARKDOWN_LIST = re.compile(r"^([-+=])(?=.)|^(\d+)([.)])(?=\s|$)")

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a row's end or an item, LaTeX would read these as the start of an argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "†": r"\dag{}",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{EN DASH}": r"\textendash{}",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi"
_LATEX |= {chr(0x3B1 + place): f"$\\{name}$" for place, name in enumerate(_GREEK.split())}


def plain(text: str) -> str:
    """One line, without the characters that steer a terminal or reorder text, or that cannot be encoded."""
    unfit = ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")
    return "".join(" " if unicodedata.category(each) in unfit else each for each in text).strip()


def markdown(text: str) -> str:
    escaped = _MARKDOWN.sub(r"\\\g<0>", plain(text))
    return _MARKDOWN_LIST.sub(lambda found: f"{found[2] or ''}\\{found[1] or found[3]}", escaped)


def latex(text: str) -> str:
    # Two hyphens would join into a dash.
    return re.sub("-(?=-)", "-{}", "".join(map(_latex_character, plain(text))))


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    accented = character <= "\xff" and unicodedata.normalize("NFD", character)[0].isascii()
    if accented:
        return character
    # pdfLaTeX stops at a character that it lacks. The Unicode engines define this command.
    return rf"\ifdefined\Umathchar {character}\else(U+{ord(character):04X})\fi{{}}"


def spreadsheet(text: str) -> str:
    """A leading apostrophe stops a cell from being run as a formula."""
    text = plain(text)
    return f"'{text}" if unicodedata.normalize("NFKC", text).startswith(("=", "+", "-", "@")) else text
