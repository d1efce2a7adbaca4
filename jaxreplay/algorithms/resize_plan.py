"""Decides which transitions `resize` keeps, and which environment gets each of them.

This module works on *positions*, which number the old buffer's transitions from 0, by environment
and then from oldest to newest. A *piece* is a range of positions that lie in one episode.

A buffer recognizes the start of an episode by its step number, which is 0. Only the oldest piece of
an environment may therefore begin in the middle of an episode. Such a piece is called *headless*.
"""

from __future__ import annotations

import bisect
import collections
import heapq
import itertools
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Integers = npt.NDArray[np.int64]
Plan = list[list["Piece"]]  # the pieces that each environment gets, oldest first

_FEW_PIECES, _SEARCHED_STATES = 64, 20_000


def plan_episodes(sizes: Integers, steps: Integers, num_envs: int, capacity_per_env: int) -> Plan:
    """Decides where a buffer's transitions go. `steps` has the step number at each position."""
    if num_envs == len(sizes):
        plan: Plan = [[] for _ in sizes]
        pieces = find_pieces(sizes, np.minimum(sizes, capacity_per_env), steps)
        owners = sizes.cumsum().searchsorted([piece.start for piece in pieces], "right")
        for env, piece in zip(owners, pieces, strict=True):
            plan[env].append(piece)
        return plan
    total, pieces = capacity_per_env * num_envs, find_pieces(sizes, sizes, steps)
    # Keeping the newest steps of every environment shortens one episode in each, and there may be
    # no room for that many headless pieces.
    found = spread(
        find_pieces(sizes, newest_counts(sizes, total), steps), num_envs, capacity_per_env
    )
    if found is None and total < sizes.sum():
        found = spread(_newest_pieces(pieces, total), num_envs, capacity_per_env)
    if found is not None:
        return found
    envs = max(num_envs, sum(piece.headless for piece in pieces))
    # With room for an even share and the longest piece, every piece fits without a cut.
    share = -(-int(sizes.sum()) // envs)
    rooms = range(share, share + max(piece.length for piece in pieces))
    spare = bisect.bisect(rooms, False, key=lambda room: spread(pieces, envs, room) is not None)
    raise ValueError(
        f"With this capacity and number of environments, resize would change some step numbers and "
        f"frame stacks. An environment can store only one episode whose first steps are missing, "
        f"because they were overwritten or went to another environment. Pass num_envs={envs} and "
        f"capacity={envs * (share + spare)}, or keep the buffer's num_envs, which works with any "
        f"capacity."
    )


def plan_items(sizes: Integers, num_envs: int, capacity_per_env: int, has_starts: bool) -> Plan:
    """Decides where a ring's items go. Other environments get equal shares of them, in order."""
    if num_envs == len(sizes):
        shares = counts = np.minimum(sizes, capacity_per_env)
    else:
        counts = newest_counts(sizes, capacity_per_env * num_envs)
        shares = counts.sum() // num_envs + (np.arange(num_envs) < counts.sum() % num_envs)
    # Number the kept items from 0, and cut them wherever an old or a new environment ends.
    old_ends, new_ends = counts.cumsum(), shares.cumsum()
    offsets = (sizes - counts).cumsum().tolist()
    plan: Plan = [[] for _ in shares]
    for start, stop in itertools.pairwise(np.unique([0, *old_ends, *new_ends]).tolist()):
        old, new = (ends.searchsorted(start, "right") for ends in (old_ends, new_ends))
        plan[new].append(Piece(start + offsets[old], stop - start, headless=False, age=0))
    if has_starts and any(len(own) > 1 for own in plan):
        raise ValueError(
            f"With num_envs={num_envs}, one environment would get the items of several, and this "
            f"ring's sequences would run from the items of one into those of another. Keep the "
            f"ring's {len(sizes):,} environments, which works with any capacity."
        )
    return plan


def lay_out(plan: Plan) -> tuple[Integers, Any]:
    """Returns the positions to copy, as `[time, num_envs]`, and a mask of each piece's last one."""
    time = max(sum(piece.length for piece in own) for own in plan)
    positions, closes = np.full((time, len(plan)), -1, np.int64), np.zeros((time, len(plan)), bool)
    for env, own in enumerate(plan):
        end = 0
        for piece in own:
            start, end = end, end + piece.length
            positions[start:end, env] = np.arange(piece.start, piece.start + piece.length)
            closes[end - 1, env] = True
    return positions, closes


class Piece(NamedTuple):
    start: int  # the position of the first transition
    length: int
    headless: bool
    age: int  # the number of transitions in the old environment that are newer than the episode


def newest_counts(sizes: Integers, total: int) -> Integers:
    """Returns how many transitions each environment has among the newest `total` of them all."""
    low, high = 0, int(sizes.max())
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (
            (middle, high) if np.minimum(sizes, middle).sum() <= total else (low, middle - 1)
        )
    counts = np.minimum(sizes, low)
    counts[np.flatnonzero(sizes > low)[: total - counts.sum()]] += 1
    return counts


def find_pieces(sizes: Integers, counts: Integers, steps: Integers) -> list[Piece]:
    """Divides each environment's newest `counts` transitions into episodes, in order of position.

    `sizes` has the number of transitions in each environment, and `steps` has the step number of
    the transition at each position.
    """
    pieces = []
    for end, count in zip(sizes.cumsum().tolist(), counts.tolist(), strict=True):
        if count:
            first = end - count
            bounds = [
                first,
                *(first + 1 + np.flatnonzero(steps[first + 1 : end] == 0)).tolist(),
                end,
            ]
            pieces += [
                Piece(start, stop - start, bool(steps[start]), end - stop)
                for start, stop in itertools.pairwise(bounds)
            ]
    return pieces


def _newest_pieces(pieces: list[Piece], total: int) -> list[Piece]:
    """Returns the newest episodes, with `total` transitions. Only the oldest is shortened."""
    kept = []
    for piece in sorted(pieces, key=lambda x: x.age):
        if (excess := piece.length - total) > 0:
            piece = Piece(piece.start + excess, total, True, piece.age)
        kept += [piece] * (total > 0)
        total -= piece.length
    return kept


def spread(pieces: list[Piece], num_envs: int, capacity_per_env: int) -> Plan | None:
    """Divides `pieces` among environments, or returns None if it finds no way to.

    It first tries to keep the environments' sizes even, and then to leave no gaps. Packing without
    cuts is NP-hard, so it searches exhaustively only if there are few pieces.
    """
    headless = [piece for piece in pieces if piece.headless]
    others = sorted((x for x in pieces if not x.headless), key=lambda x: (-x.length, -x.age))
    for tightly in (False, True):
        packer = _Packer(num_envs, capacity_per_env)
        if not packer.place_with_cuts(headless):
            return None
        if not (too_long := packer.place_whole(others, tightly)):
            return packer.plan()
    if len(pieces) <= _FEW_PIECES and (
        plan := _search(headless + others, num_envs, capacity_per_env)
    ):
        return plan
    if packer.place_with_cuts(too_long):
        return packer.plan()
    # The remaining gaps are in environments that cannot take the rest of a cut episode. Filling one
    # environment after another leaves fewer such gaps.
    packer = _Packer(num_envs, capacity_per_env)
    return packer.plan() if packer.place_with_cuts(pieces) else None


def _search(pieces: list[Piece], num_envs: int, capacity_per_env: int) -> Plan | None:
    """Tries the ways to place `pieces` without cuts. The headless pieces must come first."""
    plan: Plan = [[] for _ in range(num_envs)]
    failed: set[tuple[int, ...]] = set()

    def place(number: int, rooms: list[int]) -> bool:
        state = number, *sorted(rooms)
        if number == len(pieces) or state in failed or len(failed) > _SEARCHED_STATES:
            return number == len(pieces)
        piece = pieces[number]
        # Environments with the same room are interchangeable, so only one of them is tried.
        for room in sorted({x for x in rooms if x >= piece.length}):
            env = rooms.index(room)
            if not (piece.headless and plan[env]):
                plan[env].append(piece)
                if place(number + 1, [*rooms[:env], room - piece.length, *rooms[env + 1 :]]):
                    return True
                plan[env].pop()
        failed.add(state)
        return False

    return (
        _oldest_first(plan) if place(0, [capacity_per_env] * min(num_envs, len(pieces))) else None
    )


def _oldest_first(plan: Plan) -> Plan:
    return [sorted(own, key=lambda x: (not x.headless, -x.age)) for own in plan]


class _Packer:
    """Keeps track of the pieces that each environment has been given, and of its remaining room."""

    def __init__(self, num_envs: int, capacity_per_env: int) -> None:
        self._pieces: Plan = [[] for _ in range(num_envs)]
        self._room = [capacity_per_env] * num_envs

    def plan(self) -> Plan:
        return _oldest_first(self._pieces)

    def place_whole(self, pieces: list[Piece], tightly: bool) -> list[Piece]:
        """Places each piece that fits somewhere without a cut, and returns the other pieces.

        A piece goes to the emptiest environment, or with `tightly` to the fullest that has room.
        """
        envs_by_room: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
        for env, room in enumerate(self._room):
            envs_by_room[room].append(env)
        rooms, too_long = sorted(envs_by_room), []
        for piece in pieces:
            if piece.length > rooms[-1]:
                too_long.append(piece)
                continue
            chosen = bisect.bisect_left(rooms, piece.length) if tightly else -1
            env = envs_by_room[rooms[chosen]].popleft()
            if not envs_by_room[rooms[chosen]]:
                del rooms[chosen]
            self._give(env, piece)
            if not envs_by_room[self._room[env]]:
                bisect.insort(rooms, self._room[env])
            envs_by_room[self._room[env]].append(env)
        return too_long

    def place_with_cuts(self, pieces: list[Piece]) -> bool:
        """Places the pieces in order, cutting them where needed. Returns whether they all fit."""
        # Each heap has `(-room, env)` pairs. Only an environment in `free` gets a headless piece.
        free: list[tuple[int, int]] = []
        used: list[tuple[int, int]] = []
        for env, own in enumerate(self._pieces):
            if self._room[env]:
                heapq.heappush(used if own and own[0].headless else free, (-self._room[env], env))
        for piece in pieces:
            while piece.length:
                if not (heap := free if piece.headless or not used else used):
                    return False
                _, env = heapq.heappop(heap)
                length = min(piece.length, self._room[env])
                self._give(env, piece._replace(length=length))
                if self._room[env]:
                    heapq.heappush(used, (-self._room[env], env))
                piece = Piece(piece.start + length, piece.length - length, True, piece.age)
        return True

    def _give(self, env: int, piece: Piece) -> None:
        self._pieces[env].append(piece)
        self._room[env] -= piece.length
