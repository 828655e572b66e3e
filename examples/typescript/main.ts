// Grades a program in two forks of a sandbox, through a client whose types come from /openapi.json.
import createClient from "openapi-fetch";
import type { components, paths } from "./sandlot.d.ts";

type Schemas = components["schemas"];

const api = createClient<paths>({
  baseUrl: process.env.SANDLOT_URL,
  headers: { Authorization: `Bearer ${process.env.SANDLOT_API_KEY}` },
});
const query = { wait: 60 };

/** The body of an answer. A refusal is thrown. */
async function body<T>(call: Promise<{ data?: T; error?: Schemas["Problem"] }>): Promise<T> {
  const { data, error } = await call;
  if (data === undefined) throw new Error(`${error?.code}: ${error?.detail}`);
  return data;
}

/** An operation may outlast `wait`, and one that has failed is still answered with 200. */
async function succeeded(operation: Schemas["Operation"]): Promise<Schemas["Operation"]> {
  while (operation.state === "queued" || operation.state === "running") {
    const path = { operation_id: operation.id };
    operation = await body(api.GET("/v1/operations/{operation_id}", { params: { path, query } }));
  }
  if (operation.error) throw new Error(`${operation.error.code}: ${operation.error.message}`);
  return operation;
}

const job = crypto.randomUUID();
try {
  const created = api.POST("/v1/sandboxes", { params: { query }, body: { metadata: { job } } });
  const sandbox = (await succeeded(await body(created))).target_id;

  await body(
    api.PUT("/v1/sandboxes/{sandbox}/files", {
      params: { path: { sandbox }, query: { path: "double.sh" } },
      body: 'echo "$(($1 * 2))"',
      bodySerializer: (bytes) => bytes,
    }),
  );

  const params = { path: { sandbox }, query };
  const forking = api.POST("/v1/sandboxes/{sandbox}/fork", { params, body: { count: 2, metadata: { job } } });
  const fork = await succeeded(await body(forking));
  // `kind` tells the compiler which fields `result` has.
  if (fork.kind !== "fork" || fork.result?.errors.length !== 0) throw new Error("a child has failed");

  for (const [index, child] of fork.result.sandbox_ids.entries()) {
    const command = await body(
      api.POST("/v1/sandboxes/{sandbox}/commands", {
        params: { path: { sandbox: child }, query },
        body: { argv: ["sh", "double.sh", `${index + 20}`], timeout_s: 50 },
      }),
    );
    console.log(`fork ${index}: ${command.outcome} with ${command.exit_code}, ${command.stdout?.trim()}`);
  }

  const history = await body(api.GET("/v1/events", { params: { query: { sandbox_id: sandbox } } }));
  for (const event of history.items) {
    // `type` does the same for `data`.
    if (event.type === "file.transferred") console.log(`uploaded ${event.data.size_bytes} bytes`);
  }
} finally {
  await body(api.DELETE("/v1/sandboxes", { params: { query: { metadata: [`job=${job}`] } } }));
}
