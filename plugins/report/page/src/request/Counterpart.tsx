// A request beside the usual one of its kind.

import type { JSX } from "preact";
import { phasesOf, type Report, type Request } from "../data/report";
import { groupBy, quantile, rankBy } from "../data/statistics";
import { shownTime } from "../data/trace";
import { count, duration } from "../format";
import { RequestBar, Swatch } from "../PhaseBar";
import { Link, requestHref } from "../route";

const MAX_SPAN_NAMES = 10;

interface Props {
  request: Request;
  usual: Request | undefined;
}

export function Counterpart({ request, usual }: Props): JSX.Element {
  if (!usual) {
    return (
      <section>
        <h2>
          The usual request<small>No other request of this kind has succeeded</small>
        </h2>
      </section>
    );
  }
  const longest = Math.max(request.duration, usual.duration, 1e-9);
  const [own, others] = [partsOf(request), partsOf(usual)];
  const names = new Set([...own.keys(), ...others.keys()]);
  const figures = [
    ["Tokens in", request.inputTokens, usual.inputTokens],
    ["Tokens out", request.outputTokens, usual.outputTokens],
    ["Others in flight", request.inFlight, usual.inFlight],
  ] as const;
  const bar = (one: Request, label: string): JSX.Element => (
    <Link to={requestHref(one)} class="row">
      <span class="label">
        <span>{label}</span>
        <span class="dim">{duration(one.duration)}</span>
      </span>
      <RequestBar request={one} window={{ start: one.start, duration: longest }} />
    </Link>
  );
  return (
    <section class="counterpart">
      <h2>
        The usual request
        <small>
          The median of its kind, by {measureOf(request) === "duration" ? "latency" : "first token"}
        </small>
      </h2>
      {bar(request, "This one")}
      {bar(usual, "Usual")}
      <table>
        <thead>
          <tr>
            <td />
            <th>This one</th>
            <th>Usual</th>
          </tr>
        </thead>
        <tbody>
          {[...names].map((name) => {
            const extra = (own.get(name) ?? 0) - (others.get(name) ?? 0);
            const isLonger =
              request.duration > usual.duration &&
              extra > Math.max(0.25 * request.duration, others.get(name) ?? 0);
            return (
              <tr key={name}>
                <th class="text" scope="row">
                  {request.phaseNames.includes(name) && <Swatch phase={name} />}
                  {name}
                </th>
                <td class={isLonger ? "longer" : ""}>{duration(own.get(name))}</td>
                <td>{duration(others.get(name))}</td>
              </tr>
            );
          })}
          {figures
            .filter(([, ours]) => ours !== undefined)
            .map(([label, ours, theirs]) => (
              <tr key={label}>
                <th class="text" scope="row">
                  {label}
                </th>
                <td>{count(ours)}</td>
                <td>{count(theirs)}</td>
              </tr>
            ))}
        </tbody>
      </table>
    </section>
  );
}

export function measureOf(request: Request): "duration" | "firstToken" {
  return request.firstToken === undefined ? "duration" : "firstToken";
}

/** Without phases only spans can be compared, so it is then the nearest to the median that has those. */
export function usualFor(request: Request, report: Report): Request | undefined {
  const isAlike = (other: Request): boolean =>
    other !== request &&
    other.model === request.model &&
    other.name === request.name &&
    other.error === undefined &&
    !other.trace.hasNan;
  const measure = measureOf(request);
  const ranked = rankBy(report.requests.filter(isAlike), measure);
  const median = quantile(ranked, measure, 0.5) ?? 0;
  const inFull = ranked.filter((other) => other.part.spans);
  const candidates = request.phaseNames.length === 0 && inFull.length > 0 ? inFull : ranked;
  const distance = (other: Request): number => Math.abs((other[measure] ?? 0) - median);
  return candidates.toSorted((a, b) => distance(a) - distance(b))[0];
}

/** Seconds by phase, or else by the names of the longest spans. */
function partsOf(request: Request): Map<string, number> {
  const phases = phasesOf(request);
  if (phases.length > 0) return new Map(phases.map(({ name, seconds }) => [name, seconds]));
  const inner = request.trace.spans().filter((span) => span.name !== request.name);
  const sums = [...groupBy(inner, (span) => span.name)].map(([name, spans]): [string, number] => [
    name,
    spans.reduce((sum, span) => sum + shownTime(span).duration, 0),
  ]);
  return new Map(sums.sort((a, b) => b[1] - a[1]).slice(0, MAX_SPAN_NAMES));
}
