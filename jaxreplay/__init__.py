"""Functional experience replay for JAX, exact at every episode boundary."""

from jaxreplay import testing
from jaxreplay.buffer import can_sample, clear, init, size, stats
from jaxreplay.frame_stack import FrameStack
from jaxreplay.ordering import finish_reads
from jaxreplay.prioritized import Prioritized
from jaxreplay.records import Batch, Draw, Index, Stats, Transition
from jaxreplay.returns.gae import compute_gae
from jaxreplay.returns.nstep import nstep_return
from jaxreplay.sampling.draw import draw
from jaxreplay.storage.state import Buffer
from jaxreplay.views.transitions import sample, transitions
from jaxreplay.writes import add, extend, update_priorities

__all__ = [
    "Batch",
    "Buffer",
    "Draw",
    "FrameStack",
    "Index",
    "Prioritized",
    "Stats",
    "Transition",
    "add",
    "can_sample",
    "clear",
    "compute_gae",
    "draw",
    "extend",
    "finish_reads",
    "init",
    "nstep_return",
    "sample",
    "size",
    "stats",
    "testing",
    "transitions",
    "update_priorities",
]
