"""Users' names and text, made safe for C."""

import re
import unicodedata
from collections.abc import Iterable

# NAME.h would hide these from the compiler once its folder is on the include path.
_STANDARD_HEADERS = re.compile(
    "assert|complex|ctype|errno|features|fenv|float|inttypes|limits|locale|math|setjmp|signal"
    "|std(arg|bool|def|int|io|lib)|strings?|time|wchar",
    re.IGNORECASE,
)


def identifier(name: str) -> str:
    """ASCII letters, digits and single underscores; a Greek letter is spelt out."""
    letters = (
        letter if letter.isascii() else f"_{unicodedata.name(letter, 'x').split()[-1].lower()}_"
        for letter in unicodedata.normalize("NFKD", name)
        if not unicodedata.combining(letter)
    )
    return re.sub("[^A-Za-z0-9]+", "_", "".join(letters)).strip("_") or "x"


def c_prefix(name: str) -> str:
    """The name of a library's files, and the start of each of its symbols."""
    prefix = identifier(name)
    return (
        f"model_{prefix}" if prefix[0].isdigit() or _STANDARD_HEADERS.fullmatch(prefix) else prefix
    )


def distinct_constants(names: Iterable[str]) -> list[str]:
    """Upper-case identifiers; where two names would meet, the later gains a number."""
    taken: dict[str, None] = {}
    for name in names:
        candidate, copies = identifier(name).upper(), 1
        while candidate in taken:
            copies += 1
            candidate = f"{identifier(name).upper()}_{copies}"
        taken[candidate] = None
    return list(taken)


def comment(text: str) -> str:
    """One line that cannot end its comment, open another, or form a trigraph."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=\\)$", " ", printable)
