/** Lets the arrow keys, and j and k, move between the links inside the element that handles the event. */
export function moveFocus(event: KeyboardEvent, selector: string): HTMLElement | undefined {
  const step = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 }[event.key];
  if (!step || event.ctrlKey || event.metaKey || event.altKey) return undefined;
  const links = [...(event.currentTarget as Element).querySelectorAll<HTMLElement>(selector)];
  const next = links[links.indexOf(event.target as HTMLElement) + step];
  if (next) event.preventDefault();
  next?.focus();
  return next;
}
