"""`mask`, `inject`, `record` and `nll` on a model as users wrap, configure and drive it."""

import copy
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from architectures import ACTIVE, EXPERTS, byte_tokenizer, plain_nll, random_items, tiny, without_experts
from torch import nn

import lesion

ITEMS = random_items(7, 3)
IDS = torch.tensor(ITEMS[:1])
REMOVED = {layer: [layer, 7] for layer in range(4)}
LEFT_PADDED = {
    "input_ids": torch.tensor([ITEMS[0], [0] * 4 + ITEMS[1]]),
    "attention_mask": torch.tensor([[1] * 7, [0] * 4 + [1] * 3]),
}


@pytest.fixture
def model():
    return tiny("qwen3_moe")


def state(model):
    """All that lesion could leave behind."""
    modules = [
        (m, sorted(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    return modules, model.config.to_dict()


def router_choices(model, sequences):
    """[layer, token, k] experts and weights, as each router returns them for one text at a time."""
    blocks = [module for module in model.modules() if hasattr(module, "experts")]
    seen = [[] for _ in blocks]
    hooks = [
        block.experts.register_forward_pre_hook(lambda _, given, row=row: seen[row].append(given[1:]))
        for row, block in enumerate(blocks)
    ]
    with torch.no_grad():
        for sequence in sequences:
            model(torch.tensor([sequence]))
    for hook in hooks:
        hook.remove()
    experts, weights = (torch.stack([torch.cat([call[part] for call in row]) for row in seen]) for part in (0, 1))
    order = weights.argsort(dim=-1, descending=True, stable=True)
    return experts.gather(-1, order).numpy(), weights.gather(-1, order).numpy()


def assert_recorded(routing, model, sequences):
    experts, weights = router_choices(model, sequences)
    assert routing.token_ids.tolist() == [token for sequence in sequences for token in sequence]
    np.testing.assert_array_equal(routing.experts, experts)
    np.testing.assert_allclose(routing.weights, weights, atol=1e-5)
    np.testing.assert_array_equal(routing.counts, [np.bincount(row.ravel(), minlength=EXPERTS) for row in experts])


def with_lora(model, **settings):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    return adapted.eval()


def compiled_and_run(model):
    compiled = torch.compile(model, backend="eager")
    compiled(IDS)
    return compiled


def each_layer_compiled(model):
    for layer in model.model.layers:
        layer.mlp = torch.compile(layer.mlp, backend="eager")
    return model


WRAPPERS = {
    "compiled before": compiled_and_run,
    "compiled by the block": each_layer_compiled,
    "data parallel": lambda model: nn.DataParallel(model, device_ids=[]) if not torch.cuda.is_available() else model,
    "pipeline": lambda model: transformers.pipeline("text-generation", model, tokenizer=byte_tokenizer(), device="cpu"),
}


@pytest.mark.parametrize("name", WRAPPERS)
@torch.no_grad()
def test_a_wrapped_model_is_masked_recorded_and_scored(name, model):
    smaller, wrapped = without_experts("qwen3_moe", model, REMOVED), WRAPPERS[name](model)
    call = model if name == "pipeline" else wrapped
    with lesion.mask(wrapped, REMOVED), lesion.record(wrapped) as routing:
        torch.testing.assert_close(call(IDS).logits, smaller(IDS).logits)
    assert (routing.counts.sum(1) == 7 * ACTIVE).all()
    np.testing.assert_allclose(
        lesion.nll(wrapped, ITEMS, [REMOVED])[0], [plain_nll(smaller, item) for item in ITEMS], atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["norm"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["experts.down_proj", "router.weight"]}),
    ],
)
@torch.no_grad()
def test_lora_equals_the_merged_model(name, settings):
    model, masked = tiny(name), [1, 7]
    unadapted = lesion.nll(model, ITEMS, [masked])
    adapted = with_lora(model, **settings)
    merged = copy.deepcopy(adapted).merge_and_unload()
    with lesion.mask(merged, masked):
        expected, logits = [plain_nll(merged, item) for item in ITEMS], merged(IDS).logits
    np.testing.assert_allclose(lesion.nll(adapted, ITEMS, [masked])[0], expected, atol=1e-5)
    assert not np.allclose(unadapted[0], expected, atol=1e-4)
    with lesion.mask(adapted, masked):
        torch.testing.assert_close(adapted(IDS).logits, logits, atol=1e-5, rtol=1e-4)
    with lesion.record(adapted, tokens=True) as routing:
        written = adapted.generate(**LEFT_PADDED, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert_recorded(routing, merged, [written[0, :-1].tolist(), written[1, 4:-1].tolist()])
    with adapted.disable_adapter():
        np.testing.assert_allclose(lesion.nll(adapted, ITEMS, [masked]), unadapted, atol=1e-5)


@torch.no_grad()
def test_prompt_tuning_can_be_masked_and_is_otherwise_refused_by_name(model):
    def tuned(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))

    smaller, prompted = tuned(without_experts("qwen3_moe", model, REMOVED)), tuned(model)
    with lesion.mask(prompted, REMOVED):
        torch.testing.assert_close(prompted(IDS).logits, smaller(IDS).logits)
    with pytest.raises(lesion.LesionError, match="prompt tuning"):
        lesion.nll(prompted, ITEMS)
    with pytest.raises(lesion.LesionError, match="prompt tuning"), lesion.record(prompted):
        pass


def test_wrappers_that_cannot_be_followed_are_refused(model):
    parallel = nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    activated = with_lora(
        tiny("qwen3_moe"), target_modules=["q_proj"], alora_invocation_tokens=[5], task_type="CAUSAL_LM"
    )
    cases = {
        "several threads": parallel,
        "holds 2 transformers models": nn.ModuleList([model, tiny("mixtral")]),
        "skip what Sequential does": nn.Sequential(model),
        "predicts no tokens": model.model,
        "switched or mixed": activated,
        "got str": "a/name",
    }
    for message, wrapped in cases.items():
        with pytest.raises(lesion.LesionError, match=message):
            lesion.nll(wrapped, ITEMS)


@pytest.mark.parametrize("name", ["qwen3_moe", "cohere2_vision"])
@pytest.mark.parametrize(
    "setting", [{"output_router_logits": True}, {"output_hidden_states": True}, {"return_dict": False}], ids=str
)
def test_what_a_config_asks_to_return_changes_no_score(name, setting):
    model = tiny(name)
    with lesion.mask(model, [1]):
        expected = [plain_nll(model, item) for item in ITEMS]
    for config in (model.config, model.config.get_text_config()):
        config.update(setting)
    before = state(model)
    np.testing.assert_allclose(lesion.nll(model, ITEMS, [[1]])[0], expected, atol=1e-5)
    assert state(model) == before
    if "return_dict" not in setting:
        assert len(model(input_ids=IDS, output_hidden_states=True, output_router_logits=False).hidden_states) == 5


def test_hooks_that_the_user_adds_between_calls_are_obeyed(model):
    lesion.nll(model, ITEMS)
    with model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 3):
        np.testing.assert_allclose(lesion.nll(model, ITEMS)[0], [plain_nll(model, item) for item in ITEMS], atol=1e-5)
    with model.lm_head.register_forward_hook(lambda _, __, output: output * 9):
        np.testing.assert_allclose(lesion.nll(model, ITEMS)[0], [plain_nll(model, item) for item in ITEMS], atol=1e-5)


