"""Times the prioritized cycle on stacks of Atari-sized frames, against flashbax."""

from collections.abc import Iterator
from typing import Any

import jax

import jaxreplay as jrp
from benchmarks import flashbax_peer, floors, our_cycles, prioritized, workload
from benchmarks.flashbax_peer import FORMS, ROUTINES
from benchmarks.results import Result
from benchmarks.timing import Cycles, Shared, race
from benchmarks.workload import ALPHA, N_STEP
from jaxreplay.xla.barriers import materialize

CAPACITY, FRAME, STACK = 2**17, (84, 84), 4
STEPS = 64  # the number of cycles in one timed scan


def steps() -> jrp.Transition:
    return workload.steps(STEPS, frame=FRAME)


def ours(data: jrp.Transition) -> Cycles:
    options = {"priority": jrp.Prioritized(ALPHA), "frame_stack": jrp.FrameStack(STACK)}
    buffer = workload.full_buffer(data, CAPACITY, min_episode_length=16, **options)
    return Cycles(our_cycles.prioritized, buffer, data)


def their_buffer(routine: str) -> Any:
    options = flashbax_peer.options(STACK + N_STEP, capacity=CAPACITY)
    return flashbax_peer.prioritised_buffer(options, routine)


def their_state(data: jrp.Transition) -> Shared:
    return Shared(flashbax_peer.full_state(their_buffer("bincount"), data, CAPACITY))


def theirs(
    data: jrp.Transition,
    routine: str,
    ordered: bool,
    separate: bool = False,
    state: Shared | None = None,
) -> Cycles:
    """Returns a timer of flashbax's prioritized cycle on frames.

    With `separate`, a barrier makes XLA gather the sampled frames once. Without the barrier, XLA
    fuses the gather into the code that builds each of the two stacks.
    """

    def to_batch(window: dict[str, jax.Array]) -> dict[str, jax.Array]:
        window = jax.tree.map(materialize, window) if separate else window
        return flashbax_peer.stacked_batch(window, N_STEP, STACK)

    cycle = prioritized.their_cycle(their_buffer(routine), to_batch, ordered)
    return Cycles(cycle, state or their_state(data), data)


def run() -> Iterator[Result]:
    data = steps()
    state = their_state(data)
    peers = {
        name: {routine: theirs(data, routine, ordered, state=state) for routine in ROUTINES}
        for name, ordered in FORMS.items()
    }
    # A user who adds a barrier for the sum tree could also add one for the frames, so time that
    # too.
    peers["flashbax, tree copy avoided"] |= {
        f"{routine}, separate gather": theirs(data, routine, True, True, state)
        for routine in ROUTINES
    }
    reads = floors.n_step_reads(N_STEP, STACK)
    floor = floors.cycles(workload.item(data), reads, capacity=CAPACITY)
    yield from race(f"Frames, stack {STACK}, prioritized, n = {N_STEP}", ours(data), peers, floor)
