// The patterns, steps or values of one attribute, with their counts in each period.

const HISTORY_POINTS = 48;
const MAX_NODES = 4;

class CountTable {
  constructor(data) {
    Object.assign(this, data, LISTS.get(data.list));
    this.size = data.masks.length;
  }

  getNodes(row) {
    return this.nodes.slice(MAX_NODES * row, MAX_NODES * (row + 1)).filter((node) => node >= 0);
  }

  getSubject(row) {
    const getLabel = (slot) => this.labels[this.nodes[MAX_NODES * row + slot]];
    if (this.list === "values") return getLabel(0);
    return this.pairs.filter((_, bit) => (this.masks[row] >> bit) & 1).map((pair) => pair.map(getLabel));
  }

  findRow(subject) {
    const nodeIndices = new Set([-1, ...getSubjectValues(subject).map((value) => this.labels.indexOf(value))]);
    for (let row = 0; row < this.size; row++) {
      const isCandidate =
        nodeIndices.has(this.nodes[MAX_NODES * row]) && nodeIndices.has(this.nodes[MAX_NODES * row + 1]);
      if (isCandidate && getSubjectKey(this.getSubject(row)) === getSubjectKey(subject)) return row;
    }
    return -1;
  }

  // Return the ratio of `row` over time. Small periods are merged, so that noise does not hide the trend.
  getHistory(row) {
    const counts = new Array(this.totals.length).fill(0);
    for (let cell = this.starts[row]; cell < this.starts[row + 1]; cell++)
      counts[this.periods[cell]] = this.counts[cell];
    return downsampleRatios(this.bounds, counts, this.totals);
  }

  // Sum each row's counts over the period indices [from, to).
  sumSpan([from, to]) {
    const counts = new Float64Array(this.size);
    for (let row = 0; row < this.size; row++) {
      for (let cell = this.starts[row]; cell < this.starts[row + 1]; cell++) {
        if (this.periods[cell] >= from && this.periods[cell] < to) counts[row] += this.counts[cell];
      }
    }
    const [total, sessions] = [this.totals, this.sessions].map((periodValues) => sum(periodValues.slice(from, to)));
    return { from, to, counts, total, sessions, getRatio: (row) => (total ? counts[row] / total : null) };
  }

  compareSpans(first, second) {
    const [a, b] = [this.sumSpan(first), this.sumSpan(second)];
    // Views within a session are correlated, so scale to an effective sample size of one per session.
    const weight = Math.sqrt((a.sessions + b.sessions) / (a.total + b.total)) || 0;
    const zScores = a.counts.map(
      (count, row) => weight * computeSignedRootDeviance(count, a.total, b.counts[row], b.total),
    );
    // Under the null hypothesis, the maximum of n z-scores is about sqrt(2 ln n). The factor 20 makes exceeding it rare.
    const threshold = Math.sqrt(2 * Math.log(20 * Math.max(this.size, 1)));
    return { a, b, zScores, threshold, comparable: a.total > 0 && b.total > 0 };
  }

  // Return the first `limit` of `rows`, skipping any that shares two values with an earlier result.
  selectDistinctRows(rows, limit) {
    const distinctRows = [];
    const pairs = new Set();
    for (const row of rows) {
      const nodes = this.getNodes(row);
      const rowPairs = nodes.flatMap((a, n) => nodes.slice(n + 1).map((b) => a * this.labels.length + b));
      if (rowPairs.some((pair) => pairs.has(pair))) continue;
      rowPairs.forEach((pair) => pairs.add(pair));
      if (distinctRows.push(row) === limit) break;
    }
    return distinctRows;
  }
}

// Return `sums` / `totals` at about HISTORY_POINTS timestamps, with a null for each idle interval over `maxGap`.
function downsampleRatios(bounds, sums, totals) {
  const nonEmptyPeriods = [...totals.keys()].filter((period) => totals[period]);
  const minPointTotal = sum(totals) / HISTORY_POINTS;
  const activeDuration = sum(nonEmptyPeriods.map((period) => bounds[period + 1] - bounds[period]));
  const maxGap = Math.max(activeDuration / HISTORY_POINTS, (2 * activeDuration) / nonEmptyPeriods.length, HOUR);
  const [xs, values] = [[], []];
  let [count, total, weightedTimeSum, remaining] = [0, 0, 0, sum(totals)];
  nonEmptyPeriods.forEach((period, n) => {
    const [periodTotal, gap] = [totals[period], bounds[nonEmptyPeriods[n + 1]] - bounds[period + 1] > maxGap];
    [count, total, remaining] = [count + sums[period], total + periodTotal, remaining - periodTotal];
    weightedTimeSum += (periodTotal * (bounds[period] + bounds[period + 1])) / 2;
    if (remaining && !gap && (total < minPointTotal || remaining < minPointTotal / 2)) return;
    xs.push(weightedTimeSum / total, ...(gap ? [bounds[period + 1]] : []));
    values.push(count / total, ...(gap ? [null] : []));
    [count, total, weightedTimeSum] = [0, 0, 0];
  });
  return { xs, values };
}

// Return the likelihood-ratio test of two proportions as a z-score, positive when the second is larger.
function computeSignedRootDeviance(first, firstTotal, second, secondTotal) {
  if (!firstTotal || !secondTotal) return 0;
  const pooledRatio = (first + second) / (firstTotal + secondTotal);
  const computeTerm = (observed, expected) => (observed ? observed * Math.log(observed / expected) : 0);
  const computeLogLikelihoodRatio = (count, total) =>
    computeTerm(count, total * pooledRatio) + computeTerm(total - count, total * (1 - pooledRatio));
  const deviance = 2 * (computeLogLikelihoodRatio(first, firstTotal) + computeLogLikelihoodRatio(second, secondTotal));
  return Math.sign(second / secondTotal - first / firstTotal) * Math.sqrt(Math.max(deviance, 0));
}
