"""What `lesion keep` is asked, and the experiments that test its choice."""

from collections.abc import Sequence
from dataclasses import dataclass

from lesion.core.conditions import Condition
from lesion.core.errors import LesionError, suggest
from lesion.core.hashing import generator
from lesion.core.removal import as_experts, as_flags, count_by_group, lowest, nearest_sizes, possible_sizes
from lesion.core.requests import Floats
from lesion.execution.gathered import is_generated
from lesion.families.atlas import Atlas
from lesion.families.methods import scores
from lesion.records.followup import Experiment, FollowUpResult, Step
from lesion.records.keeping import Choice
from lesion.records.registration import Registration
from lesion.study.section import ATLAS, FEWEST_ITEMS

KIND, OWN, RANDOM = "keep", "swaps", "random"
ROUNDS, DRAWS, MOST = 4, 3, 100


@dataclass(frozen=True)
class Request:
    axis: str
    """Or a group."""
    keep: int
    passes: Sequence[str] = ()
    items: int | None = None
    draws: int = DRAWS
    rounds: int = ROUNDS

    def check(self, registration: Registration) -> None:
        layout, study = registration.layout, registration.study
        in_atlas = list(registration.items.get(ATLAS, ()))
        if not in_atlas:
            raise LesionError("The run has no atlas text to choose experts on. Give the study an [atlas].")
        if not set(self.own(registration)) <= set(in_atlas):
            raise LesionError(
                f"The run has no atlas text for {self.axis!r}. {suggest(self.axis, [*in_atlas, *study.groups])}"
            )
        if not (possible := possible_sizes(layout)):
            raise LesionError(f"This model's routing needs all {layout.experts} experts of a layer.")
        if self.keep not in possible:
            steps = f", as many in each of its {layout.groups} routing groups" if layout.groups > 1 else ""
            raise LesionError(
                f"Cannot keep {self.keep} experts a layer: this model can do with {possible[0]} to {possible[-1]}"
                f"{steps}. Use --keep {' or '.join(map(str, nearest_sizes(self.keep, possible)))}."
            )
        least = count_by_group(layout, as_flags(layout, registration.critical)).max() * layout.groups
        if self.keep < least:
            raise LesionError(f"The critical experts are always kept, and need --keep {least} or more.")
        for name in self.passes:
            if name not in study.passes:
                raise LesionError(f"The run has no pass {name!r}. {suggest(name, study.passes)}")
        if self.items is not None and self.items < FEWEST_ITEMS:
            raise LesionError(f"A follow-up needs at least {FEWEST_ITEMS} items.")
        if not (1 <= self.draws <= MOST and 0 <= self.rounds <= MOST):
            raise LesionError(f"Give 1 to {MOST} random draws, and 0 to {MOST} rounds.")

    def own(self, registration: Registration) -> list[str]:
        return list(registration.targets.get(self.axis) or registration.study.groups.get(self.axis, [self.axis]))

    def pass_names(self, registration: Registration) -> list[str]:
        """Passes that generate are slow, so they are left out unless they are named or there are no others."""
        every = list(registration.study.passes)
        quick = [name for name in every if not any(map(is_generated, registration.items[name].values()))]
        return list(dict.fromkeys(self.passes)) or quick or every


def rankings(atlas: Atlas, own: Sequence[str]) -> dict[str, Floats]:
    """[L, E] by name: what an expert is worth to these axes, from routing alone."""
    pooled = atlas.relabelled(atlas.labels.copy())
    first = atlas.axes.index(own[0])
    for axis in own:
        pooled.labels[atlas.labels == atlas.axes.index(axis)] = first
    found = {"frequency": pooled.total("counts")[first], "gate mass": pooled.mass[first]}
    if "saliency" in atlas.measures:
        found |= {"reap": scores(pooled, "reap", False, own[:1]), "output": pooled.total("saliency")[first]}
        del found["gate mass"]
    return found


def experiments(registration: Registration, request: Request, choice: Choice) -> list[Experiment]:
    """One for each pass, on all its axes."""
    layout, critical = registration.layout, as_flags(registration.layout, registration.critical)
    sets, steps = dict(choice.dropped), [Step(series=name, at=request.keep, condition=name) for name in choice.dropped]
    for draw in range(request.draws):
        luck = generator(registration.study.seed, KIND, draw).random(critical.shape)
        name = f"{RANDOM}:{draw}"
        sets[name] = as_experts(layout, lowest(layout, luck, layout.experts - request.keep, last=critical))
        steps.append(Step(series=RANDOM, at=request.keep, condition=name))
    return [
        Experiment(
            kind=KIND,
            pass_name=name,
            axes=list(registration.items[name]),
            family=None,
            items=request.items,
            settings={"for": request.axis, "keep": request.keep},
            # Always a mask, whatever the study's operator: that is what a pruned model does.
            conditions={each: Condition(each, experts, "mask") for each, experts in sets.items()},
            steps=steps,
            registration=registration.hash,
        )
        for name in request.pass_names(registration)
    ]


def summary(result: FollowUpResult) -> str:
    target, count = str(result.settings["for"]), result.settings["keep"]
    chosen = [step for step in result.steps if step.series != RANDOM]
    costs = [
        f"on {axis}, " + ", ".join(f"{step.effects[axis].effect:z.2f} by {step.series}" for step in chosen)
        for axis in ([target] if target in result.on_axes else result.on_axes)
    ]
    return f"Keeping {count} experts a layer for {target} costs, in {result.pass_name}: {'; '.join(costs)}."
