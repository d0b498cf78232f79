"""`lesion expert`."""

from typing import Annotated, Any

from typer import Argument, Option

import lesion
from lesion.cli import options as shared


@shared.with_engine_options
def expert(
    folder: shared.Run,
    name: Annotated[str | None, Argument(metavar="[LAYER.EXPERT]", help="Such as 5.4.")] = None,
    family: Annotated[str | None, Option(help="A registered family, in place of one expert.")] = None,
    items: Annotated[int | None, Option(min=1, help="Use only this many atlas texts an axis.")] = None,
    model: shared.MovedModel = None,
    remote_code: shared.RemoteCode = False,
    as_json: shared.Json = False,
    **how: Any,
) -> None:
    """What an expert or a family does, on the run's atlas text."""
    from lesion.records.cards import Card
    from lesion.report.cards import show_card

    card = lesion.load(folder).expert(name, family, items, model, remote_code, **how)
    shared.answer(card, as_json, lambda _: show_card(Card.model_validate(card)))
