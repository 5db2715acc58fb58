const LAZY_IMAGES_PER_TASK = 200;
const dialog = document.querySelector("dialog");
const links = [...document.querySelectorAll(".grid a")];
let currentIndex = 0;

function enlargeCell(index) {
  currentIndex = (index + links.length) % links.length;
  const link = links[currentIndex];
  const row = link.closest(".row");
  const isVideo = link.pathname.endsWith(".mp4");
  const media = document.createElement(isVideo ? "video" : "img");
  Object.assign(media, isVideo ? { controls: true, autoplay: true, loop: true } : { alt: "" });
  media.src = link.href;
  $("view").replaceChildren(media);
  const settings = [link.parentElement.querySelector("figcaption"), row.querySelector(".settings")];
  $("settings").textContent = settings.map((node) => node.textContent).filter(Boolean).join(" · ");
  $("caption").textContent = (link.parentElement.querySelector(".prompt") ?? row.querySelector(".prompt")).textContent;
  $("command").textContent = link.dataset.command ?? "";
  $("command").hidden = $("copy").disabled = !link.dataset.command;
  $("copy").textContent = "Copy command";
  openDialog(dialog);
}

async function copyCommand() {
  getSelection().selectAllChildren($("command"));
  try {
    await navigator.clipboard.writeText($("command").textContent);
    $("copy").textContent = "Copied";
  } catch {
    $("copy").textContent = "Selected; copy it yourself";
  }
}

// Chromium takes seconds to parse thousands of loading="lazy" images, so they get their `src` in
// batches. A browser loads lazy images before it prints, which it cannot do for images with none.
function assignImageSources(images) {
  for (const image of images.splice(0, LAZY_IMAGES_PER_TASK)) {
    Object.assign(image, { loading: "lazy", src: image.dataset.src });
  }
  if (images.length) setTimeout(assignImageSources, 0, images);
}

let detailsOpenedForPrint = [];
addEventListener("beforeprint", () => {
  detailsOpenedForPrint = [...document.querySelectorAll("details:not([open])")];
  for (const details of detailsOpenedForPrint) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of detailsOpenedForPrint) details.open = false;
});

assignImageSources([...document.querySelectorAll("img[data-src]")]);
document.querySelector(".grid").onclick = (event) => {
  const link = event.target.closest("a");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  enlargeCell(links.indexOf(link));
};
$("previous").onclick = () => enlargeCell(currentIndex - 1);
$("next").onclick = () => enlargeCell(currentIndex + 1);
$("copy").onclick = copyCommand;
dialog.onclose = () => dialog.open || $("view").replaceChildren();
addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const isForBrowser = event.altKey || event.metaKey || event.target.matches("video");
  if (step && dialog.open && !isForBrowser) enlargeCell(currentIndex + step);
});
