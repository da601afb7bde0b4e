// The part of web.py that runs in Node. Prints both medians in milliseconds, and how far the answers differ.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

const [packages, folder, source] = process.argv.slice(2);
const ort = createRequire(join(packages, "package.json"))("onnxruntime-web");
Object.assign(ort.env.wasm, { numThreads: 1 });
const session = await ort.InferenceSession.create(readFileSync(source), { logSeverityLevel: 3 });
const model = await (await import(pathToFileURL(join(folder, "model.mjs")))).load();

const ours = {}, theirs = {};
for (const [name, { type, shape, data }] of Object.entries(JSON.parse(readFileSync(join(folder, "feeds.json"))))) {
  theirs[name] = new ort.Tensor(type, data, shape);
  ours[name] = { data: theirs[name].data, shape };
}
const engines = [() => model.run(ours), () => session.run(theirs)];

const got = await engines[0](), wanted = await engines[1]();
const largest = (values) => values.reduce((a, b) => Math.max(a, Math.abs(b)), 0);
const gaps = Object.entries(wanted).map(
  ([name, { data }]) => largest(data.map((x, i) => x - got[name].data[i])) / largest(data),
);

async function milliseconds(run) {
  const start = performance.now();
  for (let runs = 1; ; runs++) {
    await run();
    if (performance.now() - start > 300) return (performance.now() - start) / runs;
  }
}

const times = engines.map(() => []);
for (let turn = 0; turn < 18; turn++) times[turn % 2].push(await milliseconds(engines[turn % 2]));
const medians = times.map((each) => each.sort((a, b) => a - b)[each.length >> 1]);
console.log(JSON.stringify([...medians, largest(gaps), model.relaxed]));
