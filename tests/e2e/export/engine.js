// Runs the trace processor of Perfetto's web UI under node: node engine.js DIST <requests >replies
const fs = require("fs"), vm = require("vm"), dist = process.argv[2];

const worker = {
  console: { log() {}, warn() {}, error: console.error }, performance, TextDecoder, setTimeout, Uint8Array,
  importScripts() {}, location: { href: "" },
  XMLHttpRequest: class {
    open(_, name) { this.response = fs.readFileSync(`${dist}/${name}`); }
    send() {}
  },
};
worker.self = worker;
const bundle = fs.readFileSync(`${dist}/engine_bundle.js`, "utf8");
vm.runInNewContext(bundle.replace("const wasmBridge =", "const wasmBridge = self.bridge ="), worker);
worker.bridge.whenInitialized.then(() => {
  const replies = [];
  worker.bridge.initialize({ postMessage: (data) => replies.push(data) });
  worker.bridge.onMessage({ data: fs.readFileSync(0) });
  process.stdout.write(Buffer.concat(replies));
});
