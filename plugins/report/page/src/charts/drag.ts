// Choosing a stretch of a chart by dragging across it.

import { useState } from "preact/hooks";

const MIN_PIXELS = 6;

export interface Drag {
  /** From the element's left edge, while a drag is under way. */
  selection: { left: string; width: string } | undefined;
  onPointerDown: (event: PointerEvent) => void;
}

/** `onSelect` gets pixels from the left edge of the element, and its width. */
export function useDrag(
  onSelect: (from: number, to: number, width: number) => void,
  onClick?: (event: PointerEvent) => void,
): Drag {
  const [selection, setSelection] = useState<Drag["selection"]>();
  const onPointerDown = (down: PointerEvent): void => {
    if (down.button !== 0) return;
    const box = (down.currentTarget as Element).getBoundingClientRect();
    const stretch = (event: PointerEvent): [number, number] => {
      const [a, b] = [down.clientX - box.left, event.clientX - box.left];
      return [Math.max(0, Math.min(a, b)), Math.min(box.width, Math.max(a, b))];
    };
    const listeners = new AbortController();
    const stop = (): void => {
      listeners.abort();
      setSelection(undefined);
    };
    const move = (event: PointerEvent): void => {
      const [from, to] = stretch(event);
      setSelection({ left: `${from}px`, width: `${to - from}px` });
    };
    const release = (event: PointerEvent): void => {
      stop();
      const [from, to] = stretch(event);
      if (to - from >= MIN_PIXELS) onSelect(from, to, box.width);
      else onClick?.(event);
    };
    addEventListener("pointermove", move, { signal: listeners.signal });
    addEventListener("pointerup", release, { signal: listeners.signal });
    addEventListener("pointercancel", stop, { signal: listeners.signal });
  };
  return { selection, onPointerDown };
}
