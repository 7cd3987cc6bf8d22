// The browser half of Uploader. Jupyter drops a message over about 10 MB without a word,
// so a file goes in pieces. One that is over the limit is named and not sent.
const PIECE = 4_000_000;

function render({ model, el }) {
  const input = Object.assign(document.createElement("input"), { type: "file", hidden: true });
  const button = document.createElement("button");
  const label = `Upload, to ${model.get("limit") / 1e6} MB`;
  input.accept = model.get("accept");
  button.className = "jupyter-widgets jupyter-button widget-button";
  button.textContent = label;
  button.addEventListener("click", () => input.click());
  input.addEventListener("change", async () => {
    const [file] = input.files;
    if (!file) return;
    const about = { name: file.name, size: file.size };
    button.disabled = true;
    button.textContent = "Uploading…";
    try {
      const sent = file.size > model.get("limit") ? 0 : file.size;
      for (let start = 0; start === 0 || start < sent; start += PIECE) {
        const piece = await file.slice(start, Math.min(start + PIECE, sent)).arrayBuffer();
        model.send({ ...about, start }, undefined, [piece]);
      }
    } catch (error) {
      model.send({ ...about, error: error.message });
    } finally {
      input.value = ""; // so that the same file can be chosen again
      button.disabled = false;
      button.textContent = label;
    }
  });
  el.append(button, input);
}

export default { render };
