import numpy as np
import pytest
import unicorn

from rtobs.codegen.precision import FLOAT32
from rtobs.codegen.program import Program
from rtobs.hil.board import load_board
from rtobs.hil.build import Build
from rtobs.hil.calls import Calls
from rtobs.hil.cycles import prices
from rtobs.hil.instructions import Instruction
from rtobs.hil.latency import Latency
from rtobs.hil.profile import HELPERS, basic_blocks, breakdown
from rtobs.hil.session import connect, emulate, run_on_board
from rtobs.hil.stress import stress_signals
from support.boards import arithmetic, awkward_pairs, counter, counting, edited_board, needs


@pytest.mark.parametrize("board", ["cortex-m4f", "rv32imc"])
def test_counting_by_block_equals_counting_each_instruction(board):
    seen = []
    with connect(Build(arithmetic(FLOAT32), load_board(board))) as target:
        emulator = target.link.port
        emulator._engine.hook_add(unicorn.UC_HOOK_CODE, lambda _, at, *__: seen.append(at))
        emulator._engine.ctl_flush_tb()
        target.call("run", [0.7, 3.0])
    owners = [emulator.image.function_at(address) for address in seen]
    start = owners.index("arithmetic_run")
    end = next(i for i in range(start, len(seen)) if (owners[i] or "").startswith("rtobs_"))
    # Unicorn's own hook skips an instruction whose condition fails, which still takes a cycle.
    conditional = sum(
        len(each.mnemonic) - 1
        for each in emulator.meter.instructions
        if each.mnemonic.startswith("it") and each.address in seen[start:end]
    )
    assert end - start <= emulator.take_calls()[0, 0] <= end - start + conditional


@needs("qemu-system-arm")
@pytest.mark.parametrize("board", ["mps2-an386", "stm32f405"])
def test_qemu_gives_the_same_bits_and_exactly_the_built_in_count(board):
    calls = [Calls({"run": [awkward_pairs(FLOAT32, 100)]})]
    run = run_on_board(arithmetic(FLOAT32), calls, board)
    built_in = run_on_board(arithmetic(FLOAT32), calls)
    latency = Latency(run)
    assert run.matches and latency.clock.method == "instructions"
    counted = latency.timing(["run"]).instructions
    np.testing.assert_array_equal(counted, built_in.cost("run").instructions)
    assert len(set(counted)) > 3 and run.stack_bytes <= built_in.stack_bytes + 8
    assert latency.disagreements() == (0, len(counted))
    run.traces[0].ticks[5] += 7
    assert latency.disagreements()[0] == 1


def busy(turns):
    program = Program("busy", FLOAT32)

    def step(v, r):
        total = program.local("total", initial=v[0])
        with program.loop(turns):
            total.set(1 / total.get() + v[0])
        r[0] = total.get()

    program.function("step", step, {"v": 1}, {"r": 1})
    return program


@needs("qemu-system-arm")
def test_a_call_that_outlasts_systick_is_still_counted():
    run = run_on_board(busy(1_500_000), [Calls.once("step", [1.0])], "mps2-an386")
    assert run.ticks("step")[0] > 2**25
    assert Latency(run).disagreements() == (0, 1)


@needs("qemu-system-arm")
@pytest.mark.parametrize(("period", "late"), [(40_000_000, False), (60_000, False), (9_000, True)])
def test_a_free_run_misses_deadlines_only_if_the_step_outlasts_the_period(period, late):
    calls = Calls({"step": [[[1.0], [2.0], [3.0]]]})

    def script(target):
        target.run(calls)
        target.free_run(calls, period, 20, 1.0)

    run = run_on_board(busy(1000), script, "mps2-an386")
    (free,), step = run.free_runs, run.ticks("step").max()
    assert run.matches and (step > period) == late
    assert free.period == pytest.approx(period, abs=3) and free.latest_end > step
    if late:
        assert free.missed >= 20 * (step // period)
    else:
        assert free.missed == 0 and free.latest_start < 1000 and free.latest_end < step + 5000


def test_the_model_prices_a_sequence_as_the_published_m4_timings_do():
    lines = ["vldr s0, [r0]", "vldr s1, [sp]", "vmul.f32 s2, s0, s1", "vadd.f32 s3, s2, s0"]
    lines += ["vdiv.f32 s4, s0, s1", "vmla.f32 s5, s0, s1", "pop {r4, r5, r6}", "vpush {d8, d9}"]
    code = [Instruction.of(4 * i, 4, *line.split(" ", 1)) for i, line in enumerate(lines)]
    assert [p.cycles for p in prices(code, load_board().processor)] == [2, 1, 1, 2, 14, 3, 4, 5]


def test_a_loop_costs_its_division_and_its_branch_each_turn():
    short, long = (
        run_on_board(busy(turns), [Calls.once("step", [1.0])]).cost("step") for turns in (100, 200)
    )
    instructions = (long.instructions - short.instructions)[0] / 100
    assert 14 + instructions <= (long.fast_cycles - short.fast_cycles)[0] / 100 <= 16 + instructions
    assert long.cycles == long.fast_cycles  # The loop stays in the cache.


@pytest.mark.parametrize("board", ["cortex-m4f", "rv32imc"])
def test_the_breakdown_names_kernels_and_adds_up(board):
    build = Build(counter(), load_board(board))
    emulator, _ = emulate(build, counting(50)[1:])
    shares = {share.name: share for share in breakdown(emulator, build.library, 50)}
    assert shares["kernel tanh"].instructions > 10 and "step" in shares
    assert (HELPERS in shares) == (board == "rv32imc")
    instructions, _, cycles = emulator.take_calls().mean(axis=0)
    assert sum(share.instructions for share in shares.values()) == pytest.approx(instructions)
    assert sum(share.cycles for share in shares.values()) == pytest.approx(cycles)


@pytest.mark.parametrize("board", ["cortex-m4f", "rv32imc"])
def test_stress_inputs_reach_blocks_that_ordinary_ones_leave(board):
    build, (init, ordinary) = Build(counter(), load_board(board)), counting(200)
    stress = stress_signals({"v": ordinary.inputs["step"][0]}, FLOAT32)["v"]
    assert np.isnan(stress).all(axis=1).any() and np.isinf(stress).any()

    def unvisited(*script):
        blocks = basic_blocks(emulate(build, script)[0], build.library, [])
        return sum(block.instructions for block in blocks if not block.visited)

    assert unvisited(init, ordinary) > 20 + unvisited(init, Calls({"step": [stress]}))
    straight = Build(busy(3), load_board(board))
    emulator, _ = emulate(straight, [Calls.once("step", [1.0])])
    assert all(block.visited for block in basic_blocks(emulator, straight.library, []))


NOW = "return (uint32_t)now.tv_sec"


@pytest.mark.parametrize("stops_after", [0, 1000])
def test_a_clock_that_stands_still_times_nothing(stops_after, tmp_path):
    stuck = f"static unsigned n; if (++n > {stops_after}) return 7; {NOW}"
    run = run_on_board(
        counter(), counting(2000), edited_board(tmp_path, "host", "rtobs_host.c", NOW, stuck)
    )
    assert run.matches and Latency(run).is_stuck
    assert not len(Latency(run).timing(["step"]).us)
