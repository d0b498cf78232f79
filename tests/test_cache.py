"""The cache between studies saves work, and changes nothing."""

import errno
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from architectures import save_tiny
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from studies import TOML, text_study

import lesion
from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, IDLE, Condition
from lesion.core.hashing import digest
from lesion.core.progress import Progress
from lesion.core.requests import Prompt, Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job, Options
from lesion.execution import cached_engine
from lesion.execution.lazy_engine import EngineRequest, LazyEngine
from lesion.store.cache import LEAST_CHARGE, DiskCache
from lesion.store.folder import RunFolder

TEXTS = [tuple(range(5, 5 + length)) for length in (9, 17, 30, 12)]
SPANS = [Span(text) for text in TEXTS]
MASKS = [Condition(f"mask {index}", {index % 2: [index], 1: [index + 1]}) for index in range(4)]
CONDITIONS = [BASELINE, *MASKS, Condition("zero", MASKS[0].experts, "zero"), Condition("favour", {0: [1]}, "favour", 2)]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("LESION_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("LESION_CACHE_SIZE", raising=False)
    monkeypatch.setattr(lesion.Audit, "_write_page", lambda _: None)
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cached") / "model"
    save_tiny("qwen3_moe", folder)
    return folder


@pytest.fixture
def asked(monkeypatch):
    """What reaches the real engine: the names of the conditions scored, and of its other methods."""
    seen = Counter()

    def watch(name):
        real = getattr(TransformersEngine, name)

        def watched(engine, first, *more):
            jobs = [job for job in first if len(job.spans) > 1] if name == "score" else None  # not the trial text
            asked = [each for job in jobs or () for each in job.conditions]
            plain = [part for each in asked for part in getattr(each, "folds", [each]) if part != IDLE]
            seen.update([name] if jobs is None else [each.name for each in plain])
            return real(engine, first, *more)

        monkeypatch.setattr(TransformersEngine, name, watched)

    for name in ("score", "observe", "attribute", "generate"):
        watch(name)
    return seen


def opened(folder, dtype="bfloat16", remote_code=False, **options):
    checkpoint = Checkpoint(str(folder), dtype=dtype, remote_code=remote_code)
    request = EngineRequest.of("transformers", checkpoint, Needs(1, 64))
    return LazyEngine(request, checkpoint, Options(**options), TEXTS, Progress(), RunFolder(folder / "none")).get()


def ignore(_):
    pass


def score(engine, conditions=CONDITIONS, spans=SPANS, prune=False):
    (scores,) = engine.score([Job(spans, conditions, prune)], ignore)
    return scores


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def study(model, tmp_path, hypotheses, more=""):
    settings = f'model = "{model}"\ndtype = "bfloat16"\nhypotheses = {hypotheses}'
    return text_study(tmp_path, TOML.replace('model = "model"', settings).replace("draws = 3", "draws = 20") + more)


def test_a_second_study_scores_little_but_its_family_and_equals_one_without_the_cache(model, tmp_path, home, asked):
    causal = '[families]\nmethod = "causal"\nchecked_experts = 4\n'
    lesion.run(study(model, tmp_path, ["en"], causal), tmp_path / "first", progress=False)
    second = study(model, tmp_path, ["el"], causal)
    asked.clear()
    served = lesion.run(second, tmp_path / "served", progress=False)
    # Sets are those that the family's own assessment asks for. A draw is redrawn if it holds half of the family.
    assert {name for name in asked if not name.startswith(("random", "set"))} == {"family:el"}
    assert sum(name.startswith("random") for name in asked) < 5

    stored = {path: path.stat().st_mtime_ns for path in files(home)}
    asked.clear()
    plain = lesion.run(second, tmp_path / "plain", progress=False, cache=False)
    assert asked.keys() >= {"observe", "attribute", "baseline", *plain.registration["null_draws"]}
    assert stored == {path: path.stat().st_mtime_ns for path in files(home)}
    pd.testing.assert_frame_equal(served.scores, plain.scores, check_exact=True)
    assert (served.registration, served.verdict) == (plain.registration, plain.verdict)

    asked.clear()
    lesion.run(second, tmp_path / "again", progress=False)
    assert asked.keys() == {"family:el"}


def test_a_family_is_scored_afresh_though_it_was_a_random_set_before(model, tmp_path, asked):
    first = lesion.run(study(model, tmp_path, ["en"]), tmp_path / "first", progress=False)
    given = {"en": {int(layer): each for layer, each in first.registration["null_draws"]["random:0"].items()}}
    second = lesion.Study.from_file(tmp_path / "study.toml")
    second = lesion.Study(**second.model_dump(exclude_unset=True) | {"families": {"given": given}}).within(tmp_path)
    asked.clear()
    audit = lesion.run(second, tmp_path / "second", progress=False)
    assert audit.families == given and "baseline" not in asked
    assert asked["family:en"] == 1


def test_a_scan_of_several_families_shares_its_controls_even_without_the_cache(model, tmp_path, asked):
    audit = lesion.run(study(model, tmp_path, ["en", "el", "num"]), tmp_path / "run", progress=False, cache=False)
    asked.clear()
    together = audit.scan(draws=4, progress=False, cache=False)
    plans = [lesion.store.documents.read_document(path) for path in audit.path.glob("followups/scan-*/plan.json")]
    draws = [str(each["experts"]) for plan in plans for name, each in plan["conditions"].items() if "random" in name]
    assert asked["baseline"] == 1
    assert sum(count for name, count in asked.items() if "random" in name) < len(draws) / 2
    assert all(count == 3 for name, count in asked.items() if name.startswith("layers"))
    shutil.rmtree(audit.path / "followups")
    assert audit.scan("num", draws=4, progress=False, cache=False) == together[-1:]


@pytest.fixture(scope="module")
def lasting(model):
    return opened(model, cache=False)


jobs = st.builds(
    Job,
    st.lists(st.sampled_from([*SPANS[:2], Span(TEXTS[0], 4)]), min_size=1, max_size=2),
    st.lists(st.sampled_from(CONDITIONS), min_size=1, max_size=4),
    st.booleans(),
)


@given(st.lists(jobs, max_size=2))
def test_any_mixture_of_old_and_new_is_what_the_engine_gives(lasting, jobs):
    for ours, theirs in zip(lasting.score(jobs, ignore), lasting.engine.score(jobs, ignore), strict=True):
        assert ours.dtype == theirs.dtype and ours.tobytes() == theirs.tobytes()


def test_only_the_same_batch_is_served_and_a_pruned_job_only_whole(model, asked, monkeypatch):
    engine = opened(model)
    scores = score(engine)
    monkeypatch.setattr(cached_engine, "MOST_HELD", 1)
    asked.clear()
    renamed = [replace(each, name="other") for each in CONDITIONS]
    for served in engine.score([Job(SPANS, renamed)] * 3, ignore):
        np.testing.assert_array_equal(served, scores)
    assert not asked
    score(engine, spans=SPANS[::-1])
    score(engine, spans=SPANS[:3])
    assert asked["baseline"] == 2
    for conditions in (MASKS, MASKS[:2], MASKS):
        score(engine, conditions, prune=True)
    assert (asked["mask 0"], asked["mask 3"]) == (4, 3)


def test_routing_slopes_and_replies_come_back_as_they_were(model, asked):
    prompts = [Prompt(text, 4) for text in TEXTS[:2]]

    def ask(engine):
        slopes = engine.attribute(TEXTS, Attribution(quick=True), ignore)
        traffic, routed = engine.observe_closely(TEXTS, TEXTS[1:3], ignore)
        return vars(traffic) | vars(routed) | {"slopes": slopes}, engine.generate(prompts, MASKS)

    (arrays, replies), engine = ask(opened(model)), opened(model)
    asked.clear()
    served, served_replies = ask(engine)
    assert not asked and served_replies == replies
    for name, values in arrays.items():
        np.testing.assert_array_equal(served[name], values, strict=True)
    engine.observe_closely(TEXTS, TEXTS[1:3], ignore, MASKS[0])
    engine.attribute(TEXTS, Attribution(quick=True, under={0: [1]}), ignore)
    engine.generate(prompts, MASKS[:2])
    engine.generate([replace(each, temperature=1.0) for each in prompts], MASKS)
    engine.testing({"mask 1"}).generate(prompts, MASKS)
    assert asked == {"observe": 1, "attribute": 1, "generate": 3}


def test_a_score_that_is_not_finite_is_not_kept(model, home):
    engine = opened(model)
    engine.fingerprint("score")
    engine.engine.runner.model.lm_head.weight.data.fill_(torch.nan)
    assert np.isnan(score(engine)).all() and not files(home)


@pytest.mark.parametrize("change", ["none", "weights", "dtype", "threads", "version", "variable", "patch", "remote"])
def test_whatever_could_move_a_number_parts_two_studies(model, tmp_path, asked, monkeypatch, change):
    score(opened(model), [BASELINE])
    moved = shutil.copytree(model, tmp_path / "moved")
    if change == "weights":  # of a token that no text here has
        (shard,) = (path for path in model.glob("*.safetensors") if "model.embed_tokens.weight" in load_file(path))
        weights = load_file(shard)
        weights["model.embed_tokens.weight"][4] += 1
        save_file(weights, moved / shard.name, {"format": "pt"})
    elif change == "threads":
        if torch.cuda.is_available():
            pytest.skip("threads move no number on a GPU")
        monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    elif change == "version":
        monkeypatch.setattr("lesion.execution.fingerprint.version", lambda _: "99")
    elif change == "variable":
        monkeypatch.setenv("MKL_CBWR", "AUTO")
    engine = opened(moved, "float32" if change == "dtype" else "bfloat16", remote_code=change == "remote")
    if change == "patch":
        engine.engine.runner.model.model.norm.weight.data *= 2
    score(engine, [BASELINE])
    assert asked["baseline"] == (1 if change == "none" else 2)


def shelf(home, limit=10**8, notes=None):
    cache = DiskCache(home, limit, pytest.fail if notes is None else notes.append)
    assert cache.open()
    return cache


def test_a_damaged_or_misplaced_entry_is_not_believed(home):
    cache, key, other = shelf(home), digest(0), digest(1)
    cache.put(other, b"other")
    (foreign,) = (path.read_bytes() for path in files(home))
    cache.put(key, b"scores")
    (path,) = home.rglob(key)
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"!", bytes(len(whole)), foreign):
        path.write_bytes(damaged)
        assert cache.get(key) is None
        cache.put(key, b"scores")
        assert cache.get(key) == b"scores"


