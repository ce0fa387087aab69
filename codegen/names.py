"""Users' names and text, made safe for C."""

import re
import unicodedata
from collections.abc import Container, Iterable
from itertools import chain, count

# NAME.h would hide these from the compiler once its folder is on the include path.
_STANDARD_HEADERS = re.compile(
    "assert|complex|ctype|errno|features|fenv|float|inttypes|limits|locale|math|setjmp|signal"
    "|std(arg|bool|def|int|io|lib)|strings?|time|wchar",
    re.IGNORECASE,
)
# Of C, of C++, and what compilers and the standard headers define in lower case.
_RESERVED = re.compile(
    "align(as|of)|(and|not|or|xor)(_eq)?|asm|auto|bit(and|or)|bool|break|case|catch|char|class"
    "|co_(await|return|yield)|compl|concept|const(eval|expr|init)?|continue|decltype|default"
    "|delete|do|double|else|enum|errno|explicit|export|extern|false|float|for|friend|goto|i386|if"
    "|inline|int|linux|long|mips|mutable|namespace|new|noexcept|nullptr|offsetof|operator|private"
    "|protected|public|register|requires|restrict|return|short|(un)?signed|sizeof|static"
    "|static_assert|struct|switch|template|this|thread_local|throw|true|try|type(def|id|name|of)"
    "|typeof_unqual|union|unix|unreachable|using|virtual|void|volatile|while|.*_(t|cast)"
)
# C99 tells 63 characters apart, and a variable may yet gain a number.
LONGEST_VARIABLE = 48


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


def variable(name: str) -> str:
    """An identifier that is no keyword and no macro, since those have no small letters."""
    safe = identifier(name)[:LONGEST_VARIABLE].rstrip("_")
    safe = f"value_{safe}" if safe[0].isdigit() else safe
    return f"{safe}_value" if _RESERVED.fullmatch(safe) or safe == safe.upper() else safe


def unused(name: str, taken: Container[str], joint: str = "_") -> str:
    """The name itself, or else with the least number from 2 on that makes it new."""
    numbered = (f"{name}{joint}{copy}" for copy in count(2))
    return next(each for each in chain([name], numbered) if each not in taken)


def distinct_constants(names: Iterable[str]) -> list[str]:
    """Upper-case identifiers; where two names would meet, the later gains a number."""
    taken: dict[str, None] = {}
    for name in names:
        taken[unused(identifier(name).upper(), taken)] = None
    return list(taken)


def comment(text: str) -> str:
    """One line that cannot end its comment, open another, or form a trigraph."""
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)|(?<=\\)$", " ", printable)
