import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";

const e2b = createRequire(`${process.env.NODE_MODULES}/`)("e2b");
const { Sandbox, Template } = e2b;
const output = async (box, command, options) => (await box.commands.run(command, options)).stdout;

const metadata = { client: "javascript & co" };
const box = await Sandbox.create({ metadata, envs: { KEPT: "yes" } });
assert.equal(await output(box, "echo $KEPT €"), "yes €\n");
await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });
await assert.rejects(box.commands.run("sleep 99", { timeoutMs: 2000 }), e2b.TimeoutError);
const counter = await box.commands.run("wc -c", { background: true, stdin: true });
await box.commands.sendStdin(counter.pid, "12345");
await box.commands.closeStdin(counter.pid);
assert.equal((await counter.wait()).stdout, "5\n");

let screen = "";
const onData = (data) => (screen += Buffer.from(data));
const terminal = await box.pty.create({ cols: 117, rows: 31, onData });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /31 117/);

await box.files.write([
  { path: "dir/ü.txt", data: "text" },
  { path: "dir/empty", data: "" },
]);
assert.deepEqual((await box.files.list("dir")).map((each) => each.name), ["empty", "ü.txt"]);
assert.equal(await box.files.read("dir/empty"), "");
assert.equal(await (await fetch(await box.downloadUrl("dir/ü.txt"))).text(), "text");
await assert.rejects(box.files.read("missing"), e2b.FileNotFoundError);
const { promise: change, resolve } = Promise.withResolvers();
const watch = await box.files.watchDir("dir", resolve);
await box.files.remove("dir/empty");
assert.deepEqual([(await change).name, (await change).type], ["empty", "remove"]);
await watch.stop();

assert.equal((await box.getMetrics()).length, 1);
const [child] = await box.fork();
assert.equal(await child.files.read("dir/ü.txt"), "text");
await child.kill();
await box.pause();
assert.equal(await box.isRunning(), false);
const [listed] = await Sandbox.list({ query: { metadata } }).nextItems();
assert.deepEqual([listed.sandboxId, listed.state], [box.sandboxId, "paused"]);
assert.equal(await output(await Sandbox.connect(box.sandboxId), "cat dir/*"), "text");
await box.files.write("labeled", "", { metadata: { of: "javascript" } });
assert.deepEqual((await box.files.getInfo("labeled")).metadata, { of: "javascript" });

const watchEnd = Promise.withResolvers();
await box.files.watchDir("dir", () => {}, { onExit: watchEnd.resolve, timeoutMs: 0 });
const open = [
  await box.commands.run("sleep 600", { background: true, timeoutMs: 0 }),
  await box.pty.create({ cols: 80, rows: 24, onData, timeoutMs: 0 }),
];
const ends = [watchEnd.promise, ...open.map((each) => each.wait().catch((error) => error))];
assert.deepEqual([await box.kill(), await Sandbox.kill(box.sandboxId)], [true, false]);
for (const error of await Promise.all(ends)) {
  assert.ok(error instanceof e2b.SandboxNotRunningError, error);
  assert.match(error.message, /killed or reached its end of life/);
  assert.doesNotMatch(error.message, /timeout/i);
}

mkdirSync("of-javascript");
writeFileSync("of-javascript/a.txt", "copied");
const recipe = Template({ fileContextPath: "." }).fromBaseImage().copy("of-javascript", "/data");
await Template.build(recipe, "of-javascript", { cpuCount: 1, memoryMB: 512 });
const built = await Sandbox.create("of-javascript");
assert.equal(await built.files.read("/data/a.txt"), "copied");
await built.kill();
