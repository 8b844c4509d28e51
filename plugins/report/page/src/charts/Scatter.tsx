// One point for each request, over time.

import { scaleUtc } from "d3-scale";
import type { JSX } from "preact";
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { ownerOf, type Request } from "../data/report";
import { groupBy, type Measure, quantile } from "../data/statistics";
import { duration, isoTime, tickDuration } from "../format";
import { changed, go, requestHref } from "../route";
import { useDrag } from "./drag";
import { Axes, FLOOR, HEIGHT, logScale, logTicks, MARGIN, MIN_SECONDS, useWidth } from "./frame";

const HOVER_PIXELS = 14;
/** From this many requests on, lines show the median and the 99th percentile. */
export const MIN_FOR_LINES = 1000;
const DAY_MS = 86_400_000;

interface Props {
  /** In the order of the measure, and not empty. */
  ranked: Request[];
  measure: Measure;
  label: string;
  origin: number;
}

interface Point {
  request: Request;
  x: number;
  y: number;
}

export function Scatter({ ranked, measure, label, origin }: Props): JSX.Element {
  const [box, width] = useWidth();
  const canvas = useRef<HTMLCanvasElement>(null);
  const [hovered, setHovered] = useState<Point>();

  const { x, y, points, lines } = useMemo(() => {
    const first = ranked.reduce((least, one) => Math.min(least, one.start), Infinity) * 1000;
    const last = ranked.reduce((most, one) => Math.max(most, one.start), -Infinity) * 1000;
    const padding = Math.max((last - first) * 0.02, last > first ? 2 : 1000);
    const x = scaleUtc()
      .domain([origin + first - padding, origin + last + padding])
      .range([MARGIN.left, width - MARGIN.right]);
    const y = logScale(ranked[0]?.[measure] ?? 0, ranked.at(-1)?.[measure] ?? 0);
    y.range([FLOOR, MARGIN.top]);
    const height = (seconds = 0): number => y(Math.max(seconds, MIN_SECONDS));
    const points = ranked.map((request) => ({
      request,
      x: x(origin + request.start * 1000),
      y: height(request[measure]),
    }));
    const step = Math.max(16, (width * 100) / points.length);
    const columns = groupBy(points.length < MIN_FOR_LINES ? [] : points, (point) =>
      Math.floor((point.x - MARGIN.left) / step),
    );
    const line = (share: number): string =>
      [...columns]
        .sort((a, b) => a[0] - b[0])
        .map(([, column]) => {
          const requests = column.map((point) => point.request);
          const middle = column.reduce((sum, point) => sum + point.x, 0) / column.length;
          return `${middle},${height(quantile(requests, measure, share))}`;
        })
        .join(" ");
    return { x, y, points, lines: { median: line(0.5), tail: line(0.99) } };
  }, [ranked, measure, origin, width]);

  const isDark = useIsDark();
  useLayoutEffect(() => draw(canvas.current, points, width), [points, width, isDark]);

  const nearest = (event: PointerEvent): Point | undefined => {
    const { left = 0, top = 0 } = box.current?.getBoundingClientRect() ?? {};
    const [atX, atY] = [event.clientX - left, event.clientY - top];
    let best: Point | undefined;
    let least = HOVER_PIXELS ** 2;
    for (const point of points) {
      const distance = (point.x - atX) ** 2 + (point.y - atY) ** 2;
      if (distance < least) [best, least] = [point, distance];
    }
    return best;
  };
  const timeAt = (pixel: number): string => isoTime(x.invert(pixel).getTime(), 0);
  const { selection, onPointerDown } = useDrag(
    (from, to) => go(changed({ from: timeAt(from), until: timeAt(to) })),
    (event) => {
      const point = nearest(event);
      if (point) go(requestHref(point.request));
    },
  );

  const times = x.ticks(Math.max(2, width / 130));
  const [earlier = 0, later = 0] = (times.length > 1 ? times : x.domain()).map(Number);
  const spacing = times.length > 1 ? later - earlier : (later - earlier) / 10;
  return (
    <div
      class="chart scatter"
      ref={box}
      onPointerDown={onPointerDown}
      onPointerMove={(event) => setHovered(nearest(event))}
      onPointerLeave={() => setHovered(undefined)}
    >
      <canvas ref={canvas} />
      <svg width={width} height={HEIGHT} role="img" aria-label={`${label} over time`}>
        <Axes
          width={width}
          x={times.map((time) => ({ at: x(time), label: timeLabel(time, spacing) }))}
          y={logTicks(y, 6).map((value) => ({ at: y(value), label: tickDuration(value) }))}
        />
        <polyline class="median" points={lines.median} />
        <polyline class="tail" points={lines.tail} />
        {hovered && <circle class="hovered" cx={hovered.x} cy={hovered.y} r={6} />}
      </svg>
      {selection && <i class="selection" style={selection} />}
      {hovered && !selection && (
        <p class="tooltip" style={hovered.x > width / 2 ? { left: "60px" } : { right: "14px" }}>
          <b>{duration(hovered.request[measure])}</b>{" "}
          {[hovered.request.name, ownerOf(hovered.request)?.[1], hovered.request.error]
            .filter(Boolean)
            .join(" · ")}
        </p>
      )}
    </div>
  );
}

function draw(canvas: HTMLCanvasElement | null, points: Point[], width: number): void {
  const context = canvas?.getContext("2d");
  if (!canvas || !context) return;
  canvas.width = width * devicePixelRatio;
  canvas.height = HEIGHT * devicePixelRatio;
  context.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  const isDense = points.length > 2000;
  const isBad = ({ request }: Point): boolean =>
    request.error !== undefined || request.trace.hasNan;
  // The bad ones come last, so that nothing covers them.
  for (const bad of [false, true]) {
    context.fillStyle = style.getPropertyValue(bad ? "--bad" : "--accent");
    context.globalAlpha = !isDense ? 0.7 : bad ? 0.6 : 0.25;
    for (const { x, y } of points.filter((point) => isBad(point) === bad)) {
      if (isDense) {
        context.fillRect(x - 1, y - 1, 2, 2);
      } else {
        context.beginPath();
        context.arc(x, y, points.length > 300 ? 2 : 3.5, 0, 2 * Math.PI);
        context.fill();
      }
    }
  }
}

function timeLabel(time: Date, spacing: number): string {
  const text = time.toISOString();
  if (spacing >= DAY_MS) return text.slice(0, 10);
  if (spacing >= DAY_MS / 8) return text.slice(5, 16).replace("T", " ");
  return text.slice(11, spacing >= 60_000 ? 16 : spacing >= 1000 ? 19 : 23);
}

function useIsDark(): boolean {
  const scheme = useMemo(() => matchMedia("(prefers-color-scheme: dark)"), []);
  const [isDark, setDark] = useState(scheme.matches);
  useEffect(() => {
    const follow = (): void => setDark(scheme.matches);
    scheme.addEventListener("change", follow);
    return () => scheme.removeEventListener("change", follow);
  }, [scheme]);
  return isDark;
}
