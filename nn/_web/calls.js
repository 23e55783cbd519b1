// Checking the arguments of a run, cutting its batch to fit the plans, and nesting its outputs.

import { ARRAYS, count, describe, isBatched, isBuffer, roundUp, rowBytes } from "./sizes.js";

const FEW = 4; // runs of a small plan that are worth making, rather than padding to a larger one

export function checkedInputs(spec, inputs) {
  const values = Array.isArray(inputs) && typeof inputs[0] !== "number" ? inputs : [inputs];
  if (values.length !== spec.inputs.length) {
    throw new TypeError(
      `run: needs ${spec.inputs.length} inputs (${spec.inputs.map(describe).join("; ")}), not ${values.length}`,
    );
  }
  spec.inputs.forEach((form, i) => {
    const kind = values[i]?.[Symbol.toStringTag] ?? values[i]?.constructor?.name ?? values[i];
    const other = { uint8: "Uint8ClampedArray", float16: "Float16Array" }[form.dtype];
    if (isBuffer(values[i])) {
      if (!(values[i].usage & GPUBufferUsage.COPY_SRC))
        throw new TypeError(`run: input ${i} needs GPUBufferUsage.COPY_SRC`);
    } else if (!ArrayBuffer.isView(values[i]) || (kind !== ARRAYS[form.dtype].name && kind !== other)) {
      throw new TypeError(
        `run: input ${i} is ${describe(form)}: pass a ${ARRAYS[form.dtype].name} or a GPUBuffer, not ${kind}`,
      );
    }
  });
  return values;
}

// A function with fixed shapes counts as taking one row.
export function countRows(spec, values, batch) {
  if (batch !== undefined && spec.fixed) throw new RangeError(`run: takes no "batch", since ${spec.fixed}`);
  if (batch !== undefined && !(Number.isInteger(batch) && batch >= 0))
    throw new RangeError(`run: ${batch} is no batch size`);
  const sizes = values.map((value) => (isBuffer(value) ? value.size : value.byteLength));
  const telling = spec.inputs.flatMap((form, i) => (isBatched(form) && rowBytes(form) ? [i] : []));
  const leader = telling.find((i) => !isBuffer(values[i])) ?? telling[0];
  const rows = batch ?? (leader === undefined ? 1 : Math.floor(sizes[leader] / rowBytes(spec.inputs[leader])));
  spec.inputs.forEach((form, i) => {
    const needed = rowBytes(form) * (isBatched(form) ? rows : 1);
    const mayBeLarger = isBuffer(values[i]) && (batch !== undefined || (i !== leader && !spec.fixed));
    if (mayBeLarger ? sizes[i] >= roundUp(needed, 4) : sizes[i] === (isBuffer(values[i]) ? roundUp(needed, 4) : needed))
      return;
    const unit = ARRAYS[form.dtype].BYTES_PER_ELEMENT;
    const rule = isBatched(form) ? `${count(form.shape)} for each of ${rows} rows` : count(form.shape);
    const why = spec.fixed ? `. The function runs only on its example's shapes, since ${spec.fixed}` : "";
    throw new RangeError(
      `run: input ${i} is ${describe(form)}, and has ${sizes[i] / unit} elements, not ${rule}${why}`,
    );
  });
  return rows;
}

export function checkedTargets(output, lengths, encoder) {
  if (output === "array" && encoder) throw new TypeError("run: with an encoder, the outputs must be GPUBuffers");
  if (output === "array" || output === "buffer") return null;
  const targets = [output].flat();
  if (targets.length !== lengths.length || !targets.every(isBuffer)) {
    throw new TypeError(`run: the option "output" must be "array", "buffer" or ${lengths.length} GPUBuffers`);
  }
  targets.forEach((target, i) => {
    if (!(target.usage & GPUBufferUsage.COPY_DST))
      throw new TypeError(`run: output ${i} needs GPUBufferUsage.COPY_DST`);
    if (target.size < roundUp(lengths[i], 4)) {
      throw new RangeError(`run: output ${i} needs ${roundUp(lengths[i], 4)} bytes, and its buffer has ${target.size}`);
    }
  });
  return targets;
}

// Which plan takes which rows. The plans come smallest first, and a copy between buffers must start at a whole word.
export function chunks({ plans, inputs, outputs }, total, usesBuffers) {
  const forms = [...inputs, ...outputs].filter(isBatched);
  const repeats = (plan) => !usesBuffers || forms.every((form) => (plan.batch * rowBytes(form)) % 4 === 0);
  const result = [];
  for (let first = 0; first < total; first += result.at(-1).rows) {
    const left = total - first;
    const plan =
      plans.find((plan) => plan.batch >= left && plan.batch < FEW * left) ??
      plans.find((plan) => plan.batch >= left || (repeats(plan) && FEW * plan.batch >= left)) ??
      plans.findLast(repeats);
    if (!plan)
      throw new RangeError("run: these rows are not whole 4-byte words, so pass typed arrays or one row at a time");
    result.push({ plan, first, rows: Math.min(plan.batch, left) });
  }
  return result;
}

export function nested(layout, outputs) {
  if (layout === null || typeof layout === "number") return outputs[layout] ?? null;
  if (Array.isArray(layout)) return layout.map((item) => nested(item, outputs));
  return Object.fromEntries(Object.entries(layout).map(([key, item]) => [key, nested(item, outputs)]));
}
