// Line charts, drawn by uPlot at the width of their container.

const MIN_SWIPE_PIXELS = 40;
const darkTheme = matchMedia("(prefers-color-scheme: dark)");

// A canvas cannot use CSS variables, so resolve `colour` through the computed style of `node`.
function resolveColour(node, colour) {
  node.style.color = colour;
  const resolved = getComputedStyle(node).color;
  node.style.color = "";
  return resolved;
}

// Format `times` at the precision of `step`, including the year wherever it changes.
function formatTimeTicks(times, step) {
  const getYear = (time) => new Date(time).getUTCFullYear();
  return times.map((time, n) => {
    if (step >= 28 * DAY) return formatMonth(time);
    const isNewYear = getYear(time) !== getYear(times[n - 1] ?? times.at(-1));
    return time % DAY ? formatTime(time) : isNewYear ? formatDate(time) : formatDay(time);
  });
}

const createTickFormatter = (formatValue) => (_, ticks) =>
  ticks.map((tick) => (formatValue === formatPercent ? `${formatSignificant(100 * tick)}%` : formatSignificant(tick)));

function computeValueRange(minValue, maxValue) {
  const [low, high] = uPlot.rangeNum(Math.min(minValue, 0), Math.max(maxValue, 0) || 0.01, 0.05, true);
  return [minValue < 0 ? low : 0, high];
}

// `getLatestProps()` returns the chart's current props, so that the plot is reused across data refreshes.
function buildPlotOptions(getLatestProps, toColour, setCursor) {
  const { series, names, formatValue, zoom, height, box } = getLatestProps();
  const axis = { stroke: toColour("var(--soft)"), font: "11px sans-serif", ticks: { show: false } };
  const xTicks = names
    ? { incrs: [1, 2, 5, 10, 20, 50, 100, 1000], values: (_, ticks) => ticks.map((n) => names[n]) }
    : { values: (_, ticks, __, ___, step) => formatTimeTicks(ticks, step) };
  const buildSeriesOptions = ({ colour: css, area, dashed }) => ({
    stroke: toColour(css),
    fill: area ? toColour(css).replace(")", ", 0.09)") : undefined,
    width: dashed ? 1.5 : 2,
    dash: dashed ? [4, 3] : [],
    points: { size: 5, fill: toColour(css), show: (plot) => plot.data[0].length < 20, filter: findIsolatedPoints },
  });
  const handleSelect = (plot) => {
    const { left, width } = plot.select;
    if (width > 4) getLatestProps().zoom([left, left + width].map((at) => Math.round(plot.posToVal(at, "x"))));
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
  };
  const grid = { stroke: toColour("var(--rule)"), width: 1 };
  return {
    height,
    ms: 1,
    tzDate: (time) => uPlot.tzDate(new Date(time), "Etc/UTC"),
    padding: [box.top, box.right, 0, 0],
    legend: { show: false },
    scales: {
      x: { time: !names, range: () => getLatestProps().range },
      y: { range: (_, minValue, maxValue) => computeValueRange(minValue, maxValue) },
    },
    axes: [
      { ...axis, ...xTicks, size: box.bottom, gap: 10, space: 72, grid: { show: false } },
      { ...axis, size: box.left, space: 26, grid, values: createTickFormatter(formatValue) },
    ],
    series: [{}, ...series.map(buildSeriesOptions)],
    cursor: { y: false, drag: { x: Boolean(zoom), setScale: false }, bind: { dblclick: () => null } },
    hooks: { setCursor: [(plot) => setCursor(plot.cursor.idx)], setSelect: [handleSelect] },
  };
}

// Track the width of `container` and the colour scheme.
function useWidthAndTheme(container) {
  const [width, setWidth] = useState(0);
  const [dark, setDark] = useState(darkTheme.matches);
  useLayoutEffect(() => {
    const measureWidth = () => container.current && setWidth(container.current.clientWidth);
    const syncTheme = () => setDark(darkTheme.matches);
    const observer = new ResizeObserver(() => requestAnimationFrame(measureWidth));
    measureWidth();
    observer.observe(container.current);
    darkTheme.addEventListener("change", syncTheme);
    return () => {
      observer.disconnect();
      darkTheme.removeEventListener("change", syncTheme);
    };
  }, []);
  return { width, dark };
}

