// Colours comments, strings, numbers, keywords and calls. A comment or string that is not closed
// still matches, up to the end, so no pattern fails after a long search.

import { node, pushText } from "./tree.js";

// The rest of a longer block stays plain, so that it is one node and not thousands.
const MOST_CHARACTERS = 40_000;

const SLASHES = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;
const HASH = /(?<!\S)#.*/;
const DASHES = /--.*/;
const ANGLES = /<!--[^]*?(?:-->|$)/;
const DOUBLE = /"(?:[^"\\\n]|\\.)*"?/;
const SINGLE = /'(?:[^'\\\n]|\\.)*'?/;
// Elsewhere a lone quote is a lifetime or an apostrophe.
const CHARACTER = /'(?:[^'\\\n]|\\.)'/;
const TRIPLE = /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)/;
const BACKTICK = /`[^`]*`?/;

const COMMON = "break case class const continue else false for if import in return true try while";
const FAMILIES = [
  {
    names: "python py",
    comment: HASH,
    strings: [TRIPLE, DOUBLE, SINGLE],
    keywords: `${COMMON} and as assert async await def del elif except finally from global is lambda
      not or pass raise with yield False None True`,
  },
  {
    names: "javascript js jsx typescript ts tsx json jsonc php dart",
    comment: SLASHES,
    strings: [DOUBLE, SINGLE, BACKTICK],
    keywords: `${COMMON} async await catch default export extends finally from function instanceof
      interface let new null of static switch this throw type typeof undefined var yield`,
  },
  {
    names: "rust rs",
    comment: SLASHES,
    strings: [DOUBLE, CHARACTER],
    keywords: `${COMMON} as async await crate dyn enum fn impl let loop match mod move mut pub ref
      self static struct trait type unsafe use where Self`,
  },
  {
    names: "c h cpp c++ cuda cs csharp go java kotlin scala swift zig",
    comment: SLASHES,
    strings: [DOUBLE, CHARACTER, BACKTICK],
    keywords: `${COMMON} auto bool catch char default defer do double enum extends final float fun
      func int interface let long namespace new nil null nullptr package private protected public
      range sizeof static struct switch template this throw type typedef using val var void`,
  },
  {
    names: "bash sh shell zsh ruby rb perl r yaml yml toml dockerfile makefile",
    comment: HASH,
    strings: [DOUBLE, /(?<!\w)'[^'\n]*'?/],
    keywords: `${COMMON} def do done elif end esac export fi function local then`,
  },
  {
    names: "sql",
    comment: DASHES,
    strings: [SINGLE],
    keywords: `and as by create delete desc distinct from group having in index insert into join key
      left limit not null on or order primary select set table update values where with`,
    anyCase: true,
  },
  { names: "html xml svg", comment: ANGLES, strings: [DOUBLE], keywords: "" },
  { names: "css scss", comment: /\/\*[^]*?(?:\*\/|$)/, strings: [DOUBLE, SINGLE], keywords: "" },
];

const LANGUAGES = new Map(
  FAMILIES.flatMap(({ names, comment, strings, keywords, anyCase }) => {
    const string = strings.map((pattern) => pattern.source).join("|");
    const pattern = new RegExp(
      `(${comment.source})|(${string})|(\\d\\w*(?:\\.\\d\\w*)?)|\\w+`,
      "g",
    );
    const words = anyCase ? `${keywords} ${keywords.toUpperCase()}` : keywords;
    const language = { pattern, keywords: new Set(words.split(/\s+/)) };
    return names.split(" ").map((name) => [name, language]);
  }),
);

export function highlight(source, name) {
  const language = LANGUAGES.get(name.toLowerCase());
  const nodes = [];
  let at = 0;
  for (const found of language ? source.slice(0, MOST_CHARACTERS).matchAll(language.pattern) : []) {
    const kind = kindOf(found, language);
    if (!kind) continue;
    pushText(nodes, source.slice(at, found.index));
    nodes.push(node("span", [found[0]], { class: kind }));
    at = found.index + found[0].length;
  }
  pushText(nodes, source.slice(at));
  return nodes;
}

function kindOf(found, language) {
  const [text, comment, string, number] = found;
  if (comment) return "comment";
  if (string) return "string";
  if (number) return "number";
  if (language.keywords.has(text)) return "keyword";
  return found.input[found.index + text.length] === "(" ? "call" : null;
}
