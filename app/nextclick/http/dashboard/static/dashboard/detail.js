// The detail panel: one alert, pattern, step or value, with its history.

// periods: the [from, to] of A and B, where known. The zoom is independent of the timeline's.
function HistoryChart({ title, chart, periods }) {
  const [zoom, setZoom] = useState(null);
  const renderBands = (toCssOffset) =>
    periods.map((period, n) => {
      const style = period && { left: toCssOffset(period[0]), right: `calc(100% - ${toCssOffset(period[1])})` };
      return style && html`<i class="band ${"AB"[n]}" style=${style}><b>${"AB"[n]}</b></i>`;
    });
  return html`
    <header>
      <h3>${title}</h3>
      ${zoom && html`<button class="link" onClick=${() => setZoom(null)}>Show all</button>`}
    </header>
    <${LineChart}
      ...${chart}
      range=${zoom ?? chart.range}
      zoom=${setZoom}
      height=${170}
      topPadding=${20}
      overlay=${renderBands}
    />
  `;
}

function RatioChart({ table, row, tone, periods }) {
  const { xs, values } = table.getHistory(row);
  const chart = {
    label: `The ${table.noun}'s share of ${table.unit}s over time`,
    xs,
    series: [{ name: "share", colour: `var(--${tone})`, area: true, values }],
    range: [table.bounds[0], table.bounds.at(-1)],
  };
  return xs.length > 0 && html`<${HistoryChart} title="Share of ${table.unit}s" chart=${chart} periods=${periods} />`;
}

const PatternGraph = ({ attribute, subject }) =>
  getListType(subject) === "patterns" && html`<${Graph} attribute=${attribute} subject=${subject} />`;

const DetailHeader = ({ kind, title, change }) => html`
  <header>
    <h3>${kind}</h3>
    <${Badge} ...${change} />
  </header>
  <h2>${title}</h2>
`;

function renderSupport(table, row) {
  if (table.list !== "patterns" || row < 0) return null;
  if (!table.supports[row]) return "not frequent";
  const compact = html`, <abbr title=${GLOSSARY.get("Compact")}>compact</abbr>`;
  return [formatCount(table.supports[row], "session"), Boolean(table.compact[row]) && compact];
}

function SubjectDetail({ overview, table, comparison, subject, selectAlert }) {
  const row = table.findRow(subject);
  const change = row < 0 ? {} : describeRowChange(table, comparison, row);
  const periodCounts = [comparison.a, comparison.b];
  const formatPeriodCounts = ({ counts, total, getRatio }) =>
    row >= 0 &&
    total > 0 &&
    `${formatPercent(getRatio(row))} · ${formatInteger(counts[row])} of ${formatCount(total, table.unit)}`;
  const alerts = overview.alerts.filter(
    (alert) => isChangeOfSubject(alert, table, subject) || alert === comparison.alert,
  );
  return html`
    <${DetailHeader}
      kind="${table.attribute} ${table.noun}"
      title=${getSubjectTitle(table.attribute, subject, table.list)}
      change=${change}
    />
    <${PatternGraph} attribute=${table.attribute} subject=${subject} />
    ${
      row < 0
        ? html`<p class="warning">The history no longer holds this ${table.noun}.</p>`
        : html`
            <${RatioChart}
              table=${table}
              row=${row}
              tone=${change.tone}
              periods=${periodCounts.map(({ from, to }) => [table.bounds[from], table.bounds[to]])}
            />
          `
    }
    <${DefinitionList}
      facts=${[
        ["Period A", formatPeriodCounts(periodCounts[0])],
        ["Period B", formatPeriodCounts(periodCounts[1])],
        ["In the window", renderSupport(table, row)],
      ]}
    />
    ${change.word === "unclear" && html`<p class="note">Unclear: ${GLOSSARY.get("Unclear")}</p>`}
    ${alerts
      .toReversed()
      .map(
        (alert) => html`
          <button key=${alert.id} class="link" onClick=${() => selectAlert(alert)}>
            Alert ${alert.number}: ${getAlertTitle(alert)} ${describeAlertChange(alert).word}
          </button>
        `,
      )}
  `;
}

// Scroll the panel into the viewport unless it is mostly visible. In the stacked layout, also move focus to it.
function revealDetail() {
  const panel = getElement("detail");
  if (!panel) return;
  const { top, height } = panel.getBoundingClientRect();
  panel.scrollTop = 0;
  // A link within the panel is replaced by its target, and loses the focus.
  if (document.activeElement === document.body) panel.focus({ preventScroll: true });
  if (top >= 0 && top + Math.min(height, 400) <= innerHeight) return;
  const besideLists = getComputedStyle(panel).position === "sticky";
  panel.scrollIntoView({ block: besideLists ? "nearest" : "start" });
  if (!besideLists) panel.focus({ preventScroll: true });
}
