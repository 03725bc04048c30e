// Accuracy over time, with a flag for each alert and a mark for each model version.

const RANGES = new Map([
  ["day", { name: "Day", length: DAY }],
  ["week", { name: "Week", length: 7 * DAY }],
  ["month", { name: "Month", length: 30 * DAY }],
]);

// Split `points` into runs at each interval far longer than the median interval.
function splitAtGaps(points, spanMs) {
  const intervals = points.slice(1).map((point, n) => point.timestamp - points[n].timestamp);
  const medianInterval = intervals.toSorted((a, b) => a - b)[(intervals.length - 1) >> 1];
  const maxGap = Math.max(spanMs, HOUR, Math.min(8 * medianInterval, DAY));
  const runs = [];
  points.forEach((point, n) => (n && intervals[n - 1] <= maxGap ? runs.at(-1).push(point) : runs.push([point])));
  return runs;
}

// Return the time range of `runs` without outliers at either end: runs with at most 1% of the targets,
// whose removal more than halves the range.
function computeMainRange(runs) {
  const countTargets = (subset) => sum(subset.flat().map((point) => point.targets));
  const getExtent = (subset) => [subset[0][0].timestamp, subset.at(-1).at(-1).timestamp];
  const getDuration = ([from, to]) => to - from;
  const maxOutlierTargets = countTargets(runs) / 100;
  let best = runs;
  for (let first = 0; countTargets(runs.slice(0, first)) <= maxOutlierTargets; first++) {
    let end = runs.length;
    while (countTargets([...runs.slice(0, first), ...runs.slice(end - 1)]) <= maxOutlierTargets) end--;
    const kept = runs.slice(first, end);
    if (getDuration(getExtent(kept)) < getDuration(getExtent(best)) / 2) best = kept;
  }
  return getExtent(best);
}

// Return the LineChart props for `metric`, including its default range.
function buildAccuracyChart({ timeline, model, summary }, metric) {
  const insertGaps = (points) => splitAtGaps(points, timeline.span_ms).flatMap((run, n) => (n ? [null, ...run] : run));
  const points = insertGaps(timeline.model);
  const getMetricValues = (from) => insertGaps(from).map((point) => point?.[metric] ?? null);
  const [from, to] = computeMainRange(splitAtGaps(timeline.model, timeline.span_ms));
  return {
    label: `${formatMetricName(metric)} over time`,
    xs: points.map((point, n) => (point ? Math.min(point.timestamp, summary.last_click) : points[n - 1].timestamp + 1)),
    series: [
      { name: model.split("@")[0], colour: "var(--accent)", area: true, values: getMetricValues(timeline.model) },
      { name: "bestsellers", colour: "var(--faint)", dashed: true, values: getMetricValues(timeline.baseline) },
    ],
    range: [Math.max(from - timeline.span_ms, summary.first_click), Math.min(to, summary.last_click)],
  };
}

// Overlapping flags shift left, so that the newest stay closest to their lines.
function AlertFlags({ alerts, selected, onSelect, toCssOffset, toPixels }) {
  let occupiedX = Infinity;
  return alerts.toReversed().map((alert) => {
    const x = toPixels(alert.timestamp);
    const hasSpace = occupiedX - 25 >= Math.max(x - 50, 0);
    if (hasSpace) occupiedX = Math.min(x, occupiedX - 25);
    return html`
      <i
        key="line ${alert.id}"
        class="flag-line ${getAlertTone(alert)}"
        style=${{ left: toCssOffset(alert.timestamp) }}
      />
      ${
        hasSpace &&
        html`
          <button
            key=${alert.id}
            class="flag number ${getAlertTone(alert)}"
            style=${{ left: `${occupiedX}px` }}
            aria-label="Alert ${alert.number}: ${getAlertTitle(alert)}"
            title=${alert.summary}
            aria-pressed=${alert === selected}
            onClick=${() => onSelect(alert)}
          >
            ${alert.number}
          </button>
        `
      }
    `;
  });
}

// Versions can be seconds apart, so mark only those 28 pixels apart or more, newest first.
function VersionMarks({ versions, toCssOffset, toPixels }) {
  let occupiedX = Infinity;
  return versions.toReversed().map(({ timestamp, label }) => {
    if (toPixels(timestamp) > occupiedX - 28) return null;
    occupiedX = toPixels(timestamp);
    return html`<i
      class="version"
      style=${{ left: toCssOffset(timestamp) }}
      title="${label}, ${formatDayTime(timestamp)}"
    />`;
  });
}