def test_the_longest_unused_go_first_and_other_files_stay(home):
    cache, contents = shelf(home, 20 * LEAST_CHARGE), bytes(LEAST_CHARGE)
    (home / "ab").mkdir()
    (home / "ab" / "notes.txt").touch()
    (home / "ab" / f"{digest('killed')}.x1.draft").write_bytes(contents)
    for index in range(60):
        cache.put(digest(index), contents)
        os.utime(next(home.rglob(digest(index))), (index, index))
        for draft in home.rglob("*.draft"):
            os.utime(draft, (0, 0))
        assert cache.get(digest(0)) == contents
        assert sum(path.stat().st_size for path in files(home)) <= cache.limit
    cache.put(digest("huge"), bytes(cache.limit))
    assert [index for index in (0, 1, 30, 50, 59, "huge") if cache.get(digest(index))] == [0, 50, 59]
    assert (home / "ab" / "notes.txt").exists() and not list(home.rglob("*.draft"))


@pytest.mark.parametrize("fault", [errno.ENOSPC, errno.EROFS, None])
def test_a_full_or_read_only_disk_still_serves_and_says_so_once(home, monkeypatch, fault):
    cache = shelf(home, notes=(notes := []))
    cache.put(digest(0), b"old")

    def fail(*_):
        raise OSError(fault, os.strerror(fault))

    if fault:
        monkeypatch.setattr(*((os, "replace") if fault == errno.ENOSPC else (tempfile, "mkstemp")), fail)
        monkeypatch.setattr(os, "utime", fail)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6, total=10**12))
    for index in (1, 2):
        cache.put(digest(index), b"new")
    assert cache.get(digest(0)) == b"old" and len(files(home)) == len(notes) == 1


