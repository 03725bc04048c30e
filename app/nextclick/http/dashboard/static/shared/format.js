// Number and time formatting. Times are UTC.

const MISSING_TEXT = "–";
const HOUR = 3600000;
const DAY = 24 * HOUR;

const formatInteger = (number) => (number == null ? MISSING_TEXT : Math.round(number).toLocaleString("en"));
const formatCount = (number, noun) => `${formatInteger(number)} ${noun}${number === 1 ? "" : "s"}`;
const formatSignificant = (number, digits = 3) => number.toLocaleString("en", { maximumSignificantDigits: digits });
const formatMetricName = (metric) => metric.replace(/^(hr|mrr|ndcg|.)/, (start) => start.toUpperCase());

function formatPercent(ratio) {
  if (ratio == null) return MISSING_TEXT;
  return `${Math.abs(ratio) >= 0.01 ? (ratio * 100).toFixed(1) : formatSignificant(ratio * 100, 2)}%`;
}

const createUtcFormatter = (options) => new Intl.DateTimeFormat("en-GB", { timeZone: "UTC", ...options }).format;
const formatTime = createUtcFormatter({ hour: "2-digit", minute: "2-digit" });
const formatDay = createUtcFormatter({ day: "numeric", month: "short" });
const formatDate = createUtcFormatter({ day: "numeric", month: "short", year: "numeric" });
const formatMonth = createUtcFormatter({ month: "short", year: "numeric" });
const formatDayTime = (time) => `${formatDay(time)}, ${formatTime(time)}`;
const formatDateTime = (time) => `${formatDate(time)}, ${formatTime(time)}`;
const formatDateRange = (from, to) => [...new Set([formatDate(from), formatDate(to)])].join(" to ");
