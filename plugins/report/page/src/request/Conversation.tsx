// The messages of the GenAI conventions, if they were recorded and this output may have them.

import type { JSX } from "preact";
import type { Span } from "../data/trace";

/** Another tracer may have written these, so nothing about their form is sure. */
type Loose = Record<string, unknown>;

const KEYS = ["gen_ai.system_instructions", "gen_ai.input.messages", "gen_ai.output.messages"];

/** Shows those of the first span that has any. */
export function Conversation({ spans }: { spans: Span[] }): JSX.Element | null {
  const span = spans.find((span) => KEYS.some((key) => span.attributes.get(key) !== undefined));
  const [system = [], input = [], output = []] = KEYS.map((key) => list(span?.attributes.get(key)));
  const instructions = system.length > 0 ? [{ role: "system", parts: system }] : [];
  const messages: Loose[] = [...instructions, ...input, ...output];
  if (messages.length === 0) return null;
  return (
    <section class="conversation">
      <h2>Conversation</h2>
      {messages.map((message) => (
        <div class={output.includes(message) ? "message response" : "message"}>
          <h3>
            {asText(message.role)} <span class="dim">{asText(message.finish_reason)}</span>
          </h3>
          {(Array.isArray(message.parts) ? objects(message.parts) : [message]).map(partOf)}
        </div>
      ))}
    </section>
  );
}

function partOf(part: Loose): JSX.Element {
  switch (part.type) {
    case "reasoning":
      return <p class="dim">{asText(part.content)}</p>;
    case "tool_call":
      return <pre>{`${asText(part.name)}(${asText(part.arguments)})`}</pre>;
    case "tool_call_response":
      return <pre>{asText(part.response)}</pre>;
    case "omitted":
      return <p class="dim">[{asText(part.modality)}, not recorded]</p>;
    default:
      return <p>{asText("content" in part ? part.content : part)}</p>;
  }
}

/** What is no JSON list is shown as it stands. */
function list(json: string | undefined): Loose[] {
  if (json === undefined) return [];
  try {
    const value: unknown = JSON.parse(json);
    return Array.isArray(value) ? objects(value) : [{ content: json }];
  } catch {
    return [{ content: json }];
  }
}

function objects(items: unknown[]): Loose[] {
  return items.map((item) => (item instanceof Object ? (item as Loose) : { content: item }));
}

function asText(value: unknown): string {
  return typeof value === "string" ? value : (JSON.stringify(value) ?? "");
}
