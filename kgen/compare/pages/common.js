const $ = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const getOpenDialog = () => document.querySelector("dialog[open]");

// An open dialog has its own history entry, so Back closes it and does not leave the page.
let isRemovingHistoryEntry = false;

function addHistoryEntry() {
  if (!history.state?.dialog) history.pushState({ dialog: true }, "");
}

function openDialog(dialog) {
  if (!isRemovingHistoryEntry) addHistoryEntry();
  if (!dialog.open) dialog.showModal();
}

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.addEventListener("close", () => {
    if (getOpenDialog() || isRemovingHistoryEntry || !history.state?.dialog) return;
    isRemovingHistoryEntry = true;
    history.back();
  });
}
addEventListener("popstate", () => {
  if (!isRemovingHistoryEntry) getOpenDialog()?.close();
  else if (getOpenDialog()) addHistoryEntry(); // it was opened again before history.back() finished
  isRemovingHistoryEntry = false;
});
