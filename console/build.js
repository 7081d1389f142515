// Bundles src/ into the broker's package, with the licence of each bundled library.
import { build } from "esbuild";
import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const outdir = "../broker/depute_broker/console/static";

const { metafile, outputFiles } = await build({
  entryPoints: ["src/main.jsx", "src/style.css", "src/index.html", "src/icon.svg"],
  loader: { ".html": "copy", ".svg": "copy" },
  outdir,
  bundle: true,
  splitting: true,
  minify: true,
  metafile: true,
  write: false,
  format: "esm",
  target: "es2022",
  jsx: "automatic",
  jsxImportSource: "preact",
  legalComments: "none",
  alias: { react: "preact/compat", "markdown-to-jsx/react": "./src/plain-text.js" },
});

// Write after bundling, so that a failed build leaves the previous output intact.
rmSync(outdir, { recursive: true, force: true });
mkdirSync(outdir);
for (const { path, contents } of outputFiles) writeFileSync(path, contents);

const inputPaths = Object.values(metafile.outputs).flatMap((output) => Object.keys(output.inputs));
const packageDirectories = new Set(
  inputPaths.map((path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0]).filter(Boolean),
);
const notices = [...packageDirectories].sort().map((directory) => {
  const { name, version, license } = JSON.parse(readFileSync(`${directory}/package.json`));
  const files = readdirSync(directory).filter((file) => /^(licen[cs]e|notice)/i.test(file));
  return [
    `== ${name} ${version} (${license})`,
    ...files.map((file) => readFileSync(`${directory}/${file}`, "utf8")),
  ].join("\n\n");
});
writeFileSync(`${outdir}/LICENSES.txt`, notices.join("\n\n"));
