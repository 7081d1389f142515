// Keeps a form's input and errors consistent when its JSON, its schema or one of its lists changes.
import { formatPath, parseJsonOrText, storeFile } from "./form-values.js";
import { isObject } from "./json.js";

const isSameJson = (left, right) => JSON.stringify(left) === JSON.stringify(right);
const getChild = (parent, key) => (Object.hasOwn(parent ?? {}, key) ? parent[key] : undefined);

function toFileKey({ name, mediaType, content, ...rest }) {
  if (typeof name !== "string" || typeof content !== "string" || Object.values(rest).some(Boolean)) return undefined;
  const bytes = Uint8Array.from(atob(content), (character) => character.charCodeAt());
  return storeFile(new File([bytes], name, { type: mediaType ?? "" }));
}

/** Returns the input that a leaf field reads as `value`, or a falsy value if there is none. */
function toLeafInput(field, value) {
  const json = JSON.stringify(value);
  if (field.format === "file") return isObject(value) && toFileKey(value);
  if (field.format === "choice") return field.choices.some(([choice]) => choice === json) && json;
  if (field.format === "json")
    return typeof value === "string" && /^[^"[{\s]/.test(value) && parseJsonOrText(value) === value ? value : json;
  if (typeof value === "string") return !value.includes("\r") && (field.isMultiline || !value.includes("\n")) && value;
  return (field.format === "number" || field.label === "decimal") && /^-?\d/.test(json) && json;
}

/** The inverse of `readForm`. Throws an error that names the first value which the form would drop or change. */
export function toFormData(field, value, path = []) {
  if (value === undefined) return undefined;
  if (field.properties && isObject(value)) {
    const unknownName = Object.keys(value).find((name) => !Object.hasOwn(field.properties, name));
    if (unknownName !== undefined) throw new Error(`The form has no field ${formatPath([...path, unknownName])}.`);
    // JSON that omits a field means its class's default, whereas an empty input means the parent's default.
    const entries = Object.entries(field.properties).map(([name, property]) => {
      const item = Object.hasOwn(value, name)
        ? value[name]
        : property.inheritsDefault
          ? property.ownDefault
          : undefined;
      return [name, toFormData(property, item, [...path, name])];
    });
    return Object.fromEntries(entries);
  }
  if (field.items && Array.isArray(value) && value.length)
    return value.map((item, index) => toFormData(field.items, item, [...path, index]));
  const input = field.type === "string" && toLeafInput(field, value);
  if (input) return input;
  const emptyValue =
    field.isRequired && !field.inheritsDefault ? (field.nullable ? null : field.items && []) : field.defaultValue;
  if (isSameJson(value, emptyValue)) return undefined;
  throw new Error(`The form cannot hold the value of ${formatPath(path)}.`);
}

/** Returns the part of `input`, which was entered for `oldField`, that `field` still shows. */
export function migrateFormData(oldField, field, input) {
  if (input == null || oldField?.type !== field.type) return undefined;
  if (field.items) return input.map((item) => migrateFormData(oldField.items, field.items, item));
  if (field.properties) {
    const entries = Object.entries(field.properties).map(([name, property]) => [
      name,
      migrateFormData(getChild(oldField.properties, name), property, getChild(input, name)),
    ]);
    return Object.fromEntries(entries.filter(([, item]) => item !== undefined));
  }
  if (field.choices) return field.choices.some(([choice]) => choice === input) ? input : undefined;
  return (oldField.format === "file") === (field.format === "file") ? input : undefined;
}

/** Returns where the input at `path` in `before` is in `after`, or undefined if it was edited or removed. */
export function trackPath(path, before, after) {
  if (!path.length) return isSameJson(before ?? null, after ?? null) ? [] : undefined;
  const [key, ...rest] = path;
  let newKey = key;
  if (Array.isArray(before) && (after?.length ?? 0) < before.length) {
    const removedIndex = before.findIndex(
      (item, index) => index === (after?.length ?? 0) || !isSameJson(item, after[index]),
    );
    if (key === removedIndex) return undefined;
    if (key > removedIndex) newKey--;
  }
  const newRest = trackPath(rest, getChild(before, key), getChild(after, newKey));
  return newRest && [newKey, ...newRest];
}
