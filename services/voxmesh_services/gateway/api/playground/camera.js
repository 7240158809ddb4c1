// The camera, with its preview.
const CAMERA_PROBLEMS = {
  NotAllowedError: "The browser blocks the camera for this page. Allow it under the icon at the left of the address bar.",
  NotFoundError: "No camera was found.",
};

// Shows the camera in the dialog. Resolves to a picture, or to null if the dialog is closed without one.
export async function takePicture(dialog) {
  if (!navigator.mediaDevices) throw new Error("The browser gives the camera only to localhost and https pages.");
  const video = dialog.querySelector("video");
  dialog.returnValue = "";
  dialog.showModal();
  const closed = new Promise((resolve) => (dialog.onclose = resolve));
  const stream = await navigator.mediaDevices.getUserMedia({ video: true }).catch((error) => {
    dialog.close();
    throw new Error(CAMERA_PROBLEMS[error.name] ?? `The camera could not be opened: ${error.message}`);
  });
  try {
    video.srcObject = stream;
    await video.play();
    await closed;
    if (dialog.returnValue !== "take") return null;
    const canvas = new OffscreenCanvas(video.videoWidth, video.videoHeight);
    canvas.getContext("2d").drawImage(video, 0, 0);
    const file = new File([await canvas.convertToBlob({ type: "image/jpeg" })], "camera.jpg", { type: "image/jpeg" });
    return Object.assign(file, { detail: "low" }); // A camera's frame has little detail, and low detail is far faster to encode.
  } finally {
    for (const track of stream.getTracks()) track.stop();
  }
}
