"""Tests checkpoints in S3 against moto, a mock server that runs on the loopback address.

No test may use a `gs://` URL, or an `s3://` URL without the `url` fixture. The client would then
ask a cloud's metadata service for credentials.
"""

import http.client
import os
import uuid

import numpy as np
import pytest

import jaxreplay as jrp
from jaxreplay.checkpoints import backends
from tests.backend import FIRST_FILE
from tests.checkpoints.test_safety import first_item
from tests.helpers import counting_ring

pytestmark = pytest.mark.extras


@pytest.fixture
def url(monkeypatch):
    """Starts a mock server with an empty bucket, and returns a URL in that bucket."""
    for name in [*os.environ]:
        if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    # With keys in the environment, obstore looks nowhere else for credentials.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")  # for boto3, which moto imports
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    pytest.importorskip("obstore")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    host, port = server.get_host_and_port()
    for name in ("AWS_ENDPOINT", "AWS_METADATA_ENDPOINT"):
        monkeypatch.setenv(name, f"http://{host}:{port}")
    bucket, connection = uuid.uuid4().hex, http.client.HTTPConnection(host, port)
    connection.request("PUT", f"/{bucket}")
    assert connection.getresponse().status == 200
    connection.close()
    yield f"s3://{bucket}/my/run"
    server.stop()


def files(url):
    return backends.resolve(url).sizes(None)


def test_a_bucket_gets_only_the_changes(url):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 2048), np.uint8)
    ring = jrp.extend(jrp.init_ring(noise[0], 2000), noise)
    jrp.save(url, ring)
    before, ring = files(url), jrp.extend(ring, noise[-20:])
    jrp.save(url + "/", ring, wait=False, metadata={"step": 2}).result()
    assert sum(x for name, x in files(url).items() if name not in before) < 0.05 * noise.size
    np.testing.assert_array_equal(jrp.peek(jrp.load(url)).data, jrp.peek(ring).data)
    assert jrp.load_metadata(url) == {"step": 2}
    jrp.save(url, counting_ring(1000))
    assert len(files(url)) == 4  # the manifest, the counters, the items and their block list


@pytest.mark.parametrize("is_first_save", [True, False])
@pytest.mark.parametrize("moment", ["write", "commit"])
def test_of_two_savers_the_first_to_finish_wins(is_first_save, moment, url, backend):
    if not is_first_save:
        jrp.save(url, counting_ring(1000, first=1))

    def overtake():
        # Another spelling of the URL does not wait for this process's other saves.
        jrp.save(url.replace("/run", "/%72un"), counting_ring(1000, first=2))

    backend.before(moment, "", overtake, once=True)
    with pytest.raises(OSError, match="Another process saved"):
        jrp.save(url, counting_ring(1000, first=3))
    assert first_item(url) == 2
    jrp.save(url, counting_ring(1000, first=3))
    assert (first_item(url), len(files(url))) == (3, 4)


def test_a_load_interrupted_by_a_save_returns_the_new_checkpoint(url, backend):
    jrp.save(url, counting_ring(1000, first=1))
    backend.before(
        "read", FIRST_FILE, lambda: jrp.save(url, counting_ring(1000, first=2)), once=True
    )
    assert first_item(url) == 2


def test_a_damaged_file_raises_and_is_written_again(url):
    jrp.save(url, counting_ring(1000, first=1))
    [name] = [name for name in files(url) if "items-0-0" in name]
    backends.resolve(url).write(name, b"damaged")
    with pytest.raises(ValueError, match="damaged"):
        jrp.load(url)
    jrp.save(url, counting_ring(1000, first=1))
    assert first_item(url) == 1


def test_mistaken_urls_raise_and_change_nothing(url):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        jrp.load(url)
    backends.resolve(url).write("notes.txt", b"mine")
    with pytest.raises(FileExistsError, match="not a jaxreplay checkpoint"):
        jrp.save(url, counting_ring(1000))
    assert files(url) == {"notes.txt": 4}
    with pytest.raises(OSError, match="NoSuchBucket"):
        jrp.save("s3://missing/run", counting_ring(1000))


@pytest.mark.parametrize(("character", "escaped"), [("#", "%23"), ("?", "%3F")])
def test_a_url_is_never_cut_short(character, escaped, url):
    with pytest.raises(ValueError, match=escaped):
        jrp.save(f"{url}{character}1/x", counting_ring(1000))
    for n in (1, 2):
        jrp.save(f"{url}{escaped}{n}/x", counting_ring(1000, first=n))
    assert [first_item(f"{url}{escaped}{n}/x") for n in (1, 2)] == [1, 2]


def test_a_folder_with_only_its_marker_counts_as_empty(url):
    connection = http.client.HTTPConnection(os.environ["AWS_ENDPOINT"].removeprefix("http://"))
    connection.request("PUT", url.removeprefix("s3:/") + "/")
    assert connection.getresponse().status == 200
    connection.close()
    backends.resolve(url).write(".keep", b"")
    assert files(url) == {"": 0, ".keep": 0}
    jrp.save(url, counting_ring(1000, first=1))
    assert first_item(url) == 1


def test_a_commit_that_is_sent_twice_succeeds(url, monkeypatch):
    store = type(backends.resolve(url)._store)
    put = store.put
    monkeypatch.setattr(store, "put", lambda *args, **kw: [put(*args, **kw) for _ in range(2)])
    for n in (1, 2):
        jrp.save(url, counting_ring(1000, first=n))
        assert (first_item(url), len(files(url))) == (n, 4)


@pytest.mark.parametrize("text", [b'{"learning_rate": 0.1}', b'{"version": 99}'])
def test_a_manifest_that_this_release_did_not_write_is_left_alone(text, url):
    backends.resolve(url).write("jaxreplay.json", text)
    with pytest.raises(FileExistsError, match="will not write"):
        jrp.save(url, counting_ring(1000))
    assert files(url) == {"jaxreplay.json": len(text)}


def test_the_time_limit_comes_from_the_environment(url, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "300s")
    jrp.save(url, counting_ring(1000))
    monkeypatch.setenv("AWS_TIMEOUT", "soon")
    with pytest.raises(OSError, match="soon"):
        jrp.load(url)
