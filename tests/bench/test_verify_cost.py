import json
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import mlx.core as mx
import pytest

from mlx_mtp.bench import machine, round_cost, stock, synthetic
from mlx_mtp.bench.passes import OurPasses, StockPasses
from mlx_mtp.bench.scripted import ScriptedHead
from mlx_mtp.bench.shapes import SHAPES, Shape
from mlx_mtp.bench.verify_cost import PassCosts, PassTimer, Subject, measure_passes
from mlx_mtp.bench.verify_report import verify_report
from mlx_mtp.kernels.select import select_kernels
from mlx_mtp.models.draft_vocabulary import FIRST_TOKENS
from tests import scripted
from tests.cli.running import assert_clean_error, run_command

SMALL = Shape(64, 4, 1, 1, 16, 64, num_experts=8, num_experts_per_tok=2, vocab_size=256)


@pytest.fixture
def small_shape(monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3.5-small", SMALL)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    for name, value in {"MOST_TOKENS": 16, "_DEPTHS": (2,), "_READ_BYTES": 2**20}.items():
        monkeypatch.setattr(round_cost, name, value)


def timer_on(clock, rows=(1, 2, 4), repeats=3):
    return PassTimer(rows, repeats, 100, lambda activity: None, clock)


def simulated(seconds_for):
    """Passes, and the clock that they move. The first is cold."""
    state = SimpleNamespace(now=0.0, cold=5.0)

    def build(tokens):
        state.now, state.cold = state.now + seconds_for(len(tokens)) + state.cold, 0
        return []

    return SimpleNamespace(build=build, undo=lambda rows: None), lambda: state.now


def test_lazy_work_is_charged_to_the_pass_that_built_it():
    """The clock here reads how much memory has been computed."""
    kept = []

    def build(tokens):
        kept.append(mx.arange(len(tokens) * 1_000_000, dtype=mx.uint32))
        return kept

    passes, timer = (
        SimpleNamespace(build=build, undo=lambda rows: None),
        timer_on(mx.get_active_memory),
    )
    machine.release_memory()
    start = mx.get_active_memory()
    parts = [timer.time_once(passes, rows) for rows in (4, 1)]
    assert parts == pytest.approx([16e6, 4e6], rel=0.01)
    assert sum(parts) == pytest.approx(mx.get_active_memory() - start, rel=0.01)


def test_costs_are_over_one_row_and_leave_out_the_warm_up():
    passes, clock = simulated(lambda rows: 0.9 + 0.1 * rows)
    costs = PassCosts({"name": "m"}, {"rows": [1, 2, 4]}, random_weights=False)
    timer_on(clock).fill(costs.ours, "ours", passes, deadline=1000)
    report = verify_report(costs)
    assert report.data["ours"][0]["seconds"] == pytest.approx([1, 1, 1])
    assert report.verdict == "4 rows cost 1.30 times one row."


def test_slow_passes_stop_at_the_deadline_and_the_report_says_so():
    passes, clock = simulated(lambda rows: 25 * rows)
    costs = PassCosts({"name": "m"}, {"rows": [1, 2, 3, 4]}, False, ours={1: [1.0]})
    timer_on(clock, rows=(1, 2, 3, 4)).fill(costs.stock, "stock", passes, deadline=150)
    assert clock() <= 150 and list(costs.stock) == [1, 4]
    assert "before stock's passes of 2, 3 rows" in verify_report(costs).notes[-1]


def test_a_context_that_takes_too_long_is_left_out_openly(dense):
    subject = Subject.of_checkpoint(lambda: dense, None)
    costs = measure_passes(subject, [2], 1, minutes=1, with_stock=False, clock=count(0, 4).__next__)
    assert costs.settings["context_tokens"] == 1 and "no time to read a context" in costs.notes[0]


def test_every_pass_follows_the_same_context(dense):
    passes, tokens = OurPasses(dense[0].trunk, mx.arange(9, dtype=mx.uint32)), mx.array([1, 2, 3])
    first = passes.build(tokens.astype(mx.uint32))[0]
    mx.eval(first)
    passes.undo(3)
    assert mx.array_equal(passes.build(tokens.astype(mx.uint32))[0], first)


def test_ours_and_stock_get_random_weights_that_keep_logits_ordinary(small_shape):
    trunk = synthetic.synthetic_model("qwen3.5-small", select_kernels("reference")).trunk
    outline = synthetic.stock_outline(SMALL)
    synthetic.fill_stock(outline)
    context, tokens = mx.array([7], mx.uint32), mx.array([1, 2], mx.uint32)
    ours = OurPasses(trunk, context).build(tokens)[0]
    assert 0.3 < ours.std() < 3
    assert not mx.array_equal(ours[0], ours[1])
    theirs = StockPasses(outline, context).build(tokens)[0][0]
    assert theirs.shape == ours.shape and 0.3 < theirs.astype(mx.float32).std() < 3


def test_random_weights_write_common_tokens():
    shape = Shape(64, 4, 1, 1, 16, 64, vocab_size=2 * FIRST_TOKENS)
    model = synthetic.synthetic_model("wide", select_kernels("auto"), shape)
    tokens = scripted.tokens_of(scripted.run(model, synthetic.blank_tokenizer(), [1, 2], 24))
    assert len(set(tokens)) > 12 and max(tokens) < FIRST_TOKENS


@pytest.mark.parametrize("name", SHAPES)
def test_shapes_match_the_published_configs(real_checkpoints, name):
    folder = real_checkpoints / f"Qwen--Qwen3.5-{name.partition('-')[2].upper()}"
    real = json.loads((folder / "config.json").read_text())["text_config"]
    ours = SHAPES[name].config()["text_config"]
    assert ours.pop("rope_parameters").items() <= real["rope_parameters"].items()
    if ours["num_experts"]:
        del ours["intermediate_size"]
    assert ours == {key: real.get(key, 0) for key in ours}


def test_a_shape_that_does_not_fit_is_refused_before_it_is_built(capsys, monkeypatch):
    monkeypatch.setattr(machine, "spare_bytes", lambda: 8 * 10**9)
    mx.reset_peak_memory()
    result = run_command(capsys, "bench", "--verify-cost", "--synthetic", "27B")
    assert_clean_error(result, "needs about 17.6 GB, and this machine has 8.0 GB")
    assert mx.get_peak_memory() < mx.get_active_memory() + 10**7


def test_scripted_drafts_are_kept_at_their_rate_and_the_real_head_runs(dense):
    head, prompt = ScriptedHead(dense[0].drafter), list(range(40, 50))
    model, tokenizer = replace(dense[0], drafter=head), synthetic.blank_tokenizer()
    answer = scripted.tokens_of(scripted.run(model, tokenizer, prompt, 150, depth=0))
    head.text = [*prompt, *answer]
    responses = scripted.run(model, tokenizer, prompt, 150, depth=3)
    assert scripted.tokens_of(responses) == answer
    assert responses[-1].stats.acceptance_by_position == pytest.approx([0.8, 0.64, 0.51], abs=0.04)

    # A draft that nothing waited for would never be computed.
    real = [mx.arange(5_000_000, dtype=mx.uint32)[:1] + 0]
    head.real = SimpleNamespace(draft=lambda requests: [real], start=lambda cache, tokens: None)
    head.start(None, prompt)
    machine.release_memory()
    mx.reset_peak_memory()
    mx.eval(head.draft([]))
    assert mx.get_peak_memory() > mx.get_active_memory() + 10**7


def test_the_command_labels_random_weights(capsys, small_shape, monkeypatch):
    def too_slow(*_):
        raise stock.StockLeftOut("it is slow")

    monkeypatch.setattr(stock, "check_affordable", too_slow)
    flags = ("--verify-cost", "--synthetic", "small", "--rows", 4, "--repeats", 1)
    result = run_command(capsys, "bench", *flags)
    assert result.status == 0 and "random 4-bit weights" in result.out
    assert "Stock mlx-lm was left out: it is slow." in result.out
    assert "Scripted acceptance of 0.8 a position" in result.out


def test_the_command_times_a_checkpoint_beside_stock(capsys, dense_folder):
    flags = ("--verify-cost", "--model", dense_folder, "--rows", "2-3", "--repeats", 2, "--json")
    data = json.loads(run_command(capsys, "bench", *flags).out)
    assert (data["benchmark"], data["random_weights"]) == ("verify-cost", False)
    for side in ("ours", "stock"):
        assert [(c["rows"], len(c["seconds"])) for c in data[side]] == [(1, 2), (2, 2), (3, 2)]
    rounds = data["rounds"]
    assert rounds["draft_step_over_pass"] == pytest.approx(
        rounds["draft_step_s"] * rounds["off_tps"]
    )
    assert [each["expected_tokens_per_round"] for each in rounds["scripted"]] == [
        pytest.approx(2.44)
    ]
