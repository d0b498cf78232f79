"""The engine protocol on vLLM: one condition at a time, proved by every worker."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition, Mosaic
from lesion.core.errors import LesionError, RunError, first_line
from lesion.core.experts import spans
from lesion.core.requests import Completion, Floats, NotFiniteError, Prompt, Span, Traffic, in_span_order
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Advance, Job, Options, Setup

BATCH_TOKENS, DECODE_TOKENS = 32768, 2**22
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",  # its reporter contacts outside hosts
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
FIXED: dict[str, Any] = {
    "enforce_eager": True,  # a compiled graph would ignore the hooks, and count no leak
    "enable_prefix_caching": False,  # it would serve state from the previous mask
    "distributed_executor_backend": "mp",
    "load_format": "safetensors",
    "generation_config": "vllm",
    "data_parallel_size": 1,
    "speculative_config": None,
    "quantization": None,
}


class VllmEngine:
    can_generate = True

    def __init__(self, checkpoint: Checkpoint, options: Options, longest: int, sample: Sequence[Sequence[int]]) -> None:
        fixed = FIXED | {"model": checkpoint.name, "dtype": checkpoint.dtype_name, **checkpoint.source}
        if clash := sorted(set(fixed) & set(options.vllm)):
            raise LesionError(f"vLLM's `{clash[0]}` is set by lesion, since the result depends on it. Leave it out.")
        if not checkpoint.scheme:
            _ = checkpoint.inventory  # vLLM, too, skips scales that no configuration announces
        for name, value in ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        import vllm.v1.engine.exceptions

        self.vllm, self.layout, self.tokenizer = vllm, checkpoint.routers.layout, checkpoint.tokenizer
        self.end_tokens = checkpoint.end_tokens
        settings = {
            "worker_extension_cls": "lesion.engines.vllm.worker.Extension",
            "max_model_len": longest + 1,
            "tensor_parallel_size": options.tensor_parallel,
            "pipeline_parallel_size": options.pipeline_parallel,
            "enable_expert_parallel": options.expert_parallel,
        }
        try:
            self.llm = vllm.LLM(**settings | options.vllm | fixed)
        except Exception as error:  # a worker's failure arrives in many forms
            raise RunError(f"vLLM did not start: {first_line(error)} Its log above has the cause.") from error
        try:
            self.setup = self._set_up(options, sample)
        except BaseException:
            self.close()
            raise

    def _set_up(self, options: Options, sample: Sequence[Sequence[int]]) -> Setup:
        hooked = self.llm.collective_rpc("lesion_install", args=(asdict(self.layout),))
        for layer in self.layout.layers:
            if sum(layer in layers for layers in hooked) != options.tensor_parallel:
                raise LesionError(
                    f"vLLM does not let every worker's router be masked in layer {layer} (of "
                    f"{spans(self.layout.layers)}). "
                    "Use the transformers engine for this model."
                )
        probes = [Span(tuple(text[:64])) for text in sample[:4]]
        self._try_a_mask(probes[0])
        gaps = self._nll(probes, BASELINE) - np.concatenate([self._nll([span], BASELINE) for span in probes])
        layout = f"tensor parallel {options.tensor_parallel}, pipeline parallel {options.pipeline_parallel}"
        path = f"vllm {self.vllm.__version__}, {layout}" + ", expert parallel" * options.expert_parallel
        return Setup(path, True, BATCH_TOKENS, DECODE_TOKENS, float(np.sqrt(np.mean(gaps**2))))

    def _try_a_mask(self, probe: Span) -> None:
        """Some of vLLM's models choose their experts before its router is reached. Only a mask shows that."""
        busiest = self.observe([probe.tokens], lambda _: None).counts[0].argmax(-1).tolist()
        if self.layout.mask_fault(busiest[:1]):
            return
        trial = Condition(
            "a trial mask", {layer: [each] for layer, each in zip(self.layout.layers, busiest, strict=True)}
        )
        try:
            self._nll([probe], trial)
        except RunError as error:
            raise RunError(
                f"{error} vLLM routes this model out of lesion's reach, as its Transformers back end does with "
                'external routing. Set engine = "transformers" in the study.'
            ) from error

    def score(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        for job in jobs:
            # vLLM batches by its own clock, so a condition that changes nothing takes the baseline's very scores.
            known: dict[Any, Floats] = {}
            keys = [tuple(map(condition.at, self.layout.layers)) for condition in job.conditions]
            for key, condition in zip(keys, job.conditions, strict=True):
                if key not in known:
                    known[key] = self._nll_by_fold(job.spans, condition)
                advance(sum(len(span.tokens) - 1 for span in job.spans))
            yield np.stack([known[key] for key in keys])

    def observe(self, texts: Sequence[Sequence[int]], advance: Advance, condition: Condition = BASELINE) -> Traffic:
        parts = []
        for text in texts:  # one at a time: a worker cannot tell whose tokens it routes
            _, reports = self._run(
                [text], self.vllm.SamplingParams(max_tokens=1, temperature=0), condition, observe=True
            )
            # Tensor-parallel workers see the same tokens, and pipeline stages different layers.
            stages = {str(report["slots"]): report["traffic"] for report in reports}.values()
            counts, mass, peak = (np.sum([stage[name] for stage in stages], 0) for name in ("counts", "mass", "peak"))
            if (counts.sum(-1) != len(text) * self.layout.active).any():
                raise RunError("vLLM routed more tokens than the text has, so the atlas would be wrong.")
            parts.append(Traffic(counts, mass, peak, None))
            advance(len(text))
        return Traffic.joined(parts)

    def generate(self, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> list[list[Completion]]:
        written = []
        for condition in conditions:
            replies = self._replies(prompts, condition, stop=True)
            # A stop string inside the thinking ends nothing, which vLLM cannot be told.
            early = [index for index, reply in enumerate(replies) if reply is None]
            again = self._replies([prompts[index] for index in early], condition, stop=False) if early else []
            for index, reply in zip(early, again, strict=True):
                replies[index] = reply
            written.append([reply for reply in replies if reply])
        return written

    def _replies(self, prompts: Sequence[Prompt], condition: Condition, stop: bool) -> list[Completion | None]:
        """None for a reply that a stop string cut off before its body."""
        settings = [
            self.vllm.SamplingParams(
                max_tokens=each.max_new_tokens,
                temperature=each.temperature,
                seed=each.seed,
                stop=list(each.stop) if stop else [],
                stop_token_ids=self.end_tokens,
                logprobs=0,
            )
            for each in prompts
        ]
        results, _ = self._run([prompt.tokens for prompt in prompts], settings, condition)
        replies: list[Completion | None] = []
        for prompt, output in zip(prompts, (result.outputs[0] for result in results), strict=True):
            if not math.isfinite(output.cumulative_logprob):
                raise NotFiniteError
            by_string = isinstance(output.stop_reason, str)
            ended = output.finish_reason == "stop" and not by_string
            reply = prompt.completed(self.tokenizer, output.token_ids[:-1] if ended else output.token_ids, ended)
            replies.append(None if by_string and reply.cut_off else reply)
        return replies

    def attribute(self, texts: Sequence[Sequence[int]], asked: Attribution, advance: Advance) -> Floats:
        raise LesionError("vLLM takes no gradients.")

    def close(self) -> None:
        self.llm.llm_engine.engine_core.shutdown()

    def _nll_by_fold(self, spans: Sequence[Span], condition: Condition | Mosaic) -> Floats:
        """A worker cannot tell whose tokens it routes, so each of a mosaic's conditions runs alone."""
        groups: dict[str, list[int]] = {}
        for index, span in enumerate(spans):
            groups.setdefault(condition.on(span.fold).name, []).append(index)
        parts = [self._nll([spans[at] for at in each], condition.on(spans[each[0]].fold)) for each in groups.values()]
        return in_span_order(parts, list(groups.values()), spans)

    def _nll(self, scored: Sequence[Span], condition: Condition) -> Floats:
        settings = self.vllm.SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
        results, _ = self._run([span.tokens for span in scored], settings, condition)
        losses = [
            -result.prompt_logprobs[at][span.tokens[at]].logprob
            for span, result in zip(scored, results, strict=True)
            for at in range(span.start, len(span.tokens))
        ]
        return np.array(losses, np.float32)

    def _run(
        self, texts: Sequence[Sequence[int]], settings: Any, condition: Condition, observe: bool = False
    ) -> tuple[Any, Any]:
        experts = {str(layer): members for layer, members in condition.experts.items()}
        self.llm.collective_rpc("lesion_begin", args=(condition.name, experts, condition.operator, observe))
        try:
            results = self.llm.generate([{"prompt_token_ids": list(text)} for text in texts], settings, use_tqdm=False)
        except self.vllm.v1.engine.exceptions.EngineDeadError as error:
            raise RunError("vLLM stopped while it ran this model. Its log above has the cause.") from error
        reports = self.llm.collective_rpc("lesion_report")
        due = self.layout.active * sum(
            len(each.prompt_token_ids) + len(each.outputs[0].token_ids) - 1 for each in results
        )
        for worker, report in enumerate(reports):
            if report["condition"] != condition.name or report["violations"]:
                raise RunError(
                    f"vLLM worker {worker} did not apply {condition.name}: "
                    f"{report['violations']} routing slots went to masked "
                    "experts. Nothing from this batch was kept."
                )
            for layer, slots in report["slots"]:
                if slots < due:
                    raise RunError(
                        f"vLLM worker {worker} bypassed the router of layer {layer}: it saw {slots} of {due} slots."
                    )
        return results, reports