// series: [{name, colour, values, area, dashed}], with a value for each of `xs`; null leaves a gap.
// `xs` are timestamps, or indices into `names`. `zoom` is called with a range on drag, and null on double click.
// `overlay(toCssOffset, toPixels)` returns elements to draw over the plot; both convert an x value to a position.
function LineChart({
  label,
  xs,
  series,
  range,
  height,
  names,
  formatValue = formatPercent,
  zoom,
  overlay,
  topPadding = 10,
}) {
  const [container, plot, latestProps] = [useRef(), useRef(), useRef()];
  const { width, dark } = useWidthAndTheme(container);
  const [cursor, setCursor] = useState(null);
  const [low, high] = [range[0], Math.max(range[1], range[0] + 1)];
  const box = { top: topPadding, right: 18, bottom: 28, left: 52 };
  const data = [xs, ...series.map(({ values }) => values)];
  latestProps.current = { series, names, formatValue, zoom, height, box, range: [low, high] };

  useLayoutEffect(() => {
    if (!width) return;
    const options = buildPlotOptions(
      () => latestProps.current,
      (css) => resolveColour(container.current, css),
      setCursor,
    );
    plot.current = new uPlot({ ...options, width }, data, container.current);
    return () => plot.current.destroy();
  }, [width, dark, series.map(({ colour }) => colour).join()]);
  useLayoutEffect(() => plot.current?.setData(data), [low, high, JSON.stringify(data)]);

  const toFraction = (x) => Math.min(Math.max((x - low) / (high - low), 0), 1);
  const toCssOffset = (x) => `${100 * toFraction(x)}%`;
  const toPixels = (x) => toFraction(x) * (width - box.left - box.right);
  const inset = Object.values(box).map((side) => `${side}px`);
  const hoveredSeries = series.filter(({ values }) => values[cursor] != null);
  // uPlot selects only with a mouse, so a horizontal swipe is handled here.
  const touchStart = useRef();
  const getTouchX = ({ changedTouches: [touch] }) =>
    touch.clientX - container.current.getBoundingClientRect().left - box.left;
  const handleTouchEnd = (event) => {
    const ends = [touchStart.current, getTouchX(event)].sort((a, b) => a - b);
    if (ends[1] - ends[0] > MIN_SWIPE_PIXELS) zoom?.(ends.map((x) => Math.round(plot.current.posToVal(x, "x"))));
  };
  return html`
    <div
      class="chart"
      onDblClick=${() => zoom?.(null)}
      ontouchstart=${(event) => (touchStart.current = getTouchX(event))}
      ontouchend=${handleTouchEnd}
    >
      <div ref=${container} role="img" aria-label=${label} style=${{ height: `${height}px` }} />
      <div class="overlay" style=${{ inset: inset.join(" ") }}>
        ${overlay?.(toCssOffset, toPixels)}
        ${
          hoveredSeries.length > 0 &&
          html`
            <div class="tip ${toFraction(xs[cursor]) > 0.5 ? "before" : ""}" style=${{ left: toCssOffset(xs[cursor]) }}>
              <strong>${names ? names[cursor] : formatDateTime(xs[cursor])}</strong>
              ${hoveredSeries.map((line) => html`<div><${Swatch} ...${line} /><b>${formatValue(line.values[cursor])}</b></div>`)}
            </div>
          `
        }
      </div>
    </div>
  `;
}

// Return the indices of points between two gaps, which need a marker since no line reaches them.
function findIsolatedPoints(plot, series, showAll) {
  const values = plot.data[series];
  const isIsolated = (n) => values[n] != null && values[n - 1] == null && values[n + 1] == null;
  return showAll ? null : [...values.keys()].filter(isIsolated);
}

const Swatch = ({ name, colour, dashed }) => html`
  <span><i class="swatch ${dashed ? "dashed" : ""}" style=${{ color: colour }} />${name}</span>
`;

const Legend = ({ series, children }) => html`
  <div class="legend">${series.map((line) => html`<${Swatch} ...${line} />`)}${children}</div>
`;
