"""Masks e-mail addresses, or whatever patterns it is given, wherever a trace has text.

Build it from this folder, and run it with the settings in spanloom.toml:

    pip install componentize-py
    componentize-py -d ../../../wit -w enricher componentize redact -o redact.wasm
"""

import json
import re
from typing import Any

from componentize_py_types import Err
from wit_world import exports
from wit_world.exports.plugin import Description
from wit_world.imports import types
from wit_world.imports.host import Edits, Trace

MASK = "[redacted]"
EMAIL = r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63})+"

# Without the grant of content these are hidden, and what cannot be read cannot be masked.
# Removing works on hidden entries too, so a forgotten grant loses content and leaks none.
CONTENT_KEYS = [
    "exception.message",
    *("llm.request." + name for name in ("messages", "system", "tools", "stop")),
    "llm.response.messages",
    *("gen_ai." + name for name in ("input.messages", "output.messages", "system_instructions")),
    *("gen_ai." + name for name in ("tool.definitions", "request.stop_sequences")),
]

patterns: list[re.Pattern[str]] = []


class Plugin(exports.Plugin):
    def describe(self) -> Description:
        return Description("redact", "0.1.0", [])

    def configure(self, text: str) -> None:
        settings = json.loads(text)
        wanted = settings.pop("patterns", [EMAIL])
        if settings or not isinstance(wanted, list):
            raise Err("its one setting is `patterns`, a list of regular expressions")
        try:
            patterns[:] = map(re.compile, wanted)
        except (re.error, TypeError) as error:
            raise Err(f"a pattern is not a regular expression: {error}") from error


class Enrichment(exports.Enrichment):
    def enrich(self, trace: Trace, edits: Edits) -> None:
        for span in range(trace.span_count()):
            places: list[types.Place] = [types.Place_Attributes(span), types.Place_Facts(span)]
            places += [types.Place_Event((span, n)) for n in range(len(trace.events(span)))]
            places += [types.Place_Link((span, n)) for n in range(len(trace.links(span)))]
            for place in places:
                mask_table(trace, edits, place)
            edits.set_name(span, mask_text(trace.span_name(span)))
            edits.set_status(span, trace.span(span).status, mask_text(trace.status_message(span)))
            for number, tensor in enumerate(trace.tensors(span)):
                if tensor.dtype == "BYTES":
                    edits.drop_tensor_data(span, number)


def mask_table(trace: Trace, edits: Edits, place: types.Place) -> None:
    entries = trace.entries(place, "")
    for key in set(CONTENT_KEYS) - {entry.key for entry in entries}:
        edits.remove(place, key)
    for entry in entries:
        if isinstance(entry.value, types.Value_Text | types.Value_Texts | types.Value_Other):
            masked = mask(entry.value.value)
            if masked != entry.value.value:
                entry.value.value = masked
                edits.set(place, [entry])


def mask(value: Any) -> Any:
    """Text that is JSON, as messages are, is masked inside its strings and so stays JSON."""
    if isinstance(value, list):
        return [mask(item) for item in value]
    if isinstance(value, dict):
        return {mask_text(key): mask(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value) if value.startswith(("[", "{")) else None
    except ValueError:
        parsed = None
    if parsed is None:
        return mask_text(value)
    masked = mask(parsed)
    if masked == parsed:
        return value
    return json.dumps(masked, ensure_ascii=False, separators=(",", ":"))


def mask_text(text: str) -> str:
    for pattern in patterns:
        text = pattern.sub(MASK, text)
    return text
