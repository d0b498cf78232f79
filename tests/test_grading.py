import json
import os
import shutil
import socket

import psutil
import pytest
from architectures import byte_tokenizer

import lesion
from lesion.metrics import graders, sandbox
from lesion.metrics.cases import Recipe, make_case
from lesion.study.formats import FORMATS, Item, format_of

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def benchmark(shared, name):
    rows = [json.loads(line) for line in next((shared / "corpora" / name).iterdir()).open()]
    return [FORMATS[format_of(row)](row) for row in rows]


def test_gold_solutions_are_right_and_shifted_ones_are_not(shared):
    items = benchmark(shared, "math500")
    assert sum(graders.math(item, item.solution).score for item in items) == 500
    assert (
        sum(graders.math(item, other.solution).score for item, other in zip(items, items[1:] + items[:1], strict=True))
        < 10
    )


@pytest.mark.parametrize(
    ("gold", "equal"),
    [
        ("(2,4)", r"\left( 2, 4 \right)"),
        ("[2,5)", "[2, 5)"),
        (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1\\2\end{pmatrix}"),
        ("58,500", "58500"),
        (r"\dfrac{1}{2}", r"\frac{1}{2}"),
    ],
)
def test_equal_answers_match_and_an_empty_one_does_not(gold, equal):
    item = Item("?", answer=gold)
    assert [graders.math(item, rf"So \boxed{{{text}}}.").score for text in (gold, equal, "", "7")] == [1, 1, 0, 0]
    assert graders.math(item, "").unparsed


@pytest.mark.parametrize(
    ("output", "right"),
    [
        ("To factor the expression $ab+5b+2a+10$, we look for", False),
        (r"It is \boxed{(a+5)(b+2)", False),
        (r"It is \boxed{(a+5)(b+2)}. Again, it is \boxed{(a+", True),
        (r"Not \boxed{7} but } \boxed {\left(a+5\right)^{1}(b+2)}, as $\{a\}$ shows", True),
    ],
)
def test_only_the_last_closed_box_is_an_answer(output, right):
    grade = graders.math(Item("?", answer="(a+5)(b+2)"), output)
    assert (grade.score, grade.unparsed) == (right, not right)


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("Answer seems to be A.", "A"),
        ("Antwort:\nLet me think.\nAntwort: C", "C"),
        ("The answer is (B) because", "B"),
        (" D. Paris", "D"),
        ("**C**", "C"),
        ("答案是B。", "B"),
        ("The answer, I think, is B", "B"),
        ("A cat sat here.", None),
        ("I cannot tell.", None),
        ("", None),
    ],
)
def test_the_chosen_letter_is_found(output, letter):
    grade = graders.choice(Item("?", answer=letter or "A", options=["x"] * 10), output)
    assert (grade.score, grade.unparsed) == (bool(letter), not letter)


@needs_sandbox
def test_canonical_programs_pass_and_empty_ones_fail(shared):
    items = benchmark(shared, "humaneval")
    assert sum(graders.code(item, item.solution).score for item in items) == 164
    assert not any(graders.code(item, "    pass\n").score for item in items)
    assert graders.code(items[0], f"Here:\n```python\n{items[0].problem}{items[0].solution}```\nDone.").score
    assert all(graders.code(item, item.solution).score for item in benchmark(shared, "mbpp")[:10])


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "result"),
    [
        ("open('note', 'w').write('scratch is writable')", "passed"),
        ("while True: pass", "timed_out"),
        ("import sys; sys.exit(0)", "failed"),
        ("import os; os._exit(0)", "failed"),
        ("import os, time\nif not os.fork(): os.setsid(); time.sleep(60)", "failed"),
        ("bytearray(2**31)", "failed"),
        ("open('big', 'wb').write(bytes(2**27))", "failed"),
        (
            "import os, time\nfor _ in range(40):\n    if not os.fork(): time.sleep(0.3); os._exit(0)\n"
            "for _ in range(40): os.wait()",
            "failed",
        ),
    ],
)
def test_limits_hold_and_no_process_is_left(program, result):
    assert sandbox.run(program, seconds=2) == result
    harnesses = [p for p in psutil.process_iter(["cmdline"]) if sandbox.HARNESS in (p.info["cmdline"] or [])]
    assert not psutil.wait_procs(harnesses, timeout=15)[1]


@needs_sandbox
def test_files_environment_and_network_are_out_of_reach(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("private")
    monkeypatch.setenv("LESION_TEST_SECRET", "private")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for program in (
            f"open({str(tmp_path / 'secret')!r}).read()",
            f"open({str(tmp_path / 'written')!r}, 'w')",
            "open('/written', 'w')",
            "import os; os.environ['LESION_TEST_SECRET']",
            f"import socket; socket.create_connection({listener.getsockname()}, 1)",
        ):
            assert sandbox.run(program) == "failed", program
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert os.listdir(tmp_path) == ["secret"]


def test_without_a_sandbox_code_is_refused(monkeypatch):
    monkeypatch.setenv("PATH", "")
    study = lesion.Study(
        model="m",
        domains={"d": ["a", "b"]},
        atlas={"data": "{axis}.txt"},
        passes={"p": {"data": "{axis}.txt", "metric": "code"}},
    )
    with pytest.raises(lesion.LesionError, match="apt install bubblewrap"):
        lesion.run(study, "unused")


def test_prompts_with_examples_and_a_chat_template():
    tokenizer = byte_tokenizer("<s> $A")
    example, item = (Item(question, answer="B", options=["x", "y"]) for question in ("one?", "two?"))

    def first_option():
        case = make_case("p", "a", Recipe("choice", chat=True, shots=1), item, [example], tokenizer, 0)
        return tokenizer.decode(case.spans[0].tokens)

    assert first_option() == "<s>one?\nA. x\nB. y\nAnswer: B\n\ntwo?\nA. x\nB. y\nAnswer: A"
    tokenizer.chat_template = (
        "<s>{{ strftime_now('%Y') }}{% for m in messages %}[{{ m.role }}]{{ m.content[-1] }}{% endfor %}>"
    )
    assert first_option() == "<s>2026[user].[assistant]B[user].>Answer: A"
