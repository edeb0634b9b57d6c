// The files that a user drops or chooses, as items to send. A folder goes as tar files, which the browser reads from
// disk while it sends them.
// A source is {path, file, entry}, with an entry if it was dropped. An item is {label, sources, parts: [{name, blob}]}.

import { count } from "../shared/words.js";

const FILES_A_BUNDLE = 5000;
const BLOCK = 512;
const MOST_CHECKED = 2000;
const PICTURE = /\.(jpe?g|jfif|png|webp|bmp|gif|tiff?|avif|ppm|hei[cf]|mp4|webm|mov|mkv|m4v|avi)$/i;
const BESIDE_A_PICTURE = /\.(txt|xml|caption)$/i;
const LOOSE = "/"; // the key of the pictures that lie in no folder
const LOOSE_NAME = "loose files";

const encoder = new TextEncoder();
const fileOf = (entry) => new Promise((resolve, reject) => entry.file(resolve, reject));

export const chosen = (files) => files.map((file) => ({ path: file.webkitRelativePath || file.name, file }));

export async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry?.()).filter(Boolean);
  return entries.length ? (await Promise.all(entries.map(sourcesUnder))).flat() : chosen([...transfer.files]);
}

async function sourcesUnder(entry) {
  if (entry.name.startsWith(".")) return [];
  if (entry.isFile) return [{ path: entry.fullPath.slice(1), file: await fileOf(entry), entry }];
  const [reader, found] = [entry.createReader(), []];
  for (let some; (some = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length;) {
    found.push(...(await Promise.all(some.map(sourcesUnder))));
  }
  return found.flat();
}

// `items` with these sources added. A file or a folder replaces one of its name.
export function withSources(items, sources) {
  const groups = new Map();
  for (const source of sources.filter(({ path }) => !/(^|\/)\./.test(path))) {
    const [top, ...rest] = source.path.split("/");
    const key = rest.length ? `${top}/` : PICTURE.test(top) || BESIDE_A_PICTURE.test(top) ? LOOSE : top;
    if (!groups.has(key))
      groups.set(key, new Map(key === LOOSE ? items.get(LOOSE)?.sources.map((one) => [one.path, one]) : []));
    groups.get(key).set(source.path, source);
  }
  return new Map([...items, ...[...groups].map(([key, group]) => [key, itemOf(key, [...group.values()])])]);
}

export function itemOf(key, sources) {
  const size = sources.reduce((sum, { file }) => sum + file.size, 0);
  if (!key.endsWith("/")) return { label: key, size, sources, parts: [{ name: key, blob: sources[0].file }] };
  const parts = [];
  for (let start = 0; start < sources.length; start += FILES_A_BUNDLE) {
    const name = `${key.slice(0, -1) || LOOSE_NAME}.${parts.length}.files.tar`;
    parts.push({ name, blob: tarOf(sources.slice(start, start + FILES_A_BUNDLE)) });
  }
  const files = count(sources.length, "file");
  return {
    label: key !== LOOSE ? `${key} (${files})` : sources.length > 1 ? files : sources[0].path,
    size,
    sources,
    parts,
  };
}

// The items that an upload's files were sent as. They have no sources in this browser.
export function itemsOnServer(sizes) {
  const items = new Map();
  for (const [name, size] of Object.entries(sizes)) {
    const label = name.replace(/\.\d+\.files\.tar$/, "/").replace(`${LOOSE_NAME}/`, LOOSE_NAME);
    const key = label === LOOSE_NAME ? LOOSE : label;
    const item = items.get(key) ?? { label, size: 0, sources: [], parts: [] };
    items.set(key, { ...item, size: item.size + size, parts: [...item.parts, { name }] });
  }
  return items;
}

// The sources as they are on disk now, the same list if none has changed, or null if one has and cannot be reopened.
export async function current(sources) {
  const checked = new Set(sources.filter(({ path }) => !PICTURE.test(path)).slice(0, MOST_CHECKED));
  const now = await Promise.all(sources.map((source) => (checked.has(source) ? reopened(source) : source)));
  return now.includes(null) ? null : now.every((source, index) => source === sources[index]) ? sources : now;
}

// A browser refuses to read a file that has changed since it was chosen.
async function reopened(source) {
  try {
    if (!source.entry) return (await source.file.slice(0, 1).arrayBuffer()) && source;
    const file = await fileOf(source.entry);
    return file.lastModified === source.file.lastModified && file.size === source.file.size
      ? source
      : { ...source, file };
  } catch {
    return null;
  }
}

function tarOf(sources) {
  const padding = (size) => new Uint8Array((BLOCK - (size % BLOCK)) % BLOCK);
  const pieces = sources.flatMap(({ path, file }) => {
    // A pax record holds any name and size, where the header has room for 100 bytes and 8 GB.
    const records = encoder.encode(paxRecord("path", path) + paxRecord("size", file.size));
    return [header("x", records.length), records, padding(records.length), header("0", 0), file, padding(file.size)];
  });
  return new Blob([...pieces, new Uint8Array(2 * BLOCK)]);
}

// It starts with its own length in bytes, those digits included.
function paxRecord(key, value) {
  const rest = encoder.encode(` ${key}=${value}\n`).length;
  return `${rest + String(rest + String(rest).length).length} ${key}=${value}\n`;
}

function header(type, size) {
  const block = new Uint8Array(BLOCK);
  const write = (place, text) => block.set(encoder.encode(text), place);
  write(0, "file");
  write(124, size.toString(8).padStart(11, "0"));
  write(148, `${" ".repeat(8)}${type}`); // the checksum counts its own place as spaces
  write(257, "ustar\x0000");
  write(
    148,
    `${block
      .reduce((sum, byte) => sum + byte)
      .toString(8)
      .padStart(6, "0")}\0`,
  );
  return block;
}
