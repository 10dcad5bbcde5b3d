"""What the measurements show: figures by temperature and kind, warnings, and the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mlx_mtp.bench.checks import Difference, failure, first_difference, is_looping
from mlx_mtp.bench.figures import Group, group_figures
from mlx_mtp.bench.ladder import Measurements
from mlx_mtp.bench.prompts import APART
from mlx_mtp.bench.runs import OFF, STOCK, Arm, Trial


@dataclass(frozen=True)
class AtTemperature:
    """`overall` leaves out the kinds that stand apart, unless there are no others."""

    temp: float
    verdict: str
    overall: Group
    by_kind: dict[str, Group]
    looping: list[str]
    never_drafted: list[str]


@dataclass(frozen=True)
class Findings:
    verdict: str
    temperatures: list[AtTemperature]
    differences: list[Difference]

    @property
    def failed(self) -> bool:
        return any(difference.exact for difference in self.differences)


def find(measured: Measurements, decode: Callable[[list[int]], str]) -> Findings | None:
    """None if not even one run of off finished."""
    # After Ctrl-C, only trials that every arm finished compare them on the same work.
    most = max((len(trial.runs) for trial in measured.trials), default=0)
    trials = [trial for trial in measured.trials if len(trial.runs) == most and OFF in trial.runs]
    stock_trials = [trial for trial in measured.stock_trials if len(trial.runs) == 2]
    # An answer of one token gives stock no pace, and would charge it for its spare pass.
    stock_trials = [t for t in stock_trials if len(t.runs[STOCK].tokens) > 1] or stock_trials
    if not trials:
        return None
    arms = [arm for arm in measured.arms if arm in trials[0].runs]

    temperatures = [
        _at_temperature(temp, arms, trials, stock_trials)
        for temp in dict.fromkeys(trial.job.temp for trial in trials)
    ]
    compared = [(arm, measured.trials) for arm in measured.arms]
    found = [first_difference(*pair, decode) for pair in [*compared, (STOCK, stock_trials)]]
    differences = [difference for difference in found if difference]
    return Findings(_overall_verdict(temperatures, differences), temperatures, differences)


def _at_temperature(
    temp: float, arms: Sequence[Arm], trials: Sequence[Trial], stock_trials: Sequence[Trial]
) -> AtTemperature:
    def select(some: Sequence[Trial], kinds: Sequence[str]) -> list[Trial]:
        return [trial for trial in some if trial.job.temp == temp and trial.job.kind in kinds]

    def group(kinds: Sequence[str]) -> Group:
        return group_figures(arms, select(trials, kinds), select(stock_trials, kinds))

    kinds = list(dict.fromkeys(trial.job.kind for trial in trials if trial.job.temp == temp))
    overall = group([kind for kind in kinds if kind not in APART] or kinds)
    drafting = [arm.name for arm in arms if arm.drafts]
    never_drafted = [name for name in drafting if not overall.arms[name].drafted]
    looping = [trial.job.name for trial in select(trials, kinds) if is_looping(trial)]
    return AtTemperature(
        temp=temp,
        verdict=_verdict(overall, [name for name in drafting if name not in never_drafted]),
        overall=overall,
        by_kind={kind: group([kind]) for kind in kinds},
        looping=list(dict.fromkeys(looping)),
        never_drafted=never_drafted,
    )


def _verdict(group: Group, drafting: Sequence[str]) -> str:
    speedups = {name: group.arms[name].decode_speedup for name in drafting}
    winners = [name for name, speedup in speedups.items() if speedup.surely_above_one]
    best = max(winners or drafting, key=lambda name: speedups[name].value, default=None)
    if best is None:
        verdict = "nothing drafted, so there is no gain over off"
    elif winners:
        verdict = f"{best} wins, at {speedups[best]} times off"
    elif speedups[best].margin is None:
        verdict = f"one trial is too few to tell; {best} ran at {speedups[best]} times off"
    elif all(speedup.surely_below_one for speedup in speedups.values()):
        verdict = f"off wins; the next best, {best}, runs at {speedups[best]} times off"
    else:
        verdict = f"within noise; the best, {best}, runs at {speedups[best]} times off"

    if group.against_stock is not None:
        off_over_stock = group.against_stock.decode_speedup.value
        if best is not None and winners:
            verdict += f" and {speedups[best].value * off_over_stock:.2f} times stock"
        else:
            verdict += f"; off runs at {off_over_stock:.2f} times stock"
    return verdict + (" (but every answer looped)" if group.all_looping and drafting else "")


def _overall_verdict(
    temperatures: Sequence[AtTemperature], differences: Sequence[Difference]
) -> str:
    if failed := failure(differences):
        return failed
    if len(temperatures) == 1:
        return f"{temperatures[0].verdict}."
    return " ".join(f"At temperature {each.temp:g}, {each.verdict}." for each in temperatures)
