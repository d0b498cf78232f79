"""A card in words, and at a terminal."""

from collections.abc import Iterator, Mapping, Sequence

from lesion.core.experts import size_of
from lesion.core.text import listed, plural
from lesion.records.cards import Card, Context, TokenGroup
from lesion.report.console import say, table, with_interval

CONTEXTS_SHOWN, AXES_NAMED, AXES_IN_PAGE = 6, 3, 16


def title(card: Card) -> str:
    if card.is_family:
        return f"The {card.name} family ({plural(size_of(card.experts), 'expert')})"
    return f"Expert {card.name}"


def gist(card: Card) -> Iterator[str]:
    """What a reader should know first."""
    if not any(card.rate.values()):
        yield "No token of this text is routed to it."
        return
    first, later = f"{card.first_token_weight:.1%}", f"{card.later_token_weight:.1%}"
    if card.only_first_token:
        label = "It acts at the first token" if card.is_family else "A first-token expert"
        yield f"{label}: it takes {first} of the gate weight at a text's first token, and {later} elsewhere."
    else:
        rates = [f"{rate(card, card.rate[axis])} on {axis}" for axis in _highest(card.rate) if card.rate[axis]]
        unit = "members a token" if card.is_family else "share of tokens"
        yield f"The axes that use it most, in {unit}: {listed(rates)}."
    least, most = min(card.effect, key=card.effect.__getitem__), _highest(card.effect)[0]
    effects = {axis: f"{card.effect[axis]:+z.2f} on {axis}" for axis in (least, most)}
    change = f"between {effects[least]} and {effects[most]}" if least != most else effects[most]
    yield f"Ablating it ({card.operator}) changes the NLL by {change}, in nats a token."
    if not card.only_first_token:
        yield f"It takes {first} of the gate weight at a text's first token, and {later} elsewhere."


def basis(card: Card) -> str:
    chosen = ", on which the family may have been chosen" if card.is_family else ""
    return f"Exploratory: measured on {plural(sum(card.items.values()), 'atlas text')}{chosen}."


def leading_axes(card: Card) -> list[str]:
    return list(card.effect) if len(card.effect) <= AXES_IN_PAGE else _highest(card.effect, AXES_IN_PAGE)


def rate(card: Card, value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if card.is_family else f"{value:.1%}"


def rate_label(card: Card) -> str:
    return "members a token" if card.is_family else "rate"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"


def effect(card: Card, axis: str) -> str:
    bounds = card.effect_ci[axis]
    return with_interval(card.effect[axis], bounds) if bounds else f"{card.effect[axis]:z.2f}"


def one_line(text: str) -> str:
    return text.replace("\r", "").replace("\n", "↵").replace("\t", "→")


def _highest(values: Mapping[str, float], count: int = AXES_NAMED) -> list[str]:
    return sorted(values, key=lambda axis: -values[axis])[:count]


def show_card(card: Card) -> None:
    say(title(card))
    for sentence in gist(card):
        say(sentence)
    table(
        ["axis", rate_label(card), "weight", "effect, with 95% interval"],
        ([axis, rate(card, card.rate[axis]), share(card.weight[axis]), effect(card, axis)] for axis in card.rate),
    )
    _show_groups(card, "position", card.positions)
    _show_groups(card, "kind of token", card.kinds)
    _show_contexts("where it weighs most", card.contexts)
    _show_contexts("a random sample of its other tokens", card.other_contexts)
    _show_contexts("the tokens that ablation hurts most", card.hurts)
    lists = {
        "Takes": [f'"{one_line(each.name)}"' for each in card.takes],
        "Promotes": [f'"{one_line(each.token)}"' for each in card.promotes],
        "Fires with": [f"{each.layer}.{each.expert} (r = {each.correlation:.2f})" for each in card.fires_with],
        "Replaced by": [f"{each.layer}.{each.expert} ({each.share:.0%})" for each in card.replaced_by],
    }
    for label, words in lists.items():
        if words:
            say(f"{label}: {', '.join(words)}")
    for sentence in (*card.limits, basis(card)):
        say(sentence)


def _show_groups(card: Card, label: str, groups: Sequence[TokenGroup]) -> None:
    rows = ([each.name, each.tokens, rate(card, each.rate), share(each.weight), each.effect] for each in groups)
    table([label, "tokens", rate_label(card), "weight", "effect"], rows)


def _show_contexts(label: str, contexts: Sequence[Context]) -> None:
    rows = [
        [each.axis, share(each.weight), each.effect, one_line(f"{each.before}⟦{each.token}⟧{each.after}")]
        for each in contexts[:CONTEXTS_SHOWN]
    ]
    if rows:
        table(["axis", "weight", "effect", label], rows, prose=True)
