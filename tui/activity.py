"""An answer or a race in progress: it moves the worker's tokens into a turn."""

from collections.abc import Iterator

from mlx_mtp.tui.jobs import AnswerJob, Job, RaceJob, Token
from mlx_mtp.tui.records import Race, Turn
from mlx_mtp.tui.trend import Trend


class Answering:
    """`replaced` is the turn that comes back if this one ends with nothing."""

    def __init__(self, job: AnswerJob, turn: Turn, replaced: Turn | None) -> None:
        self.job, self.turn, self.replaced = job, turn, replaced
        self.token_ids: list[int] = []
        self.trend = Trend()

    def advance(self) -> bool:
        """Whether anything arrived."""
        turn, stats = self.turn, None
        for token in _arrived(self.job):
            self.token_ids.append(token.id)
            turn.thinking.add(token.reasoning, token.from_draft)
            turn.answer.add(token.content, token.from_draft)
            turn.finish_reason = token.finish_reason
            if token.stats is not stats:
                stats = token.stats
                self.trend.observe(stats.rounds, stats.drafted, stats.accepted, stats.depth)
        if stats is not None:
            turn.figures = stats.as_dict() | {
                "estimated_speedup": stats.estimated_speedup,
                "decode_s": stats.wall_s - stats.prefill_s,
            }
        return stats is not None


class Racing:
    def __init__(self, answered: Answering) -> None:
        self.turn = answered.turn
        self._expected = answered.token_ids
        self.job = RaceJob(len(self._expected))
        self.previous = self.turn.race
        self.race = self.turn.race = Race(len(self._expected), self.turn.figures["decode_s"])

    def advance(self) -> bool:
        race, before = self.race, self.race.done
        for token in _arrived(self.job):
            if race.first_difference is None and token.id != self._expected[race.done]:
                race.first_difference = race.done
            race.done += 1
            race.off_s = token.stats.wall_s - token.stats.prefill_s
            race.finished = token.finish_reason in ("stop", "length")
        return race.done > before


def _arrived(job: Job) -> Iterator[Token]:
    for _ in range(len(job.tokens)):
        yield job.tokens.popleft()
