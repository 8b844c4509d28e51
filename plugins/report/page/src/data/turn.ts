// A request's place in a conversation.

import type { Dictionary } from "./dictionary";
import type { PackedTurn } from "./records";

/** What a client ran between two turns. Times are in seconds, from the report's origin. */
export interface Tool {
  name: string;
  start: number;
  duration: number;
  hasFailed: boolean;
}

export interface Turn {
  conversation: string;
  /** Those whose results it brought. */
  tools: Tool[];
  /** The tokens that the prompt cache missed, and what that cost. */
  missedTokens: number | undefined;
  missedCost: number | undefined;
}

/** `start` is its request's. */
export function readTurn(packed: PackedTurn, start: number, dictionary: Dictionary): Turn {
  const [conversation, tools, missedTokens, missedCost] = Array.isArray(packed)
    ? packed
    : ([packed, [], null, null] as const);
  return {
    conversation: dictionary.text(conversation),
    tools: tools.map(([name, lead, duration, hasFailed]) => ({
      name: dictionary.text(name),
      start: start - lead / 1e6,
      duration: duration / 1e6,
      hasFailed,
    })),
    missedTokens: missedTokens ?? undefined,
    missedCost: missedCost ?? undefined,
  };
}
