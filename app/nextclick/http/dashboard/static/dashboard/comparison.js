// State shared by the lists and the detail panel: the selected table, compared between two periods.

const isChangeOfSubject = (change, table, subject) =>
  Boolean(change.direction) &&
  change.attribute === table.attribute &&
  table.list !== "together" &&
  getSubjectKey(getSubject(change)) === getSubjectKey(subject);

// Describe the change of `row` between the periods. For an alert's own periods, the alert takes precedence:
// it is computed per session, while the table has only per-period counts.
function describeRowChange(table, comparison, row) {
  const { a, b, zScores, threshold, alert } = comparison;
  if (!comparison.comparable)
    return { tone: "flat", text: table.supports[row] ? formatCount(table.supports[row], "session") : "" };
  const matchesRow = (change) => isChangeOfSubject(change, table, table.getSubject(row));
  if (alert && matchesRow(alert)) return describeAlertChange(alert);
  const tone = zScores[row] > 0 ? "up" : "down";
  const reported = alert?.related.some((change) => matchesRow(change) && change.direction === tone);
  const text = `${formatPercent(a.getRatio(row))} → ${formatPercent(b.getRatio(row))}`;
  if (!reported && Math.abs(zScores[row]) < threshold) return { tone: "flat", word: "unclear", text };
  return { tone, word: describeDirection(a.getRatio(row), b.getRatio(row)), text };
}

function rankRows(table, { zScores, b }) {
  const rows = [...table.masks.keys()];
  const mostFrequent =
    table.list === "patterns" && !b.total
      ? rows.filter((row) => table.supports[row] > 0)
      : rows.filter((row) => b.counts[row] > 0).sort((p, q) => b.counts[q] - b.counts[p]);
  return {
    rising: rows.filter((row) => zScores[row] > 0).sort((p, q) => zScores[q] - zScores[p]),
    falling: rows.filter((row) => zScores[row] < 0).sort((p, q) => zScores[p] - zScores[q]),
    frequent: mostFrequent,
  };
}

// `table` is null until the table that `view` selects has loaded.
function useComparison(overview, view, alert) {
  const attribute = overview.attributes.includes(view.attribute) ? view.attribute : overview.attributes[0];
  const list = LISTS.has(view.list) ? view.list : overview.default_list;
  const { data, current, errorMessage } = usePolledData(
    async () => attribute != null && new CountTable(await loadData("getCounts", attribute, list)),
    [attribute, list],
    [overview.drift.seen, overview.model, overview.catalog_revision],
  );
  const table = (current && data) || null;
  const periods = table && resolveSpans(table, view, alert);
  const counts = useMemo(() => {
    const compared = table?.compareSpans(...periods.spans);
    return table && { ...compared, ranked: rankRows(table, compared) };
  }, [table, JSON.stringify(periods?.spans)]);
  return {
    attribute,
    list,
    table,
    comparison: table && { ...counts, ...periods },
    errorMessage,
    isSettled: current || Boolean(errorMessage),
  };
}
