// The images of a message, which are kept and sent as data: URLs.

import { instantiate } from "./dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp"];
// A larger file is scaled to about what a model reads by default, so that the history can hold it.
const KEPT_BYTES = 200_000;
const SCALED_PIXELS = 1024 * 1024;
const JPEG_QUALITY = 0.88;

export const isPicture = (url) => TYPES.some((type) => url.startsWith(`data:${type};base64,`));

/** Fails if the browser cannot show the file. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file);
  if (TYPES.includes(file.type) && file.size <= KEPT_BYTES) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => reader.addEventListener("loadend", resolve));
    if (reader.error) throw reader.error;
    return reader.result;
  }
  const scale = Math.min(1, Math.sqrt(SCALED_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = document.createElement("canvas");
  canvas.width = Math.ceil(bitmap.width * scale);
  canvas.height = Math.ceil(bitmap.height * scale);
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

/** Fills a list. With `onRemove`, each image has a button that calls it with the image's index. */
export function showPictures(list, urls, onRemove) {
  const item = (url, index) => {
    const { root, image, remove } = instantiate("picture-template");
    image.src = url;
    image.alt = `Image ${index + 1}`;
    remove.hidden = !onRemove;
    remove.setAttribute("aria-label", `Remove image ${index + 1}`);
    remove.addEventListener("click", () => onRemove(index));
    return root;
  };
  list.replaceChildren(...urls.map(item));
  list.hidden = urls.length === 0;
}
