// Item display, and the item search box.

const DEBOUNCE_MS = 120;
const SEARCH_PAGE_SIZE = 8;
const MAX_ROW_LIMIT = 1000;
const IMAGES_COOKIE = "nextclick_images";
// The page's Content-Security-Policy allows external images only if this cookie is set.
const imagesEnabled = document.cookie.split("; ").includes(`${IMAGES_COOKIE}=on`);

function ImageSwitch() {
  const toggleImages = () => {
    document.cookie = `${IMAGES_COOKIE}=${imagesEnabled ? "off" : "on"}; max-age=31536000; samesite=strict`;
    location.reload();
  };
  return html`
    <label title="Your browser fetches them from the addresses in the catalogue">
      <input type="checkbox" checked=${imagesEnabled} onChange=${toggleImages} /> Load images from other sites
    </label>
  `;
}

function Item({ item, brief }) {
  const { item_id: id, title, image, known, available } = item;
  const hasImage = isLive && imagesEnabled && /^https?:\/\//i.test(image);
  const renderAttribute = ([name, value]) => html`<span>${name} <b>${value}</b></span>`;
  return html`
    <span class="item">
      ${hasImage && html`<img src=${image} alt="" loading="lazy" referrerpolicy="no-referrer" />`}
      <span>
        <strong>${title ?? id}</strong>
        <small>
          ${known === false && html`<span>unknown item</span>`}
          ${available === false && html`<span>not available</span>`}
          ${(item.details ?? []).slice(0, brief ? 1 : undefined).map(renderAttribute)}
          ${title != null && !brief && renderAttribute(["id", id])}
        </small>
      </span>
    </span>
  `;
}

// `onMore` receives the next row limit.
function RowCount({ count, total, onMore, noun = "item", maxLimit = MAX_ROW_LIMIT }) {
  const moreButton = html`
    <button
      type="button"
      class="link"
      onMouseDown=${(event) => event.preventDefault()}
      onClick=${() => onMore(Math.min(4 * count, maxLimit))}
    >
      Show more
    </button>
  `;
  return html`
    <p class="note row-count">
      ${count < total && `${formatInteger(count)} of `}${formatCount(total, noun)}
      ${count < Math.min(total, maxLimit) && moreButton}
    </p>
  `;
}

// Enter selects the active match. Unmatched text is added as an item id only on an explicit click.
function ItemSearch({ id, label, placeholder, onSelect }) {
  const [text, setText] = useState("");
  const [activeIndex, setActiveIndex] = useState(0);
  const [searchResult, setSearchResult] = useState(null);
  const [limit, setLimit] = useState(SEARCH_PAGE_SIZE);
  const query = text.trim();
  const searchItems = (query) =>
    fetchJson(`items?${new URLSearchParams({ text: query, limit })}`).then(
      (result) => ({ query, ...result }),
      (error) => ({ query, items: [], errorMessage: error.message }),
    );
  useEffect(() => {
    let active = true;
    const timer =
      query && setTimeout(() => searchItems(query).then((result) => active && setSearchResult(result)), DEBOUNCE_MS);
    return () => {
      active = false;
      clearTimeout(timer);
    };
  }, [query, limit]);
  useEffect(() => getElement(`${id}-${activeIndex}`)?.scrollIntoView({ block: "nearest" }), [activeIndex]);

  const updateText = (value) => {
    setText(value);
    setActiveIndex(0);
    setLimit(SEARCH_PAGE_SIZE);
    if (!value) setSearchResult(null);
  };
  const selectItem = (item) => {
    onSelect(item);
    updateText("");
  };
  const items = searchResult?.items ?? [];
  const handleKeyDown = async (event) => {
    // Read the DOM value: fast typing can outrun both rendering and the search results.
    const inputText = event.target.value.trim();
    const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (offset && items.length) {
      event.preventDefault();
      setActiveIndex((activeIndex + offset + items.length) % items.length);
    } else if (event.key === "Escape") updateText("");
    else if (event.key === "Enter" && inputText && !event.isComposing) {
      const item = (searchResult?.query === inputText ? searchResult : await searchItems(inputText)).items[activeIndex];
      if (item) selectItem(item);
    }
  };
  const renderOption = (item, n) => html`
    <li
      key=${item.item_id}
      id="${id}-${n}"
      role="option"
      aria-selected=${n === activeIndex}
      onMouseDown=${(event) => event.preventDefault()}
      onClick=${() => selectItem(item)}
    >
      <${Item} item=${item} />
    </li>
  `;
  return html`
    <div class="finder grow">
      <input
        role="combobox"
        placeholder="${placeholder}: title, brand, category or id"
        aria-label=${label}
        autocomplete="off"
        aria-controls=${id}
        aria-expanded=${items.length > 0}
        aria-activedescendant=${items.length ? `${id}-${activeIndex}` : null}
        value=${text}
        onInput=${({ target }) => updateText(target.value)}
        onKeyDown=${handleKeyDown}
      />
      ${
        searchResult &&
        html`
          <div class="menu">
            <ul id=${id} role="listbox" aria-label="Items found">
              ${items.map(renderOption)}
            </ul>
            ${items.length > 0 && html`<${RowCount} count=${items.length} total=${searchResult.total} onMore=${setLimit} />`}
            ${
              !items.length &&
              html`
                <p>
                  ${searchResult.errorMessage ?? "No item matches"}.
                  <button
                    class="link"
                    onMouseDown=${(event) => event.preventDefault()}
                    onClick=${() => selectItem({ item_id: query, known: false })}
                  >
                    Add it as an unknown id
                  </button>
                </p>
              `
            }
          </div>
        `
      }
    </div>
  `;
}
