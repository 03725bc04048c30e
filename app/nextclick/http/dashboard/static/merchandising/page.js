// The merchandiser's page: what is recommended, the form for a rule change, and the rules in force.

const PAGE_SIZE = 15;

function Page() {
  const [placement, setPlacement] = useState(null);
  const [logLimit, setLogLimit] = useState(PAGE_SIZE);
  const [draft, setDraft] = useState(EMPTY_DRAFT);
  const [author, setAuthor] = useState(localStorage.nextclickAuthor ?? "");
  const [outcome, setOutcome] = useState({});
  const [isPosting, setIsPosting] = useState(false);
  const revision = outcome.change?.id;
  const { data, errorMessage, fetchedAt } = usePolledData(
    () => fetchJson(`rules?limit=${logLimit}`),
    [logLimit, revision],
  );

  async function postChange(change) {
    if (isPosting) return;
    setIsPosting(true);
    try {
      setOutcome({ change: await fetchJson("rule-changes", { ...change, author: author.trim() || undefined }) });
      if (change.action !== "undo") setDraft({ ...EMPTY_DRAFT, action: draft.action, placements: draft.placements });
    } catch (error) {
      setOutcome({ errorMessage: error.message });
    }
    setIsPosting(false);
  }
  const undoChange = (change) => postChange({ action: "undo", target_id: change.id });
  const selectPlacement = (name) => {
    setPlacement(name);
    setDraft({ ...draft, placements: data.placements.includes(name) ? [name] : [] });
  };
  const startChange = (action, item) => {
    setDraft((old) => ({ ...old, action, item }));
    getElement("change").scrollIntoView({ block: "nearest" });
  };
  const header = html`
    <${TopBar} title="Merchandising">
      ${data?.has_images && html`<${ImageSwitch} />`}
      <${Field}
        label="Your name"
        maxlength="200"
        placeholder="for the history"
        value=${author}
        onChange=${(name) => setAuthor((localStorage.nextclickAuthor = name))}
      />
      <a href="dashboard">Dashboard</a>
      <${Status} ...${{ errorMessage, fetchedAt }} />
    <//>
  `;
  if (!data) return header;
  return html`
    ${header}
    <main class=${errorMessage ? "stale" : ""}>
      ${data.warnings.map((warning) => html`<p class="warning">${warning}</p>`)}
      <div id="columns">
        <${ItemCounts} configuredPlacements=${data.placements} ...${{ placement, selectPlacement, startChange }} />
        <${ChangeForm} overview=${data} ...${{ draft, setDraft, postChange, revision }} />
      </div>
      <${RulesInForce} overview=${data} undoChange=${undoChange} />
      <${ChangeLog} overview=${data} onMore=${setLogLimit} />
    </main>
    <${Outcome} ...${{ ...outcome, undoChange }} onClose=${() => setOutcome({})} />
  `;
}

function Outcome({ change, errorMessage, undoChange, onClose }) {
  if (!change && !errorMessage) return null;
  const isUndoable = change && change.action !== "undo";
  return html`
    <p id="outcome" class="row" role=${change ? "status" : "alert"}>
      ${change ? (isUndoable ? "Applied." : "Undone.") : `${errorMessage}.`}
      ${isUndoable && html`<button class="link" onClick=${() => undoChange(change)}>Undo</button>`}
      <button class="link" onClick=${onClose}>Close</button>
    </p>
  `;
}
