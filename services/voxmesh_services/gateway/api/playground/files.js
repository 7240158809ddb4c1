// Attachments.
const MAX_FILE_MIB = 30;
const MEDIA_TYPE = /^$|^(audio|image|video)\/|^application\/(ogg|octet-stream)$/;

// Browsers call every .webm file a video, though many hold only sound.
async function kindOf(file) {
  if (file.type.startsWith("image/")) return "image";
  const video = Object.assign(document.createElement("video"), { preload: "metadata", src: URL.createObjectURL(file) });
  await new Promise((done) => (video.onloadedmetadata = video.onerror = done));
  URL.revokeObjectURL(video.src);
  return video.videoWidth || (video.error && file.type.startsWith("video/")) ? "video" : "audio";
}

// Returns the file's kind, or throws an error that says why it cannot be sent.
export async function checkFile(file, takesImages) {
  const refusal = (why) => new Error(`${file.name} cannot be sent: ${why}. Remove it, or choose another file.`);
  if (file.size > MAX_FILE_MIB * 2 ** 20) throw refusal(`it is over the limit of ${MAX_FILE_MIB} MiB`);
  if (!MEDIA_TYPE.test(file.type)) throw refusal(`this model takes only ${takesImages ? "recordings, pictures and videos" : "recordings"}`);
  const kind = await kindOf(file);
  if (kind !== "audio" && !takesImages) throw refusal(`this model can listen and read, but it cannot see ${kind === "image" ? "pictures" : "videos"}`);
  return kind;
}

export async function filePart(file, takesImages) {
  const kind = await checkFile(file, takesImages);
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(new Error(`${file.name} cannot be read any more. Remove it, or choose it again.`));
  });
  return { type: "input_file", kind, detail: file.detail, file_url: reader.result };
}
