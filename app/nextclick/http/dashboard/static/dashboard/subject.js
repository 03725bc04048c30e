// A subject is the entity that changes: a value (a string), or a step or pattern (an array of edges).

const LISTS = new Map([
  ["patterns", { name: "Patterns", noun: "pattern", unit: "session" }],
  ["steps", { name: "Steps", noun: "step", unit: "session" }],
  ["together", { name: "Bought together", noun: "pair", unit: "session" }],
  ["values", { name: "Values", noun: "value", unit: "view" }],
]);

const getListType = (subject) => (isString(subject) ? "values" : subject.length > 1 ? "patterns" : "steps");
const getSubjectValues = (subject) => (isString(subject) ? [subject] : [...new Set(subject.flat())].sort());
const getSubjectKey = (subject) =>
  JSON.stringify(isString(subject) ? subject : subject.map((edge) => edge.toSorted()).sort());

// Orders amounts such as "3 to 4" and "20 to 30" by number, and leaves other values in their order.
const compareAmounts = (first, second) => parseFloat(first) - parseFloat(second) || 0;

// `list` tells a pair that was bought together from a step.
function formatSubject(subject, list, formatName = (value) => value) {
  const separator = list === "together" ? " + " : " ↔ ";
  const formatEdge = (edge) => edge.toSorted(compareAmounts).map(formatName).join(separator);
  return isString(subject) ? formatName(subject) : subject.map(formatEdge).join(" | ");
}

const formatSubjectNames = (attribute, subject, list) =>
  formatSubject(subject, list, (value) => getDisplayName(attribute, value));

// A pattern's title lists only its values: the edges are too long, and its graph shows them.
function getSubjectTitle(attribute, subject, list) {
  if (getListType(subject) !== "patterns") return formatSubjectNames(attribute, subject, list);
  return getSubjectValues(subject)
    .sort(compareAmounts)
    .map((value) => getDisplayName(attribute, value))
    .join(", ");
}

// Uses the same terms as the alert summaries.
function describeDirection(before, after) {
  if (!before) return "appeared";
  if (!after) return "vanished";
  return after > before ? "rose" : "fell";
}

const Badge = ({ tone, word }) => word && html`<span class="badge ${tone}">${word}</span>`;
