// The alert detail: subject, magnitude, periods, contributing items and related changes.

const MIN_TARGETS = 2000;

// Format the hit rate before `alert.start` and from then to `alert.timestamp`, each over MIN_TARGETS where available.
function formatHitRateChange({ timeline: { model: points } }, alert) {
  const computeHitRate = (spans, until) => {
    let [hits, targets] = [0, 0];
    for (const span of spans) {
      if (targets >= MIN_TARGETS && span.timestamp > until) break;
      [hits, targets] = [hits + span.hits, targets + span.targets];
    }
    return targets ? hits / targets : null;
  };
  const before = computeHitRate(points.filter((point) => point.timestamp <= alert.start).reverse(), -Infinity);
  const after = computeHitRate(
    points.filter((point) => point.timestamp > alert.start),
    alert.timestamp,
  );
  return before != null && after != null && `${formatPercent(before)} → ${formatPercent(after)}`;
}

const getMeasuredPeriods = (alert) => (alert.direction ? [alert.before_period, getAlertPeriods(alert)[1]] : []);

function buildTrafficChart({ bounds, sessions }) {
  const quarterDays = sessions.map((_, n) => (bounds[n + 1] - bounds[n]) / (DAY / 4));
  const { xs, values } = downsampleRatios(bounds, sessions, quarterDays);
  const series = [{ name: "sessions", colour: "var(--signal)", area: true, values }];
  return { label: "Sessions per six hours", xs, series, range: [bounds[0], bounds.at(-1)], formatValue: formatInteger };
}

// The chart that was stored with `alert`. It has the same definition as the alert's figures.
function StoredChart({ alert, periods }) {
  const signal = SIGNALS.get(alert.kind);
  const title = signal ? `${signal.name}, mean of sessions` : `Share of ${alert.kind === "value" ? "views" : "sessions"}`;
  const xs = alert.chart.map(([time]) => time);
  const values = alert.chart.map(([, value]) => value);
  const chart = {
    label: `${title} over time`,
    xs,
    series: [{ name: title, colour: `var(--${getAlertTone(alert)})`, area: true, values }],
    range: [Math.min(xs[0], periods[0]?.[0] ?? Infinity), alert.timestamp],
    formatValue: ["session_length", "loss"].includes(alert.kind) ? signal.formatValue : formatPercent,
  };
  return html`<${HistoryChart} title=${title} chart=${chart} periods=${periods} />`;
}

function AlertHistory({ overview, table, alert, row }) {
  const periods = getMeasuredPeriods(alert);
  const [metric] = overview.headline;
  const isInHistory = getSubject(alert) != null && (!table || (row >= 0 && !isBeforeHistory(alert, table)));
  if (alert.chart && !isInHistory) return html`<${StoredChart} alert=${alert} periods=${periods} />`;
  if (alert.kind === "hit_rate" && overview.timeline.model.length)
    return html`
      <${HistoryChart}
        title=${formatMetricName(metric)}
        chart=${buildAccuracyChart(overview, metric)}
        periods=${periods}
      />
    `;
  if (!table) return null;
  if (isBeforeHistory(alert, table))
    return html`
      <p class="warning">
        This alert is older than the history, which begins on ${formatDate(table.bounds[0])}. Its figures are those it
        was raised with.
      </p>
    `;
  if (alert.kind === "traffic")
    return html`<${HistoryChart}
      title="Sessions per six hours"
      chart=${buildTrafficChart(table)}
      periods=${periods}
    />`;
  if (getSubject(alert) == null) return null;
  return row < 0
    ? html`<p class="warning">The history no longer holds this ${table.noun}.</p>`
    : html` <${RatioChart} table=${table} row=${row} tone=${getAlertTone(alert)} periods=${periods} /> `;
}

function ContributingItems({ items, openInExplorer }) {
  const renderName = ({ item_id: id, name }) =>
    isLive
      ? html`<button class="link" title="Open ${id} in the explorer" onClick=${() => openInExplorer(id)}>
          ${name}
        </button>`
      : name;
  const rows = items.map((item) => [renderName(item), `${formatPercent(item.before)} → ${formatPercent(item.after)}`]);
  return html`
    <${Table}
      label="Items that drove it"
      header=${["Items that drove it", "Share of views"]}
      rows=${rows}
      labels=${1}
    />
  `;
}

function RelatedChanges({ alert: { related, related_count: count }, open }) {
  const renderLink = (change) => html`
    <li>
      <${Badge} tone=${getAlertTone(change)} word=${{ up: "rose", down: "fell" }[change.direction] ?? "renamed"} />
      <button class="link" onClick=${() => open(change)}>
        ${formatSubjectNames(change.attribute, getSubject(change))}
      </button>
    </li>
  `;
  return html`
    <details id="related" open=${related.length <= 3}>
      <summary>
        ${formatCount(count, "related change")}${count > related.length && `, the first ${related.length}`}
      </summary>
      <ul>
        ${related.map(renderLink)}
      </ul>
    </details>
  `;
}

function AlertDetail({ overview, table, alert, openRelated, openInExplorer }) {
  const [subject, { conversion }] = [getSubject(alert), alert];
  const row = table && subject != null ? table.findRow(subject) : -1;
  const [a, b] = getMeasuredPeriods(alert).map((period) => period?.map((time) => formatDateTime(time)).join(" to "));
  const facts = [
    ["A, before", a],
    ["B, after", b],
    ["Found", formatDateTime(alert.timestamp)],
    [
      "Sessions that buy",
      conversion &&
        `${formatPercent(conversion.rate)} of these ${formatInteger(conversion.sessions)}; ${formatPercent(conversion.overall)} of all`,
    ],
    [
      `${formatMetricName(overview.headline[0])} meanwhile`,
      alert.kind !== "hit_rate" && b && formatHitRateChange(overview, alert),
    ],
    ["In the window", table && renderSupport(table, row)],
  ];
  return html`
    <${DetailHeader}
      kind="Alert ${alert.number} · ${formatAlertKind(alert)}"
      title=${getAlertTitle(alert)}
      change=${describeAlertChange(alert)}
    />
    <p>${alert.summary}</p>
    ${subject != null && html`<${PatternGraph} attribute=${alert.attribute} subject=${subject} />`}
    <${AlertHistory} ...${{ overview, table, alert, row }} />
    <${DefinitionList} facts=${facts} />
    ${alert.items.length > 0 && html`<${ContributingItems} items=${alert.items} openInExplorer=${openInExplorer} />`}
    ${alert.related_count > 0 && html`<${RelatedChanges} alert=${alert} open=${openRelated} />`}
    ${
      alert.examples.length > 0 &&
      html`
        <details>
          <summary>Example sessions</summary>
          <p class="note">${alert.examples.join(", ")}</p>
        </details>
      `
    }
  `;
}
