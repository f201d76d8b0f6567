"""Writes and reads the files of one checkpoint, through Orbax."""

import glob
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ._checksums import checksums
from ._entries import Entries, Saved
from ._leaves import sharding_of, stored_type


def orbax() -> ModuleType:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("Checkpoints need Orbax: pip install orbax-checkpoint.") from error
    return orbax.checkpoint


def write(folder: Path, manifest: dict[str, Any], arrays: Entries) -> None:
    ocp = orbax()
    items = {"manifest": ocp.args.JsonSave(manifest)}
    if arrays:
        items["arrays"] = ocp.args.PyTreeSave(arrays)
    # Orbax finds the parts of its OCDBT database by a glob, in which it does not escape the path.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=glob.escape(str(folder)) == str(folder))
    handlers = ocp.handlers.create_default_handler_registry(
        manifest=ocp.JsonCheckpointHandler(), arrays=handler
    )
    no_renames = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
    options = ocp.CompositeOptions(
        atomicity_options=no_renames,
        # Otherwise it signals by one counter for the whole process, which two threads would share.
        async_options=ocp.AsyncOptions(create_directories_asynchronously=False),
    )
    composite = ocp.CompositeCheckpointHandler(handler_registry=handlers, composite_options=options)
    with ocp.Checkpointer(composite, atomicity_options=no_renames) as checkpointer:
        checkpointer.save(folder, args=ocp.args.Composite(**items))


def read(folder: Path, saved: dict[str, Saved], entries: Entries) -> Entries:
    """The entries that are not empty. Orbax pads a table that has grown with zeros."""
    names = [name for name in entries if 0 not in saved[name].shape]
    wanted = {saved[name].key: _restore_args(entries[name], saved[name]) for name in names}
    if not wanted:
        return {}
    ocp = orbax()
    request = ocp.args.PyTreeRestore(
        dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True
    )
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        found = checkpointer.restore(folder, ocp.args.Composite(arrays=request))["arrays"]
    arrays = {name: _in_saved_order(found[saved[name].key], saved[name]) for name in names}
    checked = [name for name in names if saved[name].checksum is not None]
    for name, checksum in zip(checked, checksums([arrays[name] for name in checked]), strict=True):
        if checksum != saved[name].checksum:
            raise ValueError(f"{name!r} does not match its checksum")
    return arrays


def _restore_args(leaf: Any, saved: Saved) -> object:
    ocp, sharding = orbax(), sharding_of(leaf)
    if sharding is None or len(sharding.device_set) == 1:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    if leaf.shape == saved.shape:
        return ocp.ArrayRestoreArgs(sharding=sharding)
    shape = stored_type(leaf).shape
    return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=shape, strict=False)


def _in_saved_order(array: Any, saved: Saved) -> Any:
    """Orbax gives the machine's byte order. NumPy names a dtype with < or > only for the other."""
    return array.astype(saved.dtype) if saved.dtype.startswith(("<", ">")) else array
