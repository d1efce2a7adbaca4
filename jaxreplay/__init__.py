"""Functional experience replay for JAX, exact at every episode boundary."""

from jaxreplay import testing
from jaxreplay.buffer import init
from jaxreplay.frame_stack import FrameStack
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
from jaxreplay.sampling.minibatches import minibatches
from jaxreplay.starts import Starts
from jaxreplay.statistics.standardize import standardize
from jaxreplay.storage.state import Buffer, Ring
from jaxreplay.updates import update_extras, update_priorities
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
    "Index",
    "Items",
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
    "discounted_return",
    "draw",
    "extend",
    "finish_reads",
    "init",
    "init_ring",
    "items",
    "lambda_return",
    "minibatches",
    "nstep_return",
    "peek",
    "pop",
    "push",
    "retrace",
    "sample",
    "sequences",
    "size",
    "standardize",
    "stats",
    "testing",
    "transitions",
    "update_extras",
    "update_priorities",
    "vtrace",
]
