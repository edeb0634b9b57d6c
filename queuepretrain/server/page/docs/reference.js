// The OpenAPI schema as a page: each call with its inputs, an example, and the shape of its reply.

import { h, render } from "../shared/dom.js";

const GROUPS = ["Uploads", "Plans", "Jobs", "Models"];
const MOST_SHOWN_OPEN = 8;

const { paths, components } = await (await fetch("../openapi.json")).json();
const calls = Object.entries(paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, call]) => ({ ...call, path, method: method.toUpperCase() })),
);

const prose = (text = "") => text.split("`").map((piece, index) => (index % 2 ? h("code", piece) : piece));

// Past references, and past the choice of null.
function plain(schema) {
  if (schema.$ref) return components.schemas[schema.$ref.split("/").pop()];
  return schema.anyOf ? plain(schema.anyOf[0]) : schema;
}

function typeOf(given) {
  const schema = plain(given);
  if (schema.enum) return schema.enum.join(" | ");
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  if (schema.additionalProperties?.type) return `names with ${typeOf(schema.additionalProperties)} values`;
  return schema.format === "binary" ? "file" : (schema.type ?? "any");
}

function membersOf(given) {
  const schema = plain(given);
  if (schema.items) return membersOf(schema.items);
  return Object.entries(schema.properties ?? {}).map(([name, own]) => ({
    name,
    schema: own,
    required: schema.required?.includes(name),
  }));
}

function members(list, areInputs) {
  return h(
    "ul.members",
    list.map(({ name, schema, required }) => {
      const inner = membersOf(schema);
      const hasDefault =
        areInputs && schema.default != null && String(schema.default) !== "" && typeof schema.default !== "object";
      return h(
        "li",
        h("code", name),
        h(
          "span.quiet",
          ` ${typeOf(schema)}`,
          !areInputs && schema.anyOf && ", or null",
          hasDefault && `, default ${schema.default}`,
        ),
        areInputs && required && [" ", h("span.badge.warning", "required")],
        schema.description && h("small", prose(schema.description)),
        inner.length > 0 && h("details", h("summary", "Its fields"), members(inner, areInputs)),
      );
    }),
  );
}

function example({ method, path, parameters = [] }, type, fields, replyType) {
  const filled = path.replace(
    /\{(\w+)\}/g,
    (_, name) => parameters.find((one) => one.name === name).schema.examples?.[0] ?? name.toUpperCase(),
  );
  const shown = fields.filter(({ schema }) => schema.examples);
  const lines = [
    `curl ${method === "GET" || type ? "" : `-X ${method} `}${new URL(`..${filled}`, location.href)}`,
    '-H "Authorization: Bearer $QUEUEPRETRAIN_TOKEN"',
  ];
  if (type === "application/octet-stream") lines.push("-T pairs.csv");
  if (type === "application/json")
    lines.push(
      `--json '${JSON.stringify(Object.fromEntries(shown.map(({ name, schema }) => [name, schema.examples[0]])))}'`,
    );
  if (type === "multipart/form-data") {
    lines.push(
      shown
        .flatMap(({ name, schema }) =>
          schema.examples.map((value) => `-F "${name}=${typeOf(schema).endsWith("file") ? "@" : ""}${value}"`),
        )
        .join(" "),
    );
  }
  if (/zip|jpeg|html/.test(replyType)) lines.push(`-o reply.${replyType.split("/")[1]}`);
  return lines.join(" \\\n  ");
}

function replyView(status, type, schema) {
  const list = type === "application/json" ? membersOf(schema) : [];
  const what = type === "application/json" ? `JSON, ${typeOf(schema)}` : (type ?? "no content");
  return h(
    "div",
    h("h4", `Reply: ${status}, ${what}`),
    list.length > MOST_SHOWN_OPEN
      ? h("details", h("summary", `Its ${list.length} fields`), members(list, false))
      : members(list, false),
  );
}

function callView(call) {
  const [type, body] = Object.entries(call.requestBody?.content ?? {})[0] ?? [];
  const [status, reply] = Object.entries(call.responses)[0];
  const [replyType, content] = Object.entries(reply.content ?? {})[0] ?? [];
  const fields = body ? membersOf(body.schema) : [];
  const inputs = [...(call.parameters ?? []), ...fields];
  return h(
    "section.card",
    { id: call.operationId, "aria-label": `${call.method} ${call.path}` },
    h("h3", h("code", `${call.method} ${call.path}`)),
    h("p", prose(call.description)),
    h("pre", example(call, type, fields, replyType)),
    h(
      "div.sides",
      inputs.length > 0 && h("div", h("h4", type ? `Inputs, with a body of ${type}` : "Inputs"), members(inputs, true)),
      replyView(status, replyType, content?.schema),
    ),
  );
}

const inGroup = (group) => calls.filter(({ tags }) => tags.includes(group));
const link = (call) =>
  h("li", h("a", { href: `#${call.operationId}` }, h("code", h("span.method", call.method), call.path)));
render(
  document.getElementById("reference"),
  h(
    "nav.card.contents",
    { "aria-label": "Calls" },
    GROUPS.map((group) => h("div", h("h2", group), h("ul", inGroup(group).map(link)))),
  ),
  GROUPS.map((group) => [h("h2", group), inGroup(group).map(callView)]),
);
