// The framing and the arrays of docs/protocol.md. Any adapter can use this file as it is.

import { decode, encode, Tagged } from "cborg";

export class Tensor {
  constructor(shape, data) {
    this.shape = shape;
    this.data = data;
  }

  negated() {
    return new Tensor(this.shape, this.data.map((value) => -value));
  }

  zeros() {
    return new Tensor(this.shape, new this.data.constructor(this.data.length));
  }
}

export const mapValues = (object, f) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, f(value, key)]));

// The bytes are copied because a typed array must be aligned, and CBOR aligns nothing.
// Typed arrays have the host's byte order, so this takes a little-endian host.
const elements = (Type) => (content) => new Type(new Uint8Array(content()).buffer);
const tags = {
  40: (content) => new Tensor(...content()),
  85: elements(Float32Array),
  86: elements(Float64Array),
};

// Tag 40 allows no zero in a shape, so an empty array is a map.
function withEmptyTensors(value) {
  if (Array.isArray(value)) return value.map(withEmptyTensors);
  if (value?.constructor !== Object) return value;
  if (value.type !== "empty") return mapValues(value, withEmptyTensors);
  const Type = value.dtype === "float32" ? Float32Array : Float64Array;
  return new Tensor(value.shape, new Type());
}

function tagged(value) {
  if (value instanceof Tensor) {
    const [tag, dtype] = value.data instanceof Float32Array ? [85, "float32"] : [86, "float64"];
    if (!value.data.length) return { type: "empty", dtype, shape: value.shape };
    return new Tagged(40, [value.shape, new Tagged(tag, new Uint8Array(value.data.buffer))]);
  }
  return value?.constructor === Object ? mapValues(value, tagged) : value;
}

export const save = (value) => encode(tagged(value));
export const load = (bytes) => withEmptyTensors(decode(bytes, { tags }));

async function answer(handlers, bytes) {
  try {
    const request = load(bytes);
    const handler = handlers[request.kind];
    if (handler) return await handler(request);
    return { status: "unsupported", message: `no handler for ${request.kind}` };
  } catch (error) {
    return { status: "error", message: String(error) };
  }
}

function send(reply) {
  const body = save(reply);
  const length = Buffer.alloc(4);
  length.writeUInt32BE(body.length);
  process.stdout.write(Buffer.concat([length, body]));
}

// Answers each request with the handler that is named after its kind.
export async function serve(handlers) {
  // A pipe's chunks need not end where messages do. A large request has hundreds of them, so they
  // are joined only once it is whole.
  let chunks = [];
  let received = 0;
  for await (const chunk of process.stdin) {
    chunks.push(chunk);
    received += chunk.length;
    if (received < 4) continue;
    // The next request comes only after the reply, so no chunk holds parts of two.
    if (received < 4 + Buffer.concat(chunks, 4).readUInt32BE(0)) continue;
    send(await answer(handlers, Buffer.concat(chunks).subarray(4)));
    [chunks, received] = [[], 0];
  }
}
