// Resolves the numbers that stand for repeated texts and tables.

import type { Definition, PackedTable, Text, Texts } from "./records";

/** Attributes. Many requests share one table, and many tables one list of keys. */
export class Table {
  constructor(
    readonly keys: readonly string[],
    readonly values: readonly string[],
  ) {}

  get(key: string): string | undefined {
    return this.values[this.keys.indexOf(key)];
  }

  number(key: string): number | undefined {
    const text = this.get(key);
    return text === undefined ? undefined : Number(text);
  }

  entries(): [string, string][] {
    return this.keys.map((key, index) => [key, this.values[index] ?? ""]);
  }
}

export class Dictionary {
  private readonly entries: Definition[] = [];
  private readonly lists = new Map<number, string[]>();
  private readonly tables = new Map<number, Table>();

  define(definitions: Definition[]): void {
    for (const definition of definitions) this.entries.push(definition);
  }

  text(text: Text): string {
    return typeof text === "number" ? (this.entries[text] as string) : text;
  }

  optional(text: Text | null | undefined): string | undefined {
    return text == null ? undefined : this.text(text);
  }

  texts(texts: Texts): string[] {
    if (typeof texts !== "number") return texts.map((text) => this.text(text));
    return cached(this.lists, texts, () => this.texts(this.entries[texts] as Texts));
  }

  table(table: PackedTable): Table {
    if (typeof table !== "number") return new Table(this.texts(table[0]), this.texts(table[1]));
    return cached(this.tables, table, () => this.table(this.entries[table] as PackedTable));
  }
}

export function cached<K, V>(map: Map<K, V>, key: K, make: () => V): V {
  let value = map.get(key);
  if (value === undefined) {
    value = make();
    map.set(key, value);
  }
  return value;
}
