"""What a reader declares of an HTTP API, is given of each exchange, and returns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from wit_world.imports import exchanges, packed, types

from ._trace import Value, to_wit


@dataclass
class Api:
    """The host keeps only the fields named here, by JSON pointers with `*` for a list's items."""

    name: str
    routes: Sequence[str]
    """Such as `POST /v1/ask`. A path may have one `{model}` or `{id}`."""
    model: str | None = None
    """Where a request names its model."""
    request: Sequence[str] = ()
    """Numbers, and texts that are no content. The plugin needs a grant of each."""
    response: Sequence[str] = ()
    counts: Sequence[str] = ()
    """Numbers in the response, which need no grant."""
    output: Sequence[str] = ()
    """The answer's texts. Unless content is recorded, they only show whether they are empty."""

    def _to_wit(self) -> exchanges.Api:
        def fields(pointers: Sequence[str], take: exchanges.Take) -> list[exchanges.Field]:
            return [exchanges.Field(pointer, take) for pointer in pointers]

        def route(text: str) -> exchanges.Route:
            method, _, path = text.partition(" ")
            return exchanges.Route(method, path, exchanges.Claim.EXCLUSIVE, False)

        scalar = exchanges.Take_Scalar()
        return exchanges.Api(
            name=self.name,
            routes=[route(text) for text in self.routes],
            request=fields([*self.request, *filter(None, [self.model])], scalar),
            response=fields(self.response, scalar)
            + fields(self.counts, exchanges.Take_Number())
            + fields(self.output, exchanges.Take_Piece()),
            request_headers=[],
            response_headers=[],
            model=self.model,
            markers=["[DONE]"],
            non_json=exchanges.NonJson.MALFORMED,
            content_names=[],
            socket=None,
        )


@dataclass
class Event:
    """A whole body, or one event of a stream."""

    name: str
    json: dict[str, Any]
    """The declared fields, where they were in the body."""
    _position: int


class Exchange:
    """A request and its response."""

    def __init__(self, raw: exchanges.Exchange) -> None:
        text = raw.text.encode()

        def part(of: packed.TextRange) -> str:
            return text[of.start : of.end].decode()

        def event(position: int) -> Event:
            outline = part(raw.events[position].outline)
            fields = json.loads(outline) if outline.startswith("{") else {}
            return Event(part(raw.events[position].name), fields, position)

        def events(message: exchanges.Message) -> list[Event]:
            return [event(position) for position in range(message.events.start, message.events.end)]

        self.path, self.status = part(raw.path), raw.status
        self.parameter = part(raw.parameter)
        """What stood for the route's `{model}` or `{id}`."""
        self.request: dict[str, Any] = next((each.json for each in events(raw.request)), {})
        self.response = events(raw.response)


@dataclass
class Reading:
    """What an exchange meant."""

    facts: dict[str, Value | None] = field(default_factory=dict)
    """Such as `llm.operation`. One that is None is left out."""
    outputs: list[Event] = field(default_factory=list)
    """The events that had output, from which the host takes the time to first token."""
    error: str | None = None
    """An identifier for the error that the server reported."""

    def _to_wit(self) -> exchanges.Reading:
        text = bytearray()

        def stored(part: str) -> packed.TextRange:
            start = len(text)
            text.extend(part.encode())
            return packed.TextRange(start, len(text))

        def fact(key: str, value: types.Value) -> exchanges.Fact:
            return exchanges.Fact(stored(key), packed.PackedValue_Unpacked(value), False)

        facts = [fact(key, to_wit(value)) for key, value in self.facts.items() if value is not None]
        tokens = self.facts.get("llm.usage.output_tokens")
        return exchanges.Reading(
            facts=facts,
            text=text.decode(),
            failure=exchanges.Failure(self.error, None) if self.error else None,
            finished=None,
            output_events=[event._position for event in self.outputs],
            tokens_per_choice=tokens if isinstance(tokens, int) and tokens >= 0 else None,
            is_truncated=False,
        )
