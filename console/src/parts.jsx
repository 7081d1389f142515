// The parts of a message or an artifact, with a download link for each file in them.
import { fetchTaskFile } from "./api.js";
import { formatPath } from "./form-values.js";
import { useAction } from "./hooks.js";
import { escapeInvisible, isObject } from "./json.js";
import { CodeBlock, ErrorAlert } from "./components.jsx";

const FILE_KEYS = ["name", "mediaType", "content", "url"];
const isBase64 = (text) => typeof text === "string" && !/[^\w+/=-]/.test(text);
const isHttpUrl = (text) => typeof text === "string" && /^https?:$/.test(URL.parse(text)?.protocol);
const getBlobName = (url) => /^urn:depute:blob:([0-9a-f]{64}-[0-9]+)$/.exec(url)?.[1];
const OBJECT_URL_LIFETIME_MS = 60_000;

/** A `File` is recognized by its keys, because an untyped result has no schema. */
const isFile = (value) =>
  Object.keys(value).every((key) => FILE_KEYS.includes(key)) &&
  (getBlobName(value.url) || ("mediaType" in value && (isBase64(value.content) || isHttpUrl(value.url))));

/** Returns each file in the JSON data `value`, at any depth, with its `path`. */
function findFiles(value, path = []) {
  if (Array.isArray(value)) return value.flatMap((item, index) => findFiles(item, [...path, index]));
  if (!isObject(value)) return [];
  if (isFile(value)) return [{ ...value, path }];
  return Object.entries(value).flatMap(([key, item]) => findFiles(item, [...path, key]));
}

function FileLink({ name, content, url, path = [] }) {
  const filename = typeof name === "string" ? name : "";
  const isInline = isBase64(content);
  // Browsers ignore `download` on a link to another origin, so such a link opens a tab and shows its host.
  const foreignHost = !isInline && new URL(url).origin !== location.origin && new URL(url).host;
  const href = isInline
    ? `data:application/octet-stream;base64,${content.replaceAll("-", "+").replaceAll("_", "/")}`
    : url;
  return (
    <div class="row">
      <a
        class="button file-link"
        download={filename || "file"}
        href={href}
        target={foreignHost ? "_blank" : undefined}
        rel="noreferrer"
      >
        Save {escapeInvisible(filename) || "the file"}
      </a>
      {path.length > 0 && <small class="mono">{escapeInvisible(formatPath(path))}</small>}
      {foreignHost && <small>from {foreignHost}</small>}
    </div>
  );
}

/** A file that a task received by reference. Its request needs the user's token, which a link cannot send. */
function StoredFileButton({ taskId, name, url, path = [] }) {
  const { runAction, isPending, error } = useAction();
  const filename = typeof name === "string" ? name : "";
  async function saveFile() {
    const href = URL.createObjectURL(await fetchTaskFile(taskId, getBlobName(url)));
    Object.assign(document.createElement("a"), { href, download: filename || "file" }).click();
    setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
  }
  return (
    <>
      <div class="row">
        <button type="button" class="file-link" aria-disabled={isPending} onClick={() => runAction(saveFile)}>
          Save {escapeInvisible(filename) || "the file"}
        </button>
        {path.length > 0 && <small class="mono">{escapeInvisible(formatPath(path))}</small>}
        {isPending && <small>Downloading…</small>}
      </div>
      <ErrorAlert error={error} />
    </>
  );
}

/** A download for each file in the JSON data `value` of the task `taskId`. */
export const FileDownloads = ({ value, taskId }) =>
  findFiles(value).map((file) =>
    getBlobName(file.url) ? taskId && <StoredFileButton {...file} taskId={taskId} /> : <FileLink {...file} />,
  );

export const Parts = ({ parts, taskId }) =>
  parts.map((part) => {
    if ("data" in part)
      return (
        <>
          <FileDownloads value={part.data} taskId={taskId} />
          <CodeBlock value={part.data} />
        </>
      );
    if (taskId && getBlobName(part.url))
      return <StoredFileButton name={part.filename} url={part.url} taskId={taskId} />;
    if (isBase64(part.raw) || isHttpUrl(part.url))
      return <FileLink name={part.filename} content={part.raw} url={part.url} />;
    return <CodeBlock text={part.text ?? part.url} />;
  });
