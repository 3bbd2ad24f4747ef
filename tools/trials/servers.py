"""Servers on the loopback interface: nginx, a real S3 server, and one of ours that misbehaves."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

KEY, SECRET = "made-up-key", "made-up-secret"


class Request(NamedTuple):
    path: str
    query: str
    headers: dict[str, str]
    size: int  # of the body that was due
    time: float


class FaultyServer:
    """Serves a folder, and lists nothing. With a bucket's name as a folder, it passes for S3.

    It accepts uploads, and throws them away.

    `fault(number, path)` gives None, a status, "reset", "short", "hang", "no ranges", "wrong range"
    or "gzip".
    """

    def __init__(self, folder: Path, delay: float = 0) -> None:
        self.folder, self.delay = folder, delay
        self.fault: Callable[[int, str], int | str | None] = lambda number, path: None
        self.retry_after = "0"
        self.requests: list[Request] = []
        self.connections = self.busy = self.most_busy = self.busy_bytes = self.most_bytes = 0
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=512)
        )
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self) -> "FaultyServer":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        async def stop() -> None:
            self._server.close()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        try:
            with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
                while await self._answer(reader, writer):
                    pass
        finally:
            # A child forked by the test holds a copy of the socket, so closing ours is not enough.
            with suppress(OSError):
                writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
            writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, _, value in (x.partition(": ") for x in lines)}
        path, _, query = first.split()[1].partition("?")
        fault = self.fault(len(self.requests), path)
        status, extra, body = self._content(unquote(path), headers.get("range"), fault)
        if first.startswith("PUT"):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n" * ("expect" in headers))
            await reader.readexactly(int(headers["content-length"]))
            status, body = fault or 200, b""
        self.requests.append(Request(path, query, headers, len(body), time.monotonic()))
        self.busy, self.busy_bytes = self.busy + 1, self.busy_bytes + len(body)
        self.most_busy = max(self.most_busy, self.busy)
        self.most_bytes = max(self.most_bytes, self.busy_bytes)
        await asyncio.sleep(3600 if fault == "hang" else self.delay)
        self.busy, self.busy_bytes = self.busy - 1, self.busy_bytes - len(body)
        if fault == "reset":
            return False
        head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{extra}\r\n"
        writer.write(head.encode() + (body[: len(body) // 2] if fault == "short" else body))
        await writer.drain()
        return fault != "short"

    def _content(self, path: str, part: str | None, fault: Any) -> tuple[int, str, bytes]:
        file = self.folder / path.lstrip("/")
        if isinstance(fault, int) or not file.is_file():
            return (
                fault if isinstance(fault, int) else 404,
                f"Retry-After: {self.retry_after}\r\n",
                b"",
            )
        status = file.stat()
        extra = f'ETag: "{status.st_mtime_ns}"\r\n' + "Content-Encoding: gzip\r\n" * (
            fault == "gzip"
        )
        if part is None or fault == "no ranges":
            return 200, extra, file.read_bytes()
        start, last = (int(n) + (fault == "wrong range") for n in part[6:].split("-"))
        if start >= status.st_size:
            return 416, f"Content-Range: bytes */{status.st_size}\r\n", b""
        with open(file, "rb") as data:
            data.seek(start)
            body = data.read(last + 1 - start)
        span = f"Content-Range: bytes {start}-{start + len(body) - 1}/{status.st_size}\r\n"
        return 206, extra + span, body


@contextmanager
def nginx(root: Path, folder: Path) -> Iterator[str]:
    """Serves `root` with gzip on, as many sites do. Gives the URL."""
    if url := os.environ.get("FEATSTORE_TEST_NGINX"):  # tools/windows runs one outside Wine.
        yield f"{url}/{root.relative_to(tempfile.gettempdir()).as_posix()}"
        return
    (port,) = _free_ports(1)
    temporary = "".join(
        f"{name}_temp_path {folder};"
        for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off; "
        f"{temporary} gzip on; gzip_types *; server {{ listen 127.0.0.1:{port}; root {root}; }} }}"
    )
    with _running(["nginx", "-e", "stderr", "-c", f"{folder}/nginx.conf"], folder):
        _wait(lambda: socket.create_connection(("127.0.0.1", port)).close())
        yield f"http://127.0.0.1:{port}"


@contextmanager
def s3_server(folder: Path) -> Iterator[dict[str, Any]]:
    """SeaweedFS, or else moto, with a bucket called `bucket`. Gives the storage options."""
    import s3fs

    if endpoint := os.environ.get("FEATSTORE_TEST_S3"):  # tools/windows runs one outside Wine.
        yield s3_options(endpoint)
        return
    names = [
        f"{role}.port{kind}"
        for role in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    if shutil.which("weed"):
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
        flags |= {"dir": folder, "s3.config": folder / "s3.json", "s3.port.iceberg": 0}
        flags |= {"master.volumeSizeLimitMB": 64, "volume.max": 100, "volume.minFreeSpace": "10MiB"}
        flags |= {"master.electionTimeout": "200ms", "master.heartbeatInterval": "50ms"}
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    else:
        command = ["moto_server", "-H", "127.0.0.1", "-p", str(ports["s3.port"])]
    options = s3_options(f"http://127.0.0.1:{ports['s3.port']}")
    with _running(command, folder):
        _wait(lambda: socket.create_connection(("127.0.0.1", ports["s3.port"])).close())
        files = s3fs.S3FileSystem(skip_instance_cache=True, **options)
        _wait(lambda: files.exists("bucket") or files.mkdir("bucket"))
        _wait(lambda: files.pipe("bucket/.ready", b"x" * 9999))
        yield options


def s3_options(endpoint: str) -> dict[str, Any]:
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}


@contextmanager
def _running(command: list[str], folder: Path) -> Iterator[None]:
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process,
    ):
        try:
            yield
        finally:
            process.kill()


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [one.getsockname()[1] for one in sockets]


def _wait(attempt: Callable[[], object]) -> None:
    for _ in range(600):
        with suppress(OSError):
            attempt()
            return
        time.sleep(0.1)
    attempt()


if __name__ == "__main__":
    # Runs an S3 server, and nginx for the folder that it is given, until it is terminated.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    top = Path(sys.argv[1])
    with (
        s3_server(Path(tempfile.mkdtemp(dir=top))) as served,
        nginx(top, Path(tempfile.mkdtemp(dir=top))) as address,
    ):
        print(served["endpoint_url"], address, flush=True)
        signal.pause()
