"""A pool that keeps the highest scores, in plain Python, and helpers to read a real pool."""

import math

import numpy as np

import jaxreplay as jrp


class BestItems:
    """Takes one item at a time. `entries` has a list `[item, score]` for each stored item."""

    def __init__(self, capacity):
        self.capacity, self.entries = capacity, []
        self.counts = {"overwritten": 0, "evicted": 0, "refused": 0}

    def insert(self, item, score):
        if math.isnan(score):
            self.counts["refused"] += 1
        elif len(self.entries) < self.capacity:
            self.entries.append([item, score])
        elif score > (lowest := min(self.entries, key=lambda entry: entry[1]))[1]:
            lowest[:] = item, score
            self.counts["overwritten"] += 1
        else:
            self.counts["evicted"] += 1

    def update(self, item, score):
        for entry in self.entries:
            if entry[0] == item and math.isnan(score):
                self.counts["refused"] += 1
            elif entry[0] == item:
                entry[1] = score


def best_pool(capacity, **options):
    return jrp.init_pool(0, capacity, evict=jrp.LowestScore(), **options)


def reservoir(capacity, **options):
    return jrp.init_pool(0, capacity, evict=jrp.Reservoir(), **options)


def kept(pool):
    stored = jrp.peek(pool)
    return np.asarray(stored.data)[np.asarray(stored.valid)].tolist()


def having_seen(pool, count):
    """Returns a full pool as if it had seen `count` items, which would take long to insert."""
    high, low = (np.full(pool._streams.size.shape, x, np.uint32) for x in divmod(count, 2**32))
    return pool.replace(_streams=pool._streams.replace(seen_high=high, seen_low=low))
