"""Saves and restores Orbax checkpoints as a user would, with both old and new versions of Orbax."""

import jax
import numpy as np
import orbax.checkpoint as orbax

# The archived checkpoints of past releases were written by Orbax 0.12. Orbax 0.5 cannot read them.
READS_ARCHIVES = not orbax.__version__.startswith("0.5.")
# Whether this version of Orbax can save typed PRNG keys.
SAVES_KEYS = not orbax.__version__.startswith(("0.5.", "0.11."))
# Whether this version fails on a list of another length before it compares the keys of dicts.
CHECKS_LISTS_FIRST = orbax.__version__ == "0.11.5"


def save(path, state):
    checkpointer = orbax.Checkpointer(orbax.StandardCheckpointHandler())
    checkpointer.save(path, args=orbax.args.StandardSave(state))


def restore(path, like=None):
    checkpointer = orbax.Checkpointer(orbax.StandardCheckpointHandler())
    return checkpointer.restore(path, args=orbax.args.StandardRestore(like))


def without_a_target(path):
    """Restores a checkpoint as NumPy arrays, so that Orbax does not need the original devices."""
    checkpointer = orbax.PyTreeCheckpointer()
    saved = checkpointer.metadata(path)
    saved = getattr(saved, "item_metadata", saved)
    saved = getattr(saved, "tree", saved)
    on_host = jax.tree.map(lambda _: orbax.RestoreArgs(restore_type=np.ndarray), saved)
    return checkpointer.restore(path, restore_args=on_host)
