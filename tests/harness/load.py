"""A concurrent HTTP load generator, cheap enough to share CPU cores with the service under test."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

import httpx

from tests.harness.audio_files import build_multipart_files


@dataclass
class LoadStats:
    latencies_s: list[float] = field(default_factory=list)  # of responses with status 200
    n_rejected: int = 0  # 429 or 503, with Retry-After
    errors: Counter[str] = field(default_factory=Counter)


def serialize_request(http: httpx.Client, path: str, audio: bytes | None = None) -> bytes:
    if audio:
        request = http.build_request("POST", path, files=build_multipart_files(audio))
    else:
        request = http.build_request("GET", path)
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"{request.method} {path} HTTP/1.1\r\n{headers}\r\n".encode() + request.read()


async def generate_load(
    port: int, requests: Sequence[bytes], n_clients: int, duration_s: float, pause_s: float = 0
) -> LoadStats:
    """Run `n_clients` for `duration_s`. Each has one connection and one request in flight, and honors Retry-After."""
    stats = LoadStats()
    deadline = time.perf_counter() + duration_s
    request_cycle = cycle(requests)

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            while (start_time := time.perf_counter()) < deadline:
                writer.write(next(request_cycle))
                response_head = (await reader.readuntil(b"\r\n\r\n")).decode().lower()
                status = response_head.split()[1]
                numeric_headers = dict(re.findall(r"([\w-]+): (\d+)\r", response_head))
                await reader.readexactly(int(numeric_headers["content-length"]))
                if status in ("429", "503") and "retry-after" in numeric_headers:
                    stats.n_rejected += 1
                    await asyncio.sleep(int(numeric_headers["retry-after"]))
                elif status != "200":
                    stats.errors[status] += 1
                elif (end_time := time.perf_counter()) < deadline:
                    stats.latencies_s.append(end_time - start_time)
                await asyncio.sleep(pause_s)
        except (OSError, asyncio.IncompleteReadError) as error:
            stats.errors[type(error).__name__] += 1
        finally:
            writer.close()

    await asyncio.gather(*(run_client() for _ in range(n_clients)))
    return stats
