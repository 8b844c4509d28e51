// One request: what became of it, its trace, and what went on around it.

import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { type Report, type Request, spanIdOf, waited } from "../data/report";
import { type Span, spanTitle } from "../data/trace";
import { count, dateTime, duration, money } from "../format";
import { Badges } from "../list/RequestList";
import { callOf, changed, href, Link } from "../route";
import { Tile } from "../Tile";
import { Concurrent, concurrentWith, whomItBeganBehind, whomItWaitedFor } from "./Concurrent";
import { Conversation } from "./Conversation";
import { Counterpart, measureOf, usualFor } from "./Counterpart";
import { Plots } from "./Plots";
import { cacheMiss, Turns } from "./Turns";
import { Waterfall } from "./Waterfall";

interface Props {
  report: Report;
  query: URLSearchParams;
}

export function RequestView({ report, query }: Props): JSX.Element {
  const id = query.get("trace");
  const calls = useMemo(
    () => report.requests.filter((request) => request.trace.id === id && !request.isRepeat),
    [report, id],
  );
  const request = calls.find((call) => callOf(call) === query.get("call")) ?? calls[0];
  const spans = useMemo(() => (request ? spansOf(request) : []), [request]);
  const others = useMemo(() => (request ? concurrentWith(request, report) : []), [request, report]);
  const usual = useMemo(() => request && usualFor(request, report), [request, report]);
  if (!request) {
    return (
      <section class="empty">
        <h1>This trace is not in the report</h1>
        <p>
          It may not have been sampled, or be too old.{" "}
          <Link to={href("requests")}>See the list</Link>
        </p>
      </section>
    );
  }
  const own = spans.find((span) => span.id === spanIdOf(request)) ?? spans[0];
  const context = (
    <div class="beside">
      <Concurrent request={request} others={others} report={report} />
      <Counterpart request={request} usual={usual} />
    </div>
  );
  return (
    <>
      <div class="title">
        <h1>
          <bdi>{request.name}</bdi>
          <Badges request={request} />
        </h1>
        <p class="dim">
          {dateTime(report.origin, request.start)} UTC · trace <code>{request.trace.id}</code>
          {request.id && " · request "}
          {request.id && <code>{request.id}</code>}
        </p>
      </div>
      <Verdicts request={request} spans={spans} others={others} usual={usual} />
      <Figures request={request} />
      <Turns request={request} report={report} />
      {/* One span says less than the requests around it do. */}
      {spans.length === 1 && context}
      <Waterfall {...{ request, calls, spans, query }} own={own} />
      <Plots spans={spans} />
      {spans.length > 1 && context}
      <Conversation spans={own ? [own, ...spans] : spans} />
    </>
  );
}

/** A request that the page has only as a row gets a span made from that. */
function spansOf(request: Request): Span[] {
  const spans = request.trace.spans();
  if (request.part.spans) return spans;
  const { name, start, duration, error: failure, attributes } = request;
  return [
    { id: "", parentId: undefined, name, start, duration, failure, attributes, events: [] },
    ...spans,
  ];
}

function Figures({ request }: { request: Request }): JSX.Element {
  const { firstToken, perToken, inputTokens, cachedTokens, outputTokens, inFlight } = request;
  const cost = request.cost ?? request.estimatedCost;
  return (
    <dl class="tiles">
      <Tile label="Latency">{duration(request.duration)}</Tile>
      {firstToken !== undefined && <Tile label="First token">{duration(firstToken)}</Tile>}
      {perToken !== undefined && <Tile label="Per token">{duration(perToken)}</Tile>}
      {inputTokens !== undefined && (
        <Tile
          label="Tokens in"
          note={cachedTokens !== undefined && `${count(cachedTokens)} cached`}
        >
          {count(inputTokens)}
        </Tile>
      )}
      {outputTokens !== undefined && <Tile label="Tokens out">{count(outputTokens)}</Tile>}
      {cost !== undefined && (
        <Tile label={request.cost === undefined ? "Estimated cost" : "Cost"}>
          {money(cost, request.currency)}
        </Tile>
      )}
      {inFlight !== undefined && (
        <Tile label="Others in flight" note="when it began">
          {count(inFlight)}
        </Tile>
      )}
    </dl>
  );
}

/** The answer comes first. */
function Verdicts(props: {
  request: Request;
  spans: Span[];
  others: Request[];
  usual: Request | undefined;
}): JSX.Element {
  const { request, spans, others, usual } = props;
  const failed = spans.find((span) => span.failure !== undefined);
  const exception = failed?.events.find((event) => event.name === "exception");
  const why = [request.error, failed?.failure, exception?.attributes.get("exception.message")];
  const wait = waited(request);
  const total = request.firstToken ?? request.duration;
  const hasWaited = wait > total / 2 && wait > 0.005;
  const usualTotal = usual?.[measureOf(request)] ?? Infinity;
  return (
    <>
      {failed && (
        <p class="verdict bad">
          <b>{request.error === undefined ? `The span ${failed.name} failed` : "It failed"}:</b>{" "}
          {[...new Set(why.filter(Boolean))].join(" · ") || "no reason was recorded"}
        </p>
      )}
      <FirstNan spans={spans} />
      {cacheMiss(request) && <p class="verdict">{cacheMiss(request)}</p>}
      {hasWaited && (
        <p class="verdict">
          <b>
            It waited {duration(wait)} before the engine began
            {request.firstToken !== undefined && `, of ${duration(total)} to its first token`}.
          </b>{" "}
          {whomItWaitedFor(request, others)}
        </p>
      )}
      {!hasWaited && total > 2 * usualTotal && (
        <p class="verdict">
          <b>
            {request.firstToken === undefined ? "It" : "Its first token"} took {duration(total)},
            where {duration(usualTotal)} is usual.
          </b>{" "}
          {whomItBeganBehind(request, others)}
        </p>
      )}
      {!request.trace.isInFull && (
        <p class="notice">To stay small, the file does not have all the spans of this trace.</p>
      )}
    </>
  );
}

function FirstNan({ spans }: { spans: Span[] }): JSX.Element | null {
  const part = (key: string): string | undefined =>
    spans.map((span) => span.attributes.get(key)).find((value) => value !== undefined);
  const verdict = (name: string): string | undefined => part(`tensor.first_non_finite.${name}`);
  const candidates = part("triton.first_non_finite.candidates");
  if (candidates) {
    return (
      <p class="verdict bad">
        <b>The first NaN or infinity</b> came from one of {candidates}, whose data the trace lacks.
      </p>
    );
  }
  const tensor = verdict("tensor") ?? part("diffusion.first_nan.tensor");
  if (tensor === undefined) return null;
  const span = spans.find((span) => span.id === verdict("span_id"));
  const unread = verdict("unread_before");
  const step = part("diffusion.first_nan.step");
  const stage = `${part("diffusion.first_nan.stage")}${step ? `, step ${step}` : ""}`;
  return (
    <p class="verdict bad">
      <b>The first {verdict("kind") === "infinity" ? "infinity" : "NaN"}</b> is in the{" "}
      {verdict("role") ?? "tensor"} <code>{tensor}</code> of{" "}
      {span ? (
        <Link to={changed({ span: span.id })}>{spanTitle(span)}</Link>
      ) : (
        (verdict("span") ?? stage)
      )}
      {unread && `, or in an earlier tensor that was not read (${unread})`}.
    </p>
  );
}
