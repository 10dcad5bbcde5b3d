"""Driving the chat as a user would, waiting for conditions and never for a length of time."""

import asyncio
import functools
import time
from contextlib import asynccontextmanager

from mlx_mtp.tui.app import ChatApp
from mlx_mtp.tui.records import Note

PATIENCE_S = 60
WIDE, NARROW = (140, 40), (80, 24)


def asynchronous(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


class User:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.press = app, pilot, pilot.press
        self.controller = app.controller
        self.transcript, self.composer = app.chat_screen.transcript, app.chat_screen.composer

    @property
    def turn(self):
        return self.controller.chat.last_turn

    @property
    def notes(self):
        return [entry.text for entry in self.controller.chat.entries if isinstance(entry, Note)]

    @property
    def strips(self):
        return self.app.screen._compositor.render_strips()

    @property
    def screen(self):
        return "\n".join(strip.text.rstrip() for strip in self.strips)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, f"Still waiting, with:\n{self.screen}"
            await asyncio.sleep(0.01)

    async def see(self, text):
        await self.until(lambda: text in self.screen)

    async def idle(self):
        await self.until(lambda: not self.controller.is_busy)

    async def back_in_chat(self):
        await self.until(lambda: self.app.screen is self.app.chat_screen)
        await self.pilot.pause()

    async def submit(self, text):
        self.composer.put(text)
        await self.start("enter")

    async def start(self, key):
        """Press a key that begins a new turn."""
        before = self.turn
        await self.press(key)
        await self.until(lambda: self.turn is not before)

    async def ask(self, text="Hello"):
        await self.submit(text)
        await self.idle()

    async def fill(self, selector, text):
        await self.until(lambda: self.app.screen.query(selector))
        self.app.screen.query_one(selector).value = text
        await self.pilot.pause()

    async def click_on(self, text):
        await self.see(text)
        lines = enumerate(self.screen.splitlines())
        await self.pilot.click(offset=next((row.index(text), y) for y, row in lines if text in row))

    async def command(self, name):
        await self.press("ctrl+p")
        await self.fill("CommandInput", name)
        options = self.app.screen.query_one("CommandList")
        await self.until(
            lambda: (
                options.highlighted == 0
                and str(options.get_option_at_index(0).prompt).startswith(f"{name}\n")
            )
        )
        await self.press("enter")
        await self.back_in_chat()


@asynccontextmanager
async def running(launch, size=WIDE, wait_for_model=True):
    app = ChatApp(launch)
    try:
        async with app.run_test(size=size, notifications=True) as pilot:
            user = User(app, pilot)
            if wait_for_model:
                await user.idle()
            yield user
    finally:
        assert app.worker.join(PATIENCE_S)
