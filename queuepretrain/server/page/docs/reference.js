// The OpenAPI schema as a page.

import { byId, element } from "../common.js";

const { paths, components } = await (await fetch("../openapi.json")).json();
const kind = (schema) => schema.enum?.join(" | ") ?? (schema.items ? `list of ${kind(schema.items)}` : schema.anyOf ? kind(schema.anyOf[0]) : schema.contentMediaType ? "file" : schema.type);

for (const [path, methods] of Object.entries(paths)) {
  for (const [method, call] of Object.entries(methods)) {
    const [type, body] = Object.entries(call.requestBody?.content ?? {})[0] ?? [];
    const fields = components.schemas[body?.schema.$ref?.split("/").pop()]?.properties ?? {};
    const inputs = [...(call.parameters ?? []).map(({ name, schema }) => [name, schema]), ...Object.entries(fields)];
    byId("reference").append(element("section", { className: "card" },
      element("h2", {}, `${method.toUpperCase()} ${path}`),
      element("p", {}, call.description ?? "", type ? ` Body: ${type}.` : ""),
      element("ul", {}, ...inputs.map(([name, schema]) => element("li", {}, element("code", {}, name), ` (${kind(schema)}) ${schema.description ?? ""}`))),
    ));
  }
}
