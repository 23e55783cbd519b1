// Runs on WebGPU what lazygrad.export_web wrote, or a web-mlp JSON file. It has no dependencies.
//
//   import { load } from "./lazygrad.js";
//   const model = await load(url);
//   const output = await model.run(new Float32Array([...]));
//   model.dispose();
//
// lazygrad.d.ts describes the API. In an export, the files that this one imports are joined to its end.

import { checksumOf } from "./checksum.js";
import { parseJson } from "./json.js";
import { Model, start } from "./model.js";
import { roundUp } from "./sizes.js";
import { fromWebMlp } from "./web_mlp.js";

const VERSION = 1; // the latest format that this module reads

export async function load(url = new URL(".", import.meta.url), { device, onProgress, onWarning, signal } = {}) {
  const ownsDevice = !device;
  device ??= await openDevice();
  const model = new Model(device, ownsDevice);
  try {
    const { content, address } = await fetchDescription(url, signal);
    const { manifest, arrays } = interpret(content, address, onWarning ?? ((message) => console.warn(message)));
    await start(model, manifest, arrays ?? fetchWeights(manifest, address, onProgress, signal));
    return model;
  } catch (error) {
    model.dispose();
    throw error;
  }
}

function interpret(content, address, warn) {
  try {
    if (content?.format !== "lazygrad-web") return fromWebMlp(content, address, warn);
    return { manifest: checked(content, address) };
  } catch (error) {
    // Browsers differ in what they throw when the stack runs out.
    if (/stack|recursion/i.test(error.message) && error.name !== "Error") {
      throw new Error(`${address} is nested too deeply`);
    }
    throw error;
  }
}

function checked(manifest, address) {
  const { version, checksum, weights, tensors, functions, kernels } = manifest;
  if (Number.isInteger(version) && version > VERSION) {
    throw new Error(
      `${address} has format version ${version}, and this lazygrad.js reads only up to ${VERSION}: ` +
        "use the lazygrad.js that was written with it, and empty the browser's cache if that holds an older one",
    );
  }
  const isComplete = Number.isInteger(version) && typeof weights?.file === "string" && tensors && functions && kernels;
  // The first exports of version 1 have no checksum.
  if (!isComplete || (checksum !== undefined && checksum !== checksumOf({ tensors, functions, kernels }))) {
    throw new Error(`${address} is damaged or was edited: export again`);
  }
  return manifest;
}

async function openDevice() {
  if (!globalThis.navigator?.gpu) {
    throw new Error(
      globalThis.isSecureContext === false
        ? "WebGPU works only on pages that are served over HTTPS or from localhost."
        : "This browser has no WebGPU, which the model needs. Try a recent Chrome, Edge, Firefox or Safari.",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) throw new Error("WebGPU is turned off in this browser, or does not support this computer's GPU.");
  return adapter.requestDevice();
}

// Left to itself, a browser reuses an old file for a while without asking the server. Even when it asks, a server that
// goes by dates misses a file that was replaced within a second, or by an older one. So by default this downloads anew.
async function fetchOk(address, signal, cache = "reload") {
  const response = await fetch(address, { signal, cache }).catch((error) => {
    throw signal?.aborted ? error : new Error(`cannot fetch ${address}: ${error.message}`);
  });
  if (!response.ok) throw new Error(`cannot fetch ${address}: HTTP ${response.status}`);
  return response;
}

async function fetchDescription(url, signal) {
  let address = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
  let response;
  if (/^(blob|data):/.test(address.protocol) || /\.json[c5]?$/i.test(address.pathname)) {
    response = await fetchOk(address, signal);
  } else {
    // A folder, or else a file with no extension.
    const manifest = new URL(address);
    manifest.pathname = `${address.pathname.replace(/\/$/, "")}/lazygrad.json`;
    try {
      [response, address] = [await fetchOk(manifest, signal), manifest];
    } catch (error) {
      response = address.pathname.endsWith("/") ? null : await fetchOk(address, signal).catch(() => null);
      if (!response || response.headers.get("content-type")?.includes("html")) throw error;
    }
  }
  const name = address.protocol === "data:" ? "the data URL" : address.href;
  return { content: parseJson(await response.text(), name), address: name };
}

// Yields [name, bytes] as each tensor of the safetensors file arrives, so the whole file is never in memory.
async function* fetchWeights(manifest, base, onProgress, signal) {
  if (/^blob:|^the data URL$/.test(base) && !/^\w+:/.test(manifest.weights.file)) {
    throw new Error(`${base} is the manifest of an export, and holds no weights: load its folder from a web server`);
  }
  const address = new URL(manifest.weights.file, base);
  const wanted = new Map(Object.entries(manifest.tensors).filter(([, tensor]) => tensor.stored));
  const total = [...wanted.values()].reduce((sum, tensor) => sum + tensor.bytes, 0);
  const fits = ({ name, first, end }) => wanted.get(name)?.bytes === end - first;
  let loaded = 0;
  const report = (length) => onProgress?.({ loaded: (loaded += length), total });

  // Weights are large, so the cached file serves if the server calls it current and its header agrees.
  for (const cache of ["no-cache", "reload"]) {
    const reader = (await fetchOk(address, signal, cache)).body.getReader();
    try {
      const take = byteTaker(reader, address);
      const { id, entries } = await readHeader(take, address);
      if (id !== manifest.weights.id || entries.length !== wanted.size || !entries.every(fits)) continue;
      for (const { name } of entries) yield [name, await take(wanted.get(name).bytes, report)];
      await reader.read(); // to see the end, since the browser may not cache a download that is cancelled before it
      return;
    } finally {
      reader.cancel().catch(() => {});
    }
  }
  throw new Error(`${address} belongs to another export than ${base}: export again`);
}

// A function that gives the next `length` bytes of a download, padded to whole words.
function byteTaker(reader, address) {
  let spare = new Uint8Array();
  return async (length, onPiece) => {
    const bytes = new Uint8Array(roundUp(length, 4));
    for (let filled = 0; filled < length;) {
      if (!spare.length) spare = (await reader.read()).value;
      if (!spare) throw new Error(`${address} is cut short`);
      const piece = spare.subarray(0, length - filled);
      bytes.set(piece, filled);
      filled += piece.length;
      spare = spare.subarray(piece.length);
      onPiece?.(piece.length);
    }
    return bytes;
  };
}

// The id of a safetensors file's export, and its tensors in the order in which they come.
async function readHeader(take, address) {
  const length = Number(new DataView((await take(8)).buffer).getBigUint64(0, true));
  if (length > 1e8) throw new Error(`${address} is not a safetensors file`);
  const text = new TextDecoder().decode((await take(length)).subarray(0, length));
  const { __metadata__: metadata, ...header } = parseJson(text, `the header of ${address}`) ?? {};
  const entries = Object.entries(header).map(([name, entry]) => {
    const [first, end] = Array.isArray(entry?.data_offsets) ? entry.data_offsets : [];
    return { name, first, end };
  });
  const isNumbered = entries.every(({ first, end }) => Number.isInteger(first) && Number.isInteger(end));
  if (isNumbered) entries.sort((a, b) => a.first - b.first || a.end - b.end);
  if (!isNumbered || entries.some(({ first }, i) => first !== (entries[i - 1]?.end ?? 0))) {
    throw new Error(`${address} is damaged: its tensors do not lie end to end`);
  }
  return { id: metadata?.id, entries };
}
