"""Each command's result, for a person at a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path

from lesion.core.experts import in_words, size_of, spans
from lesion.core.sizes import show_bytes
from lesion.core.text import plural
from lesion.families.methods import METHODS
from lesion.followups.kinds import FOLLOW_UPS
from lesion.records.answers import ComparedRuns, Estimate, FoundFamilies, Rate, Stop, Verification, WrittenStudy
from lesion.records.followup import FollowUpResult
from lesion.records.verdict import Effect, PassResult, Verdict
from lesion.report import discovery, wording
from lesion.report.console import as_text, say, table, with_interval


def _times_random(effect: Effect) -> str:
    return "" if effect.null_multiple is None else f"{effect.null_multiple:z.1f}x"


def _pass_rows(name: str, at: str, each: PassResult) -> Iterator[list[object]]:
    yield [
        *(name, at, with_interval(each.on_target, each.on_target_ci), each.null_band),
        f"{each.worst_off_target:z.2f} {each.worst_off_axis}",
        f"{each.on_excess:z.2f} / {each.worst_off_excess:z.2f}",
        " ".join(rule for rule in ("point", "CI", "excess") if getattr(each, f"{rule.lower()}_rule")) or "none",
        each.outcome,
    ]
    for axis in each.on_axes if len(each.on_axes) > 1 else ():
        member = each.effects[axis]
        yield [f"  {axis}", "", with_interval(member.effect, member.ci), member.null_band]


def show_verdict(verdict: Verdict, folder: Path) -> None:
    families = verdict.families
    if families:
        table(
            ["family", "pass", "on-target [95%]", "band", "worst off", "excess on / off", "rules met", "outcome"],
            (
                row
                for name in families
                for at, each in families[name].passes.items()
                for row in _pass_rows(name, at, each)
            ),
        )
    for name, family in families.items():
        say(f"{family.verdict}: {wording.headline(name, family)}")
        for at, result in family.passes.items():
            say(f"  In {at} ({wording.sources(verdict, at, result)}) {wording.reason(result)}.")
    say("")
    for sentence in discovery.sentences(verdict.discovery) if verdict.discovery else ():
        say(sentence)
    say(f"Precision: {wording.precision(verdict.model)}. Operator: {verdict.operator}.")
    say(f"Critical experts kept out: {in_words(verdict.critical) or 'none'}.")
    for use in verdict.critical_use:
        say(discovery.first_token_sentence(use))
    for caution in wording.cautions(verdict):
        say(caution)
    say(f"Report: {folder / 'report.html'}")


def show_init(written: WrittenStudy) -> None:
    say(f"Wrote {written.study}, with the passes {', '.join(written.passes)}.")
    if written.missing:
        say(f"Left out for want of data: {', '.join(written.missing)}.")
    for note in written.notes:
        say(note)
    say(f"Next: lesion run {written.study} --dry-run")


def show_stop(stop: Stop) -> None:
    if stop.hash:
        say(f"Registered as {stop.hash}.")
        say(f"A hash proves no date: commit or deposit {Path(stop.out, 'registration.json')} before you go on.")
    say(f"Stopped after {stop.until}. Run the same command without --until to go on.")


def show_estimate(plan: Estimate) -> None:
    for example in plan.examples:
        say(f"{example}\n")
    say(f"{plan.model}: {plan.layers} MoE layers, {plan.active} of {plan.experts} experts active.")
    rows: list[list[object]] = [
        [name, row.axes, row.items, row.conditions, f"{row.token_passes:,}"] for name, row in plan.work.items()
    ]
    rows += [[stage, "", "", "", f"at most {cost:,}"] for stage, cost in plan.further_work.items()]
    table(["", "axes", "items", "conditions", "token passes"], rows)
    say(f"Work: about {plan.token_passes:,} token passes, for {plural(plan.seeds, 'seed')}")
    if plan.upper_bound:
        say("Text that was not read is counted at its longest.")
    if plan.seconds is not None:
        say(f"Time: roughly {timedelta(seconds=round(plan.seconds))} on {plan.device}, loading aside")
    weights = f"{show_bytes(plan.weights_bytes)} of weights, {'streamed' if plan.streamed else 'loaded whole'}"
    available = "" if plan.available_bytes is None else f" of {show_bytes(plan.available_bytes)} available"
    say(f"Memory: about {show_bytes(plan.memory_bytes)}{available} ({weights})")
    for note in plan.notes:
        say(note)


def show_families(found: FoundFamilies) -> None:
    shape = "" if METHODS[found.method].searches else f", scope {found.scope}, {found.size} experts a layer"
    say(f"Method {found.method}{shape}.")
    rows = []
    for name, experts in found.families.items():
        (layer, members), profile = next(iter(experts.items())), found.profiles[name]
        listing = " ".join(map(str, members))
        if len(experts) < len(found.layout.layers) or any(each != members for each in experts.values()):
            listing += f" (layer {layer}; --json gives all {size_of(experts)}, in layers {spans(experts)})"
        status = "registered" if name in found.registered else "exploratory"
        rows.append([name, listing, profile.mass, profile.mean_lift, profile.favouring, status])
    table(["axis", "experts", "mass", "lift", "favouring", ""], rows)
    apart = found.separation
    say("By expert number, summed over layers:")
    say(f"Shared core: {found.shared_core}. Near dead: {found.near_dead}.")
    say("Mean Jaccard index within " + ", ".join(f"{name} {index:.3f}" for name, index in apart.within.items()) + ".")
    if apart.gap is not None:
        say(f"Between {apart.domain} and the rest {apart.across:.3f}: a gap of {apart.gap:.2f}.")
    if not found.screened:
        say("This atlas was not screened for critical experts, so a family may hold one.")
    for path in found.exported:
        say(f"Wrote {path}")


def _followup_rows(result: FollowUpResult) -> Iterator[list[object]]:
    for step in result.steps:
        worst = step.worst_off_axis
        off = f"{step.effects[worst].effect:z.2f} {worst}" if worst and step.outcome else ""
        for axis, each in step.effects.items():
            if axis in result.on_axes or result.kind == "inject":
                measured = [with_interval(each.effect, each.ci), each.null_band, _times_random(each)]
                yield [step.series, step.at, axis, *measured, off, step.outcome]


def show_followups(results: Sequence[FollowUpResult]) -> None:
    for result in results:
        say(
            f"\n{result.kind.capitalize()} of {result.family} in {result.pass_name}, "
            f"operator {result.operator} (exploratory)"
        )
        table(["", "at", "axis", "effect [95%]", "band", "of random", "worst off", "outcome"], _followup_rows(result))
        if result.samples:
            rows = (list(dict(sample).values()) for sample in result.samples)
            table(["prompt", "baseline", "injected", "random"], rows, prose=True)
        say(FOLLOW_UPS[result.kind].summary(result))


def show_verification(verification: Verification) -> None:
    for check, fault in verification.faults.items():
        say(f"FAILED  {check}: {fault}" if fault else f"ok      {check}")


def show_comparison(compared: ComparedRuns) -> None:
    rows: list[list[object]] = [
        [key, "", *(as_text(value)[:40] for value in values)] for key, values in compared.differences.items()
    ]
    for name, family in compared.families.items():
        rows += [[name, "verdict", *family.verdict], ["", "overlap with first", *family.overlap_with_first]]
        for at, passes in family.passes.items():
            cells = [
                f"{each.on_target:z.2f} / {each.worst_off_target:z.2f} {each.outcome}" if each else "not run"
                for each in passes
            ]
            rows.append(["", at, *cells])
    table(["", "", *compared.runs], rows)
    say(f"Cells are on-target / worst off-target. The items {'are the same' if compared.same_items else 'differ'}.")
    for flip in compared.flipped:
        place = f"{flip.family} in {flip.pass_name}" if flip.pass_name else flip.family
        values = zip(compared.runs, flip.values, strict=True)
        changes = "; ".join(f"{as_text(value)} in {run}" for run, value in values if value is not None)
        say(f"Flipped: {place}, {flip.what}: {changes}")
    if not compared.flipped:
        say("Nothing flipped.")


def show_rates(rates: Mapping[str, Rate]) -> None:
    table(
        ["", "count", "rate [95%]"],
        (
            [label, f"{each.count}/{each.of}", f"{each.rate:.1%} [{each.ci[0]:.1%}, {each.ci[1]:.1%}]"]
            for label, each in rates.items()
        ),
    )
