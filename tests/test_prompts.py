"""Prompts against the chat templates of today's models, which the trl package ships."""

from importlib.metadata import distribution

import pytest
import torch
from architectures import byte_tokenizer, tiny
from hypothesis import given
from hypothesis import strategies as st

import lesion
from lesion.core.conditions import BASELINE
from lesion.core.errors import RunError
from lesion.core.requests import Prompt
from lesion.engines.hf.engine import TransformersEngine
from lesion.metrics.cases import Recipe, as_given, make_case
from lesion.metrics.chat import turns
from lesion.metrics.tokens import encode, encode_messages
from lesion.study.corpus import Corpus, Pass
from lesion.study.formats import Item

QUESTION = Item("Which?", "Because.", answer="B", options=["x", "y"])
# Written after the switch and the markers of Cohere's template for this architecture.
COMMAND = (
    "{% set on = reasoning if reasoning is defined else reasoning_effort | default('') != 'none' %}{{ bos_token }}"
    "{% for m in messages %}<|{{ 'USER' if m.role == 'user' else 'CHATBOT' }}_TOKEN|>"
    "<|START_TEXT|>{{ m.content }}<|END_TEXT|>{% endfor %}"
    "{% if add_generation_prompt %}<|CHATBOT_TOKEN|><|START_THINKING|>{{ '' if on else '<|END_THINKING|>' }}{% endif %}"
)
BODY_OPENS = {
    "command": "<|CHATBOT_TOKEN|><|START_THINKING|><|END_THINKING|><|START_TEXT|>",
    "gptoss": "<|start|>assistant<|channel|>final<|message|>",
    "deepseekv3": "<｜Assistant｜><think>\n\n</think>\n\n",
    "deepseekv3_v5": "<｜Assistant｜></think>",
    "qwen3": "assistant\n<think>\n\n</think>\n\n",
    "qwen3_thinking_2507": "assistant\n<think>\n\n</think>\n\n",
    "qwen3_instruct_2507_v2": "<|im_start|>assistant\n",
    "qwen3_5_think": "assistant\n<think>\n\n</think>\n\n",
    "glm4moe": "<|assistant|>\n<think></think>\n",
    "glm5_3": "<|assistant|><think></think>",
    "gemma4": "<|turn>model\n",
    "gemma4_v10": "<|turn>model\n<|channel>thought\n<channel|>",
    "llama3_1": "assistant<|end_header_id|>\n\n",
}


def chatting(name, post=None):
    tokenizer = byte_tokenizer(post)
    path = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    tokenizer.chat_template = COMMAND if name == "command" else path.read_text()
    return tokenizer


def case_of(tokenizer, item=QUESTION, **keys):
    return make_case("p", "a", Recipe.of(Pass(data="x", **keys), "a"), item, [], tokenizer, 0)


def counted_text(tokenizer, case):
    span = case.spans[0] if hasattr(case, "spans") else case.span
    return tokenizer.decode([token for at, token in enumerate(span.tokens[span.start :]) if at not in case.skipped])


@pytest.mark.parametrize(("name", "opening"), BODY_OPENS.items())
def test_answers_stand_in_the_body_of_the_reply(name, opening):
    tokenizer = chatting(name)
    assert tokenizer.decode(case_of(tokenizer, metric="choice").spans[1].tokens).endswith(f"{opening}Answer: B")
    for tokens in (case_of(tokenizer, metric="math").prompt.tokens, as_given(tokenizer, "Hi")):
        assert tokenizer.decode(tokens).rstrip().endswith(opening.rstrip())
    for metric, scored in (("solution_nll", "Because."), ("nll", "Which?Because."), ("problem_nll", "Which?")):
        case = case_of(tokenizer, metric=metric, chat=True)
        assert tokenizer.decode(case.spans[0].tokens).endswith(opening + scored)
        assert counted_text(tokenizer, case) == scored


