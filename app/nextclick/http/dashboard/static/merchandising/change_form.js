// The form that blocks, pins or boosts an item or schedules a campaign, and its preview.

const PREVIEW_DEBOUNCE_MS = 200;
const EMPTY_DRAFT = {
  action: "block",
  item: null,
  position: "1",
  factor: "2",
  placements: [],
  note: "",
  // Of a campaign: `rules` are the added rules, and `ruleType`, `attribute` and `value` belong to the next one.
  name: "",
  start: "",
  end: "",
  rules: [],
  ruleType: "pin",
  attribute: null,
  value: "",
};
const ATTRIBUTE_RULES = [
  ["boost_value", "Boost items with"],
  ["only", "Only items with"],
  ["without", "No items with"],
];
const isItemRule = (type) => ITEM_ACTIONS.some(([action]) => action === type);

const Field = ({ label, onChange, ...attributes }) => html`
  <label>${label} <input ...${attributes} onInput=${({ target }) => onChange(target.value)} /></label>
`;

// Return the rule that the inputs of `draft` describe, or null if one is missing.
function getDraftRule({ action, ruleType, item, position, factor, attribute, value }) {
  const type = action === "campaign" ? ruleType : action;
  const isComplete = isItemRule(type) ? item : attribute && value.trim();
  return isComplete
    ? { type, item, position: Number(position), factor: Number(factor), attribute, value: value.trim() }
    : null;
}

function mergeRules(rules) {
  // Without prototypes, an id such as "constructor" is an ordinary key.
  const getTable = (parent, key) => (parent[key] ??= Object.create(null));
  const merged = {};
  for (const { type, item, position, factor, attribute, value } of rules) {
    if (type === "block") (merged.blocked ??= []).push(item.item_id);
    else if (type === "pin") getTable(merged, "pin")[item.item_id] = position;
    else if (type === "boost") getTable(getTable(merged, "boost"), "item_id")[item.item_id] = factor;
    else if (type === "boost_value") getTable(getTable(merged, "boost"), attribute)[value] = factor;
    else (getTable(merged, type)[attribute] ??= []).push(value);
  }
  return merged;
}

// Return the `RuleChange` of `draft`, or null if it has no rule yet.
function buildChange(draft) {
  const { action, placements } = draft;
  const rule = getDraftRule(draft);
  if (action === "campaign") {
    const rules = rule ? [...draft.rules, rule] : draft.rules;
    const [start, end] = [draft.start, draft.end].map((text) => (text ? `${text}Z` : null));
    const campaign = { start, end, placements, rules: mergeRules(rules) };
    return rules.length ? { action, name: draft.name.trim() || "Campaign", campaign } : null;
  }
  const amount = rule && { pin: { position: rule.position }, boost: { factor: rule.factor } }[action];
  return rule && { action, item_id: rule.item.item_id, placements, ...amount };
}

function ItemPicker({ item, onSelect, ...search }) {
  if (!item) return html`<${ItemSearch} ...${search} onSelect=${onSelect} />`;
  return html`
    <div class="selection row grow">
      <span class="grow"><${Item} item=${item} /></span>
      <button class="link" aria-label="Clear ${item.title ?? item.item_id}" onClick=${() => onSelect(null)}>
        Clear
      </button>
    </div>
  `;
}

