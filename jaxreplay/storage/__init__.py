"""The storage layer, which is the only code that reads or writes the fields of a store.

Other layers import only the names in this file. Four words are used throughout the layer:

- A *store* is a `Buffer`, a `Ring` or a `Pool`.
- A *stream* is one environment's transitions, in the order in which they were added.
- A *slot* is a position in an environment's circular array.
- A *rank* is a transition's position among those stored in its environment. The oldest has rank 0.

`parts/` defines the pytrees that make up a store. `layout/` decides how their arrays are shaped on
each platform. `eviction/` has the rules of pools. `saving/` converts a store to and from
checkpoints.
"""

# For any function that takes a store
from jaxreplay.storage.store import Buffer, Pool, Ring, Store, check_prioritized, check_store
from jaxreplay.storage.store import AnyKind, AnyStore, RingOrPool
from jaxreplay.storage.metadata import Metadata
from jaxreplay.storage.store import compiled
from jaxreplay.runtime.placement import Partition
from jaxreplay.storage.parts.headers import MAX_STEP
from jaxreplay.storage.parts.matching import same_values

# For samplers and views
from jaxreplay.storage.reading import Cursor, Ranked, event_counts, large_arrays, priority_sums
from jaxreplay.storage.block import can_evict
from jaxreplay.storage.splitting import Split, count_members, make_split, rank_of_member
from jaxreplay.storage.priority_search import PrioritySearch

# For writes
from jaxreplay.storage.allocating import empty
from jaxreplay.storage.layout.packing import stored_dtype
from jaxreplay.storage.appending import append, enqueue
from jaxreplay.storage.changing import clear, remove_after_reading
from jaxreplay.storage.changing import set_extras, set_items, set_priorities, set_rewards

# For pools
from jaxreplay.storage.eviction.rule import EvictionRule, rule_named
from jaxreplay.storage.eviction.lowest_score import LowestScore
from jaxreplay.storage.eviction.reservoir import Reservoir
from jaxreplay.storage.inserting import NewItems, insert
from jaxreplay.storage.changing import set_scores

# For the flashbax drop-in, whose states are plain arrays
from jaxreplay.storage.layout.platforms import Layout
from jaxreplay.storage.parts.counts import EVENTS
from jaxreplay.storage.parts.priorities import MAX_SCALED_PRIORITY

# For inspecting
from jaxreplay.storage.scanning import check_scannable, sampling_priority, scan
from jaxreplay.storage.symptoms import LONG_EPISODE, Counters, read_counters
from jaxreplay.storage.symptoms import memory_warning, reset_warning

# For resizing
from jaxreplay.storage.parts.observations import USUAL_EPISODE_LENGTH, readable_slots_for
from jaxreplay.storage.transferring import device_of, step_numbers, transfer

# For `host.Replay`
from jaxreplay.storage.outside import Source, renumbered, with_source
from jaxreplay.storage.some_envs import append_to_some

# For checkpoints
from jaxreplay.storage.store import check_not_donated
from jaxreplay.storage.saving.exporting import export_rows, export_streams, table_extents
from jaxreplay.storage.saving.tables import Extent
from jaxreplay.storage.saving.importing import import_rows, import_streams
from jaxreplay.storage.saving.widening import moved_slots
from jaxreplay.storage.saving.repacking import from_raw_state, has_layout_of
