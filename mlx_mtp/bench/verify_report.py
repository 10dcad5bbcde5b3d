"""The cost of a pass by its rows, as a report."""

from dataclasses import asdict, dataclass
from statistics import median, quantiles

from mlx_mtp.bench.document import (
    Bar,
    Chart,
    Document,
    Table,
    counted,
    header,
    header_facts,
    three_digits,
)
from mlx_mtp.bench.verify_cost import TYPICAL_ROWS, PassCosts, Timings

_HEADINGS = ("rows", "passes\ntimed", "median\nms", "spread\nms", "time ÷\none row")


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

    notes = list(costs.notes)
    if costs.interrupted:
        notes.append("Interrupted. These figures are from the passes that had finished.")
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


def _verdict(ours: dict[int, RowCost], stock: dict[int, RowCost]) -> str:
    def clause(costs: dict[int, RowCost]) -> str:
        if len(costs) == 1:
            return f"one row takes {three_digits(costs[1].median_s * 1e3)} ms"
        rows = min((rows for rows in costs if rows > 1), key=lambda rows: abs(rows - TYPICAL_ROWS))
        return f"{rows} rows cost {costs[rows].over_one_row:.2f} times one row"

    return clause(ours) + (f"; in stock mlx-lm, {clause(stock)}." if stock else ".")
