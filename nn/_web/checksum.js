// The checksum of a manifest, as export.py computes it. A changed number there would silently make another model.

// Of the text's UTF-16 units, low byte first.
function crc32(text) {
  let crc = -1;
  for (let i = 0; i < text.length; i++) {
    crc ^= text.charCodeAt(i);
    for (let bit = 0; bit < 16; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}

// A sum over each value with its path, so it does not change when a tool reformats the JSON or sorts its keys.
export function checksumOf(value, path = "") {
  if (typeof value === "string") return crc32(`${path} "${value}`);
  if (value === null || typeof value !== "object") return crc32(`${path} ${value}`);
  const own = crc32(`${path} ${Array.isArray(value) ? "[" : "{"}`);
  return Object.entries(value).reduce((sum, [key, item]) => (sum + checksumOf(item, `${path}/${key}`)) >>> 0, own);
}
