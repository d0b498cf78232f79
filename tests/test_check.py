"""What `lesion check` says of a model's reading and prompts."""

import math

import pytest
import torch
from architectures import VOCABULARY, byte_tokenizer, plain_nll, save_tiny

from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Options
from lesion.report.check_output import show_check
from lesion.tools.check import MOST_TOKENS, PASSAGE, examine

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
OWN = byte_tokenizer()(PASSAGE).input_ids[:MOST_TOKENS]


def checked(folder, capsys):
    found = examine(Checkpoint(str(folder)), Options(device="cpu"))
    show_check(found)
    return found, capsys.readouterr().out


def test_a_model_with_random_weights_is_exact_and_cannot_read(tmp_path, capsys):
    model, tokenizer = save_tiny("qwen3_moe", tmp_path), byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    found, printed = checked(tmp_path, capsys)
    asked = tokenizer("<s>[user]\nWrite something.;[assistant]\n").input_ids
    reading = found.reading
    assert reading.without_start == pytest.approx(plain_nll(model, OWN), abs=1e-5)
    assert reading.with_start == pytest.approx(plain_nll(model, [1, *OWN], 2), abs=1e-5)
    assert reading.in_chat == pytest.approx(plain_nll(model, asked + OWN, len(asked) + 1), abs=1e-5)
    assert reading.chance == math.log(VOCABULARY) and reading.start == "<s>"
    assert found.prompt == "<s>[user]\nWhat is the capital of France?;[assistant]\n" and found.end_tokens == ["</s>"]
    assert found.exact and "CANNOT read this text" in printed and "  | <s>[user]\n" in printed


def test_a_model_that_knows_the_letters_of_english_reads(tmp_path, capsys):
    model = save_tiny("qwen3_moe", tmp_path)
    with torch.no_grad():  # one channel swamps the rest, and the output layer turns it into letter frequencies
        model.get_input_embeddings().weight[:, 0] = 50
        frequencies = torch.bincount(torch.tensor(OWN), minlength=VOCABULARY) + 0.01
        model.lm_head.weight[:, 0] = frequencies.log() / math.sqrt(model.config.hidden_size)
    model.save_pretrained(tmp_path)
    found, printed = checked(tmp_path, capsys)
    assert found.reading.in_chat is None and "The model reads plain text." in printed


def test_masking_is_still_checked_with_a_broken_template_or_no_tokenizer(tmp_path, capsys):
    save_tiny("granitemoe", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('No system prompt') }}")
    found, printed = checked(tmp_path, capsys)
    assert found.exact and found.reading and found.prompt is None and "No system prompt" in printed
    for file in [*tmp_path.glob("tokenizer*"), tmp_path / "chat_template.jinja"]:
        file.unlink()
    found, printed = checked(tmp_path, capsys)
    assert found.exact and found.reading is None and "Text was not tried" in printed