function formatDuration(duration) {
  const [unit, name] = duration >= 2 * DAY ? [DAY, "day"] : duration >= 2 * HOUR ? [HOUR, "hour"] : [60000, "minute"];
  return formatCount(Math.max(Math.round(duration / unit), 1), name);
}

function Adaptations({ adaptations }) {
  const rows = adaptations
    .toReversed()
    .map((adaptation) => [
      formatDateTime(adaptation.adapted_at),
      formatInteger(adaptation.changed_items),
      `${formatPercent(adaptation.hit_rate_before)} → ${formatPercent(adaptation.hit_rate_lowest)}`,
      adaptation.recovered_at ? formatDuration(adaptation.recovered_at - adaptation.changed_at) : "not yet",
    ]);
  const header = ["The model adapted", "Changed items", "HR@20 before → lowest", "Recovered after"];
  return rows.length > 0 && html`<${Table} label="Adaptations to drift" header=${header} rows=${rows} labels=${1} />`;
}

function Timeline({ overview, view, navigate, alert, selectAlert }) {
  const { timeline, headline, summary, alerts } = overview;
  const charts = useMemo(
    () => timeline.model.length > 0 && headline.map((metric) => buildAccuracyChart(overview, metric)),
    [overview],
  );
  if (!charts)
    return html`
      <${Panel} id="timeline" title="Recommendation quality">
        <${EmptyState} title="Nothing scored yet">Accuracy shows here once a session has a second click.<//>
      <//>
    `;

  const fullRange = [summary.first_click, summary.last_click];
  const hasOutliers = charts[0].range[1] - charts[0].range[0] < (fullRange[1] - fullRange[0]) / 2;
  const ranges = new Map([
    ...[...RANGES]
      .filter(([, { length }]) => length < fullRange[1] - fullRange[0])
      .map(([key, { name, length }]) => [key, { name, range: [fullRange[1] - length, fullRange[1]] }]),
    ...(hasOutliers ? [["busy", { name: "Most clicks", range: charts[0].range }]] : []),
    ["all", { name: "All", range: fullRange }],
  ]);
  const selected = ranges.has(view.range) ? view.range : hasOutliers ? "busy" : "all";
  const range = view.zoom ?? ranges.get(selected).range;
  const isInRange = ({ timestamp }) => range[0] <= timestamp && timestamp <= range[1] + timeline.span_ms;
  const overlays = [
    (toCssOffset, toPixels) => html`
      <${AlertFlags}
        alerts=${alerts.filter(isInRange)}
        selected=${alert}
        onSelect=${selectAlert}
        ...${{ toCssOffset, toPixels }}
      />
    `,
    (toCssOffset, toPixels) =>
      html`<${VersionMarks} versions=${timeline.versions.filter(isInRange)} ...${{ toCssOffset, toPixels }} />`,
  ];
  const k = headline[0].split("@")[1];
  const descriptions = [
    `Hit rate: how often the next click was among the ${k} recommended items`,
    "Mean reciprocal rank: a hit in first place counts 1, in second ½, and so on",
  ];
  const tabs = html`
    <${Tabs}
      label="Range"
      options=${[...ranges].map(([key, { name }]) => [key, name])}
      selected=${!view.zoom && selected}
      onSelect=${(key) => navigate({ range: key, zoom: null })}
    />
  `;
  return html`
    <${Panel} id="timeline" title="Recommendation quality" tools=${tabs}>
      ${charts.map(
        (chart, n) => html`
          <header>
            <h3>${formatMetricName(headline[n])}</h3>
            <small class="grow">${descriptions[n]}</small>
          </header>
          <${LineChart}
            ...${chart}
            range=${range}
            height=${n ? 110 : 170}
            topPadding=${n ? 10 : 30}
            overlay=${overlays[n]}
            zoom=${(zoom) => navigate({ zoom })}
          />
        `,
      )}
      <footer>
        <${Legend} series=${charts[0].series}>
          ${timeline.versions.length > 0 && html`<span><i class="version" />model version</span>`}
        <//>
        <small><span id="shown-range">${formatDateRange(...range)}</span>. Drag to zoom.</small>
      </footer>
      <${Adaptations} adaptations=${overview.adaptations} />
    <//>
  `;
}
