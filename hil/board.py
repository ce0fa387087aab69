"""Boards and cores, each described by a small TOML file."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rtobs.base.errors import InputError, suggest
from rtobs.base.records import Count, Positive, Record, located, read_toml

DEFAULT_BOARD = "cortex-m4f"
TEMPLATES = Path(__file__).parent.parent / "firmware_templates"
_CORES = Path(__file__).parent / "cores"


class Flash(Record):
    """Its line, and how many lines the caches of code and of constants hold."""

    line_bytes: Count
    code_lines: Count
    data_lines: Count


class Pipeline(Record):
    """A core's rules of issue. All numbers but `words_per_cycle` are cycles."""

    issue: Literal["single", "folding", "dual"] = "single"
    """With folding, a short branch or IT starts together with a short instruction before it."""
    loads_overlap: bool = False
    words_per_cycle: Count = 1
    addend_slack: Count = 0
    """How long after its start a multiply-accumulate needs its addend."""
    store_slack: Count = 0
    adder_held: Count = 0
    """From a multiply-accumulate to the next plain float operation."""
    taken: Count = 0
    returning: Count = 0
    unaligned_target: Count = 0
    mispredicted: Count = 0


class Core(Record):
    """How to compile for a processor, emulate it, and model its cycles."""

    family: Literal["arm", "riscv"]
    zig: list[str]
    gcc: list[str]
    unicorn: str
    flash: Flash
    pipeline: Pipeline
    cycles: dict[str, tuple[Count, Count]]


class MemoryMap(Record):
    flash_origin: Count
    flash_bytes: Count
    ram_origin: Count
    ram_bytes: Count
    stack_bytes: Annotated[int, Field(strict=True, ge=512, multiple_of=8)] = 16384


class Qemu(Record):
    machine: str
    clock_mhz: Positive
    """The rate at which QEMU's SysTick counts."""
    icount_shift: Annotated[int, Field(strict=True, ge=0, le=10)]
    """An instruction takes 2**shift virtual nanoseconds, which must be 5 ticks or more."""
    uart: Annotated[int, Field(strict=True, ge=0, le=16)] = 0

    @property
    def ticks_per_instruction(self) -> float:
        return (1 << self.icount_shift) * self.clock_mhz / 1e3


class Board(Record):
    name: str
    description: str = ""
    tested: str = "not by rtobs"
    core: str | None = None
    runner: Literal["builtin", "process", "qemu", "hardware", "arduino"] = "hardware"
    clock_mhz: Annotated[float, Field(strict=True, gt=0, le=4000)] | None = None
    flash_mhz: Positive | None = None
    """The fastest clock at which flash needs no wait state."""
    fixed_wait_states: Count | None = Field(None, alias="flash_wait_states")
    baud: Annotated[int, Field(strict=True, gt=0)] = 115200
    frame_bytes: Annotated[int, Field(strict=True, ge=64, le=16384)] = 4096
    sources: list[Path] = []
    defines: dict[Annotated[str, Field(pattern=r"^[A-Z][A-Z0-9_]*$")], Count] = {}
    memory: MemoryMap | None = None
    qemu: Qemu | None = None
    flash_command: list[str] = []
    fqbn: str = ""
    pico_board: Annotated[str, Field(pattern=r"^[a-z0-9_]*$")] = ""
    """With it, the firmware is a project for the Pico SDK, which rtobs does not build."""
    boot_seconds: Positive = 12.0
    real_time: bool = True
    """False for a simulator behind a port, whose clock does not keep the host's pace."""

    @property
    def processor(self) -> Core | None:
        return load_core(self.core) if self.core else None

    @property
    def flash_wait_states(self) -> int:
        """As stated, or else the fewest that the clock allows."""
        if self.fixed_wait_states is None and self.flash_mhz and self.clock_mhz:
            return math.ceil(self.clock_mhz / self.flash_mhz) - 1
        return self.fixed_wait_states or 0

    def overridden(self, **changes: Any) -> "Board":
        """With the values that are not None in place of its own, checked as a file's would be."""
        own = self.model_dump(by_alias=True)
        return Board.parse(own | {k: v for k, v in changes.items() if v is not None})


def load_core(name: str) -> Core:
    return Core.parse(read_toml(_CORES / f"{name}.toml"))


def boards() -> list[Board]:
    """The built-in boards. `tested` says what has been done with each."""
    order = ["builtin", "process", "qemu", "hardware", "arduino"]
    found = map(load_board, _names(TEMPLATES / "boards"))
    return sorted(found, key=lambda board: order.index(board.runner))


def load_board(board: str | Path | Board = DEFAULT_BOARD) -> Board:
    """A built-in board by its name, or the user's own from its TOML file."""
    if isinstance(board, Board):
        return board
    path = Path(board) if str(board).lower().endswith(".toml") else _builtin(str(board))
    with located(path):
        loaded = Board.parse(_settings(path) | {"name": path.stem})
        _require_complete(loaded)
    return loaded


def _builtin(name: str) -> Path:
    known = _names(TEMPLATES / "boards")
    if name not in known:
        raise InputError(
            f"There is no board {name!r}. {suggest(name, known)} For your own, give a .toml file."
        )
    return TEMPLATES / "boards" / f"{name}.toml"


def _settings(path: Path) -> dict[str, Any]:
    own = read_toml(path)
    if isinstance(own.get("sources"), list):
        own["sources"] = [_source(path.parent, str(name)) for name in own["sources"]]
    if "base" not in own:
        return own
    base = _settings(_builtin(str(own.pop("base"))))
    del base["tested"], base["description"]  # What was done with the base says nothing of this.
    for key, value in own.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        base[key] = base[key] | value if both_tables else value
    return base


def _source(folder: Path, name: str) -> Path:
    for candidate in (folder / name, TEMPLATES / "ports" / name):
        if candidate.is_file():
            return candidate.resolve()
    known = sorted(path.name for path in (TEMPLATES / "ports").iterdir())
    raise InputError(f"sources: {name!r} is not beside this file. {suggest(name, known)}")


def _require_complete(board: Board) -> None:
    needed: dict[str, object] = {"sources": board.sources}
    if board.runner not in ("process", "arduino"):
        needed |= {"core": board.core} | ({} if board.pico_board else {"memory": board.memory})
        needed |= {"clock_mhz": board.clock_mhz}
        needed |= {"qemu": board.qemu} if board.runner == "qemu" else {}
    for key, value in needed.items():
        if not value:
            raise InputError(f"{key}: is missing; add it, or name a `base` board that has it.")
    if board.core and board.core not in _names(_CORES):
        raise InputError(f"core: unknown {board.core!r}. {suggest(board.core, _names(_CORES))}")


def _names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))
