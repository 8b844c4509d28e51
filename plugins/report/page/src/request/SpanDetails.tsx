// One span's attributes, events and process.

import type { JSX } from "preact";
import type { Table } from "../data/dictionary";
import { type Span, type SpanEvent, spanTitle } from "../data/trace";
import { duration, plural } from "../format";
import { href, Link } from "../route";

const MAX_EVENTS = 200;

export function SpanDetails({ span }: { span: Span }): JSX.Element {
  const { attributes, resource } = span;
  const events = span.events.toSorted((a, b) => a.time - b.time);
  return (
    <div class="details">
      <h3>
        <bdi>{spanTitle(span)}</bdi> <code class="dim">{span.id}</code>
      </h3>
      {span.failure && <p class="bad">{span.failure}</p>}
      {events.length > 0 && (
        <details open={events.some((event) => event.name === "tensor")}>
          <summary>{plural(events.length, "event")}</summary>
          <ol class="events">
            {events.slice(0, MAX_EVENTS).map((event) => (
              <EventLine event={event} start={span.start} />
            ))}
          </ol>
          {events.length > MAX_EVENTS && (
            <p class="dim">And {plural(events.length - MAX_EVENTS, "more event")}.</p>
          )}
        </details>
      )}
      <Attributes title={plural(attributes.keys.length, "attribute")} table={attributes} isOpen />
      {resource && <Attributes title="Its process" table={resource} />}
    </div>
  );
}

function Attributes(props: { title: string; table: Table; isOpen?: boolean }): JSX.Element | null {
  const { title, table, isOpen } = props;
  if (table.keys.length === 0) return null;
  return (
    <details open={isOpen}>
      <summary>{title}</summary>
      <dl class="attributes">
        {table.entries().map(([key, value]) => (
          <div key={key}>
            <dt>{key}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
    </details>
  );
}

function EventLine({ event, start }: { event: SpanEvent; start: number }): JSX.Element {
  const { name, time, attributes } = event;
  const linked = name === "link" ? attributes.get("trace_id") : undefined;
  const pairs = attributes.entries().map(([key, value]) => `${key} = ${value}`);
  return (
    <li>
      <span class="dim">{duration(Math.max(0, time - start))}</span>
      <span>
        <b>{name === "tensor" ? attributes.get("tensor.name") : name}</b>{" "}
        {linked ? (
          <Link to={href("request", { trace: linked, span: attributes.get("span_id") })}>
            {pairs.join(" · ")}
          </Link>
        ) : name === "tensor" ? (
          <span class={hasNonFinite(attributes) ? "bad" : ""}>{describeTensor(attributes)}</span>
        ) : (
          pairs.join(" · ")
        )}
      </span>
    </li>
  );
}

export function hasNonFinite(tensor: Table): boolean {
  return Boolean(tensor.number("tensor.nan_count") || tensor.number("tensor.infinity_count"));
}

export function shortNumber(value: number): string {
  const size = Math.abs(value);
  const isPlain = size === 0 || (size >= 1e-3 && size < 1e5);
  return isPlain ? `${Number(value.toPrecision(4))}` : value.toExponential(1);
}

export function describeTensor(tensor: Table): string {
  const part = (name: string): string => tensor.get(`tensor.${name}`) ?? "";
  const number = (name: string): string => shortNumber(Number(part(name)));
  return [
    `${part("role").endsWith("input") ? "input" : "output"} ${part("dtype")}${part("shape")}`,
    part("mean") && `${number("min")} to ${number("max")}, mean ${number("mean")}`,
    Number(part("nan_count")) > 0 && `${part("nan_count")} NaN`,
    Number(part("infinity_count")) > 0 && `${part("infinity_count")} infinite`,
    part("problem") !== "statistics_only" && part("problem"),
  ]
    .filter(Boolean)
    .join(" · ");
}
