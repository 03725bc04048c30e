// The dashboard's root components.

const getAlertView = (alert) => ({ ...getViewChanges(alert), alert: alert.id, subject: null, a: null, b: null });

// Return the view of the latest pattern, step or value alert, or else of the latest alert of any kind.
function getInitialView(alerts) {
  const latest = alerts.findLast((alert) => alert.direction && getSubject(alert) != null) ?? alerts.at(-1);
  return latest ? getAlertView(latest) : {};
}

function Header({ overview, errorMessage, fetchedAt }) {
  const { first_click: first, last_click: last } = overview?.summary ?? {};
  return html`
    <${TopBar} title="Dashboard">
      ${first != null && html`<small>${formatDateRange(first, last)}, UTC</small>`}
      ${overview && html`<span id="model" class="tag">${overview.model}</span>`}
      ${isLive && html`<a href="merchandising">Merchandising</a><a href="docs">API</a>`}
      <${Status} errorMessage=${errorMessage} fetchedAt=${fetchedAt} />
    <//>
  `;
}

// Return the detail panel's content: the selected subject, else the selected alert, else the top-ranked row.
function useSelection(view, alert, { attribute, list, table, comparison }) {
  const first = useMemo(
    () => (table?.size ? table.getSubject(comparison.ranked.rising[0] ?? 0) : null),
    [attribute, list, Boolean(table?.size), view.alert],
  );
  const alertSubject = alert && getSubject(alert);
  const inList = alertSubject != null && alert.attribute === view.attribute && getListType(alertSubject) === list;
  const isAlertSubjectSelected =
    view.subject == null || (alertSubject != null && getSubjectKey(view.subject) === getSubjectKey(alertSubject));
  if (alert && isAlertSubjectSelected && (alertSubject == null || inList)) return { alert, subject: alertSubject };
  return { subject: view.subject ?? first };
}

function Dashboard({ overview, errorMessage, fetchedAt }) {
  const [view, navigate] = useUrlState(useMemo(() => getInitialView(overview.alerts), []));
  const alert = overview.alerts.find(({ id }) => id === view.alert);
  const compared = useComparison(overview, view, alert);
  const explored = useExplorer(overview, view);
  const selected = useSelection(view, alert, compared);

  const [selectionCount, setSelectionCount] = useState(0);
  const onSelect = (changes) => {
    navigate(changes);
    setSelectionCount(selectionCount + 1);
  };
  useLayoutEffect(() => void (selectionCount && revealDetail()), [selectionCount]);
  useScrollRestoration(
    compared.isSettled && Boolean(explored.data || explored.errorMessage),
    () => location.hash && revealDetail(),
  );

  const selectAlert = (alert) => onSelect(getAlertView(alert));
  const selectSubject = (subject) => onSelect({ attribute: compared.attribute, list: compared.list, subject });
  const openRelated = (change) => onSelect({ ...getViewChanges(change), subject: getSubject(change) });
  const openInExplorer = (id) => {
    navigate({ clicks: [id], step: null });
    getElement("explorer").scrollIntoView();
  };
  const sharedProps = { overview, view, navigate, selectAlert };
  const { table, comparison } = compared;
  const detail = selected.alert
    ? html`<${AlertDetail} key=${alert.id} ...${{ overview, table, alert, openRelated, openInExplorer }} />`
    : table &&
      selected.subject != null &&
      html`
        <${SubjectDetail}
          key=${getSubjectKey(selected.subject)}
          subject=${selected.subject}
          ...${{ overview, table, comparison, selectAlert }}
        />
      `;
  return html`
    <${Header}
      overview=${overview}
      errorMessage=${errorMessage ?? compared.errorMessage ?? (isLive && !explored.isInputError ? explored.errorMessage : null)}
      fetchedAt=${compared.isSettled && (explored.data || explored.errorMessage) && fetchedAt}
    />
    <main class=${errorMessage ? "stale" : ""}>
      <${overview.summary.clicks ? SummaryMetrics : GettingStarted} overview=${overview} />
      <div id="drift">
        <${Timeline} alert=${alert} ...${sharedProps} />
        <${Alerts} overview=${overview} selected=${alert} onSelect=${selectAlert} />
        ${
          (detail || !compared.isSettled) &&
          html`
            <aside id="detail" class="panel" tabindex="0" aria-label="Detail">
              ${view.alert && !alert && html`<p class="warning">The alert in this address is no longer kept.</p>`}
              ${detail}
            </aside>
          `
        }
        <${Patterns}
          compared=${compared}
          subject=${selected.subject}
          selectSubject=${selectSubject}
          ...${sharedProps}
        />
      </div>
      <${Results} report=${overview.results} />
      <${Explorer} overview=${overview} navigate=${navigate} explored=${explored} />
      <${Glossary} />
    </main>
  `;
}

function Page() {
  const { data: overview, errorMessage, fetchedAt } = usePolledData(() => loadData("getOverview"), "overview");
  return overview
    ? html`<${Dashboard} ...${{ overview, errorMessage, fetchedAt }} />`
    : html`<${Header} errorMessage=${errorMessage} />`;
}
