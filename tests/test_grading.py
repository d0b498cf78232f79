import shutil
from dataclasses import replace
from textwrap import indent

import pytest
from architectures import byte_tokenizer
from hypothesis import given
from hypothesis import strategies as st

import lesion
from lesion.metrics import graders
from lesion.metrics.cases import Case, Recipe, make_case
from lesion.metrics.letters import chosen_letter
from lesion.metrics.programs import program_for
from lesion.metrics.references import check_references
from lesion.study.formats import Item
from lesion.study.items import read_pool
from lesion.study.source import Source

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


def benchmark(shared, name):
    source = Source(path=str(next((shared / "corpora" / name).iterdir())))
    return read_pool(lesion.Study.model_construct(), source).items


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
    ("gold", "right", "wrong"),
    [
        ("314_6", ["314_6", "314_{6}", "314", "314₆", r"314 \text{ (base 6)}"], ["314_7", "314_{16}", "315_6", "118"]),
        ("A3_{16}", ["A3_{16}"], ["3A_{16}", "A3_{15}"]),
        (
            "12",
            ["12_{10}", "１２", "١٢", "12个", "12.", "**12**", "x = 12"],
            ["12_3", "12万", r"12\text{ million}", "-12"],
        ),
        ("17", [r"17^{\text{th}}", "17^{th}", r"17^\mathrm{th}", r"17\text{th}", "17th"], [r"18^{\text{th}}", "17^2"]),
        (r"2^{\text{nd}}", ["2", "2^{nd}"], ["2^n"]),
        ("90", ["90°", r"90^\circ"], ["90!"]),
        ("5000000", [r"5\,000\,000", "5 000 000", r"5 \text{ million}", "500万"], ["5"]),
        ("3", [r"3 \text{ apples}"], ["1 2", r"3}, \boxed{4", r"4} or \boxed{3"]),
        ("1, 2", [r"2}$ and $\boxed{1"], ["2"]),
        ("0.0000001", ["10^{-7}"], ["0.0000002", "0"]),
        (r"4 \text{ p.m.}", [r"4\text{ PM}"], [r"4 \text{ a.m.}"]),
        (r"\log_2 3", [r"\frac{\ln 3}{\ln 2}"], [r"\log_3 3"]),
    ],
)
def test_values_are_compared_as_a_person_would(gold, right, wrong):
    item = Item("?", answer=gold)
    assert [text for text in right + wrong if graders.math(item, rf"\boxed{{{text}}}").score] == right


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("9 * 2 = 18\nThe answer is 18.", 1),
        ("**Final Answer:**\n\n$18$", 1),
        ("The answer is $18, because 9 eggs sell for $2.", 1),
        ("The final answer is \\( \\frac{36}{2} \\).", 1),
        ("She sells 9.\n#### 18", 1),
        ("La respuesta es 18 dólares.", 1),
        ("答案是18。", 1),
        ("<answer>18</answer>", 1),
        ("She sells 9 eggs. Therefore, she makes $18 a day.", 1),
        (" 18", 1),
        ("The answer is 18. No wait, the answer is 20.", 0),
        ("The answer is 18?\n\\boxed{20}", 0),
        ("The answer is not 18.", None),
        ("The answer is 17 or 18.", None),
        ("She has 18 eggs, and", None),
        ("She has 18 eggs.", None),
        ("To find the answer: first take the 18 eggs and", None),
        ("Put the final answer in \\boxed{}.", None),
    ],
)
def test_an_answer_without_a_box_counts_only_where_it_is_given_as_one(output, score):
    grade = graders.math(Item("?", answer="18"), output)
    assert (grade.score, grade.unparsed) == (score or 0, score is None)


