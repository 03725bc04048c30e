// The two compared periods. The view stores them as timestamps, and a table as spans of period indices.

function findNearestBound({ bounds }, time) {
  const distances = bounds.map((bound) => Math.abs(bound - time));
  return distances.indexOf(Math.min(...distances));
}

// Return the alert's [before, after] periods. Without `before_period`, use an equally long period before `start`.
function getAlertPeriods({ before_period: before, after_period: after, start, timestamp }) {
  return [before ?? [2 * start - timestamp, start], after ?? [start, timestamp]];
}

const isBeforeHistory = (alert, table) => getAlertPeriods(alert)[0][1] <= table.bounds[0];

// Return the spans of table periods that cover the periods of `alert`.
function computeAlertSpans({ bounds }, alert) {
  const last = bounds.length - 1;
  const findPeriodIndex = (time) =>
    Math.min(
      bounds.findLastIndex((bound, n) => !n || bound <= time),
      last - 1,
    );
  const [before, after] = getAlertPeriods(alert).map(([from, to]) => [findPeriodIndex(from), findPeriodIndex(to) + 1]);
  const splitIndex = Math.max(after[0], 1);
  return [
    [Math.min(before[0], splitIndex - 1), Math.min(before[1], splitIndex)],
    [splitIndex, Math.max(after[1], Math.min(splitIndex + 1, last))],
  ];
}

// Return the spans of the first 75% and the last 25% of sessions.
function computeDefaultSpans({ sessions }) {
  let remaining = 0.75 * sum(sessions);
  const quantileIndex = sessions.findIndex((count) => (remaining -= count) < 0);
  const splitIndex = Math.max(Math.min(quantileIndex, sessions.length - 1), Math.min(1, sessions.length));
  return [
    [0, splitIndex],
    [splitIndex, sessions.length],
  ];
}

// In the result, `open[n]` is true if span n extends to the latest data, and `alert` is set if the spans derive from it.
function resolveSpans(table, view, alert) {
  if (view.a && view.b) {
    const toBoundIndex = (time) => (time == null ? table.sessions.length : findNearestBound(table, time));
    return {
      spans: [view.a.map(toBoundIndex), view.b.map(toBoundIndex)],
      open: [view.a[1] == null, view.b[1] == null],
    };
  }
  if (alert && table.sessions.length > 1 && !isBeforeHistory(alert, table))
    return { spans: computeAlertSpans(table, alert), open: [false, false], alert };
  return { spans: computeDefaultSpans(table), open: [false, true] };
}

function getPeriodWarning({ a, b }) {
  const invertedPeriod = Object.entries({ A: a, B: b }).find(([, side]) => side.to <= side.from);
  if (invertedPeriod) return `Period ${invertedPeriod[0]} does not end after it starts. Choose a later end.`;
  if (a.from < b.to && b.from < a.to)
    return "A and B overlap. The sessions in both count on each side, so changes look smaller than they are.";
}

function describeAlertCoverage(alert, times) {
  const isCovered = getAlertPeriods(alert).every(([from, to], n) => times[n][0] <= from && to <= times[n][1]);
  return `These ${isCovered ? "cover" : "are the nearest that the history has to"} the periods of alert ${alert.number}. `;
}

function Periods({ table, comparison, onSelect, reset }) {
  const { bounds } = table;
  if (bounds.length < 3) return null;
  const sides = [comparison.a, comparison.b];
  const times = sides.map(({ from, to }, n) => [bounds[from], comparison.open[n] ? null : bounds[to]]);
  const sameYear = new Date(bounds[0]).getUTCFullYear() === new Date(bounds.at(-1)).getUTCFullYear();
  const options = bounds.map(
    (time) => html`<option value=${time}>${(sameYear ? formatDayTime : formatDateTime)(time)}</option>`,
  );
  const renderSelect = (side, end) => {
    const handleChange = ({ target: { value } }) => {
      const [a, b] = times.with(side, times[side].with(end, value === "latest" ? null : Number(value)));
      onSelect({ a, b });
    };
    return html`
      <select
        aria-label="${end ? "End" : "Start"} of period ${"AB"[side]}"
        value=${times[side][end] ?? "latest"}
        onChange=${handleChange}
      >
        ${options}${end === 1 && html`<option value="latest">the latest</option>`}
      </select>
    `;
  };
  const handleReset = () => {
    // The button disappears, and would take the keyboard's focus with it.
    getElement("periods").querySelector("select").focus();
    reset();
  };
  const warning = getPeriodWarning(comparison);
  return html`
    <div id="periods">
      ${sides.map(
        ({ sessions }, n) => html`
          <div class="period">
            <b class=${"AB"[n]}>${"AB"[n]}</b>${renderSelect(n, 0)} to ${renderSelect(n, 1)}
            <small>${formatCount(sessions, "session")}</small>
          </div>
        `,
      )}
      ${
        reset &&
        html`
          <p class="note">
            ${comparison.alert && describeAlertCoverage(comparison.alert, times)}
            <button class="link" onClick=${handleReset}>Compare the latest quarter with the rest</button>
          </p>
        `
      }
      ${warning && html`<p class="warning" role="status">${warning}</p>`}
    </div>
  `;
}
