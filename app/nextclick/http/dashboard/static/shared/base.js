// Components shared by all pages. User text is inserted only as text nodes and attribute values.

const renderMarkup = htm.bind(preact.h);
const templateCache = new WeakMap();

// htm drops whitespace at a line break. Collapse it to one space, as HTML does, so that a formatter may wrap any line.
function html(strings, ...values) {
  if (!templateCache.has(strings)) {
    const parts = strings.map((part) => part.replace(/\s*\n\s*/g, " "));
    parts[0] = parts[0].trimStart();
    parts.push(parts.pop().trimEnd());
    templateCache.set(strings, parts);
  }
  return renderMarkup(templateCache.get(strings), ...values);
}

const { useEffect, useLayoutEffect, useMemo, useRef, useState } = preactHooks;

const getElement = (id) => document.getElementById(id);
const readEmbeddedData = (name) => JSON.parse(getElement(`data-${name}`).textContent);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const isDeepEqual = (a, b) => JSON.stringify(a) === JSON.stringify(b);

// Resolve `path` against `location`, which omits credentials: fetch rejects a URL that contains them.
const resolveUrl = (path) => new URL(path, location.origin + location.pathname);

const TopBar = ({ title, children }) => html`
  <header class="top">
    <h1>
      nextclick
      <span>${title}</span>
    </h1>
    ${children}
  </header>
`;

const Panel = ({ id, title, tools, wide, children }) => html`
  <section id=${id} class="panel ${wide ? "wide" : ""}" aria-label=${title}>
    <header>
      <h2>${title}</h2>
      ${tools}
    </header>
    ${children}
  </section>
`;

const EmptyState = ({ title, children }) => html`
  <div class="empty">
    <strong>${title}</strong>
    <div>${children}</div>
  </div>
`;

// options: [[value, name]]
const Tabs = ({ label, options, selected, onSelect }) => html`
  <div class="tabs" role="group" aria-label=${label}>
    ${options.map(
      ([value, name]) => html`
        <button key=${value} aria-pressed=${value === selected} onClick=${() => onSelect(value)}>${name}</button>
      `,
    )}
  </div>
`;

// The first `labels` columns are text, and the rest are numeric.
function Table({ label, header, rows, labels = header.length }) {
  const getCellClass = (n) => (n < labels ? "" : "figures");
  return html`
    <div class="scroll" tabindex="0" role="group" aria-label=${label}>
      <table>
        <thead>
          <tr>
            ${header.map((cell, n) => html`<th class=${getCellClass(n)}>${cell}</th>`)}
          </tr>
        </thead>
        <tbody>
          ${rows.map(
            (row) => html`
              <tr>
                ${row.map((cell, n) => html`<td class=${getCellClass(n)}>${cell}</td>`)}
              </tr>
            `,
          )}
        </tbody>
      </table>
    </div>
  `;
}

// facts: [[name, value]]. Entries with a falsy value are omitted.
function DefinitionList({ facts }) {
  const renderEntry = ([name, value]) => html`
    <div>
      <dt>${name}</dt>
      <dd>${value}</dd>
    </div>
  `;
  return html`<dl class="facts">${facts.filter(([, value]) => value).map(renderEntry)}</dl>`;
}

// options: [[value, name]], where the name is optional. `noneName` adds an option whose value is null.
const Select = ({ label, noneName, options, selected, onSelect }) => html`
  <label>
    ${label}
    <select aria-label=${label} value=${selected ?? ""} onChange=${({ target }) => onSelect(target.value || null)}>
      ${[...(noneName ? [["", noneName]] : []), ...options].map(
        ([value, name]) => html`<option value=${value}>${name ?? value}</option>`,
      )}
    </select>
  </label>
`;
