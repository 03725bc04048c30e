// A list of cards, each a pattern, step or value with its change and its history.

const INITIAL_CARD_COUNT = 4;
const CARD_PAGE_SIZE = 12;

function Sparkline({ xs, values }) {
  const maxValue = Math.max(...values) || 1;
  const formatPathCommand = (value, n) => {
    const x = (200 * (xs[n] - xs[0])) / (xs.at(-1) - xs[0] || 1);
    return value == null
      ? ""
      : `${values[n - 1] == null ? "M" : "L"}${x.toFixed(1)},${(26 - (24 * value) / maxValue).toFixed(1)}`;
  };
  return html`
    <svg class="spark" viewBox="0 0 200 28" preserveAspectRatio="none" aria-hidden="true">
      <path d=${values.map(formatPathCommand).join("")} />
    </svg>
  `;
}

function Card({ table, comparison, row, selected, onSelect, hideFlatBadge }) {
  const [subject, change] = [table.getSubject(row), describeRowChange(table, comparison, row)];
  return html`
    <button class="card ${change.tone}" aria-pressed=${selected} onClick=${() => onSelect(subject)}>
      ${
        table.list === "patterns"
          ? html`<${Graph} attribute=${table.attribute} subject=${subject} />`
          : html`<strong class="name">${formatSubjectNames(table.attribute, subject, table.list)}</strong>`
      }
      <span class="change">
        <b>${change.text}</b>
        ${!(hideFlatBadge && change.tone === "flat") && html`<${Badge} ...${change} />`}
      </span>
      <${Sparkline} ...${table.getHistory(row)} />
    </button>
  `;
}

function CardList({ id, title, rows, distinct, first = INITIAL_CARD_COUNT, emptyText, selectedKey, ...sharedProps }) {
  const [limit, setLimit] = useState(first);
  const visibleRows = distinct ? sharedProps.table.selectDistinctRows(rows, limit + 1) : rows;
  const renderCard = (row) => {
    const key = getSubjectKey(sharedProps.table.getSubject(row));
    return html`
      <${Card}
        key=${key}
        row=${row}
        hideFlatBadge=${id === "frequent"}
        selected=${key === selectedKey}
        ...${sharedProps}
      />
    `;
  };
  const moreButton = html`<button class="link" onClick=${() => setLimit(limit + CARD_PAGE_SIZE)}>Show more</button>`;
  return html`
    <section id=${id}>
      <header>
        <h3>${title}</h3>
        ${visibleRows.length > limit && moreButton}
      </header>
      <div class="cards">${visibleRows.slice(0, limit).map(renderCard)}</div>
      ${!visibleRows.length && html`<p class="note">${emptyText}</p>`}
    </section>
  `;
}
