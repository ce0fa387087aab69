"""What an ELF file holds: its bytes in flash, its functions and which bytes are code."""

import io
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile

PAGE = 0x1000
CONSTANTS = "rtobs_constants"
"""In the emulator's firmware, the symbol at the start of the pages that hold no code."""


@dataclass(frozen=True)
class Symbol:
    name: str
    start: int
    end: int


class Image:
    def __init__(self, path: Path) -> None:
        self.elf: Any = ELFFile(io.BytesIO(path.read_bytes()))
        text: Any = self.elf.get_section_by_name(".text")
        self.text_start: int = text["sh_addr"]
        self.text: bytes = text.data()

    @cached_property
    def flash(self) -> bytes:
        """As a programmer writes it, from the start of the code."""
        content = bytearray()
        for segment in sorted(self.elf.iter_segments("PT_LOAD"), key=lambda s: s["p_paddr"]):
            if segment["p_filesz"] and segment["p_paddr"] >= self.text_start:
                content = content.ljust(segment["p_paddr"] - self.text_start, b"\xff")
                content += segment.data()
        return bytes(content)

    @cached_property
    def functions(self) -> list[Symbol]:
        found = (
            Symbol(symbol.name, symbol["st_value"] & ~1, (symbol["st_value"] & ~1) + size)
            for symbol in self._symbols
            if symbol["st_info"]["type"] == "STT_FUNC" and (size := symbol["st_size"])
        )
        return sorted(found, key=lambda symbol: (symbol.start, symbol.name))

    @cached_property
    def constant_pages(self) -> range:
        """Empty, and at the end of the flash, unless the constants were linked apart."""
        end = self.text_start + -(-len(self.flash) // PAGE) * PAGE
        return range(next((s["st_value"] for s in self._symbols if s.name == CONSTANTS), end), end)

    def function_at(self, address: int) -> str | None:
        return next((f.name for f in self.functions if f.start <= address < f.end), None)

    def code(self) -> list[tuple[int, bytes]]:
        """Runs of instructions by address, without the constants that lie between them."""
        is_code = {function.start: True for function in self.functions}
        text_index = self.elf.get_section_index(".text")
        for symbol in self._symbols:
            if symbol.name[:2] in ("$t", "$x", "$d") and symbol["st_shndx"] == text_index:
                is_code[symbol["st_value"]] = symbol.name[1] != "d"
        edges = [*sorted(is_code), self.text_start + len(self.text)]
        return [
            (start, self.text[start - self.text_start : end - self.text_start])
            for start, end in pairwise(edges)
            if is_code[start]
        ]

    @cached_property
    def _symbols(self) -> list[Any]:
        return list(self.elf.get_section_by_name(".symtab").iter_symbols())
