// What the plugin has found in the slow requests. Each sentence leads to its requests.

import type { JSX } from "preact";
import { ofCondition, ofSlowGroup } from "../data/filter";
import type { Cause, SlowGroup } from "../data/records";
import type { ViewProps } from "../FilterBar";
import { href, Link } from "../route";

export function Findings({ report, filters, query }: ViewProps): JSX.Element | null {
  const model = query.get("model");
  const explanations = report.explanations
    .filter((explanation) => model === null || explanation.model === model)
    .sort((a, b) => b.requests - a.requests);
  if (explanations.length === 0) return null;
  const quiet = explanations.filter(({ groups }) => groups.length === 0);
  return (
    <section class="findings">
      <h2>
        Why were they slow?
        <small>
          Times are medians of the requests that succeeded.
          {filters.some(({ key }) => key !== "model") && " The filters do not apply here."}
        </small>
      </h2>
      {explanations
        .filter(({ groups }) => groups.length > 0)
        .map(({ model, groups }) => (
          <article key={model}>
            <h3>{model}</h3>
            {groups.map((group) => (
              <Group key={group.text} model={model} group={group} />
            ))}
          </article>
        ))}
      {quiet.length > 0 && (
        <ul class="quiet">
          {quiet.map(({ model, otherwise }) => (
            <li key={model}>
              <b>{model}</b> {otherwise}
            </li>
          ))}
        </ul>
      )}
    </section>
  );
}

function Group({ model, group }: { model: string; group: SlowGroup }): JSX.Element {
  const slow = ofSlowGroup(model, group);
  const target = (cause: Cause): string =>
    href("requests", {
      ...(cause.is_about_others ? { model } : slow),
      ...ofCondition(cause.condition),
    });
  return (
    <div class="group">
      <Link to={href("requests", slow)} class="lead">
        {group.text}
      </Link>
      <ul>
        {group.causes.map((cause) => (
          <li key={cause.text}>
            <Link to={target(cause)}>{cause.text}</Link>
          </li>
        ))}
      </ul>
    </div>
  );
}
