// Element types and sizes. A form is the { shape, dtype } of an input or an output.

export const ARRAYS = {
  float32: Float32Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int8: Int8Array,
  uint8: Uint8Array,
  bool: Uint8Array,
  float16: Uint16Array,
  bfloat16: Uint16Array, // as their bits
};

export const roundUp = (n, step) => Math.ceil(n / step) * step;
export const count = (shape) => shape.reduce((a, b) => a * (b ?? 1), 1);
export const bytesOf = (array) => new Uint8Array(array.buffer, array.byteOffset, array.byteLength);
export const isBatched = (form) => form.shape[0] === null;
export const rowBytes = (form) => count(form.shape) * ARRAYS[form.dtype].BYTES_PER_ELEMENT;
export const describe = (form) => `${form.dtype} [${form.shape.map((size) => size ?? "batch").join(", ")}]`;
export const isBuffer = (value) => value instanceof GPUBuffer;
