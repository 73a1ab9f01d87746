// The text that is being written: what it starts as, and how the form changes one key of it.

const EXAMPLE_MODEL = "Qwen/Qwen2-0.5B";
const PLAIN_VALUE = /^[\w./][\w ./+=,@-]*$/;
const IS_NO_VALUE = /^\s*(#.*|---)?$/;
const COMMENT_AFTER_A_VALUE = /^(?:[^"'#]|"[^"]*"|'[^']*')*?(\s+#.*)$/;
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

export const isJson = (text) => /^(\s*(#|\/\/).*\n)*\s*\{/.test(text);

/** Sets one key at the top level of a YAML text, or removes it if `value` is empty. Comments and other keys stay. */
export function withKey(text, key, value) {
  const lines = topLevelLines(text);
  const anySpelling = new RegExp(`^["']?${key.replaceAll("_", "[-_ ]")}["']?\\s*:`, "i");
  const start = lines.findIndex((line) => anySpelling.test(line));
  if (start < 0) {
    if (value) lines.push(`${key}: ${asYaml(value)}`);
  } else {
    const anchor = /^[^:]*:\s*(&\S+ )/.exec(lines[start])?.[1] ?? "";
    const comment = COMMENT_AFTER_A_VALUE.exec(lines[start])?.[1] ?? "";
    const isBlank = !value && !anchor && !comment;
    lines.splice(start, linesOfValue(lines, start), ...(isBlank ? [] : [`${key}: ${anchor}${asYaml(value)}${comment}`]));
  }
  return `${lines.join("\n")}\n`;
}

/** Gives the lines without the indentation that all of them have, and without a mark for the document's end. */
function topLevelLines(text) {
  if (!text.trim()) return [];
  const lines = text.trimEnd().replace(/\n\.\.\.$/, "").split("\n");
  const indentation = /^\s*/.exec(lines.find((line) => !IS_NO_VALUE.test(line)) ?? "")[0];
  return lines.map((line) => (line.startsWith(indentation) ? line.slice(indentation.length) : line));
}

function linesOfValue(lines, start) {
  let end = start + 1;
  for (let next = end; next < lines.length; next++) {
    if (IS_NO_VALUE.test(lines[next])) continue;
    if (!CONTINUES_A_VALUE.test(lines[next])) break;
    end = next + 1;
  }
  return end - start;
}

/** Writes keys as YAML, one a line. */
export const fromValues = (values) => Object.entries(values).map(([key, value]) => `${key}: ${asYaml(value)}\n`).join("");

function asYaml(value) {
  const isListOrMapping = /^(\[.*\]|\{.*\})$/.test(value);
  return !value || PLAIN_VALUE.test(value) || isListOrMapping ? value : JSON.stringify(value);
}
