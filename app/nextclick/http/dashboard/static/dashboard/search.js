// Searches rows and alerts by value. An alert title or a pasted pattern is a valid query.

const tokenizeText = (text) =>
  text
    .normalize("NFKC")
    .toLowerCase()
    .split(/[\s,|↔↻]+/u)
    .filter(Boolean);
const normalizePhrase = (text) => ` ${tokenizeText(text).join(" ")} `;

// Return the rows in which every word of `text` is a substring of a value or its display name.
// Sort by most exact matches, then fewest other values, then largest absolute `zScores`.
function searchRows(table, text, zScores) {
  const labelPhrases = table.labels.map((label) =>
    [label, getDisplayName(table.attribute, label)].map(normalizePhrase),
  );
  const countMatchingNodes = (row, labelMask) => {
    let count = 0;
    for (let slot = 0; slot < MAX_NODES; slot++) count += labelMask[table.nodes[MAX_NODES * row + slot]] ?? 0;
    return count;
  };
  let rows = [...table.masks.keys()];
  for (const word of tokenizeText(text)) {
    const matchMask = labelPhrases.map((phrases) => phrases.some((phrase) => phrase.includes(word)));
    rows = rows.filter((row) => countMatchingNodes(row, matchMask));
  }
  const queryPhrase = normalizePhrase(text);
  const exact = labelPhrases.map((phrases) => phrases.some((phrase) => queryPhrase.includes(phrase)));
  const inexact = exact.map((isExact) => !isExact);
  // The integer part of a rank counts values, and the fractional part increases with the absolute z-score.
  const ranks = new Float64Array(table.size);
  for (const row of rows) {
    const [exactValues, magnitude] = [countMatchingNodes(row, exact), Math.abs(zScores[row])];
    ranks[row] =
      (exactValues && MAX_NODES * exactValues - countMatchingNodes(row, inexact)) + magnitude / (1 + magnitude);
  }
  return { rows: rows.sort((p, q) => ranks[q] - ranks[p]), exact: rows.filter((row) => ranks[row] >= 1).length };
}

function searchAlerts(alerts, text) {
  const getSearchableText = (alert) => normalizePhrase(`${getAlertTitle(alert)} ${alert.title}`);
  const matches = alerts.filter((alert) => tokenizeText(text).every((word) => getSearchableText(alert).includes(word)));
  const isExactMatch = (alert) => getSearchableText(alert).includes(normalizePhrase(text));
  return matches.toReversed().sort((p, q) => isExactMatch(q) - isExactMatch(p));
}
