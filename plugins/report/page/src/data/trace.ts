// A trace in full. Its spans are decoded when someone looks at them.

import type { Dictionary, Table } from "./dictionary";
import type { PackedSpan } from "./records";

/** Times are in seconds. Instants count from the report's origin. */
export interface Span {
  id: string;
  parentId: string | undefined;
  name: string;
  start: number;
  duration: number;
  /** The status message of a span that failed, which may be empty. */
  failure: string | undefined;
  attributes: Table;
  resource?: Table;
  events: SpanEvent[];
}

export interface SpanEvent {
  name: string;
  time: number;
  attributes: Table;
}

/** What one call of the plugin wrote of a trace. A long trace has several. */
export interface Part {
  trace: Trace;
  start: number;
  dictionary: Dictionary;
  spans?: PackedSpan[];
}

export class Trace {
  readonly parts: Part[] = [];
  hasNan = false;
  private decoded?: Span[];

  constructor(readonly id: string) {}

  get isInFull(): boolean {
    return this.parts.every((part) => part.spans);
  }

  /** A span that was exported twice is there once. */
  spans(): Span[] {
    this.decoded ??= [
      ...new Map(this.parts.flatMap(decode).map((span) => [span.id, span])).values(),
    ];
    return this.decoded;
  }
}

function decode({ start: origin, dictionary, spans = [] }: Part): Span[] {
  return spans.map(
    ([id, parent, name, start, duration, failure, attributes, resource, events]) => ({
      id,
      parentId: typeof parent === "number" ? spans[parent]?.[0] : (parent ?? undefined),
      name: dictionary.text(name),
      start: origin + start / 1e9,
      duration: duration / 1e9,
      failure: dictionary.optional(failure),
      attributes: dictionary.table(attributes),
      resource: dictionary.table(resource),
      events: events.map(([name, time, attributes]) => ({
        name: dictionary.text(name),
        time: origin + time / 1e9,
        attributes: dictionary.table(attributes),
      })),
    }),
  );
}

/** When a GPU ran the span, if a timer has said so, and otherwise when the host did. */
export function shownTime(span: Span): { start: number; duration: number } {
  const duration = span.attributes.number("spanloom.device_time");
  if (duration === undefined) return span;
  return { start: span.start + (span.attributes.number("spanloom.device_delay") ?? 0), duration };
}

/** With its step, for a denoising step. */
export function spanTitle(span: Span): string {
  const step = span.attributes.get("diffusion.step");
  return step === undefined ? span.name : `${span.name} ${step}`;
}