def test_a_damaged_weight_is_named(model):
    model.model.layers[1].self_attn.o_proj.weight.data[0, 0] = torch.nan
    with pytest.raises(lesion.LesionError, match="layers.1.self_attn.o_proj.weight .* holds NaN"):
        lesion.nll(model, ITEMS)


def test_saving_or_copying_inside_a_block_is_refused(model, tmp_path):
    before = state(model)
    with lesion.mask(model, [1]):
        with pytest.raises(lesion.LesionError, match="lesion prune"):
            model.save_pretrained(tmp_path)
        with pytest.raises(lesion.LesionError, match="Copy the model outside"):
            copy.deepcopy(model)
    assert not list(tmp_path.iterdir()) and state(model) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_gives_the_masked_gradients_and_counts_once(reentrant, model):
    smaller = without_experts("qwen3_moe", model, REMOVED)
    smaller(IDS, labels=IDS).loss.backward()
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with lesion.mask(model, REMOVED), lesion.record(model) as routing:
        model(IDS, labels=IDS).loss.backward()
        inside = model(IDS, labels=IDS).loss
    torch.testing.assert_close(model.get_input_embeddings().weight.grad, smaller.get_input_embeddings().weight.grad)
    assert (routing.counts.sum(1) == 2 * 7 * ACTIVE).all()
    with pytest.raises(lesion.LesionError, match="inside the same"):
        inside.backward()
    outside = model(IDS, labels=IDS).loss
    with pytest.raises(lesion.LesionError, match="inside the same"), lesion.mask(model, REMOVED):
        outside.backward()


