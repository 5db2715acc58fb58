const getElement = (selector) => document.querySelector(selector);
const main = getElement("main");
const cards = [...main.children];

// Filtering and sorting

const filterButtons = document.querySelectorAll("nav button");

function matchesFilter(card, filter) {
  const { failed } = card.dataset;
  return filter === "*" || (filter === "rejected" ? failed !== "" : failed === filter);
}

for (const pressed of filterButtons) {
  pressed.onclick = () => {
    for (const button of filterButtons) button.ariaPressed = button === pressed;
    for (const card of cards) card.hidden = !matchesFilter(card, pressed.value);
    getElement("#empty").hidden = cards.some((card) => !card.hidden);
  };
}

// Cards without the score go last in both directions.
function sortCards() {
  const key = getElement("#sort-key").value;
  const direction = Number(getElement("#sort-direction").value);
  const entries = cards.map((card, index) => {
    const score = key ? JSON.parse(card.dataset.scores)[key] : index;
    return { card, rank: score === undefined ? Number.MAX_VALUE : direction * score };
  });
  main.append(...entries.sort((a, b) => a.rank - b.rank).map(({ card }) => card));
}

getElement("#sort-key").onchange = getElement("#sort-direction").onchange = sortCards;
addEventListener("pageshow", sortCards); // a reload restores the selects

// The full-resolution view

const viewer = getElement("dialog");
const viewport = getElement("#viewport");
const image = getElement("#viewport img");
const missing = getElement("#missing");
const directoryInput = getElement("#missing input");
let currentThumbnail;

// The page has no paths, so an image that is not embedded comes from a directory the user opens.
async function readFullResolutionUrl({ digest, name, fileSize }) {
  const template = document.getElementById(`image-${digest}`);
  if (template) return template.content.firstChild.getAttribute("src");
  const baseName = name.split("/").at(-1).normalize();
  const files = [...directoryInput.files].filter(
    (file) => file.name.normalize() === baseName && file.size === Number(fileSize),
  );
  const file =
    files.find((candidate) => candidate.webkitRelativePath.endsWith(`/${name}`)) ?? files[0];
  if (!file) return null;
  const reader = new FileReader();
  reader.readAsDataURL(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  return reader.result;
}

function showThumbnail(message) {
  image.onerror = null;
  image.src = currentThumbnail.querySelector("img").src;
  missing.firstElementChild.textContent = `This is a thumbnail: ${message}`;
  missing.hidden = false;
}

const listThumbnails = () => [...main.querySelectorAll("article:not([hidden]) .thumbnail")];

async function showImage(thumbnail) {
  currentThumbnail = thumbnail;
  const { name, width, height, verdict, reason } = thumbnail.dataset;
  getElement("#viewer-name").textContent = image.alt = name;
  getElement("#viewer-size").textContent = `${width}x${height}`;
  getElement("#viewer-verdict").textContent = getElement("#viewer-verdict").className = verdict;
  getElement("#viewer-reason").textContent = reason;
  viewport.style.setProperty("--width", `${width}px`);
  viewport.style.setProperty("--height", `${height}px`);
  const url = await readFullResolutionUrl(thumbnail.dataset);
  if (thumbnail !== currentThumbnail) return;
  if (url) {
    missing.hidden = true;
    image.onerror = () => showThumbnail("this browser cannot decode the file.");
    image.src = url;
  } else if (directoryInput.files.length) {
    showThumbnail("the directory that was opened does not have this file.");
  } else {
    showThumbnail("the page had no space left for the full image. Nothing is uploaded.");
  }
}

function showNeighbor(offset) {
  const thumbnails = listThumbnails();
  showImage(thumbnails.at((thumbnails.indexOf(currentThumbnail) + offset) % thumbnails.length));
}

// x and y are the point to center, as fractions of the image's size.
function setZoom(isZoomed, x = 0.5, y = 0.5) {
  viewport.classList.toggle("zoomed", isZoomed);
  getElement("#zoom").ariaPressed = isZoomed;
  viewport.scrollTo(
    x * viewport.scrollWidth - viewport.clientWidth / 2,
    y * viewport.scrollHeight - viewport.clientHeight / 2,
  );
}

const isZoomed = () => viewport.classList.contains("zoomed");

main.onclick = ({ target }) => {
  const thumbnail = target.closest(".thumbnail");
  if (!thumbnail) return;
  showImage(thumbnail);
  viewer.showModal();
  setZoom(false);
  history.pushState("viewer", ""); // so that Back closes the view
};
image.onclick = ({ offsetX, offsetY }) => {
  const { clientWidth, clientHeight, naturalWidth, naturalHeight } = image;
  const scale = Math.min(clientWidth / naturalWidth, clientHeight / naturalHeight);
  const x = 0.5 + (offsetX - clientWidth / 2) / (scale * naturalWidth);
  const y = 0.5 + (offsetY - clientHeight / 2) / (scale * naturalHeight);
  setZoom(!isZoomed(), x, y);
};
getElement("#zoom").onclick = () => setZoom(!isZoomed());
getElement("#previous").onclick = () => showNeighbor(-1);
getElement("#next").onclick = () => showNeighbor(1);
getElement("#close").onclick = () => viewer.close();
getElement("#missing button").onclick = () => directoryInput.click();
directoryInput.onchange = () => showImage(currentThumbnail);
addEventListener("keydown", (event) => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!viewer.open || !offset || event.altKey || event.metaKey) return;
  event.preventDefault();
  showNeighbor(offset);
});
viewer.onclose = () => {
  if (!viewer.open && history.state === "viewer") history.back();
};
addEventListener("popstate", () => {
  if (history.state !== "viewer") viewer.close();
});
