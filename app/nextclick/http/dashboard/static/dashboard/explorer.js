// The session explorer: the recommendations for given clicks, with their reasons.

const MAX_MATCHES = 4;
const MAX_CLICKS = 200;
const GOALS = ["view", "cart", "purchase"];
const KIND_NAMES = new Map([
  ["next", "Next click"],
  ["similar", "Similar"],
  ["together", "Bought together"],
  ["bestsellers", "Bestsellers"],
  ["trending", "Trending"],
]);

// Clicks from index `step` on are greyed out.
function ClickList({ clicks, step, getItem, showStep }) {
  const renderChip = (id, n) => html`
    <li class="chip ${n < step ? "" : "later"}">
      <button
        title="Show the answer to this click"
        aria-current=${n === step - 1 && "step"}
        onClick=${() => showStep(clicks, n + 1)}
      >
        <${Item} item=${getItem(id)} brief />
      </button>
      ${
        isLive &&
        html`
          <button
            class="remove"
            aria-label="Remove ${id}"
            onClick=${() => showStep(clicks.toSpliced(n, 1), step - (n < step))}
          >
            ×
          </button>
        `
      }
    </li>
  `;
  const stepText = step ? `After click ${step} of ${clicks.length}` : "Before the first click";
  const renderStepButton = (label, arrow, targetStep) => html`
    <button
      class="plain"
      aria-label=${label}
      aria-disabled=${targetStep < 0 || targetStep > clicks.length}
      onClick=${() => targetStep >= 0 && targetStep <= clicks.length && showStep(clicks, targetStep)}
    >
      ${arrow}
    </button>
  `;
  return html`
    <div class="row">
      ${renderStepButton("Step back", "←", step - 1)}${renderStepButton("Step forward", "→", step + 1)}
      <small id="step" class="grow">${stepText}</small>
      ${isLive && clicks.length > 0 && html`<button class="link" onClick=${() => showStep([], 0)}>Clear</button>`}
    </div>
    <ol id="clicks">
      ${clicks.map(renderChip)}
    </ol>
  `;
}

function RecommendationList({ items, getItem, addClick }) {
  if (!items.length) return html`<p class="note">Nothing to recommend yet.</p>`;
  const renderRow = ({ item_id: id, reason }) => {
    const item = html`<${Item} item=${getItem(id)} />`;
    return html`
      <li key=${id}>
        ${isLive ? html`<button title="Click this item next" onClick=${() => addClick(id)}>${item}</button>` : item}
        <small class="reason">${reason}</small>
      </li>
    `;
  };
  return html`<ol>
    ${items.map(renderRow)}
  </ol>`;
}

function MatchedPatterns({ patterns }) {
  // Interleave attributes, so that each one's best match precedes any second-best match.
  const getRankInAttribute = (pattern) =>
    patterns.filter((other) => other.attribute === pattern.attribute).indexOf(pattern);
  const nearest = patterns.toSorted((p, q) => getRankInAttribute(p) - getRankInAttribute(q)).slice(0, MAX_MATCHES);
  const renderCard = ({ attribute, edges, support, unvisited }) => html`
    <div class="card">
      <${Graph} attribute=${attribute} subject=${edges} unvisited=${unvisited} />
      <small>${attribute} · ${formatCount(support, "session")}</small>
    </div>
  `;
  return html`
    <header>
      <h3>Matched patterns</h3>
      ${nearest.some(({ unvisited }) => unvisited.length) && html`<small>dashed: not visited yet</small>`}
    </header>
    ${nearest.length ? html`<div class="cards">${nearest.map(renderCard)}</div>` : html`<p class="note">None.</p>`}
  `;
}

function useExplorer(overview, view) {
  const sample = useMemo(() => overview.samples.at(-1) ?? [], [overview.samples.length > 0]);
  const clicks = (view.clicks ?? sample).slice(0, MAX_CLICKS);
  const step = Math.min(view.step ?? Infinity, clicks.length);
  const { placement, variant, goal } = view;
  const request = {
    clicks,
    step,
    kind: overview.kinds.includes(view.kind) ? view.kind : null,
    placement,
    variant,
    goal,
  };
  return { ...request, ...usePolledData(() => loadData("exploreSession", request), request) };
}

