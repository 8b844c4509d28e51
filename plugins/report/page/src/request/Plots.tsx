// The times of denoising steps, and each tensor's statistics from step to step.

import type { JSX } from "preact";
import { type Step, StepPlot } from "../charts/StepPlot";
import { groupBy } from "../data/statistics";
import { type Span, type SpanEvent, shownTime, spanTitle } from "../data/trace";
import { duration, tickDuration } from "../format";
import { changed } from "../route";
import { describeTensor, hasNonFinite, shortNumber } from "./SpanDetails";

const MIN_STEPS = 2;
const MAX_TENSOR_PLOTS = 5;
const MAX_LABEL_CHARS = 14;

export function Plots({ spans }: { spans: Span[] }): JSX.Element | null {
  const steps = spans
    .filter((span) => span.attributes.get("diffusion.step") !== undefined)
    .sort((a, b) => a.start - b.start);
  const outputs = spans
    .flatMap((span) => span.events.map((event) => ({ span, event })))
    .filter(({ event }) => event.attributes.get("tensor.role")?.endsWith("output"))
    .sort((a, b) => a.event.time - b.event.time);
  const tensors = [...groupBy(outputs, ({ event }) => event.attributes.get("tensor.name"))]
    .filter(([, seen]) => seen.length >= MIN_STEPS)
    .slice(0, MAX_TENSOR_PLOTS);
  if (steps.length < MIN_STEPS && tensors.length === 0) return null;
  return (
    <section>
      <h2>
        Steps<small>Red steps have a NaN or an infinity. Click a step to choose its span.</small>
      </h2>
      <div class="plots">
        {steps.length >= MIN_STEPS && (
          <StepPlot title="Time of each step" steps={steps.map(timeStep)} show={tickDuration} />
        )}
        {tensors.map(([name, seen]) => (
          <StepPlot
            key={name}
            title={`${name}: least, mean and greatest value`}
            steps={seen.map(tensorStep)}
            show={shortNumber}
          />
        ))}
      </div>
    </section>
  );
}

function timeStep(span: Span): Step {
  const value = shownTime(span).duration;
  return { ...stepOf(span), value, description: `${spanTitle(span)}: ${duration(value)}` };
}

function tensorStep({ span, event }: { span: Span; event: SpanEvent }): Step {
  const tensor = event.attributes;
  const [least, most] = [tensor.number("tensor.min"), tensor.number("tensor.max")];
  return {
    ...stepOf(span),
    value: tensor.number("tensor.mean"),
    range: least === undefined || most === undefined ? undefined : [least, most],
    isBad: hasNonFinite(tensor),
    description: `${spanTitle(span)}: ${describeTensor(tensor)}`,
  };
}

function stepOf(span: Span): Pick<Step, "label" | "target"> {
  const label = span.attributes.get("diffusion.step") ?? span.name.slice(-MAX_LABEL_CHARS);
  return { label, target: changed({ span: span.id }) };
}
