// Reads the page's records into requests.

import { cached, Dictionary, type Table } from "./dictionary";
import type { Explanation, LeftOut, PageRecord, Row } from "./records";
import { ENCLOSING, NAN, REPEAT, UNFINISHED } from "./records";
import { type Part, Trace } from "./trace";
import { readTurn, type Turn } from "./turn";

/** A call of a model, or a whole trace that has none. Times are in seconds. */
export interface Request {
  trace: Trace;
  part: Part;
  /** Its span's index in its part. */
  span: number;
  name: string;
  /** Its model, or its name if it has none. */
  model: string;
  id: string | undefined;
  /** From the report's origin. */
  start: number;
  duration: number;
  firstToken: number | undefined;
  perToken: number | undefined;
  phaseNames: string[];
  phaseMicros: number[];
  /** How many others were in flight for its model when it began. */
  inFlight: number | undefined;
  inputTokens: number | undefined;
  outputTokens: number | undefined;
  cachedTokens: number | undefined;
  cost: number | undefined;
  estimatedCost: number | undefined;
  currency: string | undefined;
  error: string | undefined;
  isUnfinished: boolean;
  /** Another row stands for the request. Only its tokens and cost count. */
  isRepeat: boolean;
  /** It is a whole trace around calls that have their own rows, such as an agent's run. */
  isEnclosing: boolean;
  /** How many requests it stands for. */
  weight: number;
  attributes: Table;
  /** The position of the attribute that says whose request it is. */
  owner: number | undefined;
  turn: Turn | undefined;
}

export interface Report {
  /** Unix time in milliseconds. Counting from it keeps nanoseconds within a double. */
  origin: number;
  /** By their starts, with the repeats. */
  requests: Request[];
  explanations: Explanation[];
  /** Whether the host chose these traces from more, and whether it did not always say from how many. */
  isSample: boolean;
  hasUnknownWeights: boolean;
  leftOut: LeftOut;
  /** How many traces the host no longer keeps, on the page of its recent ones. */
  forgotten: number;
}

export function readReport(page: Document): Report {
  const records: PageRecord[] = JSON.parse(page.getElementById("records")?.textContent ?? "");
  const report: Report = {
    origin: 0,
    requests: [],
    explanations: [],
    isSample: false,
    hasUnknownWeights: false,
    leftOut: { requests: 0, models: null },
    forgotten: 0,
  };
  const traces = new Map<string, Trace>();
  const explanations = new Map<string, Explanation>();
  let dictionary: Dictionary | undefined;
  let parts: Part[] = [];
  let micros = 0;
  let leftOutBefore = 0;

  for (const record of records) {
    if (record === "start") {
      dictionary = new Dictionary();
      parts = [];
      micros = 0;
      leftOutBefore = report.leftOut.requests;
    } else if (!dictionary) {
      // It was meant for a file that was rotated away at that moment.
      report.leftOut.requests += "t" in record ? 1 : 0;
    } else if ("d" in record) {
      dictionary.define(record.d);
    } else if ("t" in record) {
      const [id, microsAfterLast, weight, stride, rows] = record.t;
      micros += microsAfterLast;
      if (traces.size === 0) report.origin = Math.floor(micros / 1000);
      const trace = cached(traces, id, () => new Trace(id));
      const part = { trace, start: (micros - report.origin * 1000) / 1e6, dictionary };
      trace.parts.push(part);
      parts.push(part);
      report.isSample ||= weight !== 1;
      report.hasUnknownWeights ||= weight === null;
      for (const row of rows) report.requests.push(readRow(row, part, (weight ?? 1) * stride));
    } else if ("s" in record) {
      const part = parts[record.s[0]];
      if (part) part.spans = record.s[1];
    } else if ("forgotten" in record) {
      report.forgotten = record.forgotten;
    } else if ("findings" in record) {
      explanations.set(record.findings.model, record.findings);
    } else {
      report.leftOut = { ...record.leftOut, requests: leftOutBefore + record.leftOut.requests };
    }
  }
  report.requests.sort((a, b) => a.start - b.start);
  report.explanations = [...explanations.values()];
  showOrphans(report.requests);
  deriveLoads(report.requests);
  return report;
}

