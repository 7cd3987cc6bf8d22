"""Against a server of our own, on this machine."""

import hashlib
import io
import tarfile
import threading
import time
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from helpers.convnet.pretrained import hub_weights
from helpers.core.paths import data_root
from helpers.datasets import downloads
from helpers.datasets.sources import Source, fetch, locate


def tar_of(name):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo(name)
        member.size = 5
        tar.addfile(member, io.BytesIO(b"photo"))
    return buffer.getvalue()


ARCHIVE = tar_of("pets/cat/1.jpg")


@pytest.fixture
def serve(monkeypatch):
    """serve(archive, *replies) is a Source whose server gives these (status, body) in turn."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(downloads, "WAITS", ())
    queue = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, *fault = queue.pop(0)
            source.ranges.append(self.headers["Range"])
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + len(fault)))
            self.end_headers()
            self.wfile.write(body)
            time.sleep(3 if fault == ["stalls"] else 0)

    def source(archive, *replies, name="pets.tar", inner=""):
        queue.extend(replies)
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        return Source("sets/pets", url, hashlib.md5(archive).hexdigest(), inner)

    source.ranges = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield source
        server.shutdown()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((404, b""), "404"),
        ((503, b""), "503"),
        ((200, b"<html>"), "MD5"),
        ((200, ARCHIVE[:600]), "MD5"),
        ((200, b""), "MD5"),
        ((200, ARCHIVE, "drops"), "Connection broken"),
    ],
    ids=["missing", "busy", "page", "cut", "empty", "dropped"],
)
def test_a_failed_download_leaves_nothing_and_a_retry_recovers(serve, reply, cause):
    source = serve(ARCHIVE, reply, (200, ARCHIVE))
    with pytest.raises(ConnectionError, match=f"(?s){cause}.*save it as"):
        fetch(source)
    assert not (data_root() / "sets").exists()
    for _ in range(2):  # the second time, the server has no reply left and is not asked
        assert (fetch(source) / "cat/1.jpg").read_bytes() == b"photo"


LARGE, PIECE = ARCHIVE + bytes(200_000), 1 << 16


def test_a_download_goes_on_by_itself_from_where_it_broke(serve, monkeypatch):
    monkeypatch.setattr(downloads, "WAITS", (0, 0))
    monkeypatch.setattr(downloads, "TIMEOUT", 2)
    first, second, rest = LARGE[:PIECE], LARGE[PIECE : 2 * PIECE], LARGE[2 * PIECE :]
    replies = (503, b""), (200, first, "drops"), (206, second, "stalls"), (503, b""), (206, rest)
    assert (fetch(serve(LARGE, *replies)) / "cat/1.jpg").read_bytes() == b"photo"
    assert serve.ranges == [None, None, "bytes=65536-", "bytes=131072-", "bytes=131072-"]


@pytest.mark.parametrize("reply", [(206, LARGE[PIECE:]), (200, LARGE)], ids=["range", "all"])
def test_the_next_command_goes_on_with_a_download(serve, reply):
    source = serve(LARGE, (200, LARGE[:PIECE], "drops"), reply)
    with pytest.raises(ConnectionError):
        fetch(source)
    assert (fetch(source) / "cat/1.jpg").exists() and serve.ranges == [None, "bytes=65536-"]
    assert not list(data_root().rglob("*.tar*"))


def test_it_gives_up_on_a_server_that_stays_down(serve, monkeypatch):
    monkeypatch.setattr(downloads, "WAITS", (0, 0))
    with pytest.raises(ConnectionError, match="503"):
        fetch(serve(ARCHIVE, *[(503, b"")] * 9))
    assert len(serve.ranges) == 3


def test_an_archive_placed_by_hand_is_checked_used_and_kept(serve):
    data_root().mkdir()
    (archive := data_root() / "pets.tar").write_bytes(ARCHIVE[:600])
    with pytest.raises(ValueError, match="not the publisher's whole file"):
        fetch(serve(ARCHIVE))
    archive.write_bytes(ARCHIVE)
    assert (fetch(serve(ARCHIVE)) / "cat/1.jpg").exists() and archive.exists()


def test_an_archive_inside_a_zip_as_caltech_101_comes(serve):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as outer:
        outer.writestr("outer/inner.tar", ARCHIVE)
    source = serve(
        buffer.getvalue(), (200, buffer.getvalue()), name="a.zip", inner="outer/inner.tar"
    )
    assert (fetch(source) / "cat/1.jpg").exists()


def test_an_archive_cannot_write_outside_its_folder(serve, tmp_path):
    archive = tar_of("../../outside.jpg")
    with pytest.raises(ValueError, match="Could not unpack"):
        fetch(serve(archive, (200, archive)))
    assert not list(tmp_path.rglob("outside.jpg"))


def test_without_the_hub_it_says_what_to_fetch_and_where_to_put_it(monkeypatch, capsys):
    def offline(*_):
        raise OSError("no network")

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(ConnectionError, match="vgg16.safetensors"):
        hub_weights("vgg16")
    assert "553 MB" in capsys.readouterr().err
    (by_hand := data_root() / "models/vgg16.safetensors").parent.mkdir(parents=True)
    by_hand.touch()
    assert hub_weights("vgg16") == by_hand


def zip_of(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, b"photo")
    return buffer.getvalue()


def test_a_set_in_several_archives_as_visual_genome_comes(serve):
    texts, photos = zip_of("regions.json"), zip_of("VG_100K/1.jpg")
    spoilt = photos.replace(b"photo", b"phota")  # of the right size, so only its CRC tells
    replies = [(200, texts), (200, photos[:-1]), (200, spoilt), (200, photos)]
    first, second = (serve(b"", *r, name=n) for r, n in ((replies, "a.zip"), ([], "b.zip")))
    more = (Source("", second.url, size=len(photos)),)
    source = Source("sets/vg", first.url, size=len(texts), more=more)
    with pytest.raises(ConnectionError, match="size"):
        fetch(source)
    with pytest.raises(ValueError, match="Could not unpack .*b.zip.*Delete"):
        fetch(source)
    assert not (data_root() / "sets").exists()
    next(data_root().rglob("b.zip")).unlink()
    assert sorted(path.name for path in fetch(source).rglob("*.*")) == ["1.jpg", "regions.json"]
    assert not list(data_root().rglob("*.zip"))


def test_a_zip_cannot_write_outside_its_folder_and_an_empty_folder_is_no_set(serve, tmp_path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("../../outside.jpg", "pets/cat/1.jpg"):
            archive.writestr(name, b"photo")
    (data_root() / "sets/pets").mkdir(parents=True)
    (data_root() / ".unpacking-killed/pets").mkdir(parents=True)
    source = serve(buffer.getvalue(), (200, buffer.getvalue()), name="a.zip")
    assert (fetch(source) / "cat/1.jpg").exists() and not list(tmp_path.rglob("outside.jpg"))
    assert not list(data_root().glob(".unpacking-*"))


def test_a_half_extracted_folder_never_counts_as_the_set(serve):
    (folder := data_root() / "imagenette2/train/n01440764").mkdir(parents=True)
    (folder / "1.JPEG").touch()
    for way_in in (
        lambda: locate("imagenette"),
        lambda: fetch(Source("imagenette2", photos=13_394)),
    ):
        with pytest.raises(ValueError, match="1 of the set's 13,394 photos"):
            way_in()
    assert locate(data_root() / "imagenette2")[1] == "imagenette2"
