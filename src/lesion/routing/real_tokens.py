"""Which of the tokens in each call of a user's model are real, and new.

B rows and S positions in one call.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, StoppingCriteriaList

from lesion.core.errors import LesionError
from lesion.core.patching import patched

DRAFTS = "in speculative decoding, which routes tokens that it then rejects"


def refuse(what: str, fix: str = "Generate first, then record one forward pass over the result.") -> NoReturn:
    raise LesionError(f"lesion.record cannot count each real token once {what}. {fix}")


@dataclass(frozen=True)
class Call:
    real: Tensor
    """[B, S]"""
    ids: Tensor | None
    """[B, S], unless embeddings were given."""
    continues: bool
    """Its rows go on from those of the call before."""


@dataclass
class Generation:
    """One call of `generate`."""

    attention_mask: Tensor | None = None
    stage: str = "preparing"
    """Then `prompt`, and `choosing` and `feeding` in turn."""
    ended: Tensor | None = None
    """[B]. `generate` keeps feeding rows that have ended until the last one has."""


class RealTokens:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.generation: Generation | None = None

    def of(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        ids, generation = given.get("input_ids"), self.generation
        inputs = given.get("inputs_embeds") if ids is None else ids
        if inputs is None:
            refuse("in a call with no input_ids or inputs_embeds", "Pass one of them.")
        everything = torch.ones(inputs.shape[:2], dtype=torch.bool, device=inputs.device)
        if generation and generation.stage == "feeding":
            assert generation.ended is not None
            generation.stage = "choosing"
            newest = torch.zeros_like(everything)  # without a cache, all the rest is fed again
            newest[:, -1] = ~generation.ended.to(inputs.device)
            return Call(newest, ids, continues=True)
        if generation and generation.stage != "prompt":
            refuse("when `generate` calls the model more than once a step, as guidance and token healing do")
        # For a static cache, `generate` turns the mask into one for each pair of tokens before the model sees it.
        mask = generation.attention_mask if generation else given.get("attention_mask")
        cache = given.get("cache", given.get("past_key_values"))
        past = 0 if cache is None else int(cache.get_seq_length())
        if past and not isinstance(self.model, GenerationMixin):
            refuse("in the body of a model whose `generate` it cannot see", "Pass the whole model.")
        if mask is None:
            if ids is not None and not generation:
                self._require_no_padding(ids)
            return Call(everything, ids, past > 0)
        if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.shape[1] < past + inputs.shape[1]:
            refuse("with this attention mask", "Pass one of [batch, cached and new tokens], with 0 for padding.")
        return Call(mask[:, past : past + inputs.shape[1]].to(inputs.device) != 0, ids, past > 0)

    def _require_no_padding(self, ids: Tensor) -> None:
        """Padding on the right does no harm to a forward pass, so it often comes with no mask."""
        holders = (getattr(self.model, "generation_config", None), self.model.config.get_text_config())
        for pad in (getattr(holder, "pad_token_id", None) for holder in holders):
            padded = ids[:, -1].eq(-1 if pad is None else pad)
            if padded.any() and not padded.all():
                refuse("in a batch that seems padded and has no attention mask", "Pass attention_mask.")

    @contextmanager
    def following_generation(self) -> Iterator[None]:
        """`generate` tells no one its attention mask, or which rows have ended, so two of its own steps are watched."""
        watchers: dict[str, Callable[..., Any]] = {
            "generate": self._generate,
            "_get_stopping_criteria": self._stopping_criteria,
            "_prefill": self._prefill,
            "init_continuous_batching": lambda *_, **__: refuse("under continuous batching"),
        }
        with ExitStack() as stack:
            for name, watcher in watchers.items() if isinstance(self.model, GenerationMixin) else ():
                original = getattr(self.model, name)
                stack.enter_context(patched(self.model, name, wraps(original)(partial(watcher, original))))
            yield

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.generation or kwargs.get("custom_generate"):
            refuse("with a custom decoding loop, or one `generate` within another")
        if kwargs.get("assistant_model") is not None:
            refuse(DRAFTS)
        self.generation = Generation()
        try:
            return original(*args, **kwargs)
        finally:
            self.generation = None

    def _stopping_criteria(self, original: Callable[..., Any], generation_config: Any, **kwargs: Any) -> Any:
        generation = self.generation
        if generation is None:
            refuse("through a `generate` that was looked up before the block", "Call `model.generate` inside it.")
        if (generation_config.num_beams or 1) > 1 or (generation_config.num_return_sequences or 1) > 1:
            refuse("with beams or several returned sequences, which copy each prompt")
        if generation_config.is_assistant or generation_config.get_generation_mode() == "assisted_generation":
            refuse(DRAFTS)
        return _WatchedCriteria(original(generation_config=generation_config, **kwargs), generation)

    def _prefill(
        self, original: Callable[..., Any], ids: Tensor, config: Any, inputs: dict[str, Any], **kwargs: Any
    ) -> Any:
        assert self.generation
        self.generation.stage, self.generation.attention_mask = "prompt", inputs.get("attention_mask")
        outputs = original(ids, config, inputs, **kwargs)
        self.generation.stage = "choosing"
        return outputs


class _WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, generation: Generation) -> None:
        super().__init__(criteria)
        self.generation = generation

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        done, generation = super().__call__(*args, **kwargs), self.generation
        generation.ended = done if generation.ended is None else generation.ended | done
        generation.stage = "feeding"
        return done
