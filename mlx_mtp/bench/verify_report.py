"""The cost of a pass by its rows, as a report."""

from dataclasses import asdict, dataclass
from statistics import median, quantiles

from mlx_mtp.bench.document import (
    INTERRUPTED,
    NOTHING,
    Bar,
    Chart,
    Document,
    Table,
    counted,
    header,
    header_facts,
    three_digits,
)
from mlx_mtp.bench.round_cost import RoundCosts
from mlx_mtp.bench.scripted import ACCEPTANCE
from mlx_mtp.bench.verify_cost import TYPICAL_ROWS, PassCosts, Timings

_HEADINGS = ("rows", "passes\ntimed", "median\nms", "spread\nms", "time ÷\none row")
_SCRIPTED = (
    "Scripted acceptance is set, not measured. The head runs at its real cost, and its drafts are "
    "then replaced. If tok/round falls well short of expected, the kernels are not exact."
)


@dataclass(frozen=True)
class RowCost:
    """`spread_s` is half the distance between the quartiles."""

    rows: int
    median_s: float
    spread_s: float | None
    over_one_row: float
    seconds: list[float]


def verify_report(costs: PassCosts) -> Document:
    ours, stock = _row_costs(costs.ours), _row_costs(costs.stock)
    tables = [_table("mlx-mtp", ours, beside=stock)]
    if stock:
        tables.append(_table("Stock mlx-lm", stock, beside={}, is_baseline=True))

    if costs.rounds:
        tables += _round_tables(costs.rounds)

    notes = list(costs.notes)
    if costs.rounds and costs.rounds.scripted:
        notes.append(_SCRIPTED)
    if costs.interrupted:
        notes.append(INTERRUPTED)
    for name, timed in (("mlx-mtp", ours), ("stock", stock)):
        if timed and (missing := [str(r) for r in costs.settings["rows"] if r not in timed]):
            notes.append(
                f"The time ran out before {name}'s passes of {', '.join(missing)} rows. "
                "Raise --minutes, or give --rows fewer."
            )
    verdict = _verdict(ours, stock)
    data = header("verify-cost", costs.model, costs.settings) | {
        "random_weights": costs.random_weights,
        "interrupted": costs.interrupted,
        "notes": notes,
        "verdict": verdict,
        "ours": [asdict(cost) for cost in ours.values()],
        "rounds": costs.rounds and asdict(costs.rounds),
        "stock": [asdict(cost) for cost in stock.values()],
    }
    title = f"{costs.model['name']}: the cost of a pass"
    return Document(title, header_facts(data), tables, notes, verdict, data)


def _row_costs(timings: Timings) -> dict[int, RowCost]:
    costs = {}
    for rows, seconds in sorted(timings.items()):
        spread = None
        if len(seconds) > 1:
            low, _, high = quantiles(seconds, method="inclusive")
            spread = (high - low) / 2
        middle = median(seconds)
        costs[rows] = RowCost(rows, middle, spread, middle / median(timings[1]), seconds)
    return costs


def _table(
    name: str, costs: dict[int, RowCost], beside: dict[int, RowCost], is_baseline: bool = False
) -> Table:
    headings, rows = list(_HEADINGS), []
    if beside:
        headings.insert(-1, "stock's time\n÷ ours")
    for cost in costs.values():
        spread = "-" if cost.spread_s is None else f"±{three_digits(cost.spread_s * 1e3)}"
        row = [str(cost.rows), str(len(cost.seconds)), three_digits(cost.median_s * 1e3), spread]
        if beside:
            other = beside.get(cost.rows)
            row.append("-" if other is None else three_digits(other.median_s / cost.median_s))
        rows.append([*row, f"{cost.over_one_row:.2f}"])
    bars = [Bar(counted(c.rows, "row"), c.over_one_row, None, is_baseline) for c in costs.values()]
    chart = Chart(f"{name}: time ÷ time of one row", bars)
    return Table(f"{name}: one whole pass, logits included", headings, rows, chart=chart)


def _round_tables(rounds: RoundCosts) -> list[Table]:
    def spelt(value: float | None, times: float = 1) -> str:
        return NOTHING if value is None else three_digits(value * times)

    figures = {
        "off, tokens/s": spelt(rounds.off_tps),
        "weights that a token reads, GB": spelt(rounds.weights_gb),
        "a plain read of memory, GB/s": spelt(rounds.read_gb_per_s),
        "off as a share of that read, %": spelt(rounds.share_of_read, 100),
        "one draft step, ms": spelt(rounds.draft_step_s, 1e3),
        "one draft step ÷ one trunk pass": spelt(rounds.draft_step_over_pass),
    }
    title = f"Whole rounds: {counted(rounds.trials, 'trial')} of {rounds.answer_tokens} tokens"
    tables = [Table(title, ["figure", "value"], list(figures.items()))]
    if rounds.scripted:
        rows, bars = [], []
        for each in rounds.scripted:
            counts = (each.decode_tps, each.tokens_per_round, each.expected_tokens_per_round)
            rows.append([str(each.depth), *map(spelt, counts), str(each.decode_speedup)])
            bars.append(Bar(f"depth {each.depth}", **vars(each.decode_speedup)))
        title = f"Scripted acceptance of {ACCEPTANCE} a position"
        headings = ["depth", "decode\ntok/s", "tok/\nround", "expected", "decode\n÷ off"]
        tables.append(Table(title, headings, rows, chart=Chart(f"{title}: speed ÷ off", bars)))
    return tables


def _verdict(ours: dict[int, RowCost], stock: dict[int, RowCost]) -> str:
    def clause(costs: dict[int, RowCost]) -> str:
        if len(costs) == 1:
            return f"one row takes {three_digits(costs[1].median_s * 1e3)} ms"
        rows = min((rows for rows in costs if rows > 1), key=lambda rows: abs(rows - TYPICAL_ROWS))
        return f"{rows} rows cost {costs[rows].over_one_row:.2f} times one row"

    return clause(ours) + (f"; in stock mlx-lm, {clause(stock)}." if stock else ".")
