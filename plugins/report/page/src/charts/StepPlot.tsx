// Values along a request's steps, with the steps that went wrong marked.

import { scaleLinear } from "d3-scale";
import type { JSX } from "preact";
import { go } from "../route";
import { Axes, FLOOR, HEIGHT, MARGIN, useWidth } from "./frame";

export interface Step {
  /** On the axis. */
  label: string;
  description: string;
  value: number | undefined;
  /** The least and the greatest, drawn as a band around the value. */
  range?: [number, number] | undefined;
  isBad?: boolean;
  target: string;
}

interface Props {
  title: string;
  steps: Step[];
  show: (value: number) => string;
}

export function StepPlot({ title, steps, show }: Props): JSX.Element {
  const [box, width] = useWidth();
  const x = scaleLinear([-0.5, steps.length - 0.5], [MARGIN.left, width - MARGIN.right]);
  const values = steps.flatMap((step) => step.range ?? step.value ?? []).filter(Number.isFinite);
  const least = values.reduce((a, b) => Math.min(a, b), 0);
  const most = values.reduce((a, b) => Math.max(a, b), 0);
  const y = scaleLinear([least, most > least ? most : 1], [FLOOR, MARGIN.top]).nice(4);
  const line = (value: (step: Step) => number | undefined): string[] =>
    steps.flatMap((step, index) => {
      const found = value(step);
      return found !== undefined && Number.isFinite(found) ? `${x(index)},${y(found)}` : [];
    });
  const band = [...line((step) => step.range?.[0]), ...line((step) => step.range?.[1]).reverse()];
  const longest = steps.reduce((most, step) => Math.max(most, step.label.length), 1);
  const every = Math.ceil((steps.length * (7 * longest + 16)) / (width - MARGIN.left));
  const column = x(1) - x(0);

  return (
    <figure>
      <figcaption>{title}</figcaption>
      <div class="chart steps" ref={box}>
        <svg width={width} height={HEIGHT} role="img" aria-label={title}>
          <Axes
            width={width}
            x={steps.flatMap(({ label }, index) => (index % every ? [] : { at: x(index), label }))}
            y={y.ticks(4).map((value) => ({ at: y(value), label: show(value) }))}
          />
          <polygon class="band" points={band.join(" ")} />
          <polyline class="value" points={line((step) => step.value).join(" ")} />
          {steps.map((step, index) => (
            <g key={`${step.target} ${step.description}`} onPointerUp={() => go(step.target)}>
              <title>{step.description}</title>
              <rect
                class={step.isBad ? "target bad" : "target"}
                x={x(index) - column / 2}
                width={column}
                y={MARGIN.top}
                height={FLOOR - MARGIN.top}
              />
              {step.value !== undefined && column > 6 && (
                <circle cx={x(index)} cy={y(step.value)} r={2.5} />
              )}
            </g>
          ))}
        </svg>
      </div>
    </figure>
  );
}
