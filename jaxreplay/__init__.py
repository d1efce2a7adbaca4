"""Replay buffers for JAX, as pure functions that handle the ends of episodes correctly.

Most programs need only these ten names:

- `Transition` is one step of an environment.
- `init` creates an empty buffer.
- `add` stores one step from each environment.
- `can_sample` says whether the buffer has enough steps to start learning.
- `sample` returns a batch of one-step or n-step transitions.
- `sample_sequences` returns a batch of sequences, for recurrent agents.
- `update_priorities` sets the priorities of a sampled batch.
- `compute_gae` computes the advantages of a rollout.
- `save` writes a buffer to a checkpoint.
- `load` reads that checkpoint.
"""

from jaxreplay import datasets, envs, host, testing
from jaxreplay.algorithms.epochs import draw_epoch, minibatches, num_batches
from jaxreplay.algorithms.goals import Hindsight, future, relabel
from jaxreplay.algorithms.mixing import sample_mixed
from jaxreplay.algorithms.normalize import Normalizer, standardize
from jaxreplay.algorithms.resize import resize
from jaxreplay.algorithms.returns import (
    compute_gae,
    discounted_return,
    lambda_return,
    nstep_return,
    retrace,
    vtrace,
)
from jaxreplay.algorithms.weighted import draw_weighted
from jaxreplay.checkpoints.save_load import load, load_metadata, save
from jaxreplay.checkpoints.upgrade import upgrade
from jaxreplay.core.add import add, clear, extend
from jaxreplay.core.create import init, init_ring
from jaxreplay.core.nstep import transitions
from jaxreplay.core.pool import init_pool, insert, scores, update_scores
from jaxreplay.core.prevent_copies import finish_reads
from jaxreplay.core.queue import pop, push
from jaxreplay.core.sample import sample, sample_sequences
from jaxreplay.core.samplers import draw
from jaxreplay.core.sequences import sequences
from jaxreplay.core.size import can_sample, size, stats
from jaxreplay.core.split import Split, validation_split
from jaxreplay.core.staging import Staged, Staging
from jaxreplay.core.update import update_extras, update_items, update_priorities, update_rewards
from jaxreplay.core.views import items, locate, peek, priorities, shift
from jaxreplay.inspection.describe import Description, describe
from jaxreplay.inspection.episodes import Episodes, episodes
from jaxreplay.inspection.plot import plot
from jaxreplay.options import FrameStack, Prioritized, Starts
from jaxreplay.records import (
    Batch,
    Draw,
    Index,
    Items,
    ItemSequence,
    Location,
    Sequence,
    Stats,
    Transition,
)
from jaxreplay.storage.eviction import LowestScore, Reservoir
from jaxreplay.storage.store import Buffer, Pool, Ring

__version__ = "0.4.0"

__all__ = [
    "Batch",
    "Buffer",
    "Description",
    "Draw",
    "Episodes",
    "FrameStack",
    "Hindsight",
    "Index",
    "ItemSequence",
    "Items",
    "Location",
    "LowestScore",
    "Normalizer",
    "Pool",
    "Prioritized",
    "Reservoir",
    "Ring",
    "Sequence",
    "Split",
    "Staged",
    "Staging",
    "Starts",
    "Stats",
    "Transition",
    "add",
    "can_sample",
    "clear",
    "compute_gae",
    "datasets",
    "describe",
    "discounted_return",
    "draw",
    "draw_epoch",
    "draw_weighted",
    "envs",
    "episodes",
    "extend",
    "finish_reads",
    "future",
    "host",
    "init",
    "init_pool",
    "init_ring",
    "insert",
    "items",
    "lambda_return",
    "load",
    "load_metadata",
    "locate",
    "minibatches",
    "nstep_return",
    "num_batches",
    "peek",
    "plot",
    "pop",
    "priorities",
    "push",
    "relabel",
    "resize",
    "retrace",
    "sample",
    "sample_mixed",
    "sample_sequences",
    "save",
    "scores",
    "sequences",
    "shift",
    "size",
    "standardize",
    "stats",
    "testing",
    "transitions",
    "update_extras",
    "update_items",
    "update_priorities",
    "update_rewards",
    "update_scores",
    "upgrade",
    "validation_split",
    "vtrace",
]
