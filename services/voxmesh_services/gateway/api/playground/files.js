// Attachments.
const MAX_FILE_MIB = 30;
const THUMBNAIL_PIXELS = 240;
const MEDIA_TYPE = /^$|^(audio|image|video)\/|^application\/(ogg|octet-stream)$/;

// Browsers call every .webm file a video, though many hold only sound.
async function kindOf(file) {
  if (file.type.startsWith("image/")) return "image";
  const video = Object.assign(document.createElement("video"), { preload: "metadata", src: URL.createObjectURL(file) });
  await new Promise((done) => (video.onloadedmetadata = video.onerror = done));
  URL.revokeObjectURL(video.src);
  return video.videoWidth || (video.error && file.type.startsWith("video/")) ? "video" : "audio";
}

async function dataUrlOf(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await new Promise((done) => (reader.onloadend = done));
  return reader.result; // It is null if the file cannot be read.
}

async function thumbnailOf(file) {
  const picture = await createImageBitmap(file).catch(() => null); // The mesh reads formats that a browser may not.
  if (!picture) return null;
  const scale = Math.min(1, THUMBNAIL_PIXELS / Math.max(picture.width, picture.height));
  const canvas = new OffscreenCanvas(Math.ceil(scale * picture.width), Math.ceil(scale * picture.height));
  canvas.getContext("2d").drawImage(picture, 0, 0, canvas.width, canvas.height);
  picture.close();
  return dataUrlOf(await canvas.convertToBlob({ type: "image/webp" }));
}

// It has a `name`, `size` and `type`. Once the file is read it has a `kind`, a data `url` and perhaps a `thumbnail`.
export class Attachment {
  #reading = null;

  static of(file) {
    const { name, size, type, detail } = file;
    const attachment = Object.assign(new Attachment(), { name, size, type, detail });
    if (size <= MAX_FILE_MIB * 2 ** 20 && MEDIA_TYPE.test(type)) attachment.#reading = attachment.#read(file);
    return attachment;
  }

  async #read(file) {
    this.kind = await kindOf(file);
    if (this.kind === "image") this.thumbnail = await thumbnailOf(file);
    this.url = await dataUrlOf(file);
  }

  // Resolves to a message's content part, or throws an error that says why the file cannot be sent.
  async toPart(takesImages) {
    await this.#reading;
    const { name, size, type, kind, detail, url } = this;
    const refusal = (why) => new Error(`${name} cannot be sent: ${why}. Remove it, or choose another file.`);
    if (size > MAX_FILE_MIB * 2 ** 20) throw refusal(`it is over the limit of ${MAX_FILE_MIB} MiB`);
    if (!MEDIA_TYPE.test(type)) throw refusal(`this model takes only ${takesImages ? "recordings, pictures and videos" : "recordings"}`);
    if (kind !== "audio" && !takesImages) throw refusal(`this model can listen and read, but it cannot see ${kind === "image" ? "pictures" : "videos"}`);
    if (!url) throw refusal("it cannot be read");
    return { type: "input_file", kind, detail, file_url: url };
  }
}
