// Converts a JSON Schema to form fields. Each leaf is a text input, because native number and date inputs round,
// shift or discard what they cannot represent.
import { isObject } from "./json.js";

const MAX_FIELDS = 500;
const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Returns a simplified schema for the form library. A type without a dedicated widget gets a JSON text area. */
export function buildFields(root) {
  let remainingFields = MAX_FIELDS;
  // `inheritedDefault` is this field's value in the default of its parent, which overrides the field's own default.
  function buildField(sourceSchema, required, visitedRefs, { inheritedDefault, isInOptional } = {}) {
    let schema = isObject(sourceSchema) ? sourceSchema : {};
    let nullable = false;
    while (remainingFields-- > 0) {
      const { $ref, anyOf, oneOf, ...rest } = schema;
      const branches = [anyOf ?? oneOf ?? []].flat().filter(isObject);
      const options = branches.filter((option) => option.type !== "null");
      const isNumeric = options.length === 2 && options.every((option) => ["integer", "number"].includes(option.type));
      const decimalBranch = options.length === 2 && options.find((option) => option.format === "decimal");
      const effectiveBranch =
        options.length === 1
          ? options[0]
          : isNumeric
            ? { type: "number" }
            : decimalBranch && { ...options.find((option) => option.type === "number"), ...decimalBranch };
      nullable ||= options.length < branches.length;
      if (typeof $ref === "string" && !visitedRefs.includes($ref)) {
        visitedRefs = [...visitedRefs, $ref];
        schema = {
          ...$ref
            .split("/")
            .slice(1)
            .reduce((node, key) => node?.[key], root),
          ...rest,
        };
      } else if (effectiveBranch) schema = { ...effectiveBranch, ...rest };
      else break;
    }
    const types = [schema.type ?? []].flat().filter((type) => type !== "null");
    const type = remainingFields > 0 && types.length === 1 ? types[0] : "any";
    nullable ||= Array.isArray(schema.type) && schema.type.includes("null");
    const description = typeof schema.description === "string" ? schema.description : undefined;
    const inheritsDefault =
      inheritedDefault !== undefined && JSON.stringify(inheritedDefault) !== JSON.stringify(schema.default);
    const defaultValue = inheritsDefault ? inheritedDefault : schema.default;
    const isOptional = isInOptional || !required || nullable;
    const {
      examples,
      minimum,
      maximum,
      exclusiveMinimum,
      exclusiveMaximum,
      multipleOf,
      minLength,
      maxLength,
      minItems,
      contentEncoding,
    } = schema;
    const baseField = {
      description,
      isRequired: required,
      nullable,
      defaultValue,
      inheritsDefault,
      ownDefault: schema.default,
      defaultText: defaultValue == null && !inheritsDefault ? undefined : formatValue(defaultValue),
      // Nested, so that the form library does not act on them.
      keywords: {
        examples,
        minimum,
        maximum,
        exclusiveMinimum,
        exclusiveMaximum,
        multipleOf,
        minLength,
        maxLength,
        minItems,
        contentEncoding,
      },
    };
    const buildLeaf = (format, label, extra) => ({ ...baseField, type: "string", format, label, ...extra });
    const choices = type === "boolean" ? [true, false] : "const" in schema ? [schema.const] : schema.enum;

    if (schema.format === "a2a-file") return buildLeaf("file", "file");
    if (Array.isArray(choices)) {
      const label = type === "boolean" ? type : choices.map((choice) => JSON.stringify(choice)).join(" | ");
      return buildLeaf("choice", label, {
        choices: choices.map((choice) => [JSON.stringify(choice), formatValue(choice)]),
      });
    }
    if (type === "object" && isObject(schema.properties)) {
      const requiredProperties = [schema.required ?? []].flat();
      const entries = Object.entries(schema.properties).map(([name, property]) => [
        name,
        buildField(property, requiredProperties.includes(name), visitedRefs, {
          inheritedDefault:
            isObject(defaultValue) && Object.hasOwn(defaultValue, name) ? defaultValue[name] : undefined,
          isInOptional: isOptional,
        }),
      ]);
      return { ...baseField, type, label: type, properties: Object.fromEntries(entries), required: requiredProperties };
    }
    if (type === "array" && isObject(schema.items) && !schema.prefixItems) {
      const items = buildField(schema.items, true, visitedRefs);
      return {
        ...baseField,
        type,
        label: `list of ${items.label}`,
        items,
        // The form library adds an empty item for this, which would count as input to an optional parent.
        minItems: !isOptional && minItems ? 1 : 0,
      };
    }
    if (type === "integer" || type === "number") return buildLeaf("number", type);
    if (type === "string")
      return buildLeaf("text", String(schema.format ?? type), {
        isMultiline: !schema.format && !(maxLength <= 200),
      });
    // The items of a tuple, or the first branch of a union. Only samples use them.
    const variantSchemas =
      type === "array" ? [schema.prefixItems ?? []].flat() : [schema.anyOf ?? schema.oneOf ?? []].flat().slice(0, 1);
    const variants = remainingFields > 0 ? variantSchemas.map((variant) => buildField(variant, true, visitedRefs)) : [];
    return buildLeaf("json", type === "any" ? "JSON" : String(type), { variants });
  }
  return buildField(root, true, []);
}

/** Like `buildFields`, but the root is always an object: any other type is wrapped as its property `value`. */
export function buildFormFields(schema) {
  const rootField = buildFields(schema);
  return rootField.properties
    ? rootField
    : { type: "object", isRequired: true, isWrapper: true, keywords: {}, properties: { value: rootField } };
}
