// Converts form input to JSON data. Input that cannot be sent as typed is a violation, and is never omitted.
import { isObject, parseJson, parseJsonStrict } from "./json.js";

const INTEGER = /^[+-]?\d+$/;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const DATE = /^\d{4}-\d\d-\d\d$/;
const TIME = /^[T ]([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?$/i;

/** The form library stores only strings, so a file field holds a key of this map. */
export const selectedFiles = new Map();

/** Adds `file` to `selectedFiles`, and returns its key. */
export function storeFile(file) {
  const key = String(selectedFiles.size);
  selectedFiles.set(key, file);
  return key;
}

export const formatPath = (path) =>
  path.map((key, index) => (typeof key === "number" ? `[${key}]` : index ? `.${key}` : key)).join("") ||
  "the arguments";

function readFile(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onerror = () => reject(new Error(`Cannot read ${file.name} (${reader.error.name}). Select it again.`));
    reader.onload = () =>
      resolve({ name: file.name, mediaType: file.type || undefined, content: reader.result.split(",")[1] ?? "" });
    reader.readAsDataURL(file);
  });
}

// `Date` turns February 30 into March 1, so the result is compared with the input.
const isDate = (text) => DATE.test(text) && Boolean(new Date(text).toJSON()?.startsWith(text));
const isDateTime = (text) => isDate(text.slice(0, 10)) && TIME.test(text.slice(10));
const isNumber = (text) => NUMBER.test(text) && Number.isFinite(Number(text));

/** JSON has no form for `+5`, `007`, `.5` and `5.`, so they are normalized without a conversion to a double. */
const parseNumber = (text) =>
  parseJson(
    text
      .replace(/^\+?(-?)0*(?=[\d.])/, "$1")
      .replace(/(?<!\d)\./, "0.")
      .replace(/\.(?!\d)/, ""),
  );

function requireValid(text, isValid, hint) {
  if (!isValid(text.trim())) throw new Error(`${JSON.stringify(text)} is not valid. ${hint}`);
  return text.trim();
}

/** In a JSON field, text needs no quotes unless it starts like a JSON string, array or object. */
export function parseJsonOrText(text) {
  try {
    return parseJsonStrict(text);
  } catch (error) {
    if (error instanceof SyntaxError && !/^\s*["[{]/.test(text)) return text;
    throw error;
  }
}

function parseLeaf({ format, label }, text) {
  if (format === "file") return readFile(selectedFiles.get(text));
  if (format === "choice") return parseJson(text);
  if (format === "json") return parseJsonOrText(text);
  switch (label) {
    case "integer":
      return parseNumber(requireValid(text, (digits) => INTEGER.test(digits), "Enter an integer, such as 1234."));
    case "number":
      return parseNumber(requireValid(text, isNumber, "Enter a number, such as 1234.5."));
    case "date":
      return requireValid(text, isDate, "Enter an existing date as YYYY-MM-DD.");
    case "date-time":
      return requireValid(text, isDateTime, "Enter YYYY-MM-DDTHH:MM, optionally with seconds and a UTC offset.");
    case "decimal":
      return text.trim();
    default:
      return text;
  }
}

const hasInput = (input) => (isObject(input) ? Object.values(input).some(hasInput) : Boolean(input?.length));

/**
 * Returns `{ value, violations }`. In `value`, each invalid field holds its text. An empty required field is a
 * violation, unless `getMissingValue(field, path)` is provided.
 */
export async function readForm(rootField, formData, getMissingValue) {
  const violations = [];
  async function readField(field, input, path) {
    // The agent fills a partial object from its class, so the parent's default that the form shows must be sent.
    if (field.inheritsDefault && !hasInput(input)) return field.defaultValue;
    const getEmptyValue = (empty) => (!field.isRequired ? undefined : field.nullable ? null : empty);
    const isWholeValue = rootField.isWrapper && path.length === 1;
    if (field.properties) {
      if (!hasInput(input) && getEmptyValue({}) == null) return getEmptyValue({});
      const readEntry = async ([name, property]) => [
        name,
        await readField(property, Object.hasOwn(input ?? {}, name) ? input[name] : undefined, [...path, name]),
      ];
      return Object.fromEntries(await Promise.all(Object.entries(field.properties).map(readEntry)));
    }
    if (field.items) {
      if (input?.length) return Promise.all(input.map((item, index) => readField(field.items, item, [...path, index])));
      if (!isWholeValue) return getEmptyValue([]);
    }
    try {
      if (!field.items && (isWholeValue ? input?.trim() : input)) return await parseLeaf(field, input);
      if (!field.isRequired || field.nullable) return getEmptyValue();
      if (getMissingValue) return getMissingValue(field, path);
      if (field.items) throw new Error("Add an item. To send an empty list, use Edit as JSON.");
      throw new Error(typeof path.at(-1) === "number" ? "Enter a value, or remove this item." : "Enter a value.");
    } catch (error) {
      violations.push({ path, description: error.message });
      return input;
    }
  }
  return { value: await readField(rootField, formData, []), violations };
}
