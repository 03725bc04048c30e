// Data sources: JSON embedded in a saved page, or the server of a live page.

const serverSource = {
  getOverview: () => fetchJson("overview"),
  getCounts: (attribute, list) => fetchJson(`patterns?${new URLSearchParams({ attribute, list })}`),
  exploreSession: (request) => fetchJson("explore", request),
};

const embeddedSource = {
  getOverview: async () => readEmbeddedData("overview"),
  getCounts: async (attribute, list) =>
    readEmbeddedData(`${list}-${readEmbeddedData("overview").attributes.indexOf(attribute)}`),
  async exploreSession({ clicks, step }) {
    const explored = readEmbeddedData("explored");
    const responses = explored.answers.filter((saved) => isDeepEqual(saved.clicks, clicks.slice(0, step)));
    if (!responses.length) throw new Error("A saved page has answers only for its recent sessions");
    return { ...explored, answers: responses };
  },
};

// Cache of the [attribute, value, name] triples that each response lists in `names`.
const displayNames = new Map();
const getDisplayName = (attribute, value) => displayNames.get(`${attribute}\n${value}`) ?? value;

async function loadData(methodName, ...parameters) {
  const data = await (isLive ? serverSource : embeddedSource)[methodName](...parameters);
  for (const [attribute, value, name] of data.names ?? []) displayNames.set(`${attribute}\n${value}`, name);
  return data;
}
