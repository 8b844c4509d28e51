// The requests that ran at the same time.

import type { JSX } from "preact";
import { end, ownerOf, type Report, type Request, waited } from "../data/report";
import { groupBy } from "../data/statistics";
import { count, duration, plural } from "../format";
import { RequestBar } from "../PhaseBar";
import { Link, requestHref } from "../route";

const MAX_ROWS = 14;
const MAX_OWNERS = 3;

export function concurrentWith(request: Request, report: Report): Request[] {
  const overlaps = (other: Request): boolean =>
    other.start < end(request) && end(other) > request.start;
  const isAlike = (other: Request): boolean =>
    !other.isRepeat && other.isEnclosing === request.isEnclosing;
  return report.requests.filter((other) => other !== request && isAlike(other) && overlaps(other));
}

/** A sentence on those that the model served during the request's wait. */
export function whomItWaitedFor(request: Request, others: Request[]): string {
  const waitEnd = request.start + waited(request);
  const served = others.filter(
    (other) => other.model === request.model && other.start + waited(other) < waitEnd,
  );
  if (served.length === 0) return whomItBeganBehind(request, others);
  return `Meanwhile the model served ${plural(served.length, "other request")}${whose(served)}.`;
}

/** For a request whose engine has not said how long it waited. */
export function whomItBeganBehind(request: Request, others: Request[]): string {
  const ahead = others.filter(
    (other) => other.model === request.model && other.start < request.start,
  );
  const inFlight = request.inFlight ?? 0;
  return inFlight > 0 ? `It began with ${plural(inFlight, "other")} in flight${whose(ahead)}.` : "";
}

function whose(requests: Request[]): string {
  const owners = [...groupBy(requests, (other) => ownerOf(other)?.join(" = "))]
    .filter(([owner]) => owner !== undefined)
    .sort((a, b) => b[1].length - a[1].length)
    .slice(0, MAX_OWNERS)
    .map(([owner, own]) => `${count(own.length)} of ${owner}`);
  return owners.length > 0 ? `: ${owners.join(", ")}` : "";
}

interface Props {
  request: Request;
  others: Request[];
  report: Report;
}

export function Concurrent({ request, others, report }: Props): JSX.Element {
  const overlap = (other: Request): number =>
    Math.min(end(other), end(request)) - Math.max(other.start, request.start);
  const isSameModel = (other: Request): number => Number(other.model === request.model);
  const closest = others
    .toSorted((a, b) => isSameModel(b) - isSameModel(a) || overlap(b) - overlap(a))
    .slice(0, MAX_ROWS);
  const shown = [request, ...closest].sort((a, b) => a.start - b.start);
  // Far longer requests are cut off, so that this one stays readable.
  const start = Math.max(shown[0]?.start ?? 0, request.start - request.duration);
  const until = Math.min(Math.max(...shown.map(end)), end(request) + request.duration);
  const window = { start, duration: Math.max(until - start, 1e-9) };
  const isPartial = report.isSample || report.leftOut.requests > 0;

  return (
    <section class="concurrent">
      <h2>
        At the same time
        <small>
          {others.length === 0 ? "No other request" : plural(others.length, "other request")}
          {isPartial && " in this sample"}
          {others.length > MAX_ROWS && `, of which ${MAX_ROWS} are shown`}
        </small>
      </h2>
      {others.length > 0 &&
        shown.map((one) => (
          <Link
            key={requestHref(one)}
            to={requestHref(one)}
            class="row"
            title={one.name}
            aria-current={one === request ? "true" : undefined}
          >
            <span class="label">
              <bdi>
                {one === request && "This one · "}
                {ownerOf(one)?.[1] ?? one.name}
              </bdi>
              <span class="dim">{duration(one.duration)}</span>
            </span>
            <RequestBar request={one} window={window} />
          </Link>
        ))}
      {others.length > 0 && shown.every((one) => one.owner === undefined) && (
        <p class="dim">
          To see whose requests these are, give them a <code>tenant.id</code> with the plugin{" "}
          <code>attributes</code>.
        </p>
      )}
    </section>
  );
}
