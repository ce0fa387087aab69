"""Replace the `call` nodes of a function with statements, each where it is first needed."""

from collections.abc import Callable
from dataclasses import replace

from rtobs.codegen.expr import Expr, Exprs, as_exprs
from rtobs.codegen.graph import fold, ordered, rebuild
from rtobs.codegen.passes.schedule import schedule
from rtobs.codegen.statements import Block, If, Let, Loop, operands, rewritten, walk
from rtobs.codegen.subroutine import Subroutine

_Site = tuple[Subroutine, tuple[Expr, ...]]
Recorder = Callable[[Block, Subroutine, Exprs, bool], Exprs]
"""Appends one call to the block, with or without its slopes, and returns its results."""


def calls_in(body: Block) -> list[Expr]:
    nodes = ordered(node for statement in walk(body) for node in operands(statement))
    return [node for node in nodes if node.op == "call"]


def without_calls(body: Block, record: Recorder, done: dict[Expr, Expr]) -> Block:
    """`done` receives what each node has become."""
    sloped = {(node.data.routine, node.args) for node in calls_in(body) if node.data.is_slope}

    def visit(block: Block, made: dict[_Site, Exprs]) -> Block:
        result: Block = []
        for statement in block:
            match statement:
                case Let(node) if node.op == "call":
                    if (site := (node.data.routine, node.args)) not in made:
                        arguments = as_exprs(fold(node.args, done, rebuild))
                        made[site] = record(result, site[0], arguments, site in sloped)
                    done[node] = made[site][node.data.index]
                case Let():
                    pass
                case If():
                    (condition,) = fold([statement.condition], done, rebuild)
                    body, otherwise = (
                        visit(side, dict(made)) for side in (statement.body, statement.otherwise)
                    )
                    result.append(
                        replace(statement, condition=condition, body=body, otherwise=otherwise)
                    )
                case Loop():
                    result.append(replace(statement, body=visit(statement.body, dict(made))))
                case _:
                    result += rewritten([statement], done=done)
        return result

    return visit(schedule(rewritten(body)), {})
