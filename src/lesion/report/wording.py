"""A verdict in sentences, each of which says which experts, against which axes, and on which text."""

from collections.abc import Iterable, Iterator, Mapping

from lesion.analysis import verdicts
from lesion.analysis.rules import CLAIMS, FAILED, OPEN
from lesion.core.experts import in_words
from lesion.core.text import listed, plural
from lesion.records.run import Model
from lesion.records.verdict import Change, FamilyResult, PassResult, Verdict

MOST_AXES_NAMED = 12
LARGE_PART = 0.25
"""Of an effect, to be put down to failed answers."""


def _axes(names: Iterable[str]) -> str:
    axes = list(dict.fromkeys(names))
    if len(axes) <= MOST_AXES_NAMED:
        return listed(axes)
    return f"{', '.join(axes[: MOST_AXES_NAMED - 2])} and {len(axes) - MOST_AXES_NAMED + 2} other axes"


def _others(result: PassResult) -> list[str]:
    return [axis for axis in result.effects if axis not in result.on_axes]


def _where(passes: Mapping[str, PassResult]) -> str:
    """The axes compared with, and the passes."""
    by_axes: dict[str, list[str]] = {}
    for name, result in passes.items():
        by_axes.setdefault(_axes(_others(result)), []).append(name)
    return ", and ".join(f"against {axes} in {listed(names)}" for axes, names in by_axes.items())


def headline(name: str, family: FamilyResult) -> str:
    passes = verdicts.informative(family.passes)
    claims = {at: result for at, result in passes.items() if result.outcome in CLAIMS}
    subject = f"the {name} family ({plural(family.size, 'expert')})"
    if family.axes != [name] and "+".join(family.axes) != name:
        subject = f"the {name} family ({plural(family.size, 'expert')}, for {_axes(family.axes)})"
    if claims:
        sentence = _claim(subject, family, passes, claims)
    elif refuting := {at: result for at, result in passes.items() if result.outcome in FAILED}:
        sentence = f"{subject} is not a module {_where(refuting)}. Other experts may be"
    elif passes:
        sentence = f"{subject} is neither shown to be a module nor refuted, {_where(passes)}"
    else:
        sentence = f"{subject} cannot be judged: no pass can show a difference"
    flips = f" It flips with the {listed(family.flips)}." if family.flips else ""
    return f"{sentence[0].upper()}{sentence[1:]}.{flips}"


def _claim(
    subject: str, family: FamilyResult, passes: Mapping[str, PassResult], claims: Mapping[str, PassResult]
) -> str:
    modular = {at: result for at, result in claims.items() if result.outcome == "modular"}
    specific = {at: result for at, result in claims.items() if at not in modular}
    shown = [f"{label} {_where(some)}" for label, some in (("modular", modular), ("specific", specific)) if some]
    holds = "; and ".join(shown)
    if against := [at for at, result in passes.items() if verdicts.speaks_against(result)]:
        return f"the passes disagree: {subject} fails in {listed(against)}, though it is {holds}"
    if failing := [at for at, result in passes.items() if result.outcome == "inconclusive"]:
        return (
            f"the passes do not agree: {subject} fails both rules in {listed(failing)} without being refuted there, "
            f"and is {holds}"
        )
    if family.verdict == "robust":
        return f"{subject} is a module {_where(claims)}, on separate texts and allowing for the number of families"
    sentence = f"{subject} is {holds}"
    if specific:
        sentence += ". Specific means selective once the harm of random sets is taken off"
    if not verdicts.is_replicated(claims):
        sentence += ". That is one measurement: test it on text that shares no item with this"
    return sentence


def sources(verdict: Verdict, pass_name: str, result: PassResult) -> str:
    """The text that its own axis was tested on."""
    return f"{result.metric}, {plural(result.items, 'item')} of {verdict.passes[pass_name][result.on_axis].source}"


def _cost(result: PassResult, axis: str) -> str:
    each = result.effects[axis]
    multiple = f" ({each.null_multiple:z.1f}x random)" if each.null_multiple is not None else ""
    return f"{each.effect:z.2f} on {axis}{multiple}"


