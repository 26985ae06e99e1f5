/** Talking to the routes under /sba, and telling the user how it went. */
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const SILENT = "ComfyUI did not answer. Is it still running?";

export function tell(severity, summary, detail, { stays = severity === "error" } = {}) {
  const life = stays ? undefined : 8000;
  app.extensionManager.toast.add({ severity, summary, detail, life });
}

/** Run `job`, and show its failure under `summary`. */
export async function reporting(summary, job) {
  try {
    await job();
  } catch (error) {
    tell("error", summary, error.message);
  }
}

/** GET, or POST `body` as JSON. */
export async function request(route, body) {
  const options = body && { method: "POST", body: JSON.stringify(body) };
  const response = await api.fetchApi(`/sba/${route}`, options).catch(() => {
    throw new Error(SILENT);
  });
  if (response.ok) return response;
  const refusal = await response.json().catch(() => ({ error: response.statusText }));
  throw new Error(refusal.error);
}

export async function ask(route, body) {
  return (await request(route, body)).json();
}

/** A browser shows no answer until it has sent everything, so a limit is checked here first. */
export function checkSize(size, limit) {
  if (size > limit) throw new Error(`It is larger than the limit of ${limit / 1e9} GB.`);
}

/** Not with fetch, which cannot say how far an upload has come. */
export function upload(route, body, onShare) {
  return new Promise((resolve, reject) => {
    const sending = new XMLHttpRequest();
    sending.open("POST", api.apiURL(`/sba/${route}`));
    sending.responseType = "json";
    sending.upload.onprogress = ({ loaded, total }) => onShare?.(loaded / total);
    sending.onerror = () => reject(new Error(`The upload broke off. ${SILENT}`));
    sending.onload = () => {
      if (sending.status === 200) resolve(sending.response);
      else reject(new Error(sending.response?.error ?? sending.statusText));
    };
    sending.send(body);
  });
}
