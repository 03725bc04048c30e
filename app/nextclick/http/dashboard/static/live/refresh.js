// Polls for data, and reports refresh failures.

const REQUEST_TIMEOUT_MS = 30000;
const isLive = !getElement("data-overview");
const POLL_MS = 2000;
const SLOW_RESPONSE_MS = 5000;
// Maximum fraction of time spent fetching one resource, so that large tables refresh less often.
const MAX_DUTY_CYCLE = 0.02;

async function fetchJson(path, body) {
  const post = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const options = { ...(body && post), signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
  const response = await fetch(resolveUrl(`dashboard/${path}`), options).catch(() => {
    throw new Error("The server cannot be reached");
  });
  if (response.ok) return response.json();
  const errorBody = await response.json().catch(() => ({}));
  const message = errorBody.error?.replace(/\.$/, "") ?? `The server answered with status ${response.status}`;
  throw Object.assign(new Error(message), { isInputError: response.status === 422 });
}

// Call `fetchData` immediately when `request` changes, and at the next poll when `version` changes or a fetch failed.
// Without `version`, fetch at every poll. In the result, `data` is the latest response, `current` is true if it
// belongs to `request`, and `errorMessage` is the cause of a failed refresh.
function usePolledData(fetchData, request, version) {
  const key = JSON.stringify(request);
  const [state, setState] = useState({});
  const latestVersion = useRef();
  latestVersion.current = JSON.stringify(version);

  useEffect(() => {
    let [active, timer, loadedVersion, nextFetchTime] = [true];
    const updateState = (changes) => active && setState((old) => ({ ...old, ...changes }));
    const reportFetchError = (errorMessage, isInputError) => updateState({ errorMessage, isInputError, errorKey: key });
    async function refreshData() {
      const [startTime, requestedVersion] = [performance.now(), latestVersion.current];
      const slowTimer = setTimeout(reportFetchError, SLOW_RESPONSE_MS, "The server is not answering");
      try {
        updateState({ data: await fetchData(), key, errorMessage: null, fetchedAt: Date.now() });
        loadedVersion = requestedVersion;
        nextFetchTime = requestedVersion
          ? startTime + Math.min((performance.now() - startTime) / MAX_DUTY_CYCLE, REQUEST_TIMEOUT_MS)
          : 0;
      } catch (error) {
        reportFetchError(error.message, error.isInputError);
        [loadedVersion, nextFetchTime] = [null, 0];
      }
      clearTimeout(slowTimer);
    }
    async function pollData() {
      const outdated = !loadedVersion || loadedVersion !== latestVersion.current;
      if (nextFetchTime == null || (outdated && !document.hidden && performance.now() >= nextFetchTime))
        await refreshData();
      if (isLive && active) timer = setTimeout(pollData, POLL_MS);
    }
    pollData();
    return () => {
      active = false;
      clearTimeout(timer);
    };
  }, [key]);

  const errorMessage = state.errorKey === key ? state.errorMessage : null;
  const { data, isInputError, fetchedAt } = state;
  return { data, current: state.key === key, errorMessage, isInputError, fetchedAt };
}

function Status({ errorMessage, fetchedAt }) {
  const [kind, text] = errorMessage
    ? ["stale", "Not updating"]
    : !fetchedAt
      ? ["", "Loading"]
      : isLive
        ? ["live", "Live"]
        : ["", "Saved report"];
  const since = fetchedAt && ` What you see is from ${new Date(fetchedAt).toLocaleTimeString()}, your time.`;
  return html`
    <span id="status" role="status" class=${kind}>${text}</span>
    ${errorMessage && html`<p id="stale" role="alert"><b>${errorMessage}.</b>${since} The page keeps trying.</p>`}
  `;
}
