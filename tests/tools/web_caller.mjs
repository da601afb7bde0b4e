// Loads the export in the working folder, makes the calls of calls.json, and prints their results.
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";

const { options, calls } = JSON.parse(readFileSync("calls.json"));
const model = await (await import(pathToFileURL("model.mjs"))).load(options);
const unpacked = ({ array, hex, data, shape }) => ({
  data: array ? new globalThis[array](new Uint8Array(Buffer.from(hex, "hex")).buffer) : data,
  shape,
});
const packed = ({ data, shape }) => ({ hex: Buffer.from(data.buffer).toString("hex"), shape });
const each = (tensors, change) => Object.fromEntries(Object.entries(tensors).map(([name, x]) => [name, change(x)]));

const results = [];
for (const call of calls) {
  if (call === "reset") model.reset();
  else results.push(await model.run(each(call, unpacked)).then((x) => each(x, packed), String));
}
console.log(JSON.stringify({ results, outputs: model.outputs, relaxed: model.relaxed }));
