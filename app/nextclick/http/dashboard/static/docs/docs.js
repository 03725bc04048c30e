// Renders the server's OpenAPI document, and sends its example requests.

const getSchemaName = (reference) => reference.split("/").at(-1);
const getJsonContent = (message) => message?.content?.["application/json"];

function SchemaType({ schema }) {
  const renderUnion = (types) => types.map((member, n) => html`${n > 0 && " or "}<${SchemaType} schema=${member} />`);
  if (schema.$ref) return html`<a href="#${getSchemaName(schema.$ref)}">${getSchemaName(schema.$ref)}</a>`;
  if (schema.anyOf) return renderUnion(schema.anyOf);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" or ");
  if (schema.items) return html`list of (<${SchemaType} schema=${schema.items} />)`;
  if (schema.additionalProperties) return html`object of (<${SchemaType} schema=${schema.additionalProperties} />)`;
  return schema.type ?? "anything";
}

// Return `path` with the example values of `parameters` in its placeholders and query string.
function buildExampleUrl(path, parameters = []) {
  const filterExamples = (parameterLocation) =>
    parameters.filter((parameter) => parameter.in === parameterLocation && "example" in parameter);
  const query = new URLSearchParams(
    filterExamples("query").flatMap(({ name, example }) => [example].flat().map((value) => [name, value])),
  );
  const filledPath = filterExamples("path").reduce(
    (text, { name, example }) => text.replace(`{${name}}`, example),
    path,
  );
  return query.size ? `${filledPath}?${query}` : filledPath;
}

async function sendRequest(method, url, body) {
  try {
    const response = await fetch(resolveUrl(`.${url}`), {
      method,
      body,
      headers: { "content-type": "application/json" },
    });
    const text = await response.text();
    const isJson = response.headers.get("content-type")?.includes("json");
    return {
      ok: response.ok,
      status: response.status,
      text: isJson ? JSON.stringify(JSON.parse(text), null, 2) : text,
    };
  } catch (error) {
    return { status: "No answer", text: error.message };
  }
}

function ExampleForm({ method, path, route }) {
  const example = getJsonContent(route.requestBody)?.example;
  const [url, setUrl] = useState(buildExampleUrl(path, route.parameters));
  const [body, setBody] = useState(example && JSON.stringify(example, null, 2));
  const [response, setResponse] = useState(null);
  const handleSubmit = async (event) => {
    event.preventDefault();
    if (route["x-confirm"] && !confirm(route["x-confirm"])) return;
    setResponse(await sendRequest(method, url, body));
  };
  return html`
    <form onSubmit=${handleSubmit}>
      <div class="row">
        <input class="grow" aria-label="Address" value=${url} onInput=${({ target }) => setUrl(target.value)} />
        <button class="plain">Send</button>
      </div>
      ${
        example &&
        html`
          <textarea
            aria-label="Body"
            rows=${Math.min(body.split("\n").length, 14)}
            value=${body}
            onInput=${({ target }) => setBody(target.value)}
          />
        `
      }
      <output>
        ${
          response &&
          html`
            <span class="badge ${response.ok ? "up" : "down"}">${response.status}</span>
            <pre tabindex="0">${response.text}</pre>
          `
        }
      </output>
    </form>
  `;
}

function Route({ method, path, route }) {
  const renderType = (message) =>
    getJsonContent(message) && html`<${SchemaType} schema=${getJsonContent(message).schema} />`;
  const parameters = (route.parameters ?? []).map(({ name, schema, description }) => [
    html`<code>${name}</code>`,
    html`<${SchemaType} schema=${schema} />`,
    description,
  ]);
  const header = ["Parameter", "Type", ""];
  const responses = Object.entries(route.responses).map(([status, message]) => [
    status,
    renderType(message),
    message.description,
  ]);
  return html`
    <details class="panel route">
      <summary>
        <code><b>${method}</b> ${path}</code> <span class="note">${route.summary}</span>
      </summary>
      <div class="halves">
        <div>
          <p>${route.description}</p>
          ${route.requestBody && html`<p>Body: ${renderType(route.requestBody)}</p>`}
          ${parameters.length > 0 && html`<${Table} label="Parameters" header=${header} rows=${parameters} />`}
          <${Table} label="Responses" header=${["Status", "Body", ""]} rows=${responses} />
        </div>
        <${ExampleForm} ...${{ method, path, route }} />
      </div>
    </details>
  `;
}

function SchemaPanel({ name, schema }) {
  const rows = Object.entries(schema.properties ?? {}).map(([field, type]) => [
    html`<code>${field}</code>`,
    html`<${SchemaType} schema=${type} />`,
    schema.required?.includes(field) && "required",
  ]);
  return html`
    <${Panel} id=${name} title=${name}>
      <p class="note">${schema.description}</p>
      <${Table} label=${name} header=${["Field", "Type", ""]} rows=${rows} />
    <//>
  `;
}

function Page() {
  const [api, setApi] = useState(null);
  useEffect(() => void sendRequest("GET", "/openapi.json").then(setApi), []);
  const top = html`<${TopBar} title="HTTP API"><a href="openapi.json">openapi.json</a><a href="./">Dashboard</a><//>`;
  if (!api?.ok) return [top, api && html`<main><p class="warning">${api.status}: ${api.text}</p></main>`];
  const { info, paths, components } = JSON.parse(api.text);
  return html`
    ${top}
    <main>
      <section class="panel">${info.description.split("\n\n").map((text) => html`<p>${text}</p>`)}</section>
      ${Object.entries(paths).map(([path, routes]) =>
        Object.entries(routes).map(
          ([method, route]) => html`<${Route} method=${method.toUpperCase()} ...${{ path, route }} />`,
        ),
      )}
      <div class="halves">
        ${Object.entries(components.schemas).map(([name, schema]) => html`<${SchemaPanel} ...${{ name, schema }} />`)}
      </div>
    </main>
  `;
}
