// The requests that the filters admit, a page at a time.

import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { counted, ownerOf, type Request } from "../data/report";
import { FilterBar, FilterChips, type ViewProps } from "../FilterBar";
import { count, dateTime, duration, money, plural } from "../format";
import { moveFocus } from "../keys";
import { Coverage } from "../overview/Overview";
import { Legend, RequestBar } from "../PhaseBar";
import { changed, Link, requestHref } from "../route";

const PAGE_SIZE = 100;

type SortKey = (typeof NUMBERS)[number]["key"] | "start" | "name";

/** `minor` columns give way on a narrow screen. */
const NUMBERS = [
  { key: "duration", label: "Latency", show: duration, minor: false },
  { key: "firstToken", label: "First token", show: duration, minor: false },
  { key: "perToken", label: "Per token", show: duration, minor: true },
  { key: "inFlight", label: "In flight", show: count, minor: true },
  { key: "inputTokens", label: "Tokens in", show: count, minor: true },
  { key: "outputTokens", label: "Out", show: count, minor: true },
  { key: "cost", label: "Cost", show: money, minor: true },
] as const;

export function RequestList(props: ViewProps): JSX.Element {
  const { report, requests, filters, query } = props;
  const sort = query.get("sort") ?? "-start";
  const sorted = useMemo(() => sortBy(requests, sort), [requests, sort]);
  const calls = useMemo(() => counted(sorted).length, [sorted]);
  const pages = Math.max(1, Math.ceil(sorted.length / PAGE_SIZE));
  const page = Math.min(pages, Math.max(1, Math.trunc(Number(query.get("page"))) || 1));
  const shown = sorted.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE);
  const columns = useMemo(
    () => NUMBERS.filter(({ key }) => report.requests.some((one) => one[key] !== undefined)),
    [report],
  );
  const longest = Math.max(1e-9, ...shown.map((request) => request.duration));
  const isOneDay =
    new Set(shown.map((one) => dateTime(report.origin, one.start).slice(0, 10))).size < 2;

  const heading = (key: SortKey, label: string, classes: string): JSX.Element => {
    const order = sort === key ? "ascending" : sort === `-${key}` ? "descending" : undefined;
    return (
      <th key={key} class={classes} aria-sort={order}>
        <Link to={changed({ sort: order === "descending" ? key : `-${key}` })}>{label}</Link>
      </th>
    );
  };
  return (
    <>
      <FilterBar {...props} />
      <FilterChips filters={filters} />
      <Coverage report={report} />
      <section>
        <div class="heading">
          <h1 aria-live="polite">
            {plural(calls, "request")}
            {calls < sorted.length && ` and ${plural(sorted.length - calls, "whole trace")}`}
          </h1>
          <span class="minor">
            <Legend requests={shown} />
          </span>
        </div>
        {shown.length === 0 ? (
          <p class="dim">No request matches. Remove a filter to see more.</p>
        ) : (
          <div class="scrolling">
            <table class="requests" onKeyDown={(event) => moveFocus(event, "a.open")}>
              <thead>
                <tr>
                  {heading("start", "Start, UTC", "text minor")}
                  {heading("name", "Request", "text")}
                  <th class="minor">
                    <span class="unseen">Phases</span>
                  </th>
                  {columns.map(({ key, label, minor }) =>
                    heading(key, label, minor ? "minor" : ""),
                  )}
                </tr>
              </thead>
              <tbody>
                {shown.map((request) => (
                  <tr key={requestHref(request)}>
                    <td class="text minor dim">
                      {dateTime(report.origin, request.start).slice(isOneDay ? 11 : 0)}
                    </td>
                    <td class="text name">
                      <Link to={requestHref(request)} class="open">
                        {request.name}
                      </Link>
                      <Badges request={request} />
                    </td>
                    <td class="minor phases">
                      <RequestBar
                        request={request}
                        window={{ start: request.start, duration: longest }}
                      />
                    </td>
                    {columns.map(({ key, show, minor }) => (
                      <td key={key} class={minor ? "minor" : ""}>
                        {show(request[key], request.currency)}
                      </td>
                    ))}
                  </tr>
                ))}
              </tbody>
            </table>
          </div>
        )}
        {pages > 1 && (
          <nav class="pages" aria-label="Pages">
            {page > 1 && <Link to={changed({ page: `${page - 1}` })}>Previous</Link>}
            <span class="dim">
              Page {count(page)} of {count(pages)}
            </span>
            {page < pages && <Link to={changed({ page: `${page + 1}` })}>Next</Link>}
          </nav>
        )}
      </section>
    </>
  );
}

export function Badges({ request }: { request: Request }): JSX.Element {
  const owner = ownerOf(request);
  return (
    <>
      {owner && (
        <bdi class="badge" title={owner[0]}>
          {owner[1]}
        </bdi>
      )}
      {request.error !== undefined && <bdi class="badge bad">{request.error}</bdi>}
      {request.trace.hasNan && <span class="badge bad">NaN</span>}
      {request.isEnclosing && <span class="badge">whole trace</span>}
      {request.isUnfinished && <span class="badge">unfinished</span>}
    </>
  );
}

/** A leading `-` reverses the order. Requests without the value come last either way. */
function sortBy(requests: Request[], sort: string): Request[] {
  const key = sort.replace(/^-/, "") as SortKey;
  const sign = sort.startsWith("-") ? -1 : 1;
  const compare = (first: Request, second: Request): number => {
    const [a, b] = [first[key], second[key]];
    if (a === undefined || b === undefined)
      return Number(a === undefined) - Number(b === undefined);
    return a < b ? -sign : a > b ? sign : 0;
  };
  return requests.filter((request) => !request.isRepeat).sort(compare);
}
