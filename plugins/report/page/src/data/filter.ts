// The filters, as they stand in the URL.

import { count, duration } from "../format";
import type { Condition, SlowGroup } from "./records";
import type { Report, Request } from "./report";
import type { Span, Trace } from "./trace";

export const ATTRIBUTE = "attr.";

export interface Filter {
  key: string;
  label: string;
  admits: (request: Request) => boolean;
}

const NUMBERS = {
  duration: ["duration", duration],
  firstToken: ["first token", duration],
  perToken: ["time per token", duration],
  inputTokens: ["input tokens", count],
  inFlight: ["others in flight", count],
} as const;

export function filtersOf(query: URLSearchParams, report: Report): Filter[] {
  return [...query].flatMap(([key, value]) => {
    const filter = readFilter(key, value, report);
    return filter ? { key, label: filter[0], admits: filter[1] } : [];
  });
}

export function applyFilters(filters: Filter[], report: Report): Request[] {
  return report.requests.filter((request) => filters.every(({ admits }) => admits(request)));
}

function readFilter(
  key: string,
  value: string,
  report: Report,
): [string, Filter["admits"]] | undefined {
  if (key.startsWith(ATTRIBUTE)) {
    const name = key.slice(ATTRIBUTE.length);
    return [`${name} = ${value}`, (request) => request.attributes.get(name) === value];
  }
  const [side, name = ""] = key.split(".");
  if ((side === "min" || side === "max") && Object.hasOwn(NUMBERS, name)) {
    const field = name as keyof typeof NUMBERS;
    const [label, show] = NUMBERS[field];
    const limit = Number(value);
    return side === "min"
      ? [`${label} ≥ ${show(limit)}`, (request) => (request[field] ?? Number.NaN) >= limit]
      : [`${label} < ${show(limit)}`, (request) => (request[field] ?? Number.NaN) < limit];
  }
  const instant = (Date.parse(`${value}Z`) - report.origin) / 1000;
  switch (key) {
    case "q":
      return [`“${value}”`, searchFor(value)];
    case "model":
      return [`model ${value}`, (request) => request.model === value];
    case "from":
      return [`from ${value.replace("T", " ")}`, (request) => request.start >= instant];
    case "until":
      return [`until ${value.replace("T", " ")}`, (request) => request.start < instant];
    case "outcome":
      return value === "nan"
        ? ["NaN or infinity", (request) => request.trace.hasNan]
        : [value, (request) => (request.error !== undefined) === (value === "failed")];
    case "slower": {
      const [fixed = 0, perToken = 0] = value.split(",").map(Number);
      return [
        `not streamed, and at least ${duration(fixed)} + ${duration(perToken)} a token`,
        ({ firstToken, duration, outputTokens = Number.NaN }) =>
          firstToken === undefined && duration >= fixed + perToken * outputTokens,
      ];
    }
    case "cache":
      return [
        "missed the prompt cache",
        (request) => (request.cachedTokens ?? Number.NaN) < (request.inputTokens ?? 0) / 2,
      ];
    default:
      return undefined;
  }
}

/** Every word must be somewhere in the request, or in its spans if the page has those. */
function searchFor(text: string): Filter["admits"] {
  const words = text.toLowerCase().split(/\s+/);
  return (request) => {
    const own = [request.trace.id, request.id, request.name, request.model, request.error];
    const ownText = own.join("\n").toLowerCase();
    return words.every(
      (word) =>
        ownText.includes(word) ||
        textOf(request.attributes, pairs).includes(word) ||
        textOf(request.trace, traceText).includes(word),
    );
  };
}

const searchTexts = new WeakMap<object, string>();

function textOf<T extends object>(source: T, write: (source: T) => string): string {
  const text = searchTexts.get(source) ?? write(source).toLowerCase();
  searchTexts.set(source, text);
  return text;
}

function pairs(table: Request["attributes"]): string {
  return table.keys.map((key, index) => `${key}=${table.values[index]}`).join("\n");
}

function traceText(trace: Trace): string {
  const texts = (span: Span): (string | undefined)[] => [
    span.id,
    span.name,
    span.failure,
    ...span.attributes.values,
    ...span.events.flatMap((event) => event.attributes.values),
  ];
  return trace.spans().flatMap(texts).join("\n");
}

/** The filters that show a slow group. */
export function ofSlowGroup(model: string, group: SlowGroup): Record<string, string> {
  const filters = { model, outcome: "succeeded" };
  // The plugin keeps seven digits, and the page has microseconds.
  const floor = (seconds: number): number => Math.floor(seconds * (1 - 1e-5) * 1e6) / 1e6;
  const { measure, at_least: least, and_per_token: perToken } = group;
  return measure === "durationForLength"
    ? { ...filters, slower: `${floor(least)},${floor(perToken)}`, sort: "-duration" }
    : { ...filters, [`min.${measure}`]: `${floor(least)}`, sort: `-${measure}` };
}

export function ofCondition(condition: Condition | null): Record<string, string> {
  if (condition === null) return {};
  switch (condition.kind) {
    case "attribute":
      return { [ATTRIBUTE + condition.value[0]]: condition.value[1] };
    case "cacheMiss":
      return { cache: "miss" };
    default:
      return { [`min.${condition.kind}`]: `${condition.value}` };
  }
}
