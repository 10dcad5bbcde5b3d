"""The ladder's sizing, order, figures and verdicts, against a simulated clock."""

import copy
from collections import Counter
from dataclasses import replace

import pytest

from mlx_mtp.bench.findings import find
from mlx_mtp.bench.prompts import built_in_prompts, of_kinds
from mlx_mtp.bench.ratios import ratio_of_totals
from mlx_mtp.bench.runs import OFF, STOCK
from mlx_mtp.chat.loops import loops
from mlx_mtp.errors import MTPError
from tests.bench.simulated import SimulatedEngines

MACHINES = {
    "small model, very slow stock": {"ours": (600, 200), "stock": (6, 5)},
    "small model, fast": {"ours": (5000, 300), "stock": (5000, 300)},
    "large model": {"ours": (120, 14), "stock": (120, 14)},
    "large model, slow": {"ours": (45, 6), "stock": (45, 6)},
    "everything very slow": {"ours": (6, 5), "stock": (6, 5)},
}


@pytest.fixture
def engines(dense):
    return lambda **options: SimulatedEngines(dense[0], **options)


def overall(report):
    return report.data["temperatures"][0]["overall"]


def notes(report):
    return "\n".join(report.notes)


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_default_takes_about_five_minutes(engines, machine):
    measured = engines(**machine).measure()
    assert 210 <= measured.seconds <= 330
    assert measured.trials and len(measured.stock_trials) >= 2
    assert [arm.name for arm in measured.arms] == ["off", *(f"depth {d}" for d in "12345"), "auto"]


def test_a_large_model_still_covers_every_kind_and_says_what_it_cut(engines):
    measured = engines(**MACHINES["large model"]).measure()
    kinds = {trial.job.kind for trial in measured.trials}
    assert kinds == {"code", "prose", "structured", "rewrite", "edit", "long"}
    assert "long prompt was cut to" in measured.notes[0]
    assert "of the 25 prompts" in measured.notes[1]


def test_the_long_prompt_has_about_2000_tokens_unless_the_context_is_short(engines):
    simulated, prompts = engines(), of_kinds(built_in_prompts(), ["long"])
    assert 1950 <= len(simulated.measure(prompts).trials[0].job.prompt) <= 2000

    trunk = copy.copy(simulated.model.trunk)
    trunk.context_length = 1024
    simulated.model = replace(simulated.model, trunk=trunk)
    measured = simulated.measure(prompts)
    job = measured.trials[0].job
    assert 1000 < len(job.prompt) + job.max_tokens <= 1024
    assert "to fit the model's context" in measured.notes[0]


def test_nothing_to_run_is_an_error(engines):
    with pytest.raises(MTPError, match="long prompt was left out"):
        engines(ours=(2, 2)).measure(of_kinds(built_in_prompts(), ["long"]))


def test_a_slow_stock_gets_less_work_and_off_gets_the_same(engines):
    simulated = engines(ours=(600, 200), stock=(6, 5))
    report = simulated.report()
    assert "stock's runs were cut" in notes(report)
    stock_jobs = [job for arm, job in simulated.log if arm == "stock" and job.kind]
    assert stock_jobs and all(("off", job) in simulated.log for job in stock_jobs)
    against = overall(report)["against_stock"]
    assert against["decode_speedup"]["value"] == pytest.approx(40)
    assert against["prefill_speedup"]["value"] == pytest.approx(100)


def test_a_fast_stock_gets_the_ladders_own_jobs(engines):
    measured = engines().measure()
    assert {t.job for t in measured.stock_trials} <= {t.job for t in measured.trials}


def test_a_gain_over_our_slow_baseline_is_also_given_over_stock(engines):
    """1.45 times our own 14.8 tokens/s is only 1.05 times mlx-lm's 20.4."""
    speedups = {"depth 1": 1.45, "depth 2": 0.7}
    report = engines(ours=(300, 14.8), stock=(300, 20.4), speedups=speedups).report(depths=(1, 2))
    assert report.verdict == "depth 1 wins, at 1.45 ±0.00 times off and 1.05 times stock."
    assert "decode 0.73 ±0.00" in "".join(table.caption for table in report.tables)
    assert {row[0]: row[-1] for row in report.tables[0].rows}["depth 2"] == "0.70 ±0.00"


def test_every_arm_warms_up_and_then_they_take_turns(engines):
    simulated = engines()
    measured = simulated.measure()
    for arm in [*measured.arms, STOCK]:
        assert next(job for name, job in simulated.log if name == arm.name).name == "warm-up"
    assert all(trial.job.name != "warm-up" for trial in measured.trials)
    for trials, arms in ((measured.trials, 7), (measured.stock_trials, 2)):
        firsts = Counter(next(iter(trial.runs)) for trial in trials[: 2 * arms])
        assert list(firsts.values()) == [2] * arms


def test_figures(engines):
    report = engines().report(max_tokens=100, no_stock=True)
    group = overall(report)
    arm, prefill_s = group["arms"]["depth 2"], (group["mean_prompt_tokens"] - 1) / 600
    assert arm["decode_tps"] == pytest.approx(300)
    assert arm["decode_speedup"]["value"] == pytest.approx(1.5)
    wall = (prefill_s + 100 / 200) / (1.1 * prefill_s + 100 / 300)
    assert arm["wall_speedup"]["value"] == pytest.approx(wall)
    assert arm["prefill_cost"]["value"] == pytest.approx(1.1)
    assert arm["ttft_s"] == pytest.approx(1.1 * prefill_s + 1 / 300)
    assert (group["best_fixed"], group["against_stock"]) == ("depth 2", None)
    assert group["auto_over_best_fixed"]["value"] == pytest.approx(0.96)

    long = report.data["temperatures"][0]["by_kind"]["long"]
    extra, saved = 0.1 * (long["mean_prompt_tokens"] - 1) / 600, 1 / 200 - 1 / 300
    assert long["arms"]["depth 2"]["break_even_tokens"] == pytest.approx(extra / saved, abs=1)


