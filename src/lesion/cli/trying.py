"""`lesion try`."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from lesion.cli import options as shared

EXPERTS = "a family's file, pairs such as 5.4,23.21, or 3,7 for every layer"


@shared.with_engine_options
def try_(
    model: Annotated[str, Argument(help="A Hub id or a folder.")],
    mask: Annotated[str | None, Option(metavar="FAMILY", help=f"Never select these: {EXPERTS}.")] = None,
    inject: Annotated[str | None, Option(metavar="FAMILY", help="Always select these.")] = None,
    zero: Annotated[bool, Option("--zero", help="With --mask: route as usual, and drop their output.")] = False,
    strength: Annotated[
        float | None, Option(help="With --inject: only favour them, by this many standard deviations.")
    ] = None,
    prompt: Annotated[list[str] | None, Option(help="Text to generate from. May be repeated.")] = None,
    data: Annotated[
        str | None, Option(metavar="FILE", help="Items to score, in any format that a study reads.")
    ] = None,
    column: Annotated[str | None, Option(help="The file's column of text, if it has another name.")] = None,
    metric: Annotated[
        list[str] | None, Option(help="May be repeated. Default: nll, and choice if the items have options.")
    ] = None,
    items: Annotated[int, Option(min=1, help="A seeded sample of at most this many.")] = 100,
    max_tokens: Annotated[int | None, Option(min=8, max=2**17, help="Longer items are cut.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=1, max=2**17, help="Default: 64, or the metric's own.")] = None,
    chat: Annotated[
        bool | None, Option(help="Use the chat template. Default: for prompts, questions and conversations.")
    ] = None,
    temperature: float = 0.0,
    seed: Annotated[int, Option(min=0)] = 0,
    revision: str = "main",
    dtype: Literal["bfloat16", "float16", "float32"] | None = None,
    engine: Literal["transformers", "vllm"] = "transformers",
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """A mask or an injection beside the baseline, with no study."""
    from lesion.engines.protocol import Options
    from lesion.tools.trial.request import Request

    request = Request(
        mask=mask,
        inject=inject,
        zero=zero,
        strength=strength,
        prompts=prompt or (),
        data=data,
        column=column,
        metrics=metric or (),
        items=items,
        max_tokens=max_tokens,
        max_new_tokens=max_new_tokens,
        chat=chat,
        temperature=temperature,
        seed=seed,
    )
    options = Options.of(**how)

    # Only now, so that a mistake in the options is told without the wait for torch.
    from lesion.engines.checkpoint import Checkpoint
    from lesion.report.progress import ShownProgress
    from lesion.report.trial import show_trial
    from lesion.tools.trial.run import run_trial

    trial = run_trial(Checkpoint(model, revision, dtype, remote_code), request, engine, options, ShownProgress())
    shared.answer(trial.model_dump(mode="json"), as_json, lambda _: show_trial(trial))