def test_another_thread_obeys_the_mask_and_two_at_once_are_refused(model):
    results = []

    def call():
        try:
            results.append(model(IDS).logits)
        except lesion.LesionError as error:
            results.append(error)

    def in_a_thread(*_):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()

    expected = without_experts("qwen3_moe", model, REMOVED)(IDS).logits
    with lesion.mask(model, REMOVED):
        in_a_thread()
        with model.model.layers[1].register_forward_pre_hook(in_a_thread):
            torch.testing.assert_close(model(IDS).logits, expected)
    torch.testing.assert_close(results[0], expected)
    assert "Two threads" in str(results[1])


def test_blocks_that_are_impossible_together_are_refused():
    grouped = tiny("deepseek_v3")
    with lesion.mask(grouped, [0, 1]):
        with pytest.raises(lesion.LesionError, match="enclosing blocks.*under 2"):
            lesion.nll(grouped, ITEMS, [[2]])
        with pytest.raises(lesion.LesionError, match="both masked and injected"), lesion.inject(grouped, [1]):
            pass
    assert lesion.nll(grouped, ITEMS, [[2]]).shape == (1, 2)


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma4", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"cache_implementation": "static"}, {"use_cache": False}, {"prefill_chunk_size": 3}, {"do_sample": True}],
    ids=str,
)
def test_generation_records_each_real_token_once(name, settings):
    def generate(**more):
        torch.manual_seed(0)
        return model.generate(**LEFT_PADDED, max_new_tokens=4, **{"do_sample": False} | settings | more)

    model = tiny(name)
    ends = [generate(eos_token_id=[255])[0, 8].item()]
    with lesion.record(model, tokens=True) as routing:
        written = generate(eos_token_id=ends, pad_token_id=9)[:, 7:].tolist()
    fed = [row[: next((at for at, token in enumerate(row) if token in ends), -1)] for row in written]
    assert len(fed[0]) < 2
    assert_recorded(routing, model, [prompt + row for prompt, row in zip(ITEMS, fed, strict=True)])


def test_a_row_ended_by_the_users_own_criterion_is_no_longer_counted(model):
    def first_row_at_nine(ids, _):
        return torch.tensor([ids.shape[1] >= 9, False])

    with lesion.record(model, tokens=True) as routing:
        written = model.generate(**LEFT_PADDED, max_new_tokens=5, stopping_criteria=[first_row_at_nine]).tolist()
    assert_recorded(routing, model, [written[0][:8], written[1][4:-1]])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 2}, "beams"),
        ({"num_return_sequences": 2, "do_sample": True}, "several returned sequences"),
        ({"prompt_lookup_num_tokens": 2}, "speculative"),
        ({"assistant_model": tiny("mixtral")}, "speculative"),
        ({"guidance_scale": 2.0}, "guidance"),
        ({"cache_implementation": "paged"}, "continuous batching"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_decoding_that_routes_a_token_twice_is_refused(settings, message, model):
    model.generate(IDS, max_new_tokens=1)
    before = state(model)
    with pytest.raises(lesion.LesionError, match=message), lesion.record(model):
        model.generate(IDS, max_new_tokens=3, **settings)
    assert state(model) == before


@pytest.mark.parametrize("static", [False, True])
def test_a_users_own_loop_goes_by_its_attention_mask(static, model):
    cache = transformers.StaticCache(model.config, 12) if static else transformers.DynamicCache(config=model.config)
    ids = torch.cat([LEFT_PADDED["input_ids"], torch.tensor([[2, 0], [8, 2]])], 1)
    mask = torch.cat([LEFT_PADDED["attention_mask"], torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0]])], 1)
    with lesion.record(model, tokens=True) as routing, torch.no_grad():
        for start, end in ((0, 7), (7, 8), (8, 9)):
            model(ids[:, start:end], attention_mask=mask if static else mask[:, :end], cache=cache)
    assert_recorded(routing, model, [ITEMS[0] + [2], ITEMS[1] + [8, 2]])


