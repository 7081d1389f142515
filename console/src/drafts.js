// Unsent input, which outlives the component that shows it. It may be sensitive, so it is never written to storage.
import { useState } from "preact/hooks";

const drafts = new Map();

export const getDraft = (key) => drafts.get(key);
export const clearDrafts = () => drafts.clear();

/** Like `useState`, but the next component with the same `key` starts with the last value. `key` is optional. */
export function useDraft(key, initialValue) {
  const [value, setValue] = useState(() => drafts.get(key) ?? initialValue);
  function saveDraft(nextValue) {
    if (key) drafts.set(key, nextValue);
    setValue(nextValue);
  }
  return [value, saveDraft];
}
