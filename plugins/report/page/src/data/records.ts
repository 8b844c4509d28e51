// What the plugin writes into the page. Its `record.rs`, `rows.rs` and `spans.rs` have the same types.

/** A number stands for an entry of the dictionary. */
export type Text = string | number;
export type Texts = Text[] | number;
export type PackedTable = [keys: Texts, values: Text[]] | number;
export type Definition = string | Text[] | [Texts, Text[]];

export const REPEAT = 1;
export const UNFINISHED = 2;
export const NAN = 4;
export const ENCLOSING = 8;

/** `lead` is from its start to its turn's. Both times are in microseconds. */
export type PackedTool = [name: Text, lead: number, duration: number, hasFailed: boolean];

/** Only its conversation's id, unless there is more. */
export type PackedTurn =
  | Text
  | [
      conversation: Text,
      tools: PackedTool[],
      missedTokens: number | null,
      missedCost: number | null,
    ];

/** Times are in microseconds. */
export type Row = [
  span: number,
  flags: number,
  name: Text,
  model: Text | null,
  start: number,
  duration: number,
  attributes: PackedTable,
  owner: number | null,
  inFlight: number | null,
  phaseNames: Texts,
  phaseTimes: number[],
  turn?: PackedTurn | null,
  id?: string | null,
  inputTokens?: number | null,
  outputTokens?: number | null,
  cachedTokens?: number | null,
  firstToken?: number | null,
  perToken?: number | null,
  cost?: number | null,
  currency?: Text | null,
  error?: Text | null,
  estimatedCost?: number | null,
];

export type PackedTrace = [
  id: string,
  microsAfterLast: number,
  weight: number | null,
  stride: number,
  rows: Row[],
];

/** Times are in nanoseconds. A parent is an index, or the id of a span that is elsewhere. */
export type PackedSpan = [
  id: string,
  parent: number | string | null,
  name: Text,
  start: number,
  duration: number,
  failure: Text | null,
  attributes: PackedTable,
  resource: PackedTable,
  events: [name: Text, time: number, attributes: PackedTable][],
];

export type Condition =
  | { kind: "attribute"; value: [string, string] }
  | { kind: "inputTokens" | "inFlight"; value: number }
  | { kind: "cacheMiss" };

export interface Cause {
  text: string;
  condition: Condition | null;
  is_about_others: boolean;
}

export interface SlowGroup {
  measure: "firstToken" | "perToken" | "durationForLength" | "duration";
  at_least: number;
  and_per_token: number;
  text: string;
  causes: Cause[];
}

export interface Explanation {
  model: string;
  requests: number;
  groups: SlowGroup[];
  otherwise: string;
}

export interface LeftOut {
  requests: number;
  models: string | null;
}

export type PageRecord =
  | "start"
  | { d: Definition[] }
  | { t: PackedTrace }
  | { s: [trace: number, spans: PackedSpan[]] }
  | { findings: Explanation }
  | { forgotten: number }
  | { leftOut: LeftOut };
