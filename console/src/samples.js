// Sample values for the fields that a user has not filled in.
import { parseJson, toNumber } from "./json.js";

const MAX_SAMPLE_LENGTH = 10_000;
const MAX_SAMPLE_ITEMS = 20;
const SAMPLES_BY_LABEL = {
  date: "2024-03-14",
  "date-time": "2024-03-14T09:00:00Z",
  time: "09:00:00Z",
  duration: "PT1H",
  email: "ada@example.com",
  uri: "https://example.com/",
  hostname: "example.com",
  ipv4: "192.0.2.1",
  ipv6: "2001:db8::1",
  uuid: "3f2b8c1e-5a4d-4e6f-9b7a-1c2d3e4f5a6b",
  uuid4: "3f2b8c1e-5a4d-4e6f-9b7a-1c2d3e4f5a6b",
  file: { name: "example.txt", mediaType: "text/plain", content: btoa("example") },
  object: {},
};

function buildSampleNumber({ label, keywords }) {
  const readKeyword = (name, fallback) => toNumber(keywords[name] ?? fallback);
  const [lower, upper] = [readKeyword("exclusiveMinimum", -Infinity), readKeyword("exclusiveMaximum", Infinity)];
  const [minimum, maximum] = [readKeyword("minimum", lower), readKeyword("maximum", upper)];
  const step = readKeyword("multipleOf", 1);
  const candidates = [step, (Math.floor(minimum / step) + 1) * step, (Math.ceil(maximum / step) - 1) * step];
  candidates.push(minimum, maximum, label === "integer" ? NaN : (minimum + maximum) / 2);
  return candidates.find((value) => value >= minimum && value <= maximum && value > lower && value < upper) ?? 1;
}

function buildSampleLeaf(field) {
  const { label, keywords, variants } = field;
  if (field.choices?.length) return parseJson(field.choices[0][0]);
  if (variants?.length) return label === "array" ? variants.map((item) => buildSample(item)) : buildSample(variants[0]);
  if (label === "array") return [];
  if (label === "decimal") return String(buildSampleNumber(field));
  if (field.format === "number") return buildSampleNumber(field);
  if (Object.hasOwn(SAMPLES_BY_LABEL, label)) return SAMPLES_BY_LABEL[label];
  if (keywords.contentEncoding === "base64") return btoa("example");
  const minLength = Math.min(toNumber(keywords.minLength ?? 0), MAX_SAMPLE_LENGTH);
  return "example".padEnd(minLength, "x").slice(0, toNumber(keywords.maxLength ?? Infinity));
}

/**
 * Returns the first of the schema's `examples`, or else a value of the field's type and within its bounds.
 * `onPlaceholder` receives the path of each such generated value.
 */
export function buildSample(field, path = [], onPlaceholder = () => {}) {
  const { examples, minItems } = field.keywords;
  if (Array.isArray(examples) && examples.length) return examples[0];
  if (field.properties) {
    const requiredProperties = Object.entries(field.properties).filter(([, property]) => property.isRequired);
    return Object.fromEntries(
      requiredProperties.map(([name, property]) => [name, buildSample(property, [...path, name], onPlaceholder)]),
    );
  }
  if (field.items) {
    // Only an outermost list repeats its item, since nested lists would grow exponentially.
    const itemCount = path.includes(0) ? 1 : Math.min(toNumber(minItems || 1), MAX_SAMPLE_ITEMS);
    return Array(itemCount).fill(buildSample(field.items, [...path, 0], onPlaceholder));
  }
  onPlaceholder(path);
  return buildSampleLeaf(field);
}
