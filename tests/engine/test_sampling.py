import mlx.core as mx
import numpy as np
import pytest
from mlx_lm import sample_utils

from mlx_mtp import MTPError, make_logits_processors, make_sampler
from mlx_mtp.engine.sampling import noise_key
from mlx_mtp.kernels.operands import Filters
from mlx_mtp.kernels.picking import gumbel_noise, top_ids
from mlx_mtp.kernels.reference import ReferenceKernels
from tests.kernels.backends import BACKENDS
from tests.scripted import never_ending, run, tokens_of, with_script

FILTERS = [
    Filters(temp=1.0),
    Filters(temp=0.6, top_k=5),
    Filters(temp=1.2, top_p=0.8),
    Filters(temp=0.7, min_p=0.1),
    Filters(temp=1.5, top_p=0.9, min_p=0.02, top_k=9),
]


@pytest.fixture(params=BACKENDS)
def kernels(request):
    return BACKENDS[request.param]()


def mlx_lm_distribution(logits, filters):
    logprobs = (logits - mx.logsumexp(logits))[None]
    if filters.top_p:
        logprobs = sample_utils.apply_top_p(logprobs, filters.top_p)
    if filters.min_p:
        logprobs = sample_utils.apply_min_p(logprobs, filters.min_p)
    if filters.top_k:
        logprobs = sample_utils.apply_top_k(logprobs, filters.top_k)
    return np.array(mx.softmax(logprobs[0] / filters.temp), np.float64)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_samples_follow_mlx_lms_filtered_distribution(kernels, filters):
    logits, draws = mx.array(np.random.RandomState(0).normal(size=21) * 1.3), 20_000
    keys = [noise_key(seed, position) for seed in range(100) for position in range(draws // 100)]
    counts = np.bincount(kernels.pick(mx.tile(logits, (draws, 1)), filters, keys), minlength=21)
    expected = draws * mlx_lm_distribution(logits, filters)
    kept = expected > 0
    assert not counts[~kept].any()
    chi_square, freedom = ((counts - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert chi_square < freedom + 4 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("filters", [Filters(), *FILTERS], ids=str)
def test_back_ends_pick_alike_from_a_large_vocabulary_with_ties(kernels, filters):
    logits = mx.array(np.random.RandomState(1).normal(size=(40, 3001)) * 3).astype(mx.bfloat16)
    keys = [noise_key(5, position) for position in range(40)]
    picks = kernels.pick(logits, filters, keys).tolist()
    assert picks == ReferenceKernels().pick(logits, filters, keys).tolist()
    assert picks[7] == kernels.pick(logits[7:8], filters, keys[7:8]).item()


def test_ties_go_to_the_lowest_id(kernels):
    logits = mx.zeros((50, 500)).at[:, mx.array([70, 300, 499])].add(1)
    keys = [noise_key(0, position) for position in range(50)]
    assert set(kernels.pick(logits, Filters(), keys).tolist()) == {70}
    assert set(kernels.pick(logits, Filters(temp=1.0, top_k=2), keys).tolist()) == {70, 300}


@pytest.mark.parametrize(
    "filters", [Filters(), *FILTERS, Filters(1e-30), Filters(1.0, 1e-9)], ids=str
)
def test_the_only_allowed_token_is_picked_and_nonsense_stays_in_range(kernels, filters):
    only = mx.where(mx.arange(700) == 413, 0.0, -mx.inf)
    logits = mx.stack([only, mx.full((700,), -mx.inf), mx.full((700,), mx.nan)])
    picks = kernels.pick(logits, filters, [1, 2, 3]).tolist()
    assert picks[0] == 413 and max(picks) < 700


def test_top_ids_equal_a_stable_sort():
    logits = np.random.RandomState(2).randint(0, 300, (6, 5000)).astype(np.float32)
    expected = np.argsort(-logits, axis=-1, kind="stable")[:, :20]
    assert np.array_equal(top_ids(mx.array(logits), 20), expected)


def test_noise_is_gumbel_independent_and_the_same_for_any_subset():
    keys = [noise_key(0, 0), noise_key(0, 1), noise_key(1, 0)]
    ids = mx.tile(mx.arange(100_000, dtype=mx.uint32), (3, 1))
    noise = np.array(gumbel_noise(ids, keys))
    assert noise.mean() == pytest.approx(np.euler_gamma, abs=0.01)
    assert noise.var() == pytest.approx(np.pi**2 / 6, abs=0.03)
    correlations = np.corrcoef([*noise, np.roll(noise[0], 1)]) - np.eye(4)
    assert np.abs(correlations).max() < 0.015
    assert np.array_equal(gumbel_noise(ids[:, 5::997], keys), noise[:, 5::997])


def test_each_unseeded_answer_draws_a_seed_that_repeats_it(dense):
    sampler = make_sampler(1.0)
    first, second = (run(*dense, "hello", sampler=sampler) for _ in range(2))
    assert first[-1].stats.seed != second[-1].stats.seed
    assert tokens_of(first) != tokens_of(second)
    again = run(*dense, "hello", sampler=make_sampler(1.0, seed=first[-1].stats.seed))
    assert tokens_of(again) == tokens_of(first)


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3.0}, {"presence_penalty": 4.0}, {"frequency_penalty": 2.0}]
)
def test_each_penalty_breaks_a_loop_and_counts_the_drafts_before_it(dense, penalty):
    model, tokenizer = dense

    def looping(_, logits):
        return mx.where(mx.arange(logits.shape[-1]) == 65, 5.0, 2.0 + 0.01 * logits)

    assert set(tokens_of(run(model, tokenizer, [1, 2], logits_processors=[looping]))) == {65}
    options = {"logits_processors": [looping, *make_logits_processors(**penalty)]}
    off = tokens_of(run(model, tokenizer, [1, 2], depth="off", **options))
    assert len(set(off)) > 3
    for drafts in (off, [65] * 24):
        drafted = run(with_script(model, [1, 2], drafts), tokenizer, [1, 2], depth=5, **options)
        assert tokens_of(drafted) == off


def test_logit_bias_reaches_every_token(dense):
    plain = tokens_of(run(*dense, "hello", 48, depth=3))
    commonest = max(plain, key=plain.count)
    banned, forced = (make_logits_processors({commonest: bias}) for bias in (-100, 100))
    assert commonest not in tokens_of(run(*dense, "hello", 48, depth=3, logits_processors=banned))
    responses = run(*dense, "hello", 48, depth=3, logits_processors=forced)
    assert tokens_of(responses) == [commonest] * 48
    assert responses[-1].stats.acceptance_rate == 1


def test_processors_see_the_text_so_far_once_each_at_depth_0(dense):
    model, tokenizer = dense
    seen = []

    def record(history, logits):
        seen.append(history.tolist())
        return logits

    processors = [record, never_ending(tokenizer)]
    answer = tokens_of(run(model, tokenizer, [4, 5], 6, depth=0, logits_processors=processors))
    assert seen == [[4, 5, *answer[:count]] for count in range(6)]


def test_a_foreign_sampler_gets_logprobs_and_gives_up_only_the_promise(dense):
    def second_best(logprobs):
        assert logprobs.shape[0] == 1 and abs(mx.exp(logprobs).sum() - 1) < 1e-3
        return mx.argsort(logprobs, axis=-1)[:, -2]

    off, drafted = (run(*dense, "hello", depth=d, sampler=second_best) for d in ("off", 3))
    assert tokens_of(off) == tokens_of(drafted) != tokens_of(run(*dense, "hello"))
    assert (drafted[-1].stats.exact, drafted[-1].stats.seed) == (False, None)
    assert run(*dense, "hello", sampler=sample_utils.make_sampler(0.8, top_k=5))[-1].finish_reason


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (make_sampler, "temp", -0.1),
        (make_sampler, "temp", float("nan")),
        (make_sampler, "temp", "hot"),
        (make_sampler, "top_p", 1.5),
        (make_sampler, "min_p", -1),
        (make_sampler, "top_k", -2),
        (make_sampler, "top_k", 2.5),
        (make_sampler, "seed", -1),
        (make_sampler, "xtc_probability", 0.5),
        (make_logits_processors, "repetition_penalty", -1),
        (make_logits_processors, "presence_penalty", float("inf")),
        (make_logits_processors, "frequency_context_size", 0),
        (make_logits_processors, "logit_bias", {-1: 1.0}),
        (make_logits_processors, "logit_bias", {1: "up"}),
    ],
)
def test_bad_values_are_named(make, name, value):
    with pytest.raises(MTPError, match=name):
        make(**{name: value})
