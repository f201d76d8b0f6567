"""Saves and restores state by name. docs/eager-checkpoints.md gives the format."""

from concurrent.futures import Future
from pathlib import Path

import jax

from ..._arrays import PyTree
from ...stores._records import OnDisk
from ...stores._row_store import RowStoreContents
from .._names import joined, path_name
from ..variables import _tracing
from ..variables._access import peek
from ..variables._cell import locked
from ..variables._variable import assign_all, cell_of, cells_of, is_variable
from . import _background as background
from . import _commits as commits
from . import _entries as naming
from . import _folders as folders
from . import _following as following
from . import _manifests as manifests
from . import _reading as reading
from . import _storage as storage
from . import _writing as writing
from ._buffers import release
from ._folders import Directory
from ._leaves import Held, check_savable, copied, like
from ._processes import Team


def save_checkpoint(
    directory: Directory,
    step: int,
    state: PyTree,
    *,
    keep: int | None = None,
    incremental: bool = False,
    wait: bool = True,
) -> Future[None] | None:
    """Writes `state` to `directory/<step>`, whole or not at all. Every process must call it.

    Args:
        directory: made if need be. All processes must see the same one.
        step: a number that is not yet saved there. Of two savers of one step, one raises
            `FileExistsError`.
        state: a pytree of arrays, numbers, Variables, Optimizers, StreamingMetrics and
            VariableStores. Each value is named by its path in the tree.
        keep: once this step is whole, delete all that come before it but the last `keep - 1`,
            and those that they build on. By default none is deleted.
        incremental: write only the rows that differ from the step before. The step then needs
            that one. After 16 in a row, one is written whole.
        wait: if False, copy `state` to the host, and write it in the background. The next save
            waits for that, and so does the program's exit.

    Returns:
        None, or with `wait=False` a `Future`, as soon as `state` may be changed or donated. A
        failure is raised by its `result()`, or else by the next save, or at exit.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    """
    storage.tensorstore()
    path = folders.local_path(directory) / str(folders.as_count(step, "step", least=0))
    entries = naming.entries_of(naming.with_stores(lambda x, *_: x._to_save(), state))
    naming.check_no_bare_cache(entries)
    keep = None if keep is None else folders.as_count(keep, "keep", least=1)
    for name, leaf in entries.items():
        check_savable(name, leaf)
    background.raise_any_failure()
    described = [{"name": name, **naming.description(x)} for name, x in entries.items()]
    facts, team = {"entries": described, "trains": naming.trained_by(state, entries)}, Team()

    def write(draft: Path) -> None:
        chain = team.first(lambda: writing.chain_of(commit.parent())) if incremental else []
        writing.write(draft, facts, values, chain, team)

    # Ctrl-C waits too: the threads would go on writing, under the next save.
    with locked(cells_of(filter(is_variable, entries.values()))), _tracing.under(_tracing.EAGER):
        values = [Held.of(peek(cell_of(x)) if is_variable(x) else x) for x in entries.values()]
        commit = commits.Commit(path, keep, team)
        if wait or any(isinstance(x, OnDisk) for x in entries.values()):  # too large to copy
            commit.run(write)
            rest = [commit.note_return]
        else:
            values, memory = copied(values)
            rest = [lambda: commit.run(write), commit.note_return, lambda: release(memory)]
    if not wait:
        return background.start(path, *rest)
    commit.note_return()
    return None


