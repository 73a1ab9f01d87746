// The text that is being written: what it starts as, and how the form changes one key of it.

const EXAMPLE_MODEL = "Qwen/Qwen2-0.5B";
const PLAIN_VALUE = /^[\w./][\w ./+=,@-]*$/;
const CONTINUES_A_VALUE = /^(\s+\S|- |[\]}])/;

export const keepDraft = (kind, text) => sessionStorage.setItem(`draft of a ${kind}`, text);

/** Gives what the user last typed here, or else an example. */
export function firstDraft(kind, models) {
  const model = `model: ${asYaml(models[0] ?? EXAMPLE_MODEL)}`;
  const zone = `timezone: ${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
  const jobs = ["jobs:", "  - {name: short, seq_len: 1024}", "  - {name: long, seq_len: 4096}"];
  const examples = {
    job: [model, "seq_len: 2048", "global_batch: 64", "time: 30m"],
    sweep: ["name: lengths", "time: 2h", model, "global_batch: 64", ...jobs],
    schedule: ["name: nightly", 'cron: "0 22 * * *"', 'until: "07:00"', zone, model, "global_batch: 64", ...jobs],
  };
  return sessionStorage.getItem(`draft of a ${kind}`) ?? `${examples[kind].join("\n")}\n`;
}

/** Sets one key at the top level of a YAML text, or removes it if `value` is empty. All other lines stay. */
export function withKey(text, key, value) {
  const lines = text.trim() ? text.trimEnd().split("\n") : [];
  const anySpelling = new RegExp(`^["']?${key.replaceAll("_", "[-_ ]")}["']?\\s*:`, "i");
  let start = lines.findIndex((line) => anySpelling.test(line));
  if (start < 0) start = lines.length;
  let end = start + 1;
  for (let next = end; next < lines.length; next++) {
    if (CONTINUES_A_VALUE.test(lines[next])) end = next + 1;
    else if (lines[next].trim() && !lines[next].startsWith("#")) break;
  }
  lines.splice(start, end - start, ...(value ? [`${key}: ${asYaml(value)}`] : []));
  return `${lines.join("\n")}\n`;
}

/** Writes keys as YAML, one a line. */
export const fromValues = (values) => Object.entries(values).map(([key, value]) => `${key}: ${asYaml(value)}\n`).join("");

function asYaml(value) {
  const isListOrMapping = /^[[{]/.test(value);
  return PLAIN_VALUE.test(value) || isListOrMapping ? value : JSON.stringify(value);
}