function ChangeForm({ overview, draft, setDraft, postChange, revision }) {
  const updateDraft = (changes) => setDraft((old) => ({ ...old, ...changes }));
  const renderField = (key, label, attributes) => html`
    <${Field} label=${label} value=${draft[key]} onChange=${(text) => updateDraft({ [key]: text })} ...${attributes} />
  `;
  const renderSelect = (key, label, options, noneName) => html`
    <${Select}
      ...${{ label, options, noneName }}
      selected=${draft[key]}
      onSelect=${(value) => updateDraft({ [key]: value })}
    />
  `;
  const renderPlacement = (name) => {
    const isSelected = draft.placements.includes(name);
    const placements = isSelected ? draft.placements.filter((other) => other !== name) : [...draft.placements, name];
    return html`<label
      ><input type="checkbox" checked=${isSelected} onChange=${() => updateDraft({ placements })} /> ${name}</label
    >`;
  };
  const renderAddedRule = (rule, index) => html`
    <li class="selection row">
      <span class="grow">${formatRules({ rules: mergeRules([rule]) }, () => rule.item)}</span>
      <button class="link" onClick=${() => updateDraft({ rules: draft.rules.toSpliced(index, 1) })}>Remove</button>
    </li>
  `;
  const isCampaign = draft.action === "campaign";
  const type = isCampaign ? draft.ruleType : draft.action;
  const [rule, change] = [getDraftRule(draft), buildChange(draft)];
  const nextPosition = Number(draft.position) + (type === "pin");
  const addRule = () => updateDraft({ rules: [...draft.rules, rule], item: null, value: "", position: nextPosition });
  const applyChange = () => {
    // A half-entered date has an empty value, which would start the campaign at once.
    const isValid = [...getElement("change").querySelectorAll("input")].every((input) => input.reportValidity());
    if (change && isValid) postChange({ ...change, note: draft.note.trim() || undefined });
  };
  const tabs = html`
    <${Tabs}
      label="Action"
      options=${[...ITEM_ACTIONS, ["campaign", "Campaign"]]}
      selected=${draft.action}
      onSelect=${(action) => updateDraft({ action })}
    />
  `;
  return html`
    <${Panel} id="change" title="Make a change" tools=${tabs}>
      ${
        isCampaign &&
        html`
          <div class="row">${renderField("name", "Name", { maxlength: 200 })}</div>
          <div class="row">
            ${renderField("start", "Start (UTC)", { type: "datetime-local" })}
            ${renderField("end", "End (UTC)", { type: "datetime-local" })}
          </div>
          <ul>
            ${draft.rules.map(renderAddedRule)}
          </ul>
        `
      }
      <div class="row">
        ${isCampaign && renderSelect("ruleType", "Rule", [...ITEM_ACTIONS, ...ATTRIBUTE_RULES])}
        ${
          isItemRule(type)
            ? html`
                <${ItemPicker}
                  id="change-item"
                  label="Item to change"
                  placeholder="Item"
                  item=${draft.item}
                  onSelect=${(item) => updateDraft({ item })}
                />
              `
            : [
                renderSelect(
                  "attribute",
                  "Attribute",
                  overview.attributes.map((name) => [name]),
                  "Choose",
                ),
                renderField("value", "Value"),
              ]
        }
        ${type === "pin" && renderField("position", "Position", { type: "number", min: 1 })}
        ${type.startsWith("boost") && renderField("factor", "Factor", { type: "number", min: 0, step: "any" })}
        ${isCampaign && rule && html`<button class="link" onClick=${addRule}>Add another rule</button>`}
      </div>
      <div class="row" role="group" aria-label="Placements to change">
        ${overview.placements.map(renderPlacement)}
        <small>${draft.placements.length ? "Applies to the selected placements." : "Applies to every list."}</small>
      </div>
      <div class="row">
        ${renderField("note", "Note", { maxlength: 200, placeholder: "optional" })}
        <button id="apply" class="plain" aria-disabled=${!change} onClick=${applyChange}>Apply</button>
      </div>
      <${Preview}
        change=${change}
        placements=${draft.placements.length ? draft.placements : overview.placements}
        revision=${revision}
      />
    <//>
  `;
}

function Preview({ change, placements, revision }) {
  const [chosenPlacement, setPlacement] = useState(null);
  const [viewedItem, setViewedItem] = useState(null);
  const placement = placements.includes(chosenPlacement) ? chosenPlacement : placements[0];
  const request = { change, placement, clicks: viewedItem ? [viewedItem.item_id] : [] };
  const [debounced, setDebounced] = useState(request);
  useEffect(() => {
    const timer = setTimeout(setDebounced, PREVIEW_DEBOUNCE_MS, request);
    return () => clearTimeout(timer);
  }, [JSON.stringify(request)]);
  const { data, current, errorMessage } = usePolledData(() => fetchJson("preview", debounced), [debounced, revision]);

  const items = new Map(data?.items.map((item) => [item.item_id, item]));
  const renderList = (id, title, itemIds, otherIds, tone, badge) => html`
    <section id=${id}>
      <h3>${title}</h3>
      <ol>
        ${itemIds.map(
          (itemId) => html`
            <li>
              <${Item} item=${items.get(itemId)} brief />
              ${!otherIds.includes(itemId) && html`<span class="badge ${tone}">${badge}</span>`}
            </li>
          `,
        )}
      </ol>
    </section>
  `;
  return html`
    <div id="preview" aria-busy=${!errorMessage && !(current && isDeepEqual(debounced, request))}>
      <div class="row">
        <h2>Preview</h2>
        ${
          placement &&
          html`<${Select}
            label="List"
            options=${placements.map((name) => [name])}
            selected=${placement}
            onSelect=${setPlacement}
          />`
        }
        <${ItemPicker}
          id="viewed-item"
          label="Viewed item"
          placeholder="After viewing"
          item=${viewedItem}
          onSelect=${setViewedItem}
        />
      </div>
      ${
        errorMessage
          ? html`<p class="warning">${errorMessage}.</p>`
          : data &&
            html`
              <div class="halves">
                ${renderList("before", "Without the change", data.before, data.after, "down", "removed")}
                ${change && renderList("after", "With the change", data.after, data.before, "up", "new")}
              </div>
            `
      }
    </div>
  `;
}
