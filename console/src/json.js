// Lossless JSON: a number that a double would change is kept as its source text.
export const parseJson = (text) =>
  JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? JSON.rawJSON(source) : value,
  );

const JSON_TOKEN = /("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[{}]|-?\d[\d.e+-]*/gi;
const getSignificantDigits = (number) => number.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");

/** Like `parseJson`, but throws a `RangeError` for what a receiver would lose: a duplicate key, or digits of a float. */
export function parseJsonStrict(text) {
  const value = parseJson(text);
  const keySets = [];
  for (const [token, string, colon] of text.matchAll(JSON_TOKEN)) {
    if (token === "{") keySets.push(new Set());
    else if (token === "}") keySets.pop();
    else if (colon) {
      if (keySets.at(-1).has(JSON.parse(string))) throw new RangeError(`Duplicate key ${string}. Remove one.`);
      keySets.at(-1).add(JSON.parse(string));
    } else if (!string && /[.e]/i.test(token)) {
      if (getSignificantDigits(token) !== getSignificantDigits(String(Number(token))))
        throw new RangeError(`${token} cannot be sent without rounding. Put it in quotes, as a string.`);
    }
  }
  return value;
}

export const isObject = (value) =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !JSON.isRawJSON(value);

export const toNumber = (value) => Number(value?.rawJSON ?? value);

const escapeCodeUnits = (match) =>
  match
    .split("")
    .map((unit) => `\\u${unit.charCodeAt().toString(16).padStart(4, "0")}`)
    .join("");

/** Control and format characters, such as bidirectional overrides, could hide what is being approved. */
export const escapeInvisible = (text, escape = escapeCodeUnits) =>
  text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, escape);

export const formatJson = (value) => escapeInvisible(JSON.stringify(value, null, 2) ?? "");
