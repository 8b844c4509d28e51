// A request as a bar, divided into its phases.

import type { JSX } from "preact";
import { type Phase, phasesOf, type Request } from "./data/report";
import { duration } from "./format";

/** The class of each phase's colour. */
const COLOURS: Record<string, string> = {
  wait: "wait",
  queue: "queue",
  "model load": "load",
  "KV transfer": "load",
  "first token": "prefill",
  prefill: "prefill",
  input: "prefill",
  output: "load",
};

/** The stretch of time that a chart shows, in seconds. */
export interface Window {
  start: number;
  duration: number;
}

interface BarProps {
  time: Window;
  window: Window;
  phases?: Phase[];
  hasFailed?: boolean;
}

/** Its track is the window, and what lies outside that is cut off. */
export function Bar({ time, window, phases = [], hasFailed }: BarProps): JSX.Element {
  const place = (start: number, seconds: number): { left: string; width: string } => {
    const share = (instant: number): number =>
      Math.min(101, Math.max(-1, (100 * (instant - window.start)) / window.duration));
    return { left: `${share(start)}%`, width: `${share(start + seconds) - share(start)}%` };
  };
  let elapsed = 0;
  return (
    <span class="track">
      <i class={hasFailed ? "bar failed" : "bar"} style={place(time.start, time.duration)} />
      {phases.map(({ name, seconds }) => {
        elapsed += seconds;
        return (
          <i
            key={name}
            class={`phase ${COLOURS[name] ?? ""}`}
            title={`${name} ${duration(seconds)}`}
            style={place(time.start + elapsed - seconds, seconds)}
          />
        );
      })}
    </span>
  );
}

export function RequestBar(props: { request: Request; window: Window }): JSX.Element {
  const { request, window } = props;
  const hasFailed = request.error !== undefined;
  return <Bar time={request} window={window} phases={phasesOf(request)} hasFailed={hasFailed} />;
}

export function Legend({ requests }: { requests: Request[] }): JSX.Element {
  const names = new Set(requests.flatMap((request) => request.phaseNames));
  return (
    <span class="legend">
      {[...names].map((name) => (
        <span key={name}>
          <Swatch phase={name} />
          {name}
        </span>
      ))}
    </span>
  );
}

export function Swatch({ phase }: { phase: string }): JSX.Element {
  return <i class={`swatch ${COLOURS[phase] ?? ""}`} />;
}
