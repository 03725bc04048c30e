// The alert list, and alert formatting.

const INITIAL_ALERT_COUNT = 6;
const SIGNALS = new Map([
  ["hit_rate", { name: "Hit rate", formatValue: (ratio) => formatPercent(ratio) }],
  ["new_items", { name: "New items", formatValue: (ratio) => formatPercent(ratio) }],
  ["session_length", { name: "Session length", formatValue: (clicks) => `${clicks.toFixed(1)} clicks` }],
  ["traffic", { name: "Traffic", formatValue: (sessions) => formatInteger(sessions) }],
  ["loss", { name: "Training loss", formatValue: (loss) => formatSignificant(loss) }],
]);

// Return the subject of an alert or a related change. A signal alert has none.
const getSubject = ({ value, edges }) => value ?? edges;

// Return the view state changes that display `change`.
function getViewChanges(change) {
  const subject = getSubject(change);
  return subject == null ? {} : { attribute: change.attribute, list: getListType(subject), search: null };
}

function getAlertTitle(alert) {
  const subject = getSubject(alert);
  if (subject == null) return SIGNALS.get(alert.kind)?.name ?? alert.kind;
  return getSubjectTitle(alert.attribute, subject);
}

const getAlertTone = (alert) =>
  alert.direction == null ? "flat" : getSubject(alert) == null ? "signal" : alert.direction;

function describeAlertChange(alert) {
  const { kind, before, after } = alert;
  const tone = getAlertTone(alert);
  if (kind === "rename") return { tone, word: "renamed", text: `${alert.former_value} → ${alert.value}` };
  if (getSubject(alert) != null)
    return { tone, word: describeDirection(before, after), text: `${formatPercent(before)} → ${formatPercent(after)}` };
  const formatValue = SIGNALS.get(kind)?.formatValue ?? formatSignificant;
  return { tone, word: after > before ? "rose" : "fell", text: `${formatValue(before)} → ${formatValue(after)}` };
}

const formatAlertKind = ({ kind, attribute }) =>
  attribute == null ? "whole shop" : kind === "rename" ? attribute : `${attribute} ${kind}`;

function AlertRow({ alert, selected, onSelect }) {
  const change = describeAlertChange(alert);
  const subject = alert.direction ? getSubject(alert) : null;
  return html`
    <button class="alert" title=${alert.summary} aria-pressed=${selected} onClick=${() => onSelect(alert)}>
      <span class="number ${change.tone}">${alert.number}</span>
      <span class="what"><strong>${getAlertTitle(alert)}</strong><small>${formatAlertKind(alert)}</small></span>
      <span class="how">
        <${Badge} ...${change} /> ${change.text}
        ${subject != null && html`<small> of ${LISTS.get(getListType(subject)).unit}s</small>`}
      </span>
      <small class="when">since ${formatDateTime(alert.start)}</small>
    </button>
  `;
}

function NoAlerts({ seen, needed }) {
  if (seen >= needed)
    return html`<${EmptyState} title="No drift found">A change shows here once it is too large to be chance.<//>`;
  return html`
    <${EmptyState} title="Too few sessions to tell">
      Drift shows only after about ${formatInteger(needed)} sessions have closed. So far there are
      ${formatInteger(seen)}.
    <//>
  `;
}

function Alerts({ overview: { alerts, drift }, selected, onSelect }) {
  const [showAll, setShowAll] = useState(false);
  const visibleAlerts = alerts
    .toReversed()
    .filter((alert, n) => showAll || n < INITIAL_ALERT_COUNT || alert === selected);
  const toggleButton = html`
    <button class="link" onClick=${() => setShowAll(!showAll)}>
      Show ${showAll ? "fewer" : `all ${alerts.length}`}
    </button>
  `;
  const tools = html`
    <small class="grow">${alerts.length > 1 && "newest first"}</small>
    ${alerts.length > INITIAL_ALERT_COUNT && toggleButton}
  `;
  return html`
    <${Panel} id="alerts" title="Alerts" tools=${tools}>
      ${visibleAlerts.map((alert) => html`<${AlertRow} key=${alert.id} selected=${alert === selected} ...${{ alert, onSelect }} />`)}
      ${!alerts.length && html`<${NoAlerts} ...${drift} />`}
    <//>
  `;
}
