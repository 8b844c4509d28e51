// What the charts share: their size, their margins and their axes.

import { type ScaleLogarithmic, scaleLog } from "d3-scale";
import type { JSX, RefObject } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";

const MIN_WIDTH = 200;
export const HEIGHT = 190;
export const MARGIN = { left: 54, right: 14, top: 10, bottom: 24 };
export const FLOOR = HEIGHT - MARGIN.bottom;
/** Shorter times are drawn as this, since the axes are logarithmic. */
export const MIN_SECONDS = 1e-6;

export interface Tick {
  at: number;
  label: string;
}

export function useWidth(): [RefObject<HTMLDivElement | null>, number] {
  const box = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(MIN_WIDTH);
  useLayoutEffect(() => {
    const element = box.current;
    if (!element) return;
    setWidth(element.clientWidth);
    const observer = new ResizeObserver(() => setWidth(element.clientWidth));
    observer.observe(element);
    return () => observer.disconnect();
  }, []);
  // A chart has no width while it is hidden.
  return [box, Math.max(width, MIN_WIDTH)];
}

export function logScale(least: number, most: number): ScaleLogarithmic<number, number> {
  return scaleLog().domain([Math.max(least, MIN_SECONDS) / 1.3, Math.max(most, MIN_SECONDS) * 1.3]);
}

/** The roundest values of the scale, and no more than `room`. */
export function logTicks(scale: ScaleLogarithmic<number, number>, room: number): number[] {
  const all = scale.ticks(12);
  const withDigits = (digits: number[]): number[] =>
    all.filter((value) => digits.includes(Number(value.toExponential(3).split("e")[0])));
  const choices = [all, withDigits([1, 2, 5]), withDigits([1, 3]), withDigits([1])];
  const ticks = choices.find((ticks) => ticks.length >= 2 && ticks.length <= room) ?? all;
  return ticks.filter((_, index) => index % Math.ceil(ticks.length / room) === 0);
}

export function Axes({ width, x, y }: { width: number; x: Tick[]; y: Tick[] }): JSX.Element {
  return (
    <g class="axes">
      {y.map(({ at, label }) => (
        <g key={at}>
          <line x1={MARGIN.left} x2={width - MARGIN.right} y1={at} y2={at} />
          <text x={MARGIN.left - 6} y={at + 4} text-anchor="end">
            {label}
          </text>
        </g>
      ))}
      <line class="floor" x1={MARGIN.left} x2={width - MARGIN.right} y1={FLOOR} y2={FLOOR} />
      {x.map(({ at, label }) => (
        <text
          key={at}
          x={Math.min(at, width - 3.4 * label.length)}
          y={HEIGHT - 6}
          text-anchor="middle"
        >
          {label}
        </text>
      ))}
    </g>
  );
}
