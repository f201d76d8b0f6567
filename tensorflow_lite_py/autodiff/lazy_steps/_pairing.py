"""Finds the argument of a step that each updated array replaces.

A wrong pair would fill a table with another array's rows, so none is guessed: each rests on the
layout of the step's result or on its arithmetic, and anything else raises.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, NoReturn

from .._layout import Layout
from ._sources import GRADIENT, Sources

Pairs = dict[int, int]  # from an output's position to an argument's


class Update(NamedTuple):
    """The outputs that follow from one gradient: a table's new value, and its optimizer's state."""

    outputs: Mapping[int, Sources]
    tables: frozenset[int]  # the arguments that the step looks up
    row_sparse: Collection[int]  # outputs that are zero in the other rows, as a gradient is

    @property
    def sources(self) -> Sources:
        return Sources.joined(list(self.outputs.values()))


def check_nothing_is_held_back(update: Update, layout: Layout | None) -> None:
    """An accumulator is state that one flag can clear, beside a table that one can leave alone.

    The body of a loop or a branch has no layout.
    """
    of_tables = [x for x in update.outputs.values() if x.keeps & update.tables]
    state = Sources.joined([x for x in update.outputs.values() if x not in of_tables]).reads
    waiting = Sources.joined([x for x in of_tables if GRADIENT not in x.always]).reads
    if held := (state & waiting) - update.sources.always:
        place = layout.inputs[min(held)].name if layout else "the state that it carries"
        raise ValueError(
            f"This step holds gradients back for a later one, in {place}, "
            "as optax.MultiSteps and Keras's gradient_accumulation_steps do. lazy=True would "
            "apply only the last batch's rows. Use a larger batch, or add up the micro-batches' "
            "gradients in a lax.scan inside one step, or drop lazy=True."
        )


def is_an_optimizers(update: Update, pairs: Pairs) -> bool:
    """Whether it is a table's own, and so may skip rows.

    A running mean of gradients has no table. An average or a copy of a table has to follow rows
    that moved earlier. And an array added to a gradient makes that dense, unless it is state.
    """
    of_tables = Sources.joined([update.outputs[i] for i, x in pairs.items() if x in update.tables])
    unread = (i for i, x in pairs.items() if x not in update.tables | of_tables.reads)
    follows = any(update.outputs[i].reads & update.tables for i in unread)
    return bool(of_tables.gradients) and not follows and update.sources.addends <= {*pairs.values()}


def pair_in_body(update: Update, replaces: Mapping[int, int]) -> Pairs:
    """Empty if in doubt: the branch that skips a step may pass on some other state."""
    pairs = {i: replaces[i] for i in update.outputs if i in replaces}
    is_complete = update.outputs.keys() - update.row_sparse <= pairs.keys()
    are_used = {*pairs.values()} <= update.tables | update.sources.reads
    is_sure = are_used and len({*pairs.values()}) == len(pairs) and not _swapped(update, pairs)
    return pairs if is_complete and is_sure else {}


def pair(update: Update, layout: Layout) -> Pairs:
    outputs, tables = update.outputs, update.tables
    pairs = _by_layout(update, layout)
    by_layout = set(pairs)

    def eliminate(candidates: Callable[[Sources], frozenset[int]]) -> Pairs:
        """Pairs the outputs that have one candidate left, which is no other's only one."""
        only = {}
        for output in outputs.keys() - pairs.keys():
            left = candidates(outputs[output]) - set(pairs.values())
            left = frozenset(x for x in left if layout.fits(output, x))
            if len(left := left & tables or left) == 1:
                (only[output],) = left
        claims = Counter(only.values())
        return {output: x for output, x in only.items() if claims[x] == 1}

    needs_order = False
    while True:
        if not (found := eliminate(lambda x: x.keeps)):
            # That it reads an argument is weak evidence, and none for a table: updates do too.
            if not (found := eliminate(lambda x: x.reads - (tables - x.keeps))):
                break
            needs_order = True
        pairs |= found

    in_order = [x for x in sorted(pairs) if x not in by_layout]
    if needs_order and in_order != sorted(in_order, key=pairs.__getitem__):
        _refuse(layout, in_order[0])
    spare = update.sources.reads - set(pairs.values())
    for output in sorted(outputs.keys() - pairs.keys()):
        if output not in update.row_sparse or any(layout.fits(output, x) for x in spare):
            _refuse(layout, output)
    return pairs


def _by_layout(update: Update, layout: Layout) -> Pairs:
    """Updates are laid out like the parameters, so a new table has to be near some old array."""
    pairs: Pairs = {}
    for mirror in layout.mirrors():
        own = {output: x for output, x in mirror.items() if output in update.outputs}
        pairs |= own if set(own.values()) - update.tables else {}
    for output, x in pairs.items():
        if x in update.tables and not (update.outputs[output].keeps or layout.is_certain(output)):
            _refuse(layout, output)
    if swapped := _swapped(update, pairs):
        _refuse(layout, swapped[0])
    return pairs


def _swapped(update: Update, pairs: Pairs) -> list[int]:
    """The outputs that follow from another's argument, and not from their own."""
    strays = {x for i, x in pairs.items() if x not in update.outputs[i].reads}
    return [
        i
        for i, x in pairs.items()
        if (update.outputs[i].keeps and x in update.sources.keeps - update.outputs[i].keeps)
        or (x in strays and update.outputs[i].reads & strays)
    ]


def _refuse(layout: Layout, output: int) -> NoReturn:
    raise ValueError(
        f"lazy=True cannot tell which argument the step's {layout.name_of(output)} replaces, "
        "so it has no old rows to keep. Apply the updates inside the step, as table + update. "
        "Take each table and its optimizer's state in one argument, and return them laid out in "
        "the same way."
    )
