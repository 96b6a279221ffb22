"""A document's result does not depend on what shares its batch, on when it joins, or on drafts."""

import functools

import jax
import numpy as np
import pytest

from t5x_ru import Summarizer
from t5x_ru.checkpoints.store import Checkpoints
from t5x_ru.decoding.drafts import propose
from t5x_ru.decoding.options import DecodingOptions
from t5x_ru.decoding.row_options import RowOptions
from t5x_ru.decoding.sampling import Samples
from t5x_ru.inference import programs, runner
from t5x_ru.inference.drafting import DraftPolicy
from t5x_ru.inference.engine import EngineSizes, Job
from t5x_ru.inference.runner import Runner
from t5x_ru.models import transformer_decoder
from t5x_ru.models.parameters import assemble, initialize
from t5x_ru.ops.compute import Compute
from t5x_ru.parallel.sharding import host_mesh

import tiny

VOCAB = 8  # so small that a draft from the source is often right, and a search often ends
FAMILIES = {"t5": {}, "bart": tiny.BART, "gpt2": tiny.GPT}


@functools.cache
def runner_of(family):
    config = tiny.config(**FAMILIES[family], vocab_size=VOCAB)
    return Runner(assemble(config, initialize(config, 0)), host_mesh(), Compute(on_cpu=True))


def engine_of(model, options, rows, capacities=(32,), drafts=0):
    engine = model.engine(options, EngineSizes(32, rows, capacities, 1, lambda _: 32), 0)
    engine._drafts = engine._drafts and DraftPolicy(drafts, 3)
    return engine


def alone(model, job):
    engine, own = engine_of(model, job.options, (1,)), Job(job.tokens, job.options, job.seed)
    engine.add(own)
    while len(engine):
        engine.advance()
    return own.candidates


def assert_same(found, expected):
    assert [one.tokens for one in found] == [one.tokens for one in expected]
    assert [one.score for one in found] == pytest.approx([one.score for one in expected], abs=1e-5)


def random_jobs(count, **shared):
    """Each has its own lengths, penalties and way of sampling."""
    random = np.random.default_rng(0)
    return [
        Job(
            tokens,
            DecodingOptions(
                max_new_tokens=int(random.integers(1, 30)),
                min_new_tokens=int(random.integers(0, 20)),
                length_penalty=float(random.uniform(-1, 2)),
                repetition_penalty=float(random.uniform(1.01, 1.3)),
                temperature=float(random.uniform(0.3, 2)),
                top_k=int(random.integers(2, 8)),
                top_p=float(random.uniform(0.5, 0.99)),
                **shared,
            ),
            seed,
        )
        for seed, tokens in enumerate(tiny.sequences(1, count, 30, VOCAB))
    ]


@pytest.mark.parametrize(
    ("family", "shared"),
    [
        ("t5", {"num_beams": 2, "num_return_sequences": 2, "no_repeat_ngram_size": 3}),
        pytest.param("gpt2", {"do_sample": True, "num_return_sequences": 2}, marks=pytest.mark.slow),
        pytest.param(
            "bart", {"num_beams": 2, "uid_variance": 0.5, "forced_eos_token_id": 1}, marks=pytest.mark.slow
        ),
    ],
)
def test_jobs_that_come_and_go_each_get_what_they_would_alone(family, shared, monkeypatch):
    model, jobs, shapes, advance = runner_of(family), random_jobs(12, **shared), set(), programs.advance
    expected = [alone(model, job) for job in jobs]

    def watched(decoder, state, *rest):
        shapes.add(state.model.ancestors.shape[::2])
        return advance(decoder, state, *rest)

    monkeypatch.setattr(programs, "advance", watched)
    engine = engine_of(model, jobs[0].options, rows=(1, 4), capacities=(8, 32))
    for arriving in jobs[:1], jobs[1:3], jobs[3:]:
        for job in arriving:
            engine.add(job)
        engine.advance(2)
    left = next(job for job in jobs if job.candidates == [] and not job.done)
    left.cancelled = True
    engine.drop_cancelled()
    while len(engine):
        engine.advance(3)
    assert [job for job in jobs if not job.done] == [left] and {(1, 8), (4, 32)} <= shapes
    for job, own in zip(jobs, expected, strict=True):
        if job is not left:
            assert_same(job.candidates, own)


@pytest.mark.parametrize(
    ("family", "shared"),
    [
        ("t5", {"do_sample": True, "no_repeat_ngram_size": 4}),
        ("gpt2", {}),
        pytest.param("bart", {"forced_bos_token_id": 3, "forced_eos_token_id": 1}, marks=pytest.mark.slow),
    ],
)
def test_drafts_save_steps_and_change_no_token(family, shared, monkeypatch):
    model, jobs = runner_of(family), random_jobs(12, **shared)
    expected = [alone(model, job) for job in jobs]
    for job, (best,) in list(zip(jobs, expected, strict=True))[::2]:  # a source that has what will be written
        job.tokens = [*best.tokens[:20], *job.tokens[-8:]]
    expected, counts = [alone(model, job) for job in jobs], []
    monkeypatch.setattr(DraftPolicy, "record", lambda self, rows, *found: counts.append(found))
    engine = engine_of(model, jobs[0].options, rows=(2,), drafts=2)
    for job in jobs:
        engine.add(job)
    while len(engine):
        engine.advance()
    for job, own in zip(jobs, expected, strict=True):
        assert_same(job.candidates, own)
    steps, tokens = np.sum(counts, axis=0)
    assert steps < tokens == sum(len(own[0].tokens) for own in expected)