def test_calls_whose_real_tokens_cannot_be_known_are_refused_and_leave_no_count(model):
    def fail(*_):
        raise ValueError

    generate = model.generate
    calls = {
        "seems padded": lambda: model(LEFT_PADDED["input_ids"].flip(1)),
        "this attention mask": lambda: model(IDS, attention_mask=torch.ones(1, 1, 7, 7, dtype=torch.bool)),
        "on their own": lambda: model.model.layers[0].mlp(torch.ones(1, 3, 32)),
        "before the block": lambda: generate(IDS, max_new_tokens=2),
    }
    with lesion.record(model, tokens=True) as routing:
        for message, call in calls.items():
            with pytest.raises(lesion.LesionError, match=message):
                call()
        with pytest.raises(ValueError), model.model.layers[2].register_forward_pre_hook(fail):
            model(IDS)
        assert routing.experts.shape == (4, 0, ACTIVE) and routing.frame().empty
        model.forward(IDS)
    assert_recorded(routing, model, ITEMS[:1])


def test_generation_is_not_recorded_through_a_part_of_the_model(model):
    with pytest.raises(lesion.LesionError, match="Pass the whole model"), lesion.record(model.model):
        model.generate(IDS, max_new_tokens=2, num_beams=2)


def test_the_data_frame_has_a_row_for_each_token_layer_and_expert():
    model, tokenizer = tiny("deepseek_v3"), byte_tokenizer()
    with lesion.record(model, tokens=True) as routing, lesion.record(model) as counts_only:
        model(**tokenizer(["abc", "d"], padding=True, padding_side="left", return_tensors="pt"))
        model(**tokenizer("ef", return_tensors="pt"))
    frame = routing.frame(tokenizer)
    places = frame.drop_duplicates(["sequence", "position"])[["sequence", "position", "token"]]
    assert places.values.tolist() == [[0, 0, "a"], [0, 1, "b"], [0, 2, "c"], [1, 0, "d"], [2, 0, "e"], [2, 1, "f"]]
    experts, weights = router_choices(model, [tokenizer("d").input_ids])
    chosen = frame.query("token == 'd' and layer == 3")
    assert len(frame) == 6 * 3 * ACTIVE and chosen["expert"].tolist() == experts[2, 0].tolist()
    np.testing.assert_allclose(chosen["weight"], weights[2, 0], atol=1e-5)
    with pytest.raises(lesion.LesionError, match="tokens=True"):
        counts_only.frame()


def test_a_conversation_is_scored_on_the_assistants_words(model):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ mood }}{% for m in messages %}[{{ m.role[0] }}]{{ m.content }};{% endfor %}"
    said = ["hi", "abc", "more", [{"type": "text", "text": "de"}]]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, said, strict=True)]
    text = "![u]hi;[a]abc;[u]more;[a]de;"
    ids = torch.tensor(tokenizer(text).input_ids)
    losses = nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    words = [text.index(turn) + at - 1 for turn in ("abc", "de") for at in range(len(turn))]
    scores = lesion.nll(model, [messages, {"messages": messages}], tokenizer=tokenizer, chat_options={"mood": "!"})
    np.testing.assert_allclose(scores[0], losses[words].mean().item(), atol=1e-5)
    for faulty, message in ((messages[:1], "no words of the `assistant`"), ([{"from": "gpt"}], "needs a `role`")):
        with pytest.raises(lesion.LesionError, match=message):
            lesion.nll(model, [faulty], tokenizer=tokenizer)
