// Experiment results: click-through, conversion and revenue, by variant and placement.

const OUTCOMES = [
  { key: "click_through", name: "Click-through", formatValue: (ratio) => formatPercent(ratio) },
  { key: "conversion", name: "Conversion", formatValue: (ratio) => formatPercent(ratio) },
  { key: "revenue_per_visitor", name: "Revenue per visitor", formatValue: (amount) => formatSignificant(amount) },
];

const formatSignedPercent = (ratio) => `${ratio < 0 ? "−" : "+"}${formatPercent(Math.abs(ratio))}`;

function Estimate({ estimate, formatValue }) {
  if (estimate?.mean == null) return MISSING_TEXT;
  const { mean, low, high } = estimate;
  const interval = low == null || high == null ? "too little data" : `${formatValue(low)} to ${formatValue(high)}`;
  return html`<span class="estimate"><b>${formatValue(mean)}</b><small>${interval}</small></span>`;
}

const CLICK_THROUGH_BASES = {
  shown: "lists that were shown",
  answers: "answers to clicks",
  mixed: "each placement's own basis",
};

const formatAmount = (amount, currency) =>
  `${amount.toLocaleString("en", { maximumFractionDigits: 2 })} ${currency}`.trim();
const formatAmounts = (amounts) =>
  Object.entries(amounts)
    .map(([currency, amount]) => formatAmount(amount, currency))
    .join(", ") || "0";

function formatExperimentName(report) {
  const names = report.variants.filter((entry) => !entry.shadow).map((entry) => entry.variant);
  const period = report.first_click == null ? "" : `, ${formatDateRange(report.first_click, report.last_click)}`;
  return `${report.variants[0].visitors == null ? "No variants" : names.join(" / ")}${period}`;
}

function VariantTable({ report, shown }) {
  const renderEstimates = (entry) =>
    OUTCOMES.map(
      ({ key, formatValue }) => html`
        ${entry.wins.includes(key) && html`<${Badge} tone="up" word="wins" />`}
        <${Estimate} estimate=${entry[key]} formatValue=${formatValue} />
      `,
    );
  const renderLifts = (entry) =>
    OUTCOMES.map(({ key }) => html`<${Estimate} estimate=${entry.lift[key]} formatValue=${formatSignedPercent} />`);
  const rows = shown.flatMap((entry) => [
    [
      html`<b>${entry.variant}</b> <small>${formatSignificant(100 * entry.share)}%</small>`,
      formatInteger(entry.visitors),
      formatAmounts(entry.revenue_by_currency),
      ...renderEstimates(entry),
    ],
    ...(entry.lift
      ? [[html`<small class="indented">against ${report.baseline}</small>`, "", "", ...renderLifts(entry)]]
      : []),
  ]);
  const header = ["Variant", "Visitors", "Revenue", ...OUTCOMES.map(({ name }) => name)];
  return html`<${Table} label="By variant" header=${header} rows=${rows} labels=${1} />`;
}

function PlacementTable({ report, shown }) {
  const rows = shown
    .flatMap(({ variant, placements }) => placements.map((entry) => ({ ...entry, variant })))
    .sort((p, q) => p.placement.localeCompare(q.placement))
    .map((entry) => [
      entry.placement,
      entry.variant,
      CLICK_THROUGH_BASES[entry.click_through_of] ?? "needs impressions",
      ...[entry.clicked, entry.purchases].map(formatInteger),
      formatAmounts(entry.revenue_by_currency),
      ...OUTCOMES.map(
        ({ key, formatValue }) => html`<${Estimate} estimate=${entry[key]} formatValue=${formatValue} />`,
      ),
    ]);
  const labels = ["Placement", "Variant", "Click-through of"];
  const header = [...labels, "Clicked", "Purchases", "Revenue", ...OUTCOMES.map(({ name }) => name)];
  return html`
    <h3>By placement</h3>
    <${Table} label="By placement" header=${header} rows=${rows} labels=${labels.length} />
    <p class="note">These sales came within ${report.attribution} of a click on a recommendation.</p>
  `;
}

function ShadowTable({ shadows }) {
  const rows = shadows.map((entry) => [
    entry.variant,
    formatInteger(entry.targets),
    formatPercent(entry.hit_rate),
    formatPercent(entry.shown_hit_rate),
  ]);
  const header = ["Variant", "Scored clicks", "Its hit rate", "That of the shown lists"];
  return html`
    <h3>Scored, never shown</h3>
    <${Table} label="Shadow variants" header=${header} rows=${rows} labels=${1} />
  `;
}

function Results({ report: running }) {
  // Count from the oldest experiment, so that the selection survives the start of a new one.
  const [earlierIndex, setEarlierIndex] = useState("");
  const report = running.earlier[earlierIndex] ?? running;
  const [shown, shadows] = [false, true].map((shadow) => report.variants.filter((entry) => entry.shadow === shadow));
  const hasVisitorSplit = shown[0].visitors != null;
  const hasAttribution = shown.some((entry) => entry.clicked || entry.shown);
  const basis = CLICK_THROUGH_BASES[report.click_through_of];
  const cap = shown[0].revenue_per_visitor?.cap;
  const earlierOptions = running.earlier.map(
    (earlier, index) => html`<option value=${index}>Ended: ${formatExperimentName(earlier)}</option>`,
  );
  const tools = running.earlier.length
    ? html`
        <select aria-label="Experiment" value=${earlierIndex} onChange=${(event) => setEarlierIndex(event.target.value)}>
          <option value="">Running: ${formatExperimentName(running)}</option>
          ${earlierOptions.reverse()}
        </select>
      `
    : (hasVisitorSplit || hasAttribution) &&
      report.first_click != null &&
      html`<small>${formatDateRange(report.first_click, report.last_click)}</small>`;
  return html`
    <${Panel} id="results" title="Do recommendations sell?" tools=${tools}>
      ${report.warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      ${shown.length > 1 && html`<p id="verdict">${report.verdicts.join(" ")}</p>`}
      ${
        hasVisitorSplit &&
        html`
          <${VariantTable} report=${report} shown=${shown} />
          <p class="note">
            Every visitor counts for the variant that they were assigned. The 95% intervals hold however often you look.
            ${basis ? `Click-through is of ${basis}.` : "Click-through needs impressions."}
            ${cap && ` Revenue per visitor counts each visitor up to ${formatAmount(cap, report.currency)}.`}
          </p>
        `
      }
      ${
        hasAttribution
          ? html`<${PlacementTable} report=${report} shown=${shown} />`
          : html`
              <p class="note">
                No click names a recommendation yet. Send an answer's <code>id</code> as the
                <code>recommendation_id</code> of the click that it led to.
              </p>
            `
      }
      ${shadows.length > 0 && html`<${ShadowTable} shadows=${shadows} />`}
    <//>
  `;
}