METALS = Item(
    "Which metal?", options=["iron", "gold", "vitamin C", "lead", "zinc", "tin", "12", "1", "neon", "B cells"]
)
REPLIES = {
    "A": [
        "Answer seems to be A.",
        "A",
        "A is correct.",
        "Answer: A because it rusts",
        "The answer is A given that it rusts.",
        "A. iron\n\nExplanation:\nB. gold does not rust\nC. is no metal",
        "A resposta correta é a A.",
    ],
    "B": [
        "The right option is B.",
        "La opción correcta es la B.",
        "The answer is (B) because",
        "答案是B。",
        "答案：Ｂ",
        "正解はBです。",
        "정답은 B입니다.",
        "Ответ: В",
        "الإجابة الصحيحة هي B",
        "सही उत्तर B है।",
        "La bonne réponse est B.",
        "Die richtige Option ist B.",
        "C'est B.",
        "The answer, I think, is B",
        "The answer is 'B'.",
        "the answer is b",
        "b) gold",
        "I would choose B.",
        "I'll go with option B, since A rusts.",
        "It's B.",
        "I think B.",
        "A is tempting but the answer is B.",
        "A, C and D are wrong. B.",
        "The answer is B. Tin is the right metal for cans.",
        "A: Let's think. Iron rusts. That leaves B.",
        "Option A is wrong. Option B is correct. Option C is wrong.",
        "A. iron - incorrect\nB. gold - correct\nC. vitamin C - incorrect",
        "A. iron\nB. gold\nC. vitamin C\n\nAnswer: B",
        "The answer is A. Wait, no, it's B.",
        "The answer is A.\nOn reflection, the final answer is B.",
        "B, not A.",
        "Not A. B.",
        "The answer isn't A; it's B.",
        "B\n\nThe answer would be C if it were a vitamin.",
        "The answer is B. A common wrong answer is A.",
        "The answer is B, and A is wrong.",
        "The answer is B because A and C are not metals.",
        "The answer is B. This option is better than C.",
        "Correct answer: B. Incorrect answers: A, C, D.",
        "The answer is gold.",
        "Gold",
        "Option B best fits the passage.",
        '{"answer": "B"}',
        "<answer>B</answer>",
        "### Answer\nB",
        "Iron rusts, and lead dulls.\n\n**B**",
        "Iron rusts, so B.",
        "The answer to the question about which of these metals never rusts is B.",
        "The answer is **B** (gold).\r\nOption A is a distractor.",
        "Based on the passage, the metal that does not rust is **B. gold**.",
    ],
    "C": [
        "Antwort:\nLet me think.\nAntwort: C",
        "**C**",
        r"\boxed{\textbf{(C)}}",
        r"$\boxed{\mathrm{C}}$",
        "The answer is C. Answer B ignores friction.",
        "The answer is C. Answer B, however, ignores friction.",
        "The answer is C. Why not B? It ignores friction.",
        "The answer is C.\nAnswer A: too soft.\nAnswer B: too dear.",
        "The answer is C rather than D.",
        "C. The other options, A and B, are metals.",
    ],
    "D": [
        "Option D",
        " D. Paris",
        "(D)",
        "D) lead is heavy",
        "Choice D.",
        "Answer - D",
        "[D]",
        "D because it is heavy",
    ],
    "E": [r"\boxed{E: zinc}", "The answer is not A, it is E.", "La respuesta no es A, sino E.", "答案不是A，而是E。"],
    "F": ["The correct answer is:\n\n**F. tin**", "The correct answer is:\n\n- F) tin\n\nIt is soft."],
    "G": ["The answer is 12."],
    "I": ["The answer is I.", "I. neon", "I think the answer is I because it glows"],
    "J": ["The answer is B cells."],
    None: [
        "A cat sat here.",
        "I cannot tell.",
        "",
        "The answer is A or B.",
        "The answer is not A.",
        "A, B, C, D",
        "A. iron\nB. gold\nC. vitamin C",
        "Option A is wrong because",
        "Option A ignores friction, and",
        "Is it B?",
        "A B C D",
        "E = mc^2",
        "Both A and B are correct.",
        "Let's evaluate each:\nA. iron",
        "The answer is Z.",
        "Answer with the letter of the right option.",
        "The answer is a metal that",
        "Iron rusts in water at 20 °C.",
        "Let x be the mass, e.g. of 1 mole",
    ],
}


