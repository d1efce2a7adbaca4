"""Functional experience replay for JAX, exact at every episode boundary."""

from jaxreplay import datasets, envs, testing
from jaxreplay.buffer import init
from jaxreplay.frame_stack import FrameStack
from jaxreplay.io.checkpoints import load, save
from jaxreplay.io.upgrading import upgrade
from jaxreplay.mixing import sample_mixed
from jaxreplay.ordering import finish_reads
from jaxreplay.prioritized import Prioritized
from jaxreplay.queries import can_sample, size, stats
from jaxreplay.records import Batch, Draw, Index, Items, Sequence, Stats, Transition
from jaxreplay.returns.gae import compute_gae
from jaxreplay.returns.nstep import nstep_return
from jaxreplay.returns.off_policy import retrace, vtrace
from jaxreplay.returns.on_policy import discounted_return, lambda_return
from jaxreplay.ring import init_ring, pop, push
from jaxreplay.sampling.draw import draw
from jaxreplay.sampling.epochs import draw_epoch, num_batches
from jaxreplay.sampling.minibatches import minibatches
from jaxreplay.sampling.split import validation_split
from jaxreplay.starts import Starts
from jaxreplay.statistics.normalizer import Normalizer
from jaxreplay.statistics.standardize import standardize
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.updates import update_extras, update_priorities
from jaxreplay.views.future import future
from jaxreplay.views.hindsight import Hindsight, relabel
from jaxreplay.views.items import items, peek
from jaxreplay.views.sample import sample
from jaxreplay.views.sequences import sequences
from jaxreplay.views.transitions import transitions
from jaxreplay.writes import add, clear, extend

__all__ = [
    "Batch",
    "Buffer",
    "Draw",
    "FrameStack",
    "Hindsight",
    "Index",
    "Items",
    "Normalizer",
    "Prioritized",
    "Ring",
    "Sequence",
    "Starts",
    "Stats",
    "Transition",
    "add",
    "can_sample",
    "clear",
    "compute_gae",
    "datasets",
    "discounted_return",
    "draw",
    "draw_epoch",
    "envs",
    "extend",
    "finish_reads",
    "future",
    "init",
    "init_ring",
    "items",
    "lambda_return",
    "load",
    "minibatches",
    "nstep_return",
    "num_batches",
    "peek",
    "pop",
    "push",
    "relabel",
    "retrace",
    "sample",
    "sample_mixed",
    "save",
    "sequences",
    "size",
    "standardize",
    "stats",
    "testing",
    "transitions",
    "update_extras",
    "update_priorities",
    "upgrade",
    "validation_split",
    "vtrace",
]