def reason(result: PassResult) -> str:
    if result.outcome == "uninformative":
        return f"nothing can show ({result.uninformative_because})"
    unit = "nats a token" if result.unit == "nats" else "accuracy"
    least = "at least " if len(result.on_axes) > 1 else ""
    cost = f"ablating it costs, in {unit}, {least}{_cost(result, result.on_axis)}"
    if result.outcome == "within_null":
        return f"{cost}, and is not over the null (band {max(result.null_band, 0):z.2f})"
    if result.outcome == "entangled":
        sentence = f"{cost}, but also {_cost(result, result.entangled_with[0])}"
    else:
        sentence = f"{cost} against a band of {result.null_band:z.2f}, and up to {_cost(result, result.worst_off_axis)}"
    if result.outcome == "boundary":
        sentence += ". Only the point rule holds"
    return ". ".join([sentence, *_qualifications(result)])


def _qualifications(result: PassResult) -> Iterator[str]:
    if result.deciding_axes:
        yield f"The comparison with {_axes(result.deciding_axes)} decides it: the other axes are spared"
    if result.sturdier_axes:
        yield f"It passes against {_axes(result.sturdier_axes)} only by frailty: random sets too do less harm there"
    if result.outcome in CLAIMS and not result.survives_correction:
        yield f"Allowing for the number of families, it is {result.corrected_outcome.replace('_', ' ')}"
    failures = result.effects[result.on_axis].from_failures
    if failures and failures > LARGE_PART * result.on_target > 0:
        yield f"Of that effect, {failures:z.2f} is answers that were unparsed, cut off or timed out"
    if result.outcome in OPEN:
        yield _what_would_settle(result)


def _what_would_settle(result: PassResult) -> str:
    if result.no_room:
        return f"Having no room to fall, {_axes(result.no_room)} cannot count as spared: that needs easier items"
    if result.items_to_settle is None:
        draws = plural(len(result.null_effects), "random draw")
        return f"More items alone are unlikely to settle it: it lies too near a threshold for {draws}"
    needed = f"{float(f'{result.items_to_settle:.2g}'):,.0f}"  # it is only an extrapolation
    if result.items_available is not None and result.items_available < result.items_to_settle:
        return f"The corpus is too small to settle it: it has {result.items_available:,} items of some {needed} needed"
    return f"About {needed} items an axis would probably settle it"


def cautions(verdict: Verdict) -> Iterator[str]:
    if verdict.changes is not None:
        changes = "; ".join(map(_change, verdict.changes)) or "no verdict or outcome differs"
        yield f"Judged by today's rules. Against what an earlier release stored: {changes}."
    if verdict.too_small_to_publish:
        yield "Too small to publish from: an axis has under 80 items, the size at which intervals are calibrated."
    for name, family in verdict.families.items():
        yield from _family_cautions(name, family)
    if draws := list(dict.fromkeys(outlier.draw for outlier in verdict.outliers)):
        yield (
            f"Among the random sets: {plural(len(draws), 'gross outlier')}, kept in the null. "
            "The report names the costliest expert of the worst."
        )
    for name, passes in verdict.negative_controls.items():
        if alarms := [at for at, result in passes.items() if result.outcome in CLAIMS]:
            yield f"A negative control passed: shuffled labels for {name}, in {listed(alarms)}."
    if verdict.atlas.redone:
        yield "The atlas was mapped again after the registration, and rounds differently. No effect rests on it."


def _family_cautions(name: str, family: FamilyResult) -> Iterator[str]:
    if family.picked_on is None:
        yield f"The {name} family is exploratory, and its file does not say on what text: it may be these test items."
    elif family.picked_on:
        overlap = listed(f"{plural(count, 'item')} of {at}" for at, count in family.picked_on.items())
        label = "is exploratory, and was" if family.exploratory else "was"
        yield f"The {name} family {label} picked on text that is tested here ({overlap}), so this does not confirm it."
    elif family.exploratory:
        yield f"The {name} family began as an exploratory lead. No item tested here had a part in choosing it."
    if family.critical_members:
        members = in_words(family.critical_members)
        yield f"The family given for {name} holds a critical expert ({members}), which harms every axis."
    if close := [at for at, result in family.passes.items() if result.within_noise]:
        yield f"The outcome of {name} in {listed(close)} rests on a margin within numerical noise."


def _change(change: Change) -> str:
    place = f"{change.family} in {change.pass_name}" if change.pass_name else change.family
    return f"{place} was {change.before} and is now {change.after}"


def precision(model: Model) -> str:
    return f"{model.quantization}, computed in {model.dtype}" if model.quantization else model.dtype
