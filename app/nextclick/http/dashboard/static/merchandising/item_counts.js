// The most recommended and the never recommended items of a placement.

const COUNTS_REFRESH_MS = 10000;
const ITEM_ACTIONS = [
  ["block", "Block"],
  ["pin", "Pin"],
  ["boost", "Boost"],
];
const PLACEMENT_NAMES = new Map([
  ["(clicks)", "No placement: responses to clicks"],
  ["(questions)", "No placement: requests"],
]);

const formatRevenue = (amounts) =>
  Object.entries(amounts)
    .map(
      ([currency, amount]) =>
        `${amount.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })} ${currency}`,
    )
    .join(", ") || MISSING_TEXT;

function ItemCounts({ configuredPlacements, placement, selectPlacement, startChange }) {
  const [selection, setSelection] = useState("most");
  const [limit, setLimit] = useState(PAGE_SIZE);
  const query = { selection, limit, ...(placement && { placement }) };
  const { data, errorMessage } = usePolledData(
    async () => ({ selection, ...(await fetchJson(`item-counts?${new URLSearchParams(query)}`)) }),
    query,
    Math.floor(Date.now() / COUNTS_REFRESH_MS),
  );
  const placements = new Set([...configuredPlacements, ...(data?.placements ?? [])]);
  const tools = html`
    <${Select}
      label="Placement"
      noneName="All"
      options=${[...placements].map((name) => [name, PLACEMENT_NAMES.get(name)])}
      selected=${placement}
      onSelect=${selectPlacement}
    />
    <${Tabs}
      label="Items"
      options=${[
        ["most", "Most recommended"],
        ["never", "Never recommended"],
      ]}
      selected=${selection}
      onSelect=${setSelection}
    />
  `;
  return html`
    <${Panel} id="items" title="Items" tools=${tools}>
      ${
        errorMessage
          ? html`<${EmptyState} title="No counts">${errorMessage}.<//>`
          : data && html`<${ItemTable} data=${data} startChange=${startChange} onMore=${setLimit} />`
      }
    <//>
  `;
}

function ItemTable({ data, startChange, onMore }) {
  const hasCounts = data.selection === "most";
  if (!data.total)
    return hasCounts
      ? html`<${EmptyState} title="Nothing recommended yet">Counts appear once lists are requested.<//>`
      : html`<${EmptyState} title="None">No catalogue item on sale has gone without a recommendation.<//>`;
  const formatCounts = ({ recommended, clicked, carts, purchases, revenue }) => [
    formatInteger(recommended),
    formatPercent(clicked / recommended),
    formatInteger(carts),
    formatInteger(purchases),
    formatRevenue(revenue),
  ];
  const renderActions = (item) =>
    ITEM_ACTIONS.map(
      ([action, name]) => html`
        <button
          class="link"
          aria-label="${name} ${item.title ?? item.item_id}"
          onClick=${() => startChange(action, item)}
        >
          ${name}
        </button>
      `,
    );
  return html`
    <${Table}
      label="Items"
      labels=${1}
      header=${["Item", ...(hasCounts ? ["Recommended", "Click-through", "Carts", "Sales", "Revenue"] : []), "Change"]}
      rows=${data.rows.map((item) => [
        html`<${Item} item=${item} />`,
        ...(hasCounts ? formatCounts(item.counts) : []),
        renderActions(item),
      ])}
    />
    <${RowCount} count=${data.rows.length} total=${data.total} onMore=${onMore} />
    <p class="note">
      From ${formatCount(data.response_count, "list")}${data.since != null && ` since ${formatDate(data.since)}`}.
      Click-through is clicks per recommendation. Carts, sales and revenue are those that followed such a click.
      ${!data.is_complete && "The rarest items were dropped from the counts, so some are listed as never recommended."}
    </p>
  `;
}
