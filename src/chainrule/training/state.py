"""Runs' whole training state, free of any stack: in their own names and shapes, with no padding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from chainrule.nn.mixed import Member


class Part(TypedDict):
    """Some runs of one architecture. Each tensor has a row for each of them."""

    runs: list[int]
    tensors: dict[str, Tensor]


def parts_of(state: Mapping[str, Tensor], members: Sequence[Member], runs: Sequence[int]) -> list[Part]:
    """Copies on the CPU, from a stack whose rows hold these `runs`."""
    on_host = {name: tensor.detach().cpu() for name, tensor in state.items()}
    return [
        Part(
            runs=[runs[row] for row in member.rows],
            tensors={name: view[member.rows] for name, view in member.views(on_host).items()},
        )
        for member in members
    ]


def chosen(parts: Iterable[Part], numbers: Mapping[int, int]) -> list[Part]:
    """The runs that `numbers` has, under their new numbers."""
    found = []
    for part in parts:
        if rows := [row for row, run in enumerate(part["runs"]) if run in numbers]:
            is_whole = len(rows) == len(part["runs"])
            tensors = {name: each if is_whole else each[rows] for name, each in part["tensors"].items()}
            found.append(Part(runs=[numbers[part["runs"][row]] for row in rows], tensors=tensors))
    return found


def load_parts(
    state: Mapping[str, Tensor], members: Sequence[Member], runs: Sequence[int], parts: Sequence[Part]
) -> None:
    """Into a stack whose rows hold these `runs`."""
    where = {run: (number, row) for number, part in enumerate(parts) for row, run in enumerate(part["runs"])}
    for member in members:
        views = member.views(state)
        for number in {where[runs[row]][0] for row in member.rows}:
            rows = [row for row in member.rows if where[runs[row]][0] == number]
            ours, theirs = torch.tensor(rows), torch.tensor([where[runs[row]][1] for row in rows])
            stored = parts[number]["tensors"]
            for name, view in views.items():
                # A run that averages nothing has no average, unless one of its stack-mates had.
                if (tensor := stored.get(name, stored.get(name.replace("average/", "network/")))) is not None:
                    view[ours] = tensor[theirs].to(view.device)
