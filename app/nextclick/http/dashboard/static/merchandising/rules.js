// The rules in force, and the history of changes.

const STATE_TONES = { "in force": "up", scheduled: "signal", ended: "flat" };

function formatRules({ rules, blocked_count: blockedCount }, getItem) {
  const getName = (id) => (getItem(id)?.title == null ? id : `${getItem(id).title} (${id})`);
  const formatValue = (value) =>
    Array.isArray(value)
      ? value.join(", ")
      : typeof value === "object"
        ? Object.entries(value)
            .map(([key, inner]) => `${key} = ${formatValue(inner)}`)
            .join("; ")
        : value;
  const formatBoosts = ([attribute, factors]) =>
    Object.entries(factors).map(
      ([value, factor]) => `Boost ${attribute === "item_id" ? getName(value) : `${attribute} ${value}`} × ${factor}`,
    );
  const lines = Object.entries(rules).flatMap(([rule, value]) => {
    if (rule === "pin")
      return Object.entries(value).map(([id, position]) => `Pin ${getName(id)} at position ${position}`);
    if (rule === "boost") return Object.entries(value).flatMap(formatBoosts);
    if (rule !== "blocked") return `${rule}: ${formatValue(value)}`;
    const remainder = blockedCount > value.length ? ` and ${formatInteger(blockedCount - value.length)} more` : "";
    return `Block ${value.map(getName).join(", ")}${remainder}`;
  });
  return lines.map((line) => html`<div class="rule">${line}</div>`);
}

const formatPlacements = ({ placements }) => placements.join(", ") || "All";
const formatPeriod = ({ start, end }) =>
  [start != null && `from ${formatDateTime(start)}`, end != null && `until ${formatDateTime(end)}`]
    .filter(Boolean)
    .join(" ");

function createRulesRenderer(overview) {
  const items = new Map(overview.items.map((item) => [item.item_id, item]));
  return (row) => html`
    ${row.change && row.name && html`<strong>${row.name}</strong>`} ${formatRules(row, (id) => items.get(id))}
    ${formatPeriod(row) && html`<small>${formatPeriod(row)}, UTC</small>`}
  `;
}

function RulesInForce({ overview, undoChange }) {
  const renderRules = createRulesRenderer(overview);
  const renderRow = (row) => [
    renderRules(row),
    row.name?.startsWith("[variants.") && !row.change ? "All, for this variant's visitors" : formatPlacements(row),
    html`<span class="badge ${STATE_TONES[row.state]}">${row.state}</span>`,
    row.change
      ? `${row.change.author ?? "This page"}, ${formatDateTime(row.change.timestamp)}`
      : html`Config file, <code>${row.name}</code>`,
    row.change
      ? html`<button class="link" onClick=${() => undoChange(row.change)}>Undo</button>`
      : html`<small>Edit the file</small>`,
  ];
  return html`
    <${Panel} id="rules" title="Rules in force">
      <${Table}
        label="Rules"
        labels=${4}
        header=${["Rule", "Placements", "State", "Source", "Change"]}
        rows=${[...overview.active, ...overview.configured].map(renderRow)}
      />
    <//>
  `;
}

function ChangeLog({ overview, onMore }) {
  const renderRules = createRulesRenderer(overview);
  const renderRow = (row) => [
    formatDateTime(row.change.timestamp),
    row.change.author ?? MISSING_TEXT,
    row.change.action === "undo" ? "Undone" : "Applied",
    renderRules(row),
    formatPlacements(row),
    row.change.note ?? "",
  ];
  return html`
    <${Panel} id="history" title="History">
      ${
        overview.log.length
          ? html`
              <${Table}
                label="Changes"
                header=${["Time, UTC", "Who", "Action", "Rule", "Placements", "Note"]}
                rows=${overview.log.map(renderRow)}
              />
              <${RowCount}
                count=${overview.log.length}
                total=${overview.log_length}
                noun="change"
                maxLimit=${Infinity}
                onMore=${onMore}
              />
            `
          : html`<p class="note">No changes yet.</p>`
      }
    <//>
  `;
}
