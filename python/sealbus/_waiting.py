"""Driving native operations, from a thread or from an event loop."""

import asyncio
import logging
import select
import time
from typing import TypeVar

from ._native import Operation

T = TypeVar("T")

LAST_CHANCE_SECONDS = 5.0
"""How long a publisher waits for its acknowledgements while an exception leaves its block."""


def block_on(operation: Operation[T], timeout: float | None = None) -> T:
    """Drives an operation to its end on this thread."""
    try:
        if done := operation.poll():
            return done[0]
        deadline = None if timeout is None else time.monotonic() + timeout
        poller = select.poll()
        poller.register(operation, select.POLLIN)
        while True:
            # A signal that lands on one of Rust's threads does not end the wait, so no wait is long.
            poller.poll(1000 * (0.25 if deadline is None else min(0.25, max(0.0, deadline - time.monotonic()))))
            if done := operation.poll():
                return done[0]
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"nothing came within {timeout} seconds")
    finally:
        operation.cancel()


class Yielder:
    """A runner of operations that yields to other tasks now and then, even if every operation ends at once."""

    def __init__(self) -> None:
        self._yield_at = 0.0

    async def run(self, operation: Operation[T]) -> T:
        # Yield before the operation and never after it, where a cancellation would lose its result.
        if time.monotonic() >= self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = time.monotonic() + 0.002
        return await complete(operation)


async def complete(operation: Operation[T]) -> T:
    """Drives an operation to its end on the running event loop."""
    try:
        if done := operation.poll():
            return done[0]
        loop, is_woken, descriptor = asyncio.get_running_loop(), asyncio.Event(), operation.fileno()
        loop.add_reader(descriptor, is_woken.set)
        try:
            while True:
                await is_woken.wait()
                is_woken.clear()
                if done := operation.poll():
                    return done[0]
        finally:
            loop.remove_reader(descriptor)
    finally:
        operation.cancel()


def report_abandoned(error: Exception) -> None:
    logging.getLogger("sealbus").warning("a run was left unfinished, so its last events may be lost: %r", error)
