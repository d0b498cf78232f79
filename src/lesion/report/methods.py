"""A methods paragraph, ready to quote."""

from collections.abc import Iterator, Mapping

from lesion.core.conditions import OPERATORS
from lesion.core.experts import in_words, spans
from lesion.core.text import listed
from lesion.families.methods import METHODS
from lesion.families.nulls import NULLS
from lesion.records.registration import Registration
from lesion.records.sample import SampleSummary
from lesion.report.wording import precision
from lesion.study.section import ATLAS

BANDS = {
    "paper": "the mean plus two standard deviations",
    "tail": "a 97.5% prediction bound, from an exponential fit to the upper tail,",
}


def methods(registration: Registration, versions: Mapping[str, str]) -> str:
    study, model, layout = registration.study, registration.model, registration.layout
    passes = "; ".join(_pass_in_brief(name, registration.items[name]) for name in study.passes)
    return " ".join(
        [
            f"We audited {model.name} ({model.weights[:12]}; {precision(model)}; {len(layout.layers)} MoE layers, "
            f"{layout.active} of {layout.experts} experts active) with lesion {versions['lesion']} on {model.engine} "
            f"{versions[model.engine]}, following Salomone, Gandhi and Asaria (2026).",
            *_choice(registration),
            *_registered(registration),
            f"Ablated experts were {OPERATORS[registration.operator].description}. The passes were {passes}.",
            *_null(registration),
            f"Intervals are 95%: for NLL, a studentized paired bootstrap of {study.rules.resamples:,} resamples over "
            "articles or passages; for accuracy, Bonett-Price intervals widened for clustering.",
            "A family is modular if the lower bound of its on-target effect exceeds the band, and no off-target upper "
            f"bound in its domain exceeds {study.rules.selectivity:.3g} of that lower bound. It is specific if it "
            "exceeds the band, and that ratio is shown to hold once the mean effect of random sets is taken off each "
            f"axis. The seed was {study.seed}.",
        ]
    )


def _choice(registration: Registration) -> Iterator[str]:
    study, notes = registration.study, registration.family_notes
    if atlas := registration.items.get(ATLAS):
        texts = sum(each.items for each in atlas.values())
        yield f"Routing was mapped on {texts} texts over {len(atlas)} axes, none used in a test."
    else:
        yield "No family was chosen from text. Routing was mapped, and single experts screened, on some test items."
    if discovery := registration.discovery:
        yield (
            f"Families were found by a search on that text, with {discovery.sets_ablated:,} exact ablations of sets of "
            f"at most {discovery.max_experts} experts."
        )
        if discovery.proposed:
            tried = len(discovery.attempts)
            yield f"Of {tried} axes and groups tried, {len(discovery.families)} were registered for the test."
    elif not all(each.given for each in notes.values()):
        selector = study.selector({})
        scope = "the same in every layer" if selector.tied else "chosen in each layer"
        window = f", in layers {spans(selector.layers)}" if selector.layers else ""
        size, by = selector.size_in(registration.layout), METHODS[selector.method].description
        yield f"Each family was the {size} experts with the highest {by}, {scope}{window}."
    if given := [name for name, each in notes.items() if each.given]:
        yield f"Families were given outright for {listed(given)}."
    if study.controls.critical_screen:
        yield (
            f"Experts that alone added over {study.controls.critical_nats:g} nat on every axis were kept out of chosen "
            f"families and random sets ({in_words(registration.critical) or 'none was found'})."
        )
    else:
        yield "No screen for critical experts was run."


def _registered(registration: Registration) -> Iterator[str]:
    notes = registration.family_notes
    if informed := [name for name, each in notes.items() if each.picked_on != {}]:
        yield (
            f"The study was registered (SHA-256 {registration.hash}), but its results for {listed(informed)} are "
            "exploratory: the choice of experts is not known to be independent of the test items."
        )
    else:
        yield f"Families, random sets, items and rules were registered before any test (SHA-256 {registration.hash})."
    for name, each in notes.items():
        if each.history:
            yield f"History of the {name} family: {' '.join(each.history)}"


def _null(registration: Registration) -> Iterator[str]:
    if registration.null_of:
        draws, folds = len(next(iter(registration.null_of.values()))), sorted(set(registration.null_folds.values()))
        share = "all" if folds == [1] else listed((f"1/{each}" for each in folds), "or") + " of the"
        band = BANDS[registration.rules.band]
        yield f"The null band is {band} of {draws} size-matched random sets, each scored on {share} items."
        if folds != [1]:
            yield "It is narrowed, by a tenth at most, to the spread that they would have on all items."
    for name, null in registration.further_nulls.items():
        if null.draws and null.folds:
            yield f"In {listed(null.folds)}, families were also compared with {NULLS[name].description}."


def _pass_in_brief(name: str, axes: Mapping[str, SampleSummary]) -> str:
    metrics = ", ".join(dict.fromkeys(each.metric for each in axes.values()))
    fewest, most = min(each.items for each in axes.values()), max(each.items for each in axes.values())
    sizes = f"{fewest} to {most}" if fewest < most else str(fewest)
    return f"{name} ({metrics}; {sizes} items an axis)"
