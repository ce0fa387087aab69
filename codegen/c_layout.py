"""Long lines of C, broken where a reader would break them."""

import textwrap
from collections.abc import Iterator

from rtobs.codegen.names import comment

WIDTH = 100
INDENT = "    "
_LEAST_ROOM = 60  # However deep the line is indented.


def broken(indent: str, code: str) -> Iterator[str]:
    """Break inside as few brackets as can be: after a comma or `=`, or before an operator."""
    margin = indent
    while len(code) > (room := max(WIDTH - len(margin), _LEAST_ROOM)):
        depth, places = 0, []
        for k, letter in enumerate(code):
            depth += (letter in "([") - (letter in ")]")
            follows = code[k - 1] == "," or code[k - 2 : k] == " ="
            if letter == " " and (follows or code[k + 1 :].split(" ", 1)[0] in _OPERATORS):
                is_worthwhile = k > room // 4 or len(code) - k < room
                places.append((max(k - room, 0), not is_worthwhile, depth, -k))
        if not places:
            break
        cut = -min(places)[-1]
        yield margin + code[:cut]
        margin, code = indent + INDENT, code[cut + 1 :]
    yield margin + code


_OPERATORS = {"+", "-", "*", "/", "?", ":", "&&", "||", "|", "&", "^", "<", "<=", ">", ">=", "=="}


def remark(indent: str, text: str) -> list[str]:
    """Any text as a comment."""
    room = max(WIDTH - len(indent), _LEAST_ROOM) - len("/*  */")
    # Wrapping may leave a backslash at the end of a line.
    lines = [*map(comment, textwrap.wrap(comment(text), room, break_on_hyphens=False))]
    return (indent + "/* " + f"\n{indent} * ".join(lines) + " */").split("\n") if lines else []