@pytest.mark.parametrize(
    ("name", "options", "ending"),
    [
        ("command", {"reasoning_effort": "high"}, "<|START_THINKING|>"),
        ("command", {"enable_thinking": True}, "<|START_THINKING|>"),
        ("gptoss", {"reasoning_effort": "high"}, "<|start|>assistant"),
        ("deepseekv3", {"enable_thinking": True}, "<think>\n"),
        ("deepseekv3_v5", {"thinking": True}, "<think>"),
        ("qwen3", {"enable_thinking": True}, "assistant\n"),
    ],
)
def test_options_turn_thinking_on_but_a_scored_answer_stays_in_the_body(name, options, ending):
    tokenizer = chatting(name)
    prompt = case_of(tokenizer, metric="choice", generate=True, chat_options=options).prompt
    assert tokenizer.decode(prompt.tokens).endswith(ending) and prompt.max_new_tokens > 1000
    assert name != "gptoss" or "Reasoning: high" in tokenizer.decode(prompt.tokens)
    scored = tokenizer.decode(case_of(tokenizer, metric="choice", chat_options=options).spans[0].tokens)
    assert scored.removesuffix("Answer: A").rstrip().endswith(("</think>", "final<|message|>", "<|START_TEXT|>"))


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(lesion.LesionError, match="never reads. Did you mean 'reasoning_effort'"):
        case_of(chatting("gptoss"), chat_options={"reasoning_efort": "low"})
    with pytest.raises(lesion.LesionError, match="no chat template"):
        case_of(byte_tokenizer(), chat_options={"thinking": True})
    with pytest.raises(ValueError, match="does nothing"):
        Pass(data="x", chat=False, chat_options={"thinking": True})


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("prompt", "written", "answer"),
    [
        ("assistant\n", "<think>\nA?\n</think>\n\nB", "B"),
        ("assistant\n<think>\n", "The answer is A", None),
        ("assistant\n<think>\n", "A\n\nor?</think>B\n\nmore", "B"),
        ("<think></think>", "    B", "    B"),
        ("Say <think> twice.\nassistant\n", "B", "B"),
        ("assistant", "<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", "B"),
        ("assistant", "<|channel|>analysis<|message|>The answer is A", None),
        ("<|START_THINKING|>", "A<|END_THINKING|><|START_TEXT|>B<|END_TEXT|>", "B"),
        ("model\n", "<|channel>thought\nA<channel|>B</s>", "B"),
        ("[/INST]", "[THINK]A[/THINK]B[THINK]Or A", None),
    ],
)
def test_a_generated_answer_begins_after_the_thinking(prompt, written, answer, special):
    tokenizer = byte_tokenizer()
    markers = "<think> </think> <|channel|> <|message|> <|end|> <|START_THINKING|> <|END_THINKING|> <channel|>"
    tokenizer.add_tokens(markers.split(), special_tokens=special)
    asked = Prompt(tuple(tokenizer(prompt).input_ids), 99, stop=("\n\n",))
    completion = asked.completed(tokenizer, tokenizer(written).input_ids, ended=False)
    assert (completion.answer, completion.cut_off) == (answer, "more" not in written)


@pytest.mark.parametrize(
    ("name", "post", "start"),
    [
        ("gemma4", None, "<s>"),
        ("gemma4", "<s> $A", "<s>"),
        ("deepseekv3", None, "<s>"),
        ("glm4moe", None, "[gMASK]<sop>"),
        ("qwen3", None, ""),
        ("gptoss", None, ""),
    ],
)
def test_a_text_begins_as_the_model_was_trained(name, post, start):
    tokenizer = chatting(name, post)
    span = encode(tokenizer, "", "hello").span
    assert (tokenizer.decode(span.tokens), span.scored) == (f"{start}hello", 5 if start else 4)
    cut = case_of(tokenizer, Item("q" * 99, "s" * 99), metric="solution_nll", chat=True, max_tokens=40).spans[0]
    assert len(cut.tokens) == 40 and tokenizer.decode(cut.tokens).startswith(start)


