// A trace's spans as a tree with time bars, beside the details of the chosen one.

import { scaleLinear } from "d3-scale";
import type { JSX } from "preact";
import { useEffect, useMemo, useRef } from "preact/hooks";
import { useDrag } from "../charts/drag";
import { phasesOf, type Request, spanIdOf } from "../data/report";
import { groupBy } from "../data/statistics";
import { type Span, shownTime, spanTitle } from "../data/trace";
import { count, duration, tickDuration } from "../format";
import { moveFocus } from "../keys";
import { Bar, Legend, type Window } from "../PhaseBar";
import { changed, Link, replace } from "../route";
import { SpanDetails } from "./SpanDetails";

const MAX_ROWS = 1000;
const MAX_INDENT = 12;
const MAX_EVENT_MARKS = 50;
/** Of the whole trace. */
const MIN_ZOOM = 1e-7;

interface Props {
  request: Request;
  /** The trace's requests. */
  calls: Request[];
  spans: Span[];
  /** The request's own. */
  own: Span | undefined;
  query: URLSearchParams;
}

export function Waterfall({ request, calls, spans, own, query }: Props): JSX.Element {
  const rows = useMemo(() => inTreeOrder(spans), [spans]);
  const whole = useMemo(() => extent(spans), [spans]);
  const callOfSpan = new Map([...calls, request].map((call) => [spanIdOf(call) ?? "", call]));
  const chosen = spans.find((span) => span.id === query.get("span")) ?? own;

  const [from, to] = readZoom(query.get("zoom"));
  const window = {
    start: whole.start + from * whole.duration,
    duration: (to - from) * whole.duration,
  };
  /** The arguments are shares of what is shown now. */
  const zoom = (left: number, right: number): void => {
    const length = Math.min(1, Math.max(MIN_ZOOM, (right - left) * (to - from)));
    const start = Math.min(1 - length, Math.max(0, from + left * (to - from)));
    const shares = [start, start + length].map((share) => Number(share.toFixed(9)));
    replace(changed({ zoom: length === 1 ? undefined : shares.join("-") }));
  };
  const zoomTo = (span: Span): void => {
    const { start, duration } = shownTime(span);
    const share = (time: number): number => (time - window.start) / window.duration;
    zoom(share(start - 0.05 * duration), share(start + 1.05 * duration));
  };
  const moves: [key: string, label: string, symbol: string, move: () => void][] = [
    ["w", "Zoom in", "+", () => zoom(0.25, 0.75)],
    ["s", "Zoom out", "−", () => zoom(-0.5, 1.5)],
    ["a", "Earlier", "←", () => zoom(-0.25, 0.75)],
    ["d", "Later", "→", () => zoom(0.25, 1.25)],
    ["f", "Fit the chosen span", "Fit span", () => chosen && zoomTo(chosen)],
    ["0", "Show the whole trace", "All", () => replace(changed({ zoom: undefined }))],
  ];
  const onKeyDown = (event: KeyboardEvent): void => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    moves.find(([key]) => key === event.key)?.[3]();
    const target = moveFocus(event, "a.row")?.getAttribute("href");
    if (target) replace(target);
  };
  const drag = useDrag((left, right, width) => zoom(left / width, right / width));

  const list = useRef<HTMLDivElement>(null);
  useEffect(() => reveal(list.current), [chosen]);
  const position = rows.findIndex(({ span }) => span === chosen);
  const first = position < MAX_ROWS ? 0 : position - MAX_ROWS / 2;
  const offset = window.start - whole.start;
  const axis = scaleLinear([offset, offset + window.duration], [0, 100]);

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: the keys come from its links and buttons.
    <section class="trace" onKeyDown={onKeyDown}>
      <div class="heading">
        <h2>Trace</h2>
        <Legend requests={calls} />
        <span class="buttons">
          {moves.map(([key, label, symbol, move]) => (
            <button
              key={key}
              type="button"
              aria-label={label}
              title={`${label} (${key})`}
              onClick={move}
            >
              {symbol}
            </button>
          ))}
        </span>
      </div>
      <div class="waterfall" ref={list}>
        <div class="row ruler">
          <span class="dim">Drag on the axis to zoom</span>
          <span class="track" onPointerDown={drag.onPointerDown}>
            {axis.ticks(4).map((tick) => (
              <span key={tick} style={{ left: `${axis(tick)}%` }}>
                {tickDuration(tick)}
              </span>
            ))}
            {drag.selection && <i class="selection" style={drag.selection} />}
          </span>
        </div>
        {rows.slice(first, first + MAX_ROWS).map(({ span, depth }) => {
          const call = callOfSpan.get(span.id);
          return (
            <Link
              key={span.id}
              to={changed({ span: span.id })}
              class="row"
              aria-current={span === chosen ? "true" : undefined}
            >
              <span class="label" style={{ paddingLeft: `${Math.min(depth, MAX_INDENT) * 0.8}em` }}>
                <bdi class={isBad(span) ? "bad" : ""}>{spanTitle(span)}</bdi>
                <span class="dim">{duration(shownTime(span).duration)}</span>
              </span>
              <span class="lane">
                <Bar
                  time={shownTime(span)}
                  window={window}
                  phases={call && phasesOf(call)}
                  hasFailed={isBad(span)}
                />
                <EventMarks span={span} window={window} />
              </span>
            </Link>
          );
        })}
      </div>
      {rows.length > MAX_ROWS && (
        <p class="dim">
          {count(MAX_ROWS)} of {count(rows.length)} spans are shown.{" "}
          <Link to={changed({ span: (rows[first + MAX_ROWS] ?? rows[0])?.span.id })}>Go on</Link>
        </p>
      )}
      {chosen && <SpanDetails span={chosen} />}
    </section>
  );
}

