"""The main screen. It turns keys into calls on the controller, and shows the controller's state."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from textual import work
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical, VerticalGroup
from textual.screen import Screen
from textual.widgets import Footer

from mlx_mtp.errors import MTPError
from mlx_mtp.tui import clipboard
from mlx_mtp.tui.activity import Racing
from mlx_mtp.tui.controller import Controller
from mlx_mtp.tui.jobs import Progress
from mlx_mtp.tui.keys import KEYS, SCROLL_KEYS
from mlx_mtp.tui.records import Conversation
from mlx_mtp.tui.screens.chats import ChatsScreen
from mlx_mtp.tui.screens.dialogs import ChoiceDialog
from mlx_mtp.tui.screens.help import HelpScreen
from mlx_mtp.tui.screens.models import ModelsScreen
from mlx_mtp.tui.screens.settings import SettingsScreen
from mlx_mtp.tui.storage.export import export_markdown
from mlx_mtp.tui.text.safety import one_line
from mlx_mtp.tui.text.splitting import code_blocks
from mlx_mtp.tui.widgets.bars import StatusLine, TitleBar
from mlx_mtp.tui.widgets.composer import Composer
from mlx_mtp.tui.widgets.panel import LiveLine, LivePanel, Reading
from mlx_mtp.tui.widgets.transcript import Transcript

# On a CPU, the time that a frame takes is taken from the model.
FRAMES_A_SECOND = 8
_FRAMES_A_READING = 4
_DEPTH_STEPS = ("auto", "off", 1, 2, 3, 4, 5, 6, 7)


class ChatScreen(Screen[None]):
    AUTO_FOCUS = "Composer"
    BINDINGS: ClassVar[list[BindingType]] = [*KEYS, *SCROLL_KEYS]
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (25, "-tall")]  # noqa: RUF012

    def __init__(self, controller: Controller, earlier_prompts: list[str]) -> None:
        super().__init__()
        self.controller = controller
        self.transcript, self.composer = Transcript(), Composer(earlier_prompts)
        self._title_bar, self._status = TitleBar(), StatusLine()
        self._gauges = (LivePanel(), LiveLine())
        self._shown_chat = controller.chat
        self._is_editing = False
        self._frames = 0

    def compose(self) -> ComposeResult:
        panel, line = self._gauges
        yield self._title_bar
        # A repaint renders every widget that shares a container with it, hence these groups.
        with Horizontal():
            with Vertical():
                yield self.transcript
                yield VerticalGroup(self._status, line, VerticalGroup(self.composer))
            yield panel
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._clock = self.set_interval(1 / FRAMES_A_SECOND, self.next_frame, pause=True)
        self.show_state()

    def show_state(self) -> None:
        """Bring everything up to date. Frames do less, and run only while there is work."""
        controller, model = self.controller, self.controller.worker.model
        if controller.chat is not self._shown_chat:
            self._shown_chat, self._is_editing = controller.chat, False
            self.transcript.is_following = True
        if controller.unanswered:
            self.composer.put(
                "\n\n".join(filter(None, [*controller.unanswered, self.composer.text]))
            )
            controller.unanswered.clear()
        self._title_bar.show(controller.chat.title, model.name if model else "")
        self.transcript.show(controller.chat.entries, controller.settings.current.xray)
        self._show_modes()
        self._show_figures()
        if controller.is_busy:
            self._clock.resume()
        else:
            self._clock.pause()

    def next_frame(self) -> None:
        if turn := self.controller.advance():
            self.transcript.show_growth(turn)
        self._frames += 1
        if self._frames % _FRAMES_A_READING == 0:
            self._show_figures()
        elif self.controller.progress:
            self._status.show(self.controller.progress)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        # In a text field these keys mean "end of line" and "cut".
        if action == "edit":
            return not self.composer.text
        return action != "xray" or self.composer.selection.is_empty

    def on_composer_submitted(self, event: Composer.Submitted) -> None:
        if event.text != self.composer.text:
            return  # a second Enter, pressed before the first was handled
        with self._acting():
            self.controller.send(event.text, replaces_last=self._is_editing)
            self.composer.mark_sent()
            self._is_editing, self.transcript.is_following = False, True

    def on_transcript_code_clicked(self, event: Transcript.CodeClicked) -> None:
        self._copy(event.code, "the code")

    def action_stop(self) -> None:
        with self._acting():
            if self._is_editing:
                self._is_editing = False
                self.composer.clear()
            elif self.controller.activity is not None:
                self.controller.stop()
            elif (loading := self.controller.loading) and _is_download(loading.progress):
                loading.cancel.set()

    def action_regenerate(self) -> None:
        with self._acting():
            self.controller.regenerate()
            self.transcript.is_following = True

    def action_race(self) -> None:
        with self._acting():
            self.controller.race()
            self.transcript.is_following = True

    def action_edit(self) -> None:
        with self._acting():
            self.controller.require_idle()
            self.composer.put(self.controller.require_turn().prompt)
            self._is_editing = True

    @work
    async def action_copy(self) -> None:
        turn = self.controller.chat.last_turn
        if turn is None or not turn.answer.text:
            self.notify("There is no answer to copy yet.", severity="warning")
            return
        blocks = code_blocks(turn.answer.text)
        names = [f"{code.language or 'code'}: {one_line(code.source, 40)}" for code in blocks]
        dialog = ChoiceDialog("Copy", ["The whole answer", *names])
        choice = await self.app.push_screen_wait(dialog) if blocks else 0
        if choice:
            self._copy(blocks[choice - 1].source, "the code")
        elif choice == 0:
            self._copy(turn.answer.text, "the answer")

    def action_export(self) -> None:
        with self._acting():
            self.controller.require_turn()
            self.notify(f"Exported to {export_markdown(self.controller.chat, Path())}")

    def action_xray(self) -> None:
        self._change(xray=not self.controller.settings.current.xray)

    def action_next_depth(self) -> None:
        depth = self.controller.settings.current.depth or "off"
        following = _DEPTH_STEPS.index(depth) + 1 if depth in _DEPTH_STEPS else 0
        self.action_depth(_DEPTH_STEPS[following % len(_DEPTH_STEPS)])

    def action_depth(self, depth: int | str) -> None:
        model = self.controller.worker.model
        if model and not model.drafter and depth not in ("auto", "off"):
            self.controller.note("Nothing drafts for this model, so it runs at depth 0 only.")
            return
        self._change(depth=depth)

    def action_thinking(self) -> None:
        model, thinking = self.controller.worker.model, self.controller.settings.current.thinking
        if thinking and model and not model.can_think:
            self.notify("This model has no switch for thinking.", severity="warning")
        else:
            self._change(thinking=not thinking)

    def action_fold(self) -> None:
        if not self.transcript.toggle_thinking():
            self.notify("This chat has no thinking to fold.", severity="warning")

    def action_new_chat(self) -> None:
        with self._acting():
            self.controller.open(Conversation())

    def action_chats(self) -> None:
        self.app.push_screen(ChatsScreen(self.controller), lambda _: self.show_state())

    @work
    async def action_models(self) -> None:
        worker = self.controller.worker
        picker = ModelsScreen(worker.model.name if worker.model else None, worker.has_imported)
        if choice := await self.app.push_screen_wait(picker):
            with self._acting():
                self.controller.load(choice, was_picked=True)

    @work
    async def action_settings(self) -> None:
        settings = self.controller.settings.current
        defaults = self.controller.worker.default_sampling.get(settings.thinking, {})
        if changes := await self.app.push_screen_wait(SettingsScreen(settings, defaults)):
            self._change(**changes)

    def action_help(self) -> None:
        self.app.push_screen(HelpScreen(KEYS))

    def action_scroll_pages(self, pages: int) -> None:
        self.transcript.scroll_by(pages * max(self.transcript.size.height - 2, 1))

    def action_scroll_to_start(self) -> None:
        self.transcript.scroll_by(-self.transcript.top)

    def action_scroll_to_end(self) -> None:
        self.transcript.follow()

    @contextmanager
    def _acting(self) -> Iterator[None]:
        try:
            yield
        except MTPError as error:
            self.notify(str(error), severity="warning")
        self.show_state()

    def _change(self, **changes: Any) -> None:
        with self._acting():
            self.controller.settings.change(**changes)

    def _copy(self, text: str, what: str) -> None:
        clipboard.copy(self.app, text)
        self.notify(f"Copied {what}.", timeout=2)

    def _show_modes(self) -> None:
        settings, model = self.controller.settings.current, self.controller.worker.model
        modes = [f"depth {settings.depth}"]
        if model and model.can_think:
            modes.append(f"thinking {'on' if settings.thinking else 'off'}")
        if settings.xray:
            modes.append("X-ray")
        self.composer.border_subtitle = " · ".join(modes)
        editing = "Editing the last message · Esc cancels"
        self.composer.border_title = editing if self._is_editing else None

    def _show_figures(self) -> None:
        controller = self.controller
        reading = Reading(controller.chat.last_turn, controller.trend, controller.worker.model)
        for gauge in self._gauges:
            gauge.show(reading)
        doing = "Racing" if isinstance(controller.activity, Racing) else "Writing"
        working = Progress(f"{doing} · Esc stops") if controller.activity else None
        self._status.show(controller.progress or working)


def _is_download(progress: Progress | None) -> bool:
    """It is the only part of a load that has a known length, or can be stopped."""
    return progress is not None and progress.share is not None
