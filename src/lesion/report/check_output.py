"""What `lesion check` prints."""

from lesion.core.experts import spans
from lesion.records.check import ModelCheck, Reading
from lesion.report.console import say, table


def show_check(found: ModelCheck) -> None:
    precision = f"{found.quantization}, computed in {found.dtype}" if found.quantization else found.dtype
    say(f"{found.model}: {found.architecture}, {precision}")
    say(f"Routing: {found.routing}; {found.active} of {found.experts} experts in layers {spans(found.layers)}")
    if found.hash_layers:
        say(f"Layers {spans(found.hash_layers)} route by a hash table, and are left out.")
    aside = "; ".join(f"{count} ({reason})" for reason, count in found.tensors_set_aside.items())
    say(
        f"Tensors: {found.tensors_used} used. Set aside: {aside}."
        if aside
        else f"Tensors: all {found.tensors_used} used."
    )
    say(f"Scoring: {found.path}")
    for note in found.notes:
        say(note)
    if found.prompt is not None:
        say("\nA question, as the model gets it:")
        for line in found.prompt.split("\n"):
            say(f"  | {line}")
    if found.end_tokens is not None:
        say(f"A reply ends at: {' '.join(found.end_tokens) or 'no token'}")
    if found.reading:
        _show_reading(found.reading)
    table([f"check (layers {spans(found.layers_checked)})", "holds"], found.checks.items())
    say("Masking is exact." if found.exact else "Masking is NOT exact.")


def _show_reading(reading: Reading) -> None:
    rows = [
        (f"after {reading.start}, as lesion gives it" if reading.start else "after BOS", reading.with_start),
        ("with no BOS" if reading.start else "with no BOS, as lesion gives it", reading.without_start),
        ("as a reply, with chat = true", reading.in_chat),
        ("guessing", reading.chance),
    ]
    table(["an English passage", "NLL per token"], [row for row in rows if row[1] is not None])
    if reading.reads_plain_text:
        say("The model reads plain text.")
    elif reading.reads_in_chat:
        say("The model CANNOT read plain text, but reads it as a reply. Set `chat = true` in the atlas and each pass.")
    else:
        say(
            "The model CANNOT read this text: it does little better than guessing. Unless it knows no English, its "
            "weights or its tokenizer are wrong, and effects measured on it would mean nothing."
        )