function EventMarks({ span, window }: { span: Span; window: Window }): JSX.Element {
  const marks = span.events
    .map((event) => ({ event, share: (event.time - window.start) / window.duration }))
    .filter(({ event, share }) => event.name !== "link" && share >= 0 && share <= 1);
  return (
    <>
      {marks.slice(0, MAX_EVENT_MARKS).map(({ event, share }) => (
        <i class="event" title={event.name} style={{ left: `${100 * share}%` }} />
      ))}
    </>
  );
}

function isBad(span: Span): boolean {
  const hasNan = span.events.some(
    (event) => (event.attributes.number("tensor.nan_count") ?? 0) > 0,
  );
  return span.failure !== undefined || hasNan;
}

/** Scrolls the list, and not the page, to its chosen row. */
function reveal(list: HTMLElement | null): void {
  const row = list?.querySelector<HTMLElement>("[aria-current]");
  if (!list || !row) return;
  const top = row.offsetTop - list.scrollTop;
  if (top < row.offsetHeight || top > list.clientHeight - row.offsetHeight) {
    list.scrollTop = row.offsetTop - list.clientHeight / 2;
  }
}

function readZoom(text: string | null): [number, number] {
  const [from = 0, to = 1] = text?.split(/(?<!e)-/).map(Number) ?? [];
  return from >= 0 && from < to && to <= 1 ? [from, to] : [0, 1];
}

function extent(spans: Span[]): Window {
  const times = [...spans, ...spans.map(shownTime)];
  const start = times.reduce((least, time) => Math.min(least, time.start), Infinity);
  const end = times.reduce((most, time) => Math.max(most, time.start + time.duration), start);
  return { start, duration: Math.max(end - start, 1e-9) };
}

/** Depth first, and siblings by their starts. */
function inTreeOrder(spans: Span[]): { span: Span; depth: number }[] {
  const ids = new Set(spans.map((span) => span.id));
  const latestFirst = spans.toSorted((a, b) => a.start - b.start).reverse();
  const children = groupBy(latestFirst, ({ parentId }) =>
    parentId !== undefined && ids.has(parentId) ? parentId : undefined,
  );
  const stack = (children.get(undefined) ?? []).map((span) => ({ span, depth: 0 }));
  const rows = [];
  for (let row = stack.pop(); row; row = stack.pop()) {
    rows.push(row);
    for (const span of children.get(row.span.id) ?? []) stack.push({ span, depth: row.depth + 1 });
  }
  return rows;
}
