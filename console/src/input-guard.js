// Rejects input that the user cannot have meant for the control that receives it.
import { useLayoutEffect, useRef } from "preact/hooks";

/** Longer than a double click, and than the time in which a user reacts to a layout shift. */
const ENABLE_DELAY_MS = 1000;
/** Well below the height of a button, so a tolerated shift cannot put one control at the position of another. */
const SHIFT_TOLERANCE_PX = 8;

/** Each guarded element, with the viewport rectangle at which it was last seen and the timer that enables it. */
const guards = new Map();

function restartDelay(element) {
  clearTimeout(guards.get(element)?.timer);
  element.dataset.pointer = "disabled";
  const timer = setTimeout(() => (element.dataset.pointer = "enabled"), ENABLE_DELAY_MS);
  guards.set(element, { rect: element.getBoundingClientRect(), timer });
}

function disableShiftedElements() {
  const hasShifted = ([element, { rect }]) => {
    const current = element.getBoundingClientRect();
    return ["top", "bottom", "left"].some((side) => Math.abs(current[side] - rect[side]) > SHIFT_TOLERANCE_PX);
  };
  for (const [element] of [...guards].filter(hasShifted)) restartDelay(element);
}

/** A ref for an element that ignores the pointer until it has kept its position for `ENABLE_DELAY_MS`. */
export function usePointerGuard() {
  const ref = useRef();
  useLayoutEffect(() => {
    const element = ref.current;
    restartDelay(element);
    return () => {
      clearTimeout(guards.get(element).timer);
      guards.delete(element);
    };
  }, []);
  return ref;
}

function cancelEvent(event) {
  event.preventDefault();
  event.stopPropagation();
}

export function installInputGuards() {
  // A MutationObserver runs before the next input event. The ResizeObserver covers shifts that change no node.
  new MutationObserver(disableShiftedElements).observe(document.body, {
    subtree: true,
    childList: true,
    characterData: true,
  });
  new ResizeObserver(disableShiftedElements).observe(document.body);
  // Scrolling is the user's own action, so it only updates the rectangles.
  addEventListener("scroll", () => guards.forEach((guard, element) => (guard.rect = element.getBoundingClientRect())));
  document.addEventListener("visibilitychange", () => [...guards.keys()].forEach(restartDelay));

  // A response can arrive between the clicks of a double click, or between the repeats of a held key.
  const isRepeatedClick = (event) => event.detail > 1 && event.target.closest("button.primary");
  const isRepeatedEnter = (event) => event.repeat && event.key === "Enter" && event.target.matches("button, input");
  addEventListener("click", (event) => isRepeatedClick(event) && cancelEvent(event), { capture: true });
  addEventListener("keydown", (event) => isRepeatedEnter(event) && cancelEvent(event), { capture: true });
}