def restore_checkpoint(
    directory: Directory,
    state: PyTree,
    step: int | None = None,
    *,
    partial: bool = False,
    since: int | None = None,
    donate: bool = False,
) -> PyTree:
    """Reads a checkpoint into `state`, which says what to expect and where to put it.

    The device count may differ from the saving run's. Damage, or any mismatch of names, shapes or
    dtypes, raises a `ValueError` before anything is changed.

    Args:
        directory: as given to `save_checkpoint`.
        state: a tree like the one that was saved.
        step: the last checkpoint by default.
        partial: let the checkpoint hold more names than `state`, and let a table in `state` be
            taller than the saved one. Its further rows keep their values. Saved rows keep their
            numbers, so go on giving `hash_ids` and `interleave_ids` the `rows` that they had.
        since: the step that `state` holds, so that only the rows changed after it are read. A
            `state` that is not that step raises.
        donate: with `since`, write those rows into the arrays of `state`, and not into copies. Use
            only the result from then on. Variables are always copied.

    Returns:
        `state` with its arrays and numbers replaced, each sharded like the leaf it replaces, which
        may be a `jax.ShapeDtypeStruct`. Variables, and the objects that hold them, are assigned.
        A `ShapeDtypeStruct` of a dtype that JAX would cut to 32 bits becomes a NumPy array.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    >>> tfl.restore_checkpoint("run", {"weights": jnp.zeros(2)})["weights"].tolist()
    [1.0, 1.0]
    """
    storage.tensorstore()
    step = None if step is None else folders.as_count(step, "step", least=0)
    since = None if since is None else folders.as_count(since, "since", least=0)
    if donate and since is None:
        raise ValueError("donate needs since. To spare memory, restore into ShapeDtypeStructs.")
    background.wait(root := folders.local_path(directory))
    team = Team()
    number, is_last = team.first(lambda: _find(directory, step, since))
    with reading.judging_errors(path := root / str(number), team):
        manifest = team.first(lambda: manifests.load(path))
        saved, trains = manifest.entries, dict(manifest.facts.get("trains", {}))

    def blank(contents: RowStoreContents, name: str, _: object) -> PyTree:
        if since is not None:
            raise ValueError("A RowStore is restored whole. Leave since out.")
        keys = saved.get(joined(name, "keys"))  # if it is missing, the names will not match
        return contents._to_restore(keys.shape[0] if keys and keys.shape else 0)

    entries = naming.entries_of(spread := naming.with_stores(blank, state))
    for name in () if since is None else entries:
        check_savable(name, entries[name])
    naming.check_match(saved, entries, path, partial)
    naming.check_same_training(trains, naming.trained_by(state, entries))
    variables = {name: x for name, x in entries.items() if is_variable(x)}
    with _tracing.under(_tracing.EAGER):
        old = {} if since is None else entries | {name: x.value for name, x in variables.items()}
        changes = {} if since is None else following.changes(since, manifest, old, partial, team)
        others = {name: x for name, x in entries.items() if name not in changes}
        with reading.judging_errors(path, team):
            arrays = reading.read(manifest, others, team)
        spare = following.unshared(old) - variables.keys() if donate else set()
        for name, patches in changes.items():  # only now that nothing more can be found wrong
            arrays[name] = following.patched(old[name], patches, name in spare)
        values = {name: like(x, arrays.get(name)) for name, x in entries.items()}
        assign_all(list(variables.values()), [values[name] for name in variables])
    for name in entries.keys() - variables.keys():
        following.remember(values[name], saved[name])
    commits.note_restore(path, is_last)
    spread = jax.tree.map_with_path(
        lambda path, leaf: leaf if naming.holds_variables(leaf) else values[path_name(path)],
        spread,
        is_leaf=is_variable,
    )
    return naming.with_stores(lambda x, _, own: x._restored(own), state, spread)


def _find(directory: Directory, step: int | None, since: int | None) -> tuple[int, bool]:
    """The step to restore, and whether it is the last."""
    steps = folders.steps_in(folders.local_path(directory))
    numbers = [x.number for x in steps]
    if not numbers or step not in (None, *numbers):
        which = "checkpoint" if step is None else f"checkpoint of step {step}"
        raise FileNotFoundError(f"{directory} holds no whole {which}. See tfl.latest_checkpoint.")
    if since and since > max(numbers) and not steps[-1].rollbacks:
        raise ValueError(
            f"state is not step {since}: {directory} has reached only {max(numbers)}. If later "
            "steps were deleted, leave since out."
        )
    return numbers[-1] if step is None else step, step in (None, numbers[-1])
