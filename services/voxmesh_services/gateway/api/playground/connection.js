// One conversation on /v1/realtime.
export class Unauthorized extends Error {}

async function request(path, key, body) {
  if (!/^[ -~]*$/.test(key)) throw new Unauthorized(); // An HTTP header cannot hold such a key.
  const headers = { Authorization: `Bearer ${key}` };
  const response = await fetch(path, { headers, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  if (response.status === 401) throw new Unauthorized();
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error.message);
  return answer;
}

export class Connection {
  #waiting = new Map(); // This holds the promise of each unconfirmed item, by its id.

  // A WebSocket's subprotocol cannot hold every key, so the key is exchanged for a client secret.
  static async open(key, onEvent) {
    const status = await request("v1/status", key);
    const secret = key && (await request("v1/realtime/client_secrets", key, {})).value;
    const protocols = ["realtime", ...(secret ? [`openai-insecure-api-key.${secret}`] : [])];
    const socket = new WebSocket(new URL("v1/realtime", location).href.replace(/^http/, "ws"), protocols);
    await new Promise((resolve, reject) => {
      socket.onopen = resolve;
      socket.onclose = () => reject(new Error("the mesh is loading or full"));
    });
    return new Connection(socket, status, onEvent);
  }

  constructor(socket, status, onEvent) {
    this.socket = socket;
    this.status = status;
    socket.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (!this.#settle(event)) onEvent(event);
    };
    this.closed = new Promise((resolve) => {
      socket.onclose = () => {
        for (const { reject } of this.#waiting.values()) reject(new Error("the connection was lost"));
        resolve();
      };
    });
  }

  send(type, fields) {
    if (this.socket.readyState === WebSocket.OPEN) this.socket.send(JSON.stringify({ type, ...fields }));
  }

  // Resolves once the mesh has accepted the message.
  add(id, role, content) {
    return new Promise((resolve, reject) => {
      if (this.socket.readyState !== WebSocket.OPEN) return reject(new Error("the connection was lost"));
      this.#waiting.set(id, { resolve, reject });
      this.send("conversation.item.create", { event_id: id, item: { id, type: "message", role, content } });
    });
  }

  #settle(event) {
    const id = event.type === "conversation.item.done" ? event.item.id : event.error?.event_id;
    const waiter = this.#waiting.get(id);
    this.#waiting.delete(id);
    if (event.error) waiter?.reject(new Error(event.error.message));
    else waiter?.resolve();
    return Boolean(waiter);
  }
}