function readRow(row: Row, part: Part, weight: number): Request {
  const [span, flags, name, model, start, duration, attributes, owner, inFlight, ...more] = row;
  const [phaseNames, phaseMicros, turn, id, input, output, cachedTokens, ...rest] = more;
  const [firstToken, perToken, cost, currency, error, estimatedCost] = rest;
  const { trace, dictionary } = part;
  trace.hasNan ||= (flags & NAN) !== 0;
  return {
    trace,
    part,
    span,
    name: dictionary.text(name),
    model: dictionary.text(model ?? name),
    id: id ?? undefined,
    start: part.start + start / 1e6,
    duration: duration / 1e6,
    firstToken: firstToken == null ? undefined : firstToken / 1e6,
    perToken: perToken == null ? undefined : perToken / 1e6,
    phaseNames: dictionary.texts(phaseNames),
    phaseMicros,
    inFlight: inFlight ?? undefined,
    inputTokens: input ?? undefined,
    outputTokens: output ?? undefined,
    cachedTokens: cachedTokens ?? undefined,
    cost: cost ?? undefined,
    estimatedCost: estimatedCost ?? undefined,
    currency: dictionary.optional(currency),
    error: dictionary.optional(error),
    isUnfinished: (flags & UNFINISHED) !== 0,
    isRepeat: (flags & REPEAT) !== 0,
    isEnclosing: (flags & ENCLOSING) !== 0,
    weight,
    attributes: dictionary.table(attributes),
    owner: owner ?? undefined,
    turn: turn == null ? undefined : readTurn(turn, part.start + start / 1e6, dictionary),
  };
}

/** A part of a trace whose request has not come could otherwise not be opened. */
function showOrphans(requests: Request[]): void {
  const isFragment = (request: Request): boolean =>
    request.isRepeat && request.inputTokens === undefined && request.outputTokens === undefined;
  const fragments = requests.filter(isFragment);
  if (fragments.length === 0) return;
  const shown = new Set(requests.filter((one) => !one.isRepeat).map((one) => one.trace));
  for (const fragment of fragments) {
    if (shown.has(fragment.trace)) continue;
    shown.add(fragment.trace);
    fragment.isRepeat = false;
    fragment.isUnfinished = true;
  }
}

/** For the models whose source has not recorded the requests in flight, as the plugin does. */
function deriveLoads(requests: Request[]): void {
  const recorded = new Set<string>();
  for (const { model, inFlight } of requests) if (inFlight !== undefined) recorded.add(model);
  const byModel = new Map<string, Request[]>();
  for (const request of requests) {
    if (!request.isRepeat && !recorded.has(request.model)) {
      cached(byModel, request.model, () => []).push(request);
    }
  }
  for (const ofModel of byModel.values()) {
    const byEnd = ofModel.toSorted((a, b) => end(a) - end(b)).values();
    let next = byEnd.next().value;
    let open = 0;
    for (const request of ofModel) {
      for (; next && end(next) <= request.start; next = byEnd.next().value) open -= next.weight;
      request.inFlight = Math.max(0, Math.round(open));
      open += request.weight;
    }
  }
}

export function end(request: Request): number {
  return request.start + request.duration;
}

export interface Phase {
  name: string;
  seconds: number;
}

export function phasesOf(request: Request): Phase[] {
  return request.phaseNames.map((name, index) => ({
    name,
    seconds: (request.phaseMicros[index] ?? 0) / 1e6,
  }));
}

/** The seconds before the engine began to work on it, as far as the engine has said. */
export function waited(request: Request): number {
  const waits = phasesOf(request).filter(({ name }) => name === "wait" || name === "queue");
  return waits.reduce((sum, { seconds }) => sum + seconds, 0);
}

export function ownerOf({ attributes, owner }: Request): [string, string] | undefined {
  return owner === undefined ? undefined : attributes.entries()[owner];
}

export function spanIdOf(request: Request): string | undefined {
  return request.part.spans?.[request.span]?.[0];
}

/** Without the traces that enclose calls, so that each request counts once, unless there are only those. */
export function counted(requests: Request[]): Request[] {
  const calls = requests.filter((request) => !request.isEnclosing);
  return calls.length > 0 ? calls : requests;
}
