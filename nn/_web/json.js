// JSON that may have comments, with errors that name their line.

// JSON.parse does not always say where an error is, so `brokenAt` finds it.
export function parseJson(text, name) {
  try {
    return JSON.parse(text);
  } catch {
    // What is never closed matches too, or the search would start again inside it and take quadratic time.
    const blank = (match, unclosed) => (match[0] === '"' || unclosed ? match : match.replace(/[^\n]/g, " "));
    text = text.replace(/"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|\/\/[^\n]*|\/\*[^]*?\*\/|(\/\*[^]*)/g, blank);
  }
  try {
    return JSON.parse(text);
  } catch {
    throw new SyntaxError(`${name} is not valid JSON at line ${text.slice(0, brokenAt(text)).split("\n").length}`);
  }
}

function brokenAt(text) {
  const tokens =
    /\s*("(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-fA-F]{4})*"|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?|true|false|null|[^]|$)/y;
  let token;
  let reached = 0;
  const next = () => ((reached = tokens.lastIndex), (token = tokens.exec(text)[1]));
  const skip = (wanted) => token === wanted && (next(), true);
  const isString = () => token.length > 1 && token[0] === '"';
  const pair = () => isString() && (next(), skip(":")) && value();
  const items = (item, end) => {
    if (skip(end)) return true;
    do if (!item()) return false;
    while (skip(","));
    return skip(end);
  };
  const value = () =>
    skip("{")
      ? items(pair, "}")
      : skip("[")
        ? items(value, "]")
        : (token.length > 1 || /\d/.test(token)) && (next(), true);
  try {
    next();
    value();
  } catch {
    return reached; // the stack ran out
  }
  return tokens.lastIndex - token.length;
}
