"""Replay buffers for JAX, as pure functions that handle the ends of episodes correctly."""

from jaxreplay import datasets, envs, host, testing
from jaxreplay.inspection.description import Description, describe
from jaxreplay.inspection.episode_table import Episodes, episodes
from jaxreplay.inspection.plotting import plot
from jaxreplay.io.checkpoints import load, load_metadata, save
from jaxreplay.io.upgrading import upgrade
from jaxreplay.operations.adding import add, clear, extend, pop, push
from jaxreplay.operations.making import init, init_pool, init_ring
from jaxreplay.operations.mixing import sample_mixed
from jaxreplay.operations.ordering import finish_reads
from jaxreplay.operations.pools import insert, scores, update_scores
from jaxreplay.operations.queries import can_sample, size, stats
from jaxreplay.operations.relabel import relabel
from jaxreplay.operations.resizing import resize
from jaxreplay.operations.sample import sample
from jaxreplay.operations.sample_sequences import sample_sequences
from jaxreplay.operations.staging import Staged, Staging
from jaxreplay.operations.updating import (
    update_extras,
    update_items,
    update_priorities,
    update_rewards,
)
from jaxreplay.options import FrameStack, Hindsight, Prioritized, Starts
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
from jaxreplay.returns.nstep import nstep_return
from jaxreplay.returns.off_policy import retrace, vtrace
from jaxreplay.returns.on_policy import compute_gae, discounted_return, lambda_return
from jaxreplay.sampling.draw import draw
from jaxreplay.sampling.epochs import draw_epoch, num_batches
from jaxreplay.sampling.future import future
from jaxreplay.sampling.minibatches import minibatches
from jaxreplay.sampling.shift import shift
from jaxreplay.sampling.split import validation_split
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.statistics.standardize import standardize
from jaxreplay.storage import Buffer, LowestScore, Pool, Reservoir, Ring, Split
from jaxreplay.views.items import items, peek
from jaxreplay.views.locate import locate
from jaxreplay.views.priorities import priorities
from jaxreplay.views.sequences import sequences
from jaxreplay.views.transitions import transitions

__version__ = "0.3.0"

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
