// The patterns, steps and values that rose or fell between two periods.

function Matches({ searchResult, alerts, selectAlert, ...sharedProps }) {
  const { rows, exact } = searchResult;
  const renderAlertLink = (alert) => html`
    <button key=${alert.id} class="plain" onClick=${() => selectAlert(alert)}>
      Alert ${alert.number}: ${getAlertTitle(alert)}
    </button>
  `;
  const title = `${formatInteger(exact)} exact, ${formatInteger(rows.length - exact)} partial`;
  return html`
    ${alerts.length > 0 && html`<div id="found-alerts" class="row">${alerts.slice(0, INITIAL_ALERT_COUNT).map(renderAlertLink)}</div>`}
    <${CardList}
      id="matches"
      title=${rows.length ? title : `No ${sharedProps.table.noun} matches`}
      rows=${rows}
      first=${CARD_PAGE_SIZE}
      emptyText="Every word must be part of a ${sharedProps.table.attribute}."
      ...${sharedProps}
    />
  `;
}

function Rankings({ distinct, ...sharedProps }) {
  const { ranked, comparable } = sharedProps.comparison;
  const emptyText = comparable ? "None." : "A comparison needs sessions in both periods.";
  const titles = { rising: "Rising", falling: "Falling", frequent: "Most frequent" };
  return Object.entries(titles).map(
    ([id, title]) => html`
      <${CardList} key=${id} rows=${ranked[id]} ...${{ id, title, distinct, emptyText }} ...${sharedProps} />
    `,
  );
}

const formatTableSize = ({ size, total, noun }) =>
  total > size ? `the commonest ${formatInteger(size)} of ${formatCount(total, noun)}` : formatCount(size, noun);

function ListTools({ attributes, compared: { attribute, list, table, comparison }, searchResult, navigate }) {
  const openList = (changes) => navigate({ ...changes, subject: null });
  const handleExport = () => exportCsv(table, searchResult?.rows ?? [...table.masks.keys()], comparison);
  const lists = [...LISTS].map(([key, { name }]) => [key, name]);
  return html`
    <${Tabs}
      label="Attribute"
      options=${attributes.map((name) => [name, name])}
      selected=${attribute}
      onSelect=${(attribute) => openList({ attribute })}
    />
    <${Tabs} label="List" options=${lists} selected=${list} onSelect=${(list) => openList({ list })} />
    <small id="pattern-count" class="grow">${table && formatTableSize(table)}</small>
    ${table?.size > 0 && html`<button class="plain" onClick=${handleExport}>Export CSV</button>`}
  `;
}

function Filters({ view, navigate, list, searching }) {
  const handleInput = ({ target }) =>
    navigate({ search: target.value || null }, { replaceEntry: Boolean(view.search) });
  const toggleOverlapping = () => navigate({ overlapping: view.overlapping ? null : true });
  const overlap = html`
    <label title="Pass over a pattern that shares two values with one listed before it">
      <input type="checkbox" checked=${!view.overlapping} disabled=${searching} onChange=${toggleOverlapping} />
      Hide overlapping
    </label>
  `;
  const label = "Search values and alerts";
  return html`
    <div class="row">
      <input
        id="search"
        type="search"
        class="grow"
        placeholder=${label}
        aria-label=${label}
        value=${view.search ?? ""}
        onInput=${handleInput}
      />
      ${list === "patterns" && overlap}
    </div>
  `;
}

function NoRows({ attribute, list, isSettled, errorMessage }) {
  const hint =
    attribute == null
      ? "They need item attributes, such as a category. Send a catalogue, or give one with --items."
      : "They show once enough closed sessions share them.";
  const [title, text] = !isSettled
    ? ["Loading"]
    : errorMessage
      ? ["No answer", errorMessage]
      : [`No ${list} yet`, hint];
  return html`<div aria-busy=${!isSettled}><${EmptyState} title=${title}>${text}<//></div>`;
}

function Patterns({ overview: { attributes, alerts }, view, navigate, compared, subject, selectSubject, selectAlert }) {
  const { list, table, comparison } = compared;
  const text = view.search ?? "";
  const searchResult = useMemo(
    () => (table && tokenizeText(text).length ? searchRows(table, text, comparison.zScores) : null),
    [comparison?.zScores, text],
  );
  const tools = attributes.length > 0 && html`<${ListTools} ...${{ attributes, compared, searchResult, navigate }} />`;
  const renderPanel = (body) => html`<${Panel} id="patterns" title="What moved" tools=${tools}>${body}<//>`;
  if (!table?.size) return renderPanel(html`<${NoRows} ...${compared} />`);

  const onSelect = (periods) => navigate({ ...periods, subject, alert: null });
  const reset = (view.a || comparison.alert) && (() => onSelect({ a: null, b: null }));
  const sharedProps = {
    table,
    comparison,
    onSelect: selectSubject,
    selectedKey: subject != null && getSubjectKey(subject),
  };
  const lists = searchResult
    ? html`<${Matches}
        searchResult=${searchResult}
        alerts=${searchAlerts(alerts, text)}
        selectAlert=${selectAlert}
        ...${sharedProps}
      />`
    : html`<${Rankings} distinct=${!view.overlapping} ...${sharedProps} />`;
  return renderPanel(html`
    <${Filters} searching=${Boolean(searchResult)} ...${{ view, navigate, list }} />
    <${Periods} ...${{ table, comparison, onSelect, reset }} />
    ${lists}
  `);
}
