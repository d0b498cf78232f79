"""`lesion try`, against stock transformers with the experts deleted."""

import json

import numpy as np
import pytest
import torch
from architectures import byte_tokenizer, plain_nll, save_tiny, without_experts
from scipy import stats

import lesion
from lesion.core.progress import Progress
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Options
from lesion.report.trial import show_trial
from lesion.tools.trial.request import Request
from lesion.tools.trial.run import run_trial

TEXTS = [f"Line {number} says {'ab' * number} and ends." for number in range(12)]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("try")
    model = save_tiny("qwen3_moe", folder)
    return Checkpoint(str(folder)), model, without_experts("qwen3_moe", model, dict.fromkeys(range(4), [1, 2, 7]))


def tried(models, **asked):
    return run_trial(models[0], Request(**asked), "transformers", Options(), Progress())


def written(folder, rows):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "data.jsonl")


def test_generations_are_those_of_the_whole_and_the_smaller_model(models):
    tokenizer, prompts = byte_tokenizer(), ["a", "Once upon a time"]
    trial = tried(models, mask="1,2,7", prompts=prompts, max_new_tokens=6)
    for prompt, found in zip(prompts, trial.generations, strict=True):
        ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
        expected = [
            tokenizer.decode(model.generate(ids, max_new_tokens=6)[0, len(prompt) :], skip_special_tokens=True)
            for model in models[1:]
        ]
        assert [found.prompt, found.baseline, found.intervened] == [prompt, *expected]
    assert trial.exploratory and any(each.baseline != each.intervened for each in trial.generations)


def test_nll_has_a_paired_interval(models, tmp_path, capsys):
    trial = tried(models, mask="1,2,7", data=written(tmp_path, [{"text": text} for text in [*TEXTS, TEXTS[0], "x"]]))
    before, after = np.array([[plain_nll(each, byte_tokenizer().encode(t)) for t in TEXTS] for each in models[1:]])
    [measure] = trial.measures
    assert (measure.baseline, measure.intervened) == pytest.approx((before.mean(), after.mean()), abs=1e-5)
    assert measure.left_out == {"repeated": 1, "too_short": 1}
    student = stats.ttest_rel(after, before).confidence_interval()
    assert measure.interval == pytest.approx(student, abs=(student.high - student.low) / 3)
    show_trial(trial)
    assert "Exploratory" in capsys.readouterr().out


def test_questions_are_also_graded(models, tmp_path):
    rows = [{"question": text, "options": ["yes", "no"], "answer": "AB"[len(text) % 3 == 0]} for text in TEXTS]
    nll, choice = tried(models, mask="1,2,7", data=written(tmp_path, rows)).measures
    opposite = [row | {"answer": "AB"[row["answer"] == "A"]} for row in rows]
    [other] = tried(models, mask="1,2,7", data=written(tmp_path, opposite), metrics=["choice"]).measures
    assert (nll.unit, choice.unit) == ("nats", "accuracy") and choice.interval[0] < choice.change < choice.interval[1]
    assert (choice.baseline + other.baseline, choice.intervened + other.intervened) == pytest.approx((1, 1))


def test_an_injection_reports_the_weight_it_got_and_few_items_get_no_interval(models, tmp_path):
    trial = tried(models, inject="2.5", data=written(tmp_path, [{"text": TEXTS[3]}]))
    ids = byte_tokenizer().encode(TEXTS[3])
    with torch.no_grad(), lesion.inject(models[1], {2: [5]}), lesion.record(models[1]) as routing:
        expected = plain_nll(models[1], ids)
    assert trial.measures[0].intervened == pytest.approx(expected, abs=1e-5) and trial.measures[0].interval is None
    assert trial.gate_share.intervened == pytest.approx(routing.mass[2, 5] / routing.mass[2].sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"mask": "1"}, "nothing to try"),
        ({"mask": "1", "inject": "2", "prompts": ["a"]}, "not both"),
        ({"prompts": [" "]}, "empty"),
        ({"inject": "1,2,3", "prompts": ["a"]}, "each token takes only 2"),
        ({"prompts": ["a"], "chat": True}, "no chat template"),
        ({"prompts": ["a"], "max_new_tokens": 10**5}, "do not fit"),
        ({"data": "absent.csv"}, "absent.csv"),
        ({"data": "a.csv", "metrics": ["nl"]}, "Did you mean 'nll'"),
    ],
)
def test_mistakes_are_told_before_the_model_loads(asked, cause, models, monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(lesion.LesionError, match=cause):
        tried(models, **asked)