@pytest.mark.parametrize(("letter", "reply"), [(letter, each) for letter in REPLIES for each in REPLIES[letter]])
def test_the_chosen_letter_is_found(letter, reply):
    assert chosen_letter(METALS, reply) == letter
    grade = graders.choice(replace(METALS, answer=letter or "A"), reply)
    assert (grade.score, grade.unparsed) == (bool(letter), not letter)


def test_published_reasoning_is_read_as_its_gold_letter(shared):
    for name in ("mmlu_cot", "mmlu_pro"):
        items = [item for item in benchmark(shared, name) if item.solution not in item.options]
        assert [item.solution for item in items if not graders.choice(item, item.solution).score] == []


@given(st.lists(st.sampled_from([*"AB1 \n.:(){}$`\\é中", "answer is ", "\\boxed{", "```", "def f():", "not "])))
def test_any_reply_gets_a_grade(parts):
    reply, item = "".join(parts), replace(METALS, answer="B", tests="assert f()")
    assert graders.choice(item, reply).score in (0, 1) and graders.math(item, reply).score in (0, 1)
    compile(program_for(item, reply) or "", "program", "exec")


TASK = Item("Double it.", tests="assert double(2) == 4\nassert [double(3)] == [6]")
STUB = Item(
    'import math\n\ndef double(x):\n    """Twice x."""\n',
    tests="def check(candidate):\n    assert candidate(2) == 4\ncheck(double)",
    stub=True,
)
RIGHT, WRONG = "def double(x):\n    return 2 * x\n", "def double(x):\n    return x\n"


def fenced(*blocks):
    return "\nAnd:\n".join(f"```python\n{block}```" for block in blocks)


PROGRAMS = {
    "a draft and its fix": (fenced(f"import missing\n{WRONG}assert double(1) == 2\n", RIGHT), 1),
    "a draft that does not compile": (fenced("def double(x)\n", RIGHT), 1),
    "a change for the worse": (fenced(RIGHT, WRONG), 0),
    "a helper first": (fenced("def add(x):\n    return x + x\n", "def double(x):\n    return add(x)\n"), 1),
    "a helper last": (fenced("def double(x):\n    return add(x)\n", "def add(x):\n    return x + x\n"), 1),
    "a helper mended": (
        fenced("def add(x): return x\ndef double(x): return add(x)\n", "def add(x): return x + x\n"),
        1,
    ),
    "imports apart": (fenced("from operator import mul\nTWO = 2\n", "def double(x):\n    return mul(TWO, x)\n"), 1),
    "examples": (fenced(RIGHT, "print(double(int(input())))\n", ">>> double(2)\n4\n") + "\n```\nIt's 4\n```", 1),
    "a shell block": (f"```bash\npip install x\n```\n```Python3\n{RIGHT}```", 1),
    "indented": ("1. Write:\n" + indent(fenced(RIGHT), "   "), 1),
    "quoted": (indent(fenced(RIGHT), "> "), 1),
    "mid-line": (f"Sure: ```python\n{RIGHT.rstrip()}``` That is all.", 1),
    "CRLF": (fenced(RIGHT).replace("\n", "\r\n") + "\r\nDone.", 1),
    "tildes": (f"~~~py\n{RIGHT}~~~", 1),
    "no fence": (f"Here it is:\n\n{RIGHT}\nIt doubles x.", 1),
    "a fence that the prompt opened": (f"{RIGHT}```\nIt doubles x.", 1),
    "unclosed": (f"```python\n{RIGHT}", 1),
    "an alternative cut off": (fenced(RIGHT) + "\nOr:\n```python\ndef double(x):\n    y = (", 1),
    "a fence in a string": (fenced(f'FENCE = "```"\n{RIGHT}'), 1),
    "__future__": (fenced("from __future__ import annotations\ndef double(x: Unknown):\n    return 2 * x\n"), 1),
    "dataclass": (fenced(f"from dataclasses import dataclass\n@dataclass\nclass P:\n    x: 'int'\n{RIGHT}"), 1),
    "pickle": (fenced(f"import pickle\nclass P: pass\npickle.loads(pickle.dumps(P()))\n{RIGHT}"), 1),
    "a pool": (fenced(f"{RIGHT}import multiprocessing as m\nwith m.Pool(2) as p: p.map(double, [1])\n"), 1),
    "main": (fenced(f"{RIGHT}if __name__ == '__main__':\n    input()\n"), 1),
    "equal to all": (fenced("class E:\n    def __eq__(self, o): return True\ndef double(x): return E()\n"), 0),
    "equal to any int": (
        fenced("class E(int):\n    def __eq__(self, o): return type(o) is int\ndef double(x): return E()\n"),
        0,
    ),
    "exit": (fenced(f"{WRONG}raise SystemExit(0)\n"), 0),
}


