// A form generated from a JSON Schema. It checks only syntax and presence: the agent validates against the schema.
import Form from "@rjsf/core/lib/components/Form.js"; // the package's root imports ajv
import { ErrorSchemaBuilder, ariaDescribedByIds, descriptionId, errorId } from "@rjsf/utils";
import { useEffect, useId, useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { useDraft } from "./drafts.js";
import { buildFormFields } from "./fields.js";
import { migrateFormData, toFormData, trackPath } from "./form-data.js";
import { readForm, selectedFiles, storeFile } from "./form-values.js";
import { useAction } from "./hooks.js";
import { formatJson, parseJsonStrict } from "./json.js";
import { ErrorAlert } from "./components.jsx";

const validator = {
  isValid: () => true,
  validateFormData: () => ({ errors: [], errorSchema: {} }),
  rawValidation: () => ({}),
};

const PLACEHOLDERS = { date: "YYYY-MM-DD", "date-time": "YYYY-MM-DDTHH:MM:SS" };

const getInputProps = ({ id, value, schema, rawErrors, onChange }) => ({
  id,
  value: value ?? "",
  placeholder: schema.defaultText ?? PLACEHOLDERS[schema.label],
  "aria-invalid": rawErrors?.length > 0,
  "aria-describedby": ariaDescribedByIds(id),
  onInput: (event) => onChange(event.target.value || undefined),
});

function FileWidget(props) {
  const { value, ...rest } = getInputProps(props);
  const inputRef = useRef();
  // The input is recreated on return from the JSON editor, and must show the file that will be sent.
  useLayoutEffect(() => {
    const transfer = new DataTransfer();
    if (value) transfer.items.add(selectedFiles.get(value));
    inputRef.current.files = transfer.files;
  }, [value]);
  const selectFile = ({ target: { files } }) => props.onChange(files[0] && storeFile(files[0]));
  return (
    <div class="row nowrap">
      <input {...rest} ref={inputRef} type="file" onInput={selectFile} />
      {value && (
        <button type="button" class="small" onClick={() => props.onChange(undefined)}>
          Remove file
        </button>
      )}
    </div>
  );
}

const widgets = {
  text: (props) =>
    props.schema.isMultiline ? <textarea {...getInputProps(props)} rows={1} /> : <input {...getInputProps(props)} />,
  number: (props) => <input {...getInputProps(props)} />,
  json: (props) => <textarea {...getInputProps(props)} class="mono" rows={2} spellcheck={false} />,
  file: FileWidget,
  choice: (props) => (
    <select {...getInputProps(props)}>
      <option value="">{props.schema.defaultText && `Default: ${props.schema.defaultText}`}</option>
      {props.schema.choices.map(([value, label]) => (
        <option value={value}>{label}</option>
      ))}
    </select>
  ),
};

function FieldTemplate({ id, label, schema, rawErrors, children, fieldPathId }) {
  const title = (
    <>
      {label}{" "}
      <span class="muted">
        {schema.isRequired ? "" : "optional "}
        {schema.type === "string" && !schema.choices && schema.label !== "string" ? schema.label : ""}
      </span>
    </>
  );
  const hint = schema.description && <small id={descriptionId(id)}>{schema.description}</small>;
  const errorMessages = rawErrors?.length > 0 && (
    <small class="field-error" id={errorId(id)}>
      {rawErrors.join(" ")}
    </small>
  );
  if (schema.type === "string")
    return (
      <div class="field">
        <label for={id}>{title}</label>
        {children}
        {errorMessages}
        {hint}
      </div>
    );
  if (typeof fieldPathId.path.at(-1) !== "string")
    return (
      <>
        {errorMessages}
        {children}
      </>
    );
  return (
    <fieldset>
      <legend>{title}</legend>
      {hint}
      {schema.items && schema.defaultValue?.length > 0 && <small>Default: {schema.defaultText}</small>}
      {errorMessages}
      {children}
    </fieldset>
  );
}

const templates = {
  FieldTemplate,
  ObjectFieldTemplate: ({ properties }) => <div class="fields">{properties.map((property) => property.content)}</div>,
  ArrayFieldTemplate: ({ items, onAddClick }) => (
    <div class="stack compact">
      {items}
      <div>
        <button type="button" class="small" onClick={onAddClick}>
          Add an item
        </button>
      </div>
    </div>
  ),
  ArrayFieldItemTemplate: ({ children, index, buttonsProps }) => (
    <div class="array-item">
      <div>{children}</div>
      <button type="button" class="small" aria-label={`Remove item ${index + 1}`} onClick={buttonsProps.onRemoveItem}>
        Remove
      </button>
    </div>
  ),
};

/** Returns the path of the deepest field that matches `name`, which is an agent's path such as `items[1].amount`. */
function findFieldPath(fields, name) {
  const path = [];
  let node = fields;
  for (const key of [...(fields.isWrapper ? ["value"] : []), ...name.split(/[.[\]]+/).filter(Boolean)]) {
    const isIndex = node.items && /^\d+$/.test(key);
    node = isIndex ? node.items : Object.hasOwn(node.properties ?? {}, key) && node.properties[key];
    if (!node) break;
    path.push(isIndex ? Number(key) : key);
  }
  return path;
}

function buildErrorSchema(violations) {
  const builder = new ErrorSchemaBuilder();
  for (const { path, description } of violations) builder.addErrors(description, path);
  return builder.ErrorSchema;
}

/** Moves each violation with its list item, and drops those whose input was edited or removed. */
const trackViolations = (violations, before, after) =>
  violations
    .map((violation) => ({ ...violation, path: trackPath(violation.path, before, after) }))
    .filter((violation) => violation.path);

function revealFirstError(container) {
  const message = container.querySelector(".field-error, [role=alert]");
  const field = message?.closest(".field");
  (field ?? message)?.scrollIntoView({ block: "center" });
  field?.querySelector("[aria-invalid=true]")?.focus({ preventScroll: true });
}

/** With a `draftKey`, the input is restored when a form with that key is next shown. */
export default function SchemaForm({ schema, draftKey, submitLabel, onSubmit, children }) {
  const fields = useMemo(() => buildFormFields(schema), [JSON.stringify(schema)]);
  const [draft, saveDraft] = useDraft(draftKey, { fields, formData: {}, json: null });
  const { json, initialJson } = draft;
  const formData = useMemo(
    () => (draft.fields === fields ? draft.formData : migrateFormData(draft.fields, fields, draft.formData)),
    [draft, fields],
  );
  const updateDraft = (changes) => saveDraft({ ...draft, fields, formData, ...changes });
  // `formData` is the input that the paths of `violations` refer to.
  const [failure, setFailure] = useState({});
  const violations = useMemo(
    () => trackViolations(failure.violations ?? [], failure.formData, formData),
    [failure, formData],
  );
  const errors = useMemo(() => buildErrorSchema(violations), [violations]);
  const [failureCount, setFailureCount] = useState(0);
  const { runAction, isPending } = useAction();
  const id = useId();
  const containerRef = useRef();
  useEffect(() => void (failureCount && revealFirstError(containerRef.current)), [failureCount]);

  function reportFailure(error) {
    const locate = (violation) => ({ path: findFieldPath(fields, violation.field ?? ""), ...violation });
    setFailure(
      json === null && error.violations?.length ? { violations: error.violations.map(locate), formData } : { error },
    );
    setFailureCount((count) => count + 1);
  }
  function changeFormData(event) {
    if (failure.violations)
      setFailure({ violations: trackViolations(violations, formData, event.formData), formData: event.formData });
    updateDraft({ formData: event.formData });
  }
  async function readValue() {
    const { value, violations } = await readForm(fields, formData);
    return { value: fields.isWrapper ? value.value : value, violations };
  }
  async function sendValue() {
    setFailure({});
    if (json !== null) return onSubmit(parseJsonStrict(json));
    const { value, violations } = await readValue();
    if (violations.length) throw Object.assign(new Error(violations[0].description), { violations });
    return onSubmit(value);
  }
  const submitForm = () => runAction(() => sendValue().catch(reportFailure));
  async function openJsonEditor() {
    const text = formatJson((await readValue()).value);
    setFailure({});
    updateDraft({ json: text, initialJson: text });
  }
  function closeJsonEditor(changes) {
    setFailure({});
    updateDraft({ json: null, ...changes });
  }
  function applyJsonEdits() {
    try {
      if (json === initialJson) return closeJsonEditor();
      const value = parseJsonStrict(json);
      closeJsonEditor({ formData: toFormData(fields, fields.isWrapper ? { value } : value) });
    } catch (error) {
      reportFailure(
        new Error(`${error.message.replace(/\.?$/, ".")} Correct the JSON, send it as JSON, or discard the edits.`),
      );
    }
  }
  const footer = (
    <>
      <ErrorAlert
        error={violations.length ? new Error("Nothing was run. Correct the highlighted fields.") : failure.error}
      />
      <div class="row">
        <button class="primary" aria-disabled={isPending}>
          {submitLabel}
        </button>
        {json === null ? (
          <button type="button" onClick={openJsonEditor}>
            Edit as JSON
          </button>
        ) : (
          <button type="button" onClick={applyJsonEdits}>
            Back to the form
          </button>
        )}
        {json !== null && json !== initialJson && (
          <button type="button" onClick={() => closeJsonEditor()}>
            Discard JSON edits
          </button>
        )}
        {children}
      </div>
    </>
  );
  if (json !== null) {
    return (
      <form class="stack" ref={containerRef} onSubmit={(event) => (event.preventDefault(), submitForm())}>
        <textarea
          class="mono"
          aria-label="JSON"
          rows={8}
          spellcheck={false}
          value={json}
          onInput={(event) => updateDraft({ json: event.target.value })}
        />
        {footer}
      </form>
    );
  }
  return (
    <div ref={containerRef}>
      <Form
        className="stack"
        idPrefix={id}
        schema={fields}
        formData={formData}
        extraErrors={errors}
        {...{ validator, widgets, templates }}
        noValidate
        noHtml5Validate
        showErrorList={false}
        onChange={changeFormData}
        onSubmit={submitForm}
      >
        {footer}
      </Form>
    </div>
  );
}