def test_the_cache_is_private_or_not_used(model, home, tmp_path, monkeypatch, asked):
    score(opened(model))
    assert files(home) and not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in home.rglob("*"))
    (home / "lesion-results").chmod(0o777)
    score(opened(model))
    monkeypatch.setenv("LESION_CACHE", str(model / "config.json"))
    score(opened(model))
    assert asked["baseline"] == 3
    monkeypatch.delenv("LESION_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert DiskCache.of_user(print).path == tmp_path / "lesion" / "lesion-results"
    monkeypatch.setenv("LESION_CACHE_SIZE", "0")
    assert not DiskCache.of_user(pytest.fail).open()
    monkeypatch.setenv("LESION_CACHE_SIZE", "lots")
    with pytest.raises(lesion.LesionError, match="LESION_CACHE_SIZE='lots'"):
        opened(model)


WRITER = """
import itertools, sys
from lesion.store.cache import DiskCache
cache = DiskCache.of_user(sys.exit)
cache.open()
for step in itertools.count():
    key = f"{step % 30:064x}"
    assert cache.get(key) in (None, key.encode() * 1000)
    cache.put(key, key.encode() * 1000)
    if step == 300:
        print(flush=True)
"""


def test_two_writers_at_once_and_a_kill_leave_only_whole_entries(home, monkeypatch):
    monkeypatch.setenv("LESION_CACHE_SIZE", "1MB")
    writers = [subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) for _ in range(2)]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        assert all(writer.poll() is None for writer in writers)
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    cache, entries = DiskCache.of_user(print), [path.name for path in files(home) if not path.suffix]
    assert entries and all(cache.get(key) == key.encode() * 1000 for key in entries)
    assert sum(path.stat().st_size for path in files(home)) < 1.2e6


def test_a_piece_that_another_was_copied_over_is_scored_again(model, tmp_path):
    file = study(model, tmp_path, ["en"])
    file.write_text(file.read_text().replace("draws = 20", "draws = 400"))  # too many for one piece
    audit = lesion.run(file, tmp_path / "run", progress=False)
    before = audit.scores
    shutil.copy(*sorted(audit.path.glob("scores/*.parquet"))[:2])
    pd.testing.assert_frame_equal(lesion.run(file, audit.path, progress=False).scores, before, check_exact=True)
