"""Send streamed completions to a server, at random times with a given mean rate."""

import asyncio
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import aiohttp
import numpy as np

from workbench.base.errors import NativeError, first_line
from workbench.serving.figures import Timing
from workbench.serving.server import LOOPBACK


def send(
    port: int, bodies: Sequence[dict[str, Any]], rate: float, timeout: float, concurrency: int = 0
) -> tuple[list[Timing], float]:
    """Each request's times, and the seconds for all. `timeout` is the longest that the server may stay silent."""
    thread = ThreadPoolExecutor(1)  # a notebook's own thread already has an event loop
    try:
        return thread.submit(asyncio.run, _send(port, bodies, rate, timeout, concurrency)).result()
    finally:
        thread.shutdown(wait=False)  # after Ctrl-C, the requests end when the server is stopped


async def _send(
    port: int, bodies: Sequence[dict[str, Any]], rate: float, timeout: float, concurrency: int = 0
) -> tuple[list[Timing], float]:
    began = heard = time.perf_counter()
    gaps = np.random.default_rng(0).exponential(1 / rate, len(bodies))
    waiting, room = 0, asyncio.Semaphore(concurrency or len(bodies))

    async def ask(session: aiohttp.ClientSession, body: dict[str, Any], delay: float) -> Timing:
        nonlocal heard, waiting
        await asyncio.sleep(delay)
        await room.acquire()
        sent, first, usage = time.perf_counter(), None, None
        heard, waiting = heard if waiting else sent, waiting + 1
        async with session.post(f"http://{LOOPBACK}:{port}/v1/completions", json=body) as response:
            if response.status != 200:
                raise NativeError(f"The server answered {response.status}: {(await response.text())[:200]}")
            async for line in response.content:
                heard = time.perf_counter()
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise NativeError(f"The server reported an error: {str(event['error'])[:200]}")
                    first, usage = first or heard, event.get("usage") or usage
        waiting -= 1
        room.release()
        if not (first and usage):
            raise NativeError("The server ended an answer early.")
        return Timing(first - sent, time.perf_counter() - sent, usage["prompt_tokens"], usage["completion_tokens"])

    # No limit on connections, or requests would queue here, unseen by the server.
    connector, unlimited = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=unlimited) as session:
        answers = asyncio.gather(*map(ask, [session] * len(bodies), bodies, gaps.cumsum() - gaps[0]))
        while not (await asyncio.wait([answers], timeout=0.1))[0]:
            if waiting and time.perf_counter() - heard > timeout:
                answers.cancel()
                await asyncio.gather(answers, return_exceptions=True)
                raise NativeError(f"The server sent nothing for {timeout:g} s.")
        try:
            return answers.result(), time.perf_counter() - began
        except (aiohttp.ClientError, ValueError) as error:
            raise NativeError(f"The server broke off: {first_line(error)}.") from None
