"""List scheduling that interleaves independent sums of products.

A small core waits a cycle whenever an operation needs the result of the one just before it.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from rtobs.codegen.expr import REAL, Expr
from rtobs.codegen.kernels.catalogue import KERNELS
from rtobs.codegen.statements import Block, If, Let, Load, Loop, operands, walk

LOOKAHEAD = 40
_Group = list[Let | Load]


def interleave(body: Block) -> Block:
    return _block(body, Counter(node for statement in walk(body) for node in operands(statement)))


def _block(block: Block, uses: Counter[Expr]) -> Block:
    result: Block = []
    for _, run in groupby(block, lambda statement: isinstance(statement, Let | Load)):
        values: _Group = []
        for statement in run:
            if isinstance(statement, Let | Load):
                values.append(statement)
            elif isinstance(statement, Loop):
                result.append(replace(statement, body=_block(statement.body, uses)))
            elif isinstance(statement, If):
                sides = _block(statement.body, uses), _block(statement.otherwise, uses)
                result.append(If(statement.condition, *sides, statement.usually))
            else:
                result.append(statement)
        result += _list_schedule(_groups(values, uses))
    return result


def _groups(values: _Group, uses: Counter[Expr]) -> list[_Group]:
    """Each sum, with the products, loads and indices that come just before it and only serve it."""
    groups: list[_Group] = []
    needed = set[Expr]()
    for statement in reversed(values):
        node = statement.node
        serves = node in needed and (isinstance(statement, Load) or uses[node] == 1)
        if not serves or (node.type is REAL and node.op not in ("mul", "symbol")):
            groups.append([])
            needed = set()
        groups[-1].insert(0, statement)
        needed.update(operands(statement))
    return groups[::-1]


def _list_schedule(groups: list[_Group]) -> _Group:
    unmade = {statement.node for group in groups for statement in group}
    waiting = [
        (group, {n for s in group for n in operands(s)} - {s.node for s in group})
        for group in reversed(groups)
    ]
    order: _Group = []
    while waiting:
        latest, choice = order[-1].node if order else None, -1
        for place in range(-1, -1 - min(LOOKAHEAD, len(waiting)), -1):
            group, needs = waiting[place]
            # Kernels wait, so that they do not come between the sums that feed them.
            if (
                group[-1].node.op not in KERNELS
                and latest not in needs
                and unmade.isdisjoint(needs)
            ):
                choice = place
                break
        group, _ = waiting.pop(choice)
        order += group
        unmade -= {statement.node for statement in group}
    return order
