// The conversation on the page. Whatever a user or a model wrote enters it as text, never as markup.
const BOTTOM_PIXELS = 24;
const STORED_MESSAGES = 200;

export const element = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });

// A message has an `id`, a `role` (user, assistant or note) and its `text`. It may have:
// `file`, an attachment's name, with its `thumbnail` or `heard`, the words in it; `note`, a caption; `spoken`, the part
// of a reply's text that was played before it was cut; `forgotten`, once the mesh has dropped it.
export class Messages {
  all = [];
  #elements = new Map();

  constructor(list) {
    this.list = list;
    for (const message of JSON.parse(sessionStorage.getItem("messages")) ?? []) this.add(message);
    // An attachment or an error makes the list shorter, which must not hide its last message.
    let height = list.clientHeight;
    new ResizeObserver(() => {
      list.scrollTop += Math.max(0, height - list.clientHeight);
      height = list.clientHeight;
    }).observe(list);
  }

  // Keeps the messages for a reload of this tab.
  save() {
    const kept = this.all.filter((message) => message.text || message.file || message.note).slice(-STORED_MESSAGES);
    sessionStorage.setItem("messages", JSON.stringify(kept));
  }

  find(id) {
    return this.all.find((message) => message.id === id);
  }

  add(fields) {
    const message = { text: "", ...fields };
    this.all.push(message);
    this.#keepingScroll(() => this.#elements.set(message, this.list.appendChild(document.createElement("li"))));
    return this.update(message);
  }

  update(message, changes) {
    if (!this.#elements.has(message)) return message;
    Object.assign(message, changes);
    this.#keepingScroll(() => this.#draw(message, this.#elements.get(message)));
    return message;
  }

  remove(message) {
    this.#elements.get(message)?.remove();
    this.#elements.delete(message);
    this.all = this.all.filter((other) => other !== message);
  }

  scrollToEnd() {
    this.list.scrollTop = this.list.scrollHeight;
  }

  // Returns the messages that a new connection needs in order to continue the conversation.
  history() {
    return this.all
      .filter((message) => message.role !== "note" && !message.forgotten)
      .map((message) => ({ ...message, text: message.spoken ?? [message.heard, message.text].filter(Boolean).join("\n") }))
      .filter((message) => message.text.trim());
  }

  #keepingScroll(change) {
    const wasAtEnd = this.list.scrollHeight - this.list.scrollTop - this.list.clientHeight < BOTTOM_PIXELS;
    change();
    if (wasAtEnd) this.scrollToEnd();
  }

  #draw({ role, text, file, thumbnail, heard, note, spoken, skipped, forgotten }, item) {
    const isCut = spoken !== undefined;
    const captions = [note, forgotten && "the model no longer remembers this"];
    if (isCut) captions.push(spoken ? "interrupted; the dim words were not spoken" : "stopped before it was spoken");
    const caption = captions.filter(Boolean).join(" · ");
    item.className = [role, isCut && "cut", forgotten && "forgotten"].filter(Boolean).join(" ");
    item.replaceChildren(...[
      thumbnail && Object.assign(document.createElement("img"), { src: thumbnail, alt: "" }),
      file && `[${file}] ${heard ? `${heard}\n` : ""}`,
      isCut ? spoken : text,
      isCut && element("span", text.slice(spoken.length), "unspoken"),
      skipped && element("span", `\n\nNot spoken:\n${skipped}`, "unspoken"),
      caption && element("small", caption),
    ].filter(Boolean));
  }
}
