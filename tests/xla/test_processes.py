"""Tests a buffer that is sharded over two real processes, each with two CPU devices.

The processes communicate over the loopback interface.
"""

import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxreplay as jrp
from tests.helpers import free_address
from tests.versions import needs_shards

WORKER = """
import sys
import jax
import numpy as np
import jaxreplay as jrp

address, me, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, me, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.sharding.Mesh(np.array(jax.devices()), "envs")
sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("envs"))
example = jrp.Transition(np.uint8(0), 0, 0.0, False, False, np.uint8(0))
buffer = jrp.init(example, 40, num_envs=4, priority=jrp.Prioritized(1, 0), device=sharding)

def own(array):
    return np.concatenate([shard.data for shard in array.addressable_shards])

for t in range(6):
    obs, zeros = 10 * (2 * me + np.arange(2)) + t, np.zeros(2, int)
    local = jrp.Transition(obs, zeros, zeros, zeros, zeros, obs + 1), zeros + (me == 0 or t < 2)
    step, mask = jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), local)
    buffer = jrp.add(buffer, step, mask=mask, donate=True)
batch = jrp.sample(buffer, jax.random.key(0), 64, normalize=False)
assert int(jrp.size(buffer)) == 16
assert set(own(batch.obs) // 20) == {me}
np.testing.assert_allclose(own(batch.weight), [1.5, 0.5][me], rtol=1e-6)
buffer = jrp.update_priorities(buffer, batch.index, batch.next_obs)

try:
    jrp.save(folder, buffer)
except OSError as error:
    sys.stdout.write(f"<{type(error).__name__}>")
    sys.stdout.flush()  # Write all at once, because JAX's communication library also prints here.
for _ in range(2):
    jrp.save(folder + "/saved", buffer)
saves = [jrp.save(folder + "/saved", buffer, wait=False) for _ in range(3)]
for _ in range(50):  # Both processes keep communicating while the saves run.
    assert int(jrp.size(buffer)) == 16
saves[-1].result()
loaded = jrp.load(folder + "/saved", like=buffer)
again = (jrp.sample(each, jax.random.key(1), 64) for each in (buffer, loaded))
jax.tree.map(lambda a, b: np.testing.assert_array_equal(own(a), own(b)), *again)
jax.distributed.shutdown()
"""


@pytest.mark.slow
@needs_shards
def test_two_processes_share_a_buffer_and_its_checkpoint(tmp_path):
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    command, pipes = (
        [sys.executable, "-c", WORKER, free_address()],
        dict.fromkeys(("stdout", "stderr"), subprocess.PIPE),
    )
    workers = [subprocess.Popen([*command, me, tmp_path], text=True, **pipes) for me in "01"]
    try:
        outputs = [worker.communicate(timeout=150) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], outputs
    assert [re.findall(r"<(\w+)>", out) for out, _ in outputs] == [["FileExistsError"], ["OSError"]]

    batch = jax.device_get(jrp.sample(jrp.load(tmp_path / "saved"), jax.random.key(0), 1024))
    stored = np.r_[0:6, 10:16, 20:22, 30:32]
    assert set(batch.obs) == set(stored)
    np.testing.assert_allclose(batch.probability, batch.next_obs / (stored + 1).sum(), rtol=1e-6)
