"""Which run comes next, and when to stop."""

from collections.abc import Iterator, Sequence

from mlx_mtp.bench.calibration import Pace
from mlx_mtp.bench.runs import Arm, Clock, Job


def jobs_until(
    deadline: float, jobs: Sequence[Job], repeats: int, pace: Pace, clock: Clock
) -> Iterator[Job]:
    """The jobs over and over, without those that would end after the deadline.

    The caller does each job before asking for the next, which is how it is timed. The first job
    at each temperature always runs, so that there is something to report.
    """
    took: dict[Job, float] = {}
    temps_run = set()
    for _ in range(repeats):
        for job in jobs:
            started = clock()
            if job.temp not in temps_run or started + took.get(job, pace.seconds(job)) <= deadline:
                yield job
                took[job] = clock() - started
                temps_run.add(job.temp)


def arms_in_turn(arms: Sequence[Arm], trial_number: int) -> list[Arm]:
    """Rotated, and reversed every other lap, so that no arm always runs on a cooler machine."""
    lap, first = divmod(trial_number, len(arms))
    order = [*arms[first:], *arms[:first]]
    return order[::-1] if lap % 2 else order