@pytest.mark.parametrize(
    ("speedup", "noise", "verdict"),
    [(0.7, 0.05, "off wins"), (1.0, 0.2, "within noise"), (1.3, 0.05, "wins, at 1.")],
)
def test_verdicts(engines, speedup, noise, verdict):
    simulated = engines(speedups={"depth 1": speedup, "auto": speedup}, noise=noise)
    assert verdict in simulated.report(depths=(1,)).verdict


def test_one_trial_gives_no_winner(engines):
    assert "too few to tell" in engines().report(built_in_prompts()[:1], repeats=1).verdict


def test_the_margin_is_a_95_percent_interval():
    ratio = ratio_of_totals([(1.0, 1.0), (2.0, 1.0), (3.0, 1.0)])
    assert (ratio.value, ratio.margin) == (2, pytest.approx(4.303 / 3**0.5, abs=0.01))


def test_each_temperature_has_its_own_figures(engines):
    def slower_when_hot(arm, job, run):
        if arm.drafts and job.temp:
            run.stats.wall_s += run.decode_s
        return run

    verdict = engines(change=slower_when_hot).report(temps=(0.0, 0.7)).verdict
    assert "temperature 0, depth 2 wins" in verdict and "temperature 0.7, off wins" in verdict


@pytest.mark.parametrize(("exact", "failed"), [(True, True), (False, False)])
def test_the_first_differing_token_is_shown(engines, exact, failed):
    def differing(arm, job, run):
        run.stats.exact &= exact
        if arm.name == "depth 2" and job.name == "prose 1":
            return replace(run, tokens=(*run.tokens[:9], 777, *run.tokens[10:]))
        return run

    report = engines(change=differing).report()
    assert report.data["failed"] == report.verdict.startswith("FAILED: depth 2") == failed
    assert "prose 1 at temperature 0, token 10: after '3 4 5 6 7 8', off wrote '9 " in notes(report)
    assert "every answer: stock, depth 1, depth 3, auto." in notes(report)


def test_looping_answers_are_flagged_and_left_out(engines):
    def looping(arm, job, run):
        if job.kind == "structured" or job.name == "code 1":
            run.stats.accepted_by_position = run.stats.drafted_by_position
            run.stats.wall_s -= run.decode_s * 0.5 * arm.drafts
            return replace(run, tokens=(1, 2) * (len(run.tokens) // 2))
        return run

    report = engines(change=looping).report(max_tokens=64)
    found = report.data["temperatures"][0]
    assert "6 answers looped (code 1; structured 1" in notes(report)
    for group in (found["overall"], found["by_kind"]["code"]):
        arm = group["arms"]["depth 1"]
        assert arm["acceptance_by_position"] == [0.5] and arm["acceptance_rate_with_loops"] > 0.55
        assert arm["decode_speedup"]["value"] == pytest.approx(1.3)
    assert [t.title[:10] for t in report.tables if "all looping" in t.title] == ["structured"]


def test_what_counts_as_a_loop():
    fresh, phrase = list(range(1000, 1060)), list(range(12))
    numbered = [token for number in range(100, 108) for token in (number, *phrase)]
    records = [token for n in range(100, 180, 4) for token in (1, 2, 3, n, 4, 5, n + 1, 6)]
    nested = "".join(" " * depth + '"a": [ { "b": 1,\n' for depth in range(9))
    assert loops((*fresh, *phrase * 5), "") and loops(tuple(numbered), "")
    assert loops(tuple(fresh), nested)
    assert not any(loops(tuple(each), "") for each in ([], records, [*phrase * 5, *fresh]))


def test_an_arm_that_never_drafted_is_flagged_and_cannot_win(engines):
    def idle_auto(arm, job, run):
        if arm.name == "auto":
            run.stats.drafted_by_position = run.stats.accepted_by_position = ()
        return run

    report = engines(change=idle_auto, speedups={"depth 1": 0.8, "auto": 1.1}).report(depths=(1,))
    assert "never fired in auto." in notes(report) and report.verdict.startswith("off wins")
    assert overall(report)["arms"]["auto"]["acceptance_rate"] is None


@pytest.mark.parametrize(("finished", "arms", "trials"), [(2, 2, 1), (13, 5, 2)])
def test_ctrl_c_keeps_what_finished(engines, finished, arms, trials):
    def interrupting(arm, job, run):
        if sum(bool(job.kind) for _, job in simulated.log) == finished:
            raise KeyboardInterrupt
        return run

    simulated = engines(change=interrupting)
    report = simulated.report()
    assert [arm["trials"] for arm in overall(report)["arms"].values()] == [trials] * arms
    assert report.data["interrupted"] and "Interrupted" in notes(report)


def test_ctrl_c_in_the_warm_up_leaves_nothing_to_report(engines):
    def interrupting(arm, job, run):
        raise KeyboardInterrupt

    assert find(engines(change=interrupting).measure(), str) is None


def test_models_that_do_not_fit_twice_are_swapped_once(engines):
    simulated = engines()
    simulated.both_fit = False
    measured = simulated.measure()
    names = [name for name, _ in simulated.log]
    stock_runs = names[names.index("stock") :]
    assert stock_runs == sorted(stock_runs, reverse=True)
    assert all(set(trial.runs) == {STOCK, OFF} for trial in measured.stock_trials)
    assert "Two copies" in measured.notes[-1] and measured.seconds < 330
