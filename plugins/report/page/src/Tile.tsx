import type { ComponentChildren, JSX } from "preact";

interface Props {
  label: string;
  note?: ComponentChildren;
  children: ComponentChildren;
}

/** One figure, in a `<dl class="tiles">`. */
export function Tile({ label, note, children }: Props): JSX.Element {
  return (
    <div>
      <dt>{label}</dt>
      <dd class="figure">{children}</dd>
      {note && <dd class="dim">{note}</dd>}
    </div>
  );
}
