// Changes only what differs between the page and a fresh copy. Elements are paired by their `id`, so
// focus, choices and open logs stay with their item when others come, go or change places.

import { Idiomorph } from "./vendor/idiomorph.js";

/** What the reader sets, and an update therefore leaves alone. */
const READERS_ATTRIBUTES = ["open", "selected", "value"];

/**
 * @param {Element} shown
 * @param {Element} fresh
 */
export function patch(shown, fresh) {
  const focused = document.activeElement;
  const choices = [...shown.querySelectorAll("select")].map((list) => ({ list, value: list.value }));
  Idiomorph.morph(shown, fresh, {
    restoreFocus: false,
    callbacks: {
      beforeNodeMorphed: (old, now) => !old.isEqualNode(now),
      beforeAttributeUpdated: (name) => !READERS_ATTRIBUTES.includes(name),
    },
  });
  // A browser may take the selection or the focus from an element that has changed places.
  for (const { list, value } of choices) {
    if (list.value !== value) list.value = value;
  }
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}