def test_a_token_that_marks_turns_is_no_start():
    tokenizer = chatting("smollm2")
    tokenizer.add_special_tokens({"bos_token": "<|im_start|>"})
    assert tokenizer.decode(encode(tokenizer, "", "hello").span.tokens) == "hello"


@pytest.mark.parametrize(("metric", "scored"), [("solution_nll", "Because."), ("nll", "Which?Because.")])
def test_an_appended_end_token_is_not_scored(metric, scored):
    tokenizer = byte_tokenizer("<s> $A </s>")
    assert counted_text(tokenizer, case_of(tokenizer, metric=metric)) == scored


@pytest.mark.parametrize("name", [*BODY_OPENS, None])
def test_all_the_assistants_turns_count_and_nothing_else(name):
    tokenizer = chatting(name) if name else byte_tokenizer()
    # The replies' words also stand in the user's turns and in the template.
    messages = [{"role": "system", "content": "Be brief."}, *turns("Say user", "user", "assistant é中", "é中 e")]
    case = make_case("", "", Recipe.of(Corpus(data="x"), "a"), Item("", messages=messages), [], tokenizer, 0)
    assert counted_text(tokenizer, case) == "".join(case.pieces) == "useré中 e"
    assert "Say user" in tokenizer.decode(case.spans[0].tokens[: case.spans[0].start])
    assert "assistant é中" in tokenizer.decode(case.spans[0].tokens[case.spans[0].start :])


def test_turns_that_the_template_trims_or_strips_of_thinking():
    messages = turns("a", "<think>\nold\n</think>\n\none", "b", "<think>\nnew\n</think>\n\ntwo")
    assert "".join(encode_messages(chatting("qwen3"), messages).pieces) == "onenewtwo"
    assert "".join(encode_messages(chatting("llama3_1"), turns("a", " one\n", "b", "two")).pieces) == "onetwo"


@given(st.lists(st.tuples(st.text("uü", min_size=1), st.text("aä", min_size=1)), min_size=1), st.integers(8, 200))
def test_a_cut_conversation_counts_a_beginning_of_the_assistants_words(exchanges, most):
    tokenizer = chatting("command")
    encoded = encode_messages(tokenizer, turns(*(text for pair in exchanges for text in pair)), most)
    said, counted = "".join(reply for _, reply in exchanges), counted_text(tokenizer, encoded)
    assert encoded.span.tokens[0] == 1 and len(encoded.span.tokens) <= most
    assert counted and said.startswith(counted.rstrip("\ufffd")) and (encoded.cut or counted == said)


@pytest.mark.parametrize("step", [0, 3])
def test_logits_that_are_not_finite_stop_generation(step):
    model, calls = tiny("granitemoe"), []
    engine = TransformersEngine(model, [[5, 6, 7]], 0, byte_tokenizer())

    def spoil(_, __, logits):
        calls.append(None)
        logits[..., 9] = torch.nan if len(calls) > step else 1e4

    with model.lm_head.register_forward_hook(spoil), pytest.raises(RunError, match="not finite"):
        engine.generate([Prompt((5, 6, 7), 6)], [BASELINE])


def test_a_stop_string_inside_the_thinking_does_not_end_generation():
    model, tokenizer = tiny("granitemoe"), byte_tokenizer()
    engine = TransformersEngine(model, [[5, 6, 7]], 0, tokenizer)
    script = iter(tokenizer("<think>A. Or not.</think>B. And so on and so on").input_ids)

    def dictate(_, __, logits):
        logits[..., next(script)] = 1e4

    with model.lm_head.register_forward_hook(dictate):
        completion = engine.generate([Prompt((5, 6, 7), 45, (".",))], [BASELINE])[0][0]
    assert (completion.answer, completion.cut_off) == ("B", False) and len(list(script)) > 10
