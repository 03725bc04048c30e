// Renders a pattern as a graph: values are nodes, and transitions between them are edges.

// prettier-ignore
const NODE_POSITIONS = {
  1: [[110, 68]],
  2: [[54, 68], [166, 68]],
  3: [[110, 34], [165, 94], [55, 94]],
  4: [[55, 34], [165, 34], [165, 94], [55, 94]],
};
const NODE_ORDERS = [
  [0, 1, 2, 3],
  [0, 1, 3, 2],
  [0, 2, 1, 3],
];
const HUES = [212, 262, 318, 8, 34, 88, 152, 186];
const LINE_WIDTH = 90;

const textContext = document.createElement("canvas").getContext("2d");
textContext.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const measureTextWidth = (text) => textContext.measureText(text).width;
const fitsLine = (text) => measureTextWidth(text) <= LINE_WIDTH;
const graphemeSegmenter = new Intl.Segmenter();

// Wrap `name` into one or two lines. A path is shortened to its last segment, unless one of `otherNames` shares it.
function wrapLabel(name, otherNames) {
  if (fitsLine(name)) return [name];
  const getLastSegment = (text) => text.match(/[./>|]\s*(\p{L}[^./>|]{2,})$/u)?.[1];
  const useLastSegment =
    getLastSegment(name) && !otherNames.some((other) => getLastSegment(other) === getLastSegment(name));
  const graphemes = Array.from(
    graphemeSegmenter.segment(useLastSegment ? `…${getLastSegment(name)}` : name),
    ({ segment }) => segment,
  );
  const sliceText = (from, to) => graphemes.slice(from, to).join("");
  let prefixLength = 1;
  while (prefixLength < graphemes.length && fitsLine(sliceText(0, prefixLength + 1))) prefixLength++;
  if (prefixLength === graphemes.length) return [sliceText(0)];
  if (!fitsLine(sliceText(prefixLength))) {
    let suffixLength = 1;
    while (fitsLine(`…${sliceText(-suffixLength - 1)}`)) suffixLength++;
    return [sliceText(0, prefixLength), `…${sliceText(-suffixLength)}`];
  }
  const separatorIndex = graphemes.findLastIndex(
    (character, n) => n < prefixLength && /[\s._/-]/.test(character) && fitsLine(sliceText(n + 1)),
  );
  const half = Math.min(Math.ceil(graphemes.length / 2), prefixLength);
  const splitIndex = separatorIndex > 0 ? separatorIndex + 1 : fitsLine(sliceText(half)) ? half : prefixLength;
  return [sliceText(0, splitIndex), sliceText(splitIndex)];
}

function computeHue(value) {
  let hash = 0;
  for (const character of value) hash = (hash * 31 + character.codePointAt(0)) % 9973;
  return HUES[hash % HUES.length];
}

// Return the order of four `values` around a square that has the fewest diagonal `edges`.
function orderNodes(values, edges) {
  if (values.length < 4) return values;
  const countDiagonals = (order) =>
    edges.filter(([a, b]) => Math.abs(order.indexOf(a) - order.indexOf(b)) === 2).length;
  return NODE_ORDERS.map((order) => order.map((n) => values[n])).sort(
    (a, b) => countDiagonals(a) - countDiagonals(b),
  )[0];
}

function Graph({ attribute, subject, unvisited = [] }) {
  const edges = isString(subject) ? [] : subject;
  const values = orderNodes(getSubjectValues(subject), edges);
  const names = values.map((value) => getDisplayName(attribute, value));
  const nodes = values.map((value, n) => {
    const [[x, y], lines] = [NODE_POSITIONS[values.length][n], wrapLabel(names[n], names.toSpliced(n, 1))];
    const width = Math.max(...lines.map((line) => measureTextWidth(line) + 14), 34);
    return { value, name: names[n], x, y, lines, width, height: 11 + 13 * lines.length };
  });
  const renderEdge = (ends) => {
    const [a, b] = ends.map((value) => nodes[values.indexOf(value)]);
    return a === b
      ? html`<circle class="edge" cx=${a.x} cy=${a.y + (a.y > 80 ? 1 : -1) * (a.height / 2 + 3)} r="11" />`
      : html`<line class="edge" x1=${a.x} y1=${a.y} x2=${b.x} y2=${b.y} />`;
  };
  const renderNode = ({ value, name, x, y, lines, width, height }) => html`
    <g class="node ${unvisited.includes(value) ? "absent" : ""}" style=${{ "--hue": String(computeHue(value)) }}>
      <title>${name}</title>
      <rect x=${x - width / 2} y=${y - height / 2} width=${width} height=${height} rx="12" />
      ${lines.map((line, n) => html`<text x=${x} y=${y - height / 2 + 16 + 13 * n}>${line}</text>`)}
    </g>
  `;
  return html`
    <svg class="graph" viewBox="0 0 220 128" role="img" aria-label=${formatSubjectNames(attribute, subject)}>
      ${edges.map(renderEdge)}${nodes.map(renderNode)}
    </svg>
  `;
}
