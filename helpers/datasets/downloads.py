"""Downloading one file, over a line that stalls and drops."""

import time
from collections.abc import Callable
from pathlib import Path

from helpers.core.progress import progress

TIMEOUT = 60  # seconds of silence
WAITS = (1, 5, 20)  # seconds before each new try. A try that gets further starts them again


def download(
    url: str, path: Path, check: Callable[[Path], object], by_hand: Path, bar: bool = False
) -> None:
    """The file appears only once `check` has accepted it. A later call goes on from what came."""
    part = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _keep_trying(url, part, bar)
        try:
            check(part)
        except ValueError:
            part.unlink()
            raise
        part.replace(path)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"Could not download {url}: {error}\n"
            f"Try again, or fetch it elsewhere and save it as {by_hand}"
        ) from error


def _keep_trying(url: str, part: Path, bar: bool) -> None:
    import requests

    failures, furthest = 0, _size(part)
    while True:
        try:
            return _get_rest(url, part, bar)
        except requests.RequestException as error:
            if _size(part) > furthest:
                failures, furthest = 0, _size(part)
            status = 500 if error.response is None else error.response.status_code
            if failures == len(WAITS) or (status < 500 and status != 429):  # a 404 will not pass
                raise
            time.sleep(WAITS[failures])
            failures += 1


def _get_rest(url: str, part: Path, bar: bool) -> None:
    import requests

    have = _size(part)
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={have}-"} if have else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
        if have and reply.status_code == 416:  # there is no more
            return
        reply.raise_for_status()
        megabytes = int(reply.headers.get("Content-Length", 0)) // 10**6
        # A server that knows no ranges starts again from the first byte.
        with (
            part.open("ab" if reply.status_code == 206 else "wb") as file,
            progress(megabytes, url.rpartition("/")[2], "MB") as shown,
        ):
            start = file.tell()
            for chunk in reply.iter_content(1 << 16):
                file.write(chunk)
                if bar:
                    shown.update((file.tell() - start) // 10**6 - shown.n)


def _size(part: Path) -> int:
    return part.stat().st_size if part.exists() else 0
