// The view state: all user selections. It is stored in the URL fragment, so it survives a reload and can be shared.

const isString = (value) => typeof value === "string";
const isTimestamp = (value) => Number.isFinite(value) && Math.abs(value) < 1e15;
const createArrayValidator = (isValid) => (value) => Array.isArray(value) && value.every(isValid);
const createPairValidator = (isValid) => (value) => createArrayValidator(isValid)(value) && value.length === 2;
const isSubject = (value) =>
  isString(value) ||
  (createArrayValidator(createPairValidator(isString))(value) && value.length > 0 && new Set(value.flat()).size <= 4);
// A period whose end is null extends to the latest data.
const isPeriod = (value) =>
  createPairValidator((time) => time === null || isTimestamp(time))(value) && value[0] !== null;

// TEXT_FIELDS are stored verbatim, and JSON_FIELDS as JSON. A value that fails validation is ignored.
const TEXT_FIELDS = ["alert", "attribute", "list", "search", "range", "kind", "placement", "variant", "goal"];
const JSON_FIELDS = {
  subject: isSubject, // a value, or the edges of a step or pattern
  a: isPeriod,
  b: isPeriod,
  overlapping: (value) => value === true,
  zoom: createPairValidator(isTimestamp),
  clicks: createArrayValidator(isString),
  step: (value) => Number.isInteger(value) && value >= 0,
};

function parseUrlState() {
  const view = {};
  for (const [name, text] of new URLSearchParams(location.hash.slice(1))) {
    if (TEXT_FIELDS.includes(name)) view[name] = text;
    else if (Object.hasOwn(JSON_FIELDS, name)) {
      try {
        const value = JSON.parse(text);
        if (JSON_FIELDS[name](value)) view[name] = value;
      } catch {
        // Ignore invalid JSON, so that a truncated URL still loads.
      }
    }
  }
  return view;
}

function serializeUrlState(view) {
  const fields = Object.entries(view)
    .filter(([, value]) => value != null)
    .map(([name, value]) => [name, TEXT_FIELDS.includes(name) ? value : JSON.stringify(value)]);
  return `#${new URLSearchParams(fields)}`;
}

// Return [view, navigate]. `initialView` applies when the URL has no fragment.
// `navigate(changes)` pushes a history entry, unless `replaceEntry` is set, as it is for typing.
function useUrlState(initialView) {
  const getCurrentView = () => (location.hash ? parseUrlState() : initialView);
  const [view, setView] = useState(getCurrentView);
  useEffect(() => {
    const handlePopState = () => setView(getCurrentView());
    addEventListener("popstate", handlePopState);
    return () => removeEventListener("popstate", handlePopState);
  }, []);
  const navigate = (changes, { replaceEntry } = {}) => {
    const fragment = serializeUrlState({ ...getCurrentView(), ...changes });
    if (fragment !== location.hash) history[replaceEntry ? "replaceState" : "pushState"]({ scrollY }, "", fragment);
    setView(parseUrlState());
  };
  return [view, navigate];
}

// Restore the scroll position once `ready`: content renders too late for the browser's own scroll restoration.
function useScrollRestoration(ready, onNoSavedPosition) {
  useEffect(() => {
    if (!ready) return;
    document.body.dataset.readyMs = Math.round(performance.now());
    if (history.state?.scrollY == null) onNoSavedPosition();
    else scrollTo(0, history.state.scrollY);
    addEventListener("scrollend", () => history.replaceState({ scrollY }, ""));
  }, [ready]);
}