def test_jobs_of_far_different_lengths_and_weights_share_a_batch():
    model, inputs = runner_of("t5"), tiny.sequences(3, 2, 30, VOCAB)
    options = [
        DecodingOptions(num_beams=2, max_new_tokens=steps, uid_max=weight)
        for steps, weight in [(300, 0.1), (9, 30.0)]
    ]
    jobs = [*map(Job, inputs, options)]
    engine = engine_of(model, options[0], rows=(2,), capacities=(320,))
    for job in jobs:
        engine.add(job)
    while len(engine):
        engine.advance()
    assert_same(jobs[1].candidates, alone(model, jobs[1]))


def test_drafts_are_left_off_for_a_while_where_they_yield_little():
    policy = DraftPolicy(most_rows=2, longest=3)
    policy.record(1, 600, 1500)
    assert policy.length(2) and not policy.length(3)
    policy.record(1, 600, 630)
    assert not policy.length(1)
    policy.record(1, 10_000, 10_000)
    assert policy.length(1)


def test_a_new_length_or_temperature_compiles_nothing():
    model, inputs, compiled = runner_of("t5"), tiny.sequences(0, 3, 30, VOCAB), []

    def listen(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    model.generate(inputs, DecodingOptions(do_sample=True, max_new_tokens=60, top_p=0.9))
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        options = DecodingOptions(
            do_sample=True, max_new_tokens=7, min_new_tokens=7, temperature=0.3, top_k=3, top_p=0.5
        )
        assert [len(best.tokens) for (best,) in model.generate(inputs, options, seed=4)] == [7] * 3
        assert not compiled
        model.generate(inputs[:1], options)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("family", ["t5", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_many_beams_gather_their_own_slots_to_the_same_end(family, monkeypatch):
    inputs, options = (
        tiny.sequences(0, 2, 30, VOCAB),
        DecodingOptions(num_beams=10, num_return_sequences=10, min_new_tokens=5),
    )
    gathered = runner_of(family).generate(inputs, options)
    monkeypatch.setattr(transformer_decoder, "MOST_MASKED_BEAMS", 10)
    jax.clear_caches()
    for found, expected in zip(gathered, runner_of(family).generate(inputs, options), strict=True):
        assert_same(found, expected)
    jax.clear_caches()


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_narrow_weights_score_nearly_as_float32_does_and_are_not_kept_wide(stand_in, family):
    folder, texts = (
        stand_in({"t5": "mt5", "bart": "mbart_50"}[family]),
        ["Мост через реку открыт.", "Снег идёт."],
    )
    exact = np.concatenate(Summarizer.load(folder).token_scores(texts, texts[::-1]))
    for dtype, most in ("bfloat16", 0.01), ("int8", 0.03):
        model = Summarizer.load(folder, dtype=dtype)
        found = np.concatenate(model.token_scores(texts, texts[::-1]))
        assert 0 < np.abs(found - exact).mean() < most * np.abs(exact).mean()
        leaves = jax.tree.leaves_with_path(model.runner._decoder)
        assert {leaf.dtype.name for path, leaf in leaves if "kernel" in jax.tree_util.keystr(path)} == {dtype}
        assert not any(
            leaf.dtype == "float32"
            and leaf.shape[:1] == (model.saved.config.padded_vocab_size,)
            and leaf.shape[1] > 1
            for _, leaf in leaves
        )
    [[best]] = model.candidates(texts[:1], num_beams=1, max_new_tokens=4)
    assert np.isfinite(best.score)


def test_a_long_job_in_two_streams_and_two_lengths_comes_back_in_order(monkeypatch):
    model, options = runner_of("t5"), DecodingOptions(max_new_tokens=6, min_new_tokens=3)
    inputs, done = [*tiny.sequences(0, 40, 30, VOCAB), [5] * 200, [6] * 250], []
    expected = model.generate(inputs, options)
    monkeypatch.setattr(runner, "_CPU_LONG_WORK", 0)
    monkeypatch.setattr(runner, "_CPU_SEQUENCES", 8)
    for found, own in zip(model.generate(inputs, options, progress=done.append), expected, strict=True):
        assert_same(found, own)
    assert sum(done) == len(inputs) and len({tuple(one[0].tokens) for one in expected}) > 1


def test_a_run_is_narrowed_a_parameter_at_a_time_to_nearly_the_same_scores(trained_run, briefs, monkeypatch):
    rows = tiny.read_lines(briefs / "test.jsonl")
    pairs = [row["text"] for row in rows], [row["summary"] for row in rows]
    exact, sizes, read = Summarizer.load(trained_run).score(*pairs), [], Checkpoints.read
    monkeypatch.setattr(Checkpoints, "read", lambda *given: sizes.append(len(given[3])) or read(*given))
    found = Summarizer.load(trained_run, dtype="int8").score(*pairs)
    assert set(sizes) == {1} and 0 < np.abs(np.subtract(found, exact)).mean() < 0.03 * np.abs(exact).mean()


def test_a_draft_goes_on_from_the_longest_match_and_else_from_where_the_summary_left_off():
    options = RowOptions.of([DecodingOptions()] * 3, [(0, 0)] * 3)
    source = [[10, 11, 12, 13, *range(100, 130), 20, 21, 22, 12, 23, 24, 25, 1]] * 3
    search = Samples.init(np.zeros((3, 1), np.int32), options)
    written = np.array([[22, 11, 12], [20, 21, 12], [7, 8, 9]])
    search = search._replace(history=search.history.at[:, 0, 1:4].set(written), steps=np.full(3, 3))
    assert propose(search, np.array(source), 2, options).tolist() == [[13, 100], [23, 24], [10, 11]]