function ListOptions({ explored, navigate }) {
  const { placements = [], variants = [] } = explored.data ?? {};
  if (!isLive)
    return placements.length + variants.length > 0 && html`<p class="note">Without a placement or a variant.</p>`;
  const renderSelect = (key, label, noneName, values) =>
    (values.length > 0 || explored[key]) &&
    html`
      <${Select}
        ...${{ label, noneName }}
        options=${[...new Set([...values, explored[key]])].filter(Boolean).map((value) => [value])}
        selected=${explored[key]}
        onSelect=${(value) => navigate({ [key]: value, clicks: explored.clicks, ...(key === "placement" && { kind: null }) })}
      />
    `;
  return html`
    <div id="list-options" class="row">
      ${renderSelect("placement", "Placement", "None: the base settings", placements)}
      ${renderSelect("variant", "Variant", "None: the base settings", variants)}
      ${renderSelect("goal", "Goal", "As configured", GOALS)}
    </div>
  `;
}

function Explorer({ overview, navigate, explored }) {
  const { clicks, step, data, current, errorMessage } = explored;
  const [rejectedClicks, setRejectedClicks] = useState(null);
  const items = new Map(data?.items.map((item) => [item.item_id, item]));
  const getItem = (id) => items.get(id) ?? { item_id: id };
  const showStep = (clicks, step) => navigate({ clicks, step: step < clicks.length ? step : null });
  const addClick = (id) =>
    step < MAX_CLICKS ? showStep([...clicks.slice(0, step), id], step + 1) : setRejectedClicks(clicks);
  const samples = html`
    <div id="samples" class="row">
      ${overview.samples.length > 0 && html`<small>Recent sessions</small>`}
      ${overview.samples.map(
        (sample, n) => html`
          <button
            class="plain"
            aria-pressed=${isDeepEqual(sample, clicks)}
            onClick=${() => showStep(sample, sample.length)}
          >
            ${n + 1}
          </button>
        `,
      )}
    </div>
  `;
  const tools = isLive
    ? html`
        <${ItemSearch}
          id="found"
          label="Find an item"
          placeholder="Add a click"
          onSelect=${(item) => addClick(item.item_id)}
        />
        ${samples}
      `
    : html`
        <small class="grow">To enter clicks of your own, open this page with <code>nextclick serve</code>.</small>
        ${samples}
      `;
  const response = data?.answers[0];
  const kind = explored.kind ?? Object.keys(response?.lists ?? {})[0];
  const list = response && (response.lists[kind] ?? Object.values(response.lists)[0]);
  return html`
    <${Panel} id="explorer" title="Session explorer" tools=${tools}>
      ${
        isDeepEqual(rejectedClicks, clicks) &&
        html`<p class="warning" role="status">A session here holds at most ${MAX_CLICKS} clicks. Remove one first.</p>`
      }
      <${ClickList} ...${{ clicks, step, getItem, showStep }} />
      <${ListOptions} ...${{ explored, navigate }} />
      <div class="row">
        <${Tabs}
          label="Kind"
          options=${overview.kinds.map((kind) => [kind, KIND_NAMES.get(kind) ?? kind])}
          selected=${kind}
          onSelect=${(kind) => navigate({ kind, clicks })}
        />
        <small class="grow">${current && `from ${response.model}`}</small>
        ${isLive && overview.has_images && html`<${ImageSwitch} />`}
      </div>
      ${
        errorMessage
          ? html`<${EmptyState} title="No answer">${errorMessage}.<//>`
          : response &&
            html`
              <div id="answer" aria-busy=${!current}>
                <section id="recommended">
                  <h3>Recommendations</h3>
                  <${RecommendationList} items=${list} ...${{ getItem, addClick }} />
                </section>
                <section id="matched"><${MatchedPatterns} patterns=${response.patterns} /></section>
              </div>
            `
      }
    <//>
  `;
}
