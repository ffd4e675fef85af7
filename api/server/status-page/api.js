// Calls the API with the key that this tab was given.

const STORED_AS = "embercell-key";
const ANSWER_DEADLINE_MS = 70_000;

export class Problem extends Error {
  constructor({ status, code, detail }) {
    super(detail);
    Object.assign(this, { status, code });
  }
}

export const hasKey = () => sessionStorage.getItem(STORED_AS) !== null;
export const keepKey = (key) => sessionStorage.setItem(STORED_AS, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_AS);

// Relative, so that a proxy can serve all of Embercell under a path.
async function send(path, signal) {
  const headers = { authorization: `Bearer ${sessionStorage.getItem(STORED_AS)}` };
  const response = await fetch(`..${path}`, { headers, signal, cache: "no-store" });
  if (!response.ok) throw new Problem(await response.json());
  return response;
}

export async function get(path, signal) {
  const deadline = AbortSignal.timeout(ANSWER_DEADLINE_MS);
  return (await send(path, signal ? AbortSignal.any([signal, deadline]) : deadline)).json();
}

export async function follow(path, signal, onBytes) {
  const reader = (await send(path, signal)).body.getReader();
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) onBytes(piece.value);
}
