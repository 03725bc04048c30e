// CSV export of the compared rows.

const formatIsoTime = (time) => new Date(time ?? 0).toISOString();

// Return the cells of both periods. Like its card, an alert's subject has the alert's own periods and fractions.
function buildPeriodCells(table, row, { a, b, alert }) {
  if (alert && isChangeOfSubject(alert, table, table.getSubject(row))) {
    const fractions = [alert.before, alert.after];
    return getAlertPeriods(alert).flatMap((period, n) => [...period.map(formatIsoTime), "", "", fractions[n].toFixed(8)]);
  }
  return [a, b].flatMap((side) => [
    ...[side.from, side.to].map((bound) => formatIsoTime(table.bounds[bound])),
    side.total,
    side.counts[row],
    side.getRatio(row)?.toFixed(8),
  ]);
}

function buildCsv(table, rows, comparison) {
  const columns = ["from", "to", `${table.unit}s`, `with_${table.noun}`, "share"];
  const [isPatternTable, hasDisplayNames] = [table.list === "patterns", table.names.length > 0];
  const header = [
    "attribute",
    table.noun,
    ...(isPatternTable ? ["support", "compact"] : []),
    ...["a", "b"].flatMap((name) => columns.map((column) => `${name}_${column}`)),
    "evidence",
    ...(hasDisplayNames ? ["named"] : []),
  ];
  const lines = rows.map((row) => [
    escapeCsvCell(table.attribute),
    escapeCsvCell(formatSubject(table.getSubject(row), table.list)),
    ...(isPatternTable ? [table.supports[row], Boolean(table.compact[row])] : []),
    ...buildPeriodCells(table, row, comparison),
    comparison.zScores[row].toFixed(2),
    ...(hasDisplayNames ? [escapeCsvCell(formatSubjectNames(table.attribute, table.getSubject(row), table.list))] : []),
  ]);
  // The byte order mark tells Excel that this is UTF-8.
  return `\ufeff${[header, ...lines].map((cells) => cells.join(",")).join("\r\n")}\r\n`;
}

// Quote `text` and prevent formula injection, also after a semicolon, which some locales treat as a delimiter.
function escapeCsvCell(text) {
  return `"${text.replace(/(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'").replaceAll('"', '""')}"`;
}

function exportCsv(table, rows, comparison) {
  const ordered = rows.toSorted((p, q) => comparison.zScores[q] - comparison.zScores[p]);
  const href = URL.createObjectURL(new Blob([buildCsv(table, ordered, comparison)], { type: "text/csv" }));
  const formatPeriod = ({ from, to }) =>
    [table.bounds[from], table.bounds[to] - 1].map((time) => formatIsoTime(time || 0).slice(0, 10)).join("_to_");
  const download = `${table.attribute}_${table.list}_${formatPeriod(comparison.a)}_vs_${formatPeriod(comparison.b)}.csv`;
  Object.assign(document.createElement("a"), { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
