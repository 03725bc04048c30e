// Definitions of the dashboard's terms.

const GLOSSARY = new Map([
  ["HR", "Hit rate. The share of clicks whose item had been recommended just before. HR@20 looks at 20 items."],
  ["MRR", "Mean reciprocal rank. Like the hit rate, but a hit in first place counts 1, in second place ½, and so on."],
  [
    "Rolling",
    "Over the last 2,000 scored clicks. A session's first click is not scored, nor is one that the rules exclude.",
  ],
  ["Value", "One category, brand or other attribute value. Its share is of all views."],
  ["Step", "A move between two values in one session, in either direction. Its share is of all sessions."],
  [
    "Pattern",
    "Up to four values that one session goes round. A line is a step; a loop is two clicks in a row on one value.",
  ],
  ["Compact", "Frequent, and not part of a larger frequent pattern. The models use only these."],
  ["Unclear", "The difference between the two periods is small enough to be chance, given how many are compared."],
]);

const Glossary = () => html`
  <${Panel} id="glossary" title="What the words mean">
    <dl>
      ${[...GLOSSARY].map(
        ([term, definition]) => html`
          <div>
            <dt>${term}</dt>
            <dd>${definition}</dd>
          </div>
        `,
      )}
    </dl>
  <//>
`;
