// The summary metrics, and setup instructions for a system without clicks.

function SummaryMetrics({ overview: { summary, headline } }) {
  const formatMilliseconds = (time) =>
    time == null ? MISSING_TEXT : `${formatSignificant(time, time < 10 ? 2 : 3)} ms`;
  const metrics = [
    [
      "Clicks answered",
      formatInteger(summary.clicks),
      `${formatInteger(summary.targets)} scored, ${formatInteger(summary.excluded_targets)} excluded`,
    ],
    ...headline.map((metric) => [
      `Rolling ${formatMetricName(metric)}`,
      formatPercent(summary.rolling[metric]),
      `bestsellers get ${formatPercent(summary.rolling_baseline[metric])}`,
    ]),
    ["Throughput", formatInteger(summary.clicks_per_second), "clicks a second"],
    [
      "Latency",
      formatMilliseconds(summary.latency_p50_ms),
      summary.batch_clicks == null
        ? "no recent clicks"
        : `per batch of ${formatInteger(summary.batch_clicks)}; p99 ${formatMilliseconds(summary.latency_p99_ms)}`,
    ],
    summary.lag != null && ["Lag", formatInteger(summary.lag), "clicks waiting in Kafka"],
  ];
  return html`
    <section id="figures" class="panel" aria-label="Figures">
      ${metrics.filter(Boolean).map(
        ([name, value, note]) => html`
          <div class="figure">
            <span>${name}</span>
            <strong>${value}</strong>
            <small>${note}</small>
          </div>
        `,
      )}
    </section>
  `;
}

const Commands = ({ lines }) => html`<pre tabindex="0">${lines.join("\n")}</pre>`;

function GettingStarted({ overview: { needs_token: needsToken } }) {
  const formatCurlCommand = (path, body) =>
    `curl ${needsToken ? '-H "Authorization: Bearer $NEXTCLICK_TOKEN" ' : ""}${resolveUrl(path)} -d '${JSON.stringify(body)}'`;
  const replay = "nextclick replay clicks.csv --items items.csv --state shop --html dashboard.html";
  const item = { item_id: "tent-1", attributes: { title: "Two-person tent", category: "tents" } };
  const click = { visitor_id: "v1", item_id: "tent-1", timestamp: useMemo(Date.now, []) };
  return html`
    <${Panel} id="first-steps" title="No clicks yet">
      ${
        isLive &&
        html`
          <p>
            Describe your items, then send each click as it happens.
            <a href="docs">The API</a>
            lists every field.
          </p>
          <${Commands} lines=${[formatCurlCommand("catalog", item), formatCurlCommand("clicks", click)]} />
        `
      }
      <p>To start from a log of past clicks, or to see this page with a made-up shop:</p>
      <${Commands} lines=${[replay, "nextclick demo"]} />
    <//>
  `;
}
