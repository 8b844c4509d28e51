// Bundles the page into dist/page.html, which the plugin embeds.

import { createHash } from "node:crypto";
import { mkdir, readFile, writeFile } from "node:fs/promises";
import { build } from "esbuild";

async function bundle(entry: string): Promise<{ text: string; inputs: string[] }> {
  const result = await build({
    entryPoints: [entry],
    bundle: true,
    minify: true,
    metafile: true,
    write: false,
    legalComments: "none",
    target: ["chrome111", "firefox115", "safari16.4"],
  });
  const text = result.outputFiles.map((file) => file.text).join("");
  if (/<\/(script|style)|<!--/i.test(text)) {
    throw new Error(`the bundle of ${entry} would end its element`);
  }
  return { text, inputs: Object.keys(result.metafile.inputs) };
}

/** The licence of each package in the bundle. */
async function licences(inputs: string[]): Promise<string> {
  const folders = new Set(inputs.flatMap((path) => path.match(/^node_modules\/[^/]+/) ?? []));
  const texts = [...folders].sort().map(async (folder) => {
    const licence = await readFile(`${folder}/LICENSE`, "utf8");
    return `${folder.replace("node_modules/", "")}\n\n${licence.replaceAll("--", "-")}`;
  });
  return (await Promise.all(texts)).join("\n");
}

function hash(text: string): string {
  return `'sha256-${createHash("sha256").update(text).digest("base64")}'`;
}

const script = await bundle("src/main.tsx");
const style = await bundle("src/style.css");
const parts: Record<string, string> = {
  script: script.text,
  style: style.text,
  "script-src": hash(script.text),
  "style-src": hash(style.text),
  licences: await licences(script.inputs),
};
const template = await readFile("src/page.html", "utf8");
await mkdir("dist", { recursive: true });
// The plugin fills in the places that are left.
const page = template.replace(/\{\{([a-z-]+)\}\}/g, (place, name: string) => parts[name] ?? place);
await writeFile("dist/page.html", page);
