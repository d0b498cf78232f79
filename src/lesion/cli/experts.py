"""`lesion expert`."""

from typing import Annotated

from typer import Argument, Option

import lesion
from lesion.cli import options as shared


def expert(
    folder: shared.Run,
    name: Annotated[str | None, Argument(metavar="[LAYER.EXPERT]", help="Such as 5.4.")] = None,
    family: Annotated[str | None, Option(help="A registered family, in place of one expert.")] = None,
    items: Annotated[int | None, Option(min=1, help="Use only this many atlas texts an axis.")] = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    memory: shared.Memory = None,
    device: shared.Device = None,
    device_map: shared.DeviceMap = False,
    tensor_parallel: shared.TensorParallel = 1,
    pipeline_parallel: shared.PipelineParallel = 1,
    expert_parallel: shared.ExpertParallel = False,
    vllm: shared.Vllm = "{}",
    no_cache: shared.NoCache = False,
    as_json: shared.Json = False,
) -> None:
    """What an expert or a family does, on the run's atlas text."""
    from lesion.records.cards import Card
    from lesion.report.cards import show_card

    how = shared.engine_options(memory, device, device_map, tensor_parallel, pipeline_parallel, expert_parallel, vllm)
    card = lesion.load(folder).expert(name, family, items, model, remote_code, cache=not no_cache, **how)
    shared.answer(card, as_json, lambda _: show_card(Card.model_validate(card)))