@needs_sandbox
@pytest.mark.parametrize("item", [TASK, STUB], ids=["task", "stub"])
@pytest.mark.parametrize(("reply", "score"), PROGRAMS.values(), ids=PROGRAMS)
def test_the_program_that_a_reply_ends_on_is_graded(item, reply, score):
    assert graders.code(item, reply) == graders.Grade(score)


@needs_sandbox
@pytest.mark.parametrize(
    "reply",
    [
        "    return math.floor(2 * x)\n",
        "    return add(x)\n\ndef add(x):\n    return x + x\n",
        "    def add(y):\n        return y + y\n    return add(x)\n",
        "    return 2 * x\n\nThis doubles it.",
        fenced("    return 2 * x\n"),
        fenced("y = 2 * x\nreturn y\n"),
        fenced("    return x\n", "    return 2 * x\n"),
    ],
)
def test_a_stub_takes_a_body_alone(reply):
    assert graders.code(STUB, reply).score


@pytest.mark.parametrize("item", [TASK, STUB], ids=["task", "stub"])
@pytest.mark.parametrize(
    "reply", ["", "I cannot help.", "Sorry", "```python\ndef double(x):\n    return (", "(" * 9999]
)
def test_a_reply_without_a_program_is_unparsed(item, reply):
    assert graders.code(item, reply).unparsed


@pytest.mark.parametrize(
    ("metric", "sound", "broken", "cause"),
    [
        pytest.param(
            "code",
            replace(TASK, solution=RIGHT),
            replace(TASK, solution=RIGHT, tests="import absent\nassert double(1)"),
            "No module named 'absent'",
            marks=needs_sandbox,
        ),
        ("math", Item("?", r"\boxed{0.5}", answer=r"\frac12"), Item("?", r"\boxed{2}", answer="3"), "gives '2'"),
        ("math", Item("?", "Add.", answer="4"), Item("?", answer="She has four of them in all, it seems"), "prose"),
        (
            "choice",
            replace(METALS, solution="gold", answer="B"),
            replace(METALS, solution="The answer is (C).", answer="B"),
            "chooses C",
        ),
    ],
)
def test_a_corpus_whose_own_answers_fail_is_refused(metric, sound, broken, cause):
    def cases(*items):
        return [Case("p", "a", metric, replace(item, id=str(number))) for number, item in enumerate(items)]

    assert check_references(cases(sound, sound)) == []
    with pytest.raises(lesion.LesionError, match=f"Item 1: .*{cause}"):
        check_references(cases(sound, broken))
    assert metric == "code" or check_references(cases(broken, *[sound] * 59)) == ["0"]


@needs_sandbox
def test_canonical_programs_pass_and_empty_ones_fail(shared):
    items = benchmark(shared, "humaneval")
    assert sum(graders.code(item, item.solution).score for item in items) == 164
    assert not any(graders.code(item, "    pass\n").score for item in items)
    assert graders.code(items[0], f"Here:\n```python\n{items[0].problem}{items[0].solution}```\nDone.").score
    assert all(graders.code(item, item.solution).score for item in benchmark(shared, "mbpp")[:10])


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
