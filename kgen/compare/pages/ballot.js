const KEY_CHOICES = new Map(
  Object.entries({ arrowleft: "left", a: "left", arrowdown: "tie", t: "tie", arrowright: "right", b: "right" }),
);
const CHOICE_LABELS = { left: "A", tie: "Tie", right: "B" };
const choiceButtons = [...$("choices").children];
const getBlindId = (file) => file.split(".")[0];
const getPairKey = ({ left, right }) => String([left, right].sort());
const getVoteKey = (vote) => getPairKey(vote) + vote.question;
const blindIds = new Set(data.groups.flatMap((group) => group.files.map(getBlindId)));
const pairCount = data.groups.reduce((sum, { files }) => sum + (files.length * (files.length - 1)) / 2, 0);

let currentQuestion = null;
let displayedPair = null; // A new object per display, so stale load callbacks can be detected.
let enlargedIndex = 0;
let hasUnsavedChanges = false;

// Entries about results that have since changed are neither counted nor saved.
function filterCurrent(entries) {
  return entries.filter(({ left, right }) => blindIds.has(left) && blindIds.has(right));
}

function showStatus(text) {
  $("status").textContent = text;
}

function findNextQuestion(votes) {
  const answered = new Set(votes.map(getVoteKey));
  const skipped = new Set(state.skips.map(getPairKey));
  for (const pair of iteratePairs()) {
    const [left, right] = pair.files.map(getBlindId);
    if (skipped.has(getPairKey({ left, right }))) continue;
    for (const [question, text] of data.questions) {
      const vote = { left, right, question };
      if (!answered.has(getVoteKey(vote))) return { ...pair, text, vote };
    }
  }
  return null;
}

function countFinishedPairs(votes) {
  const counts = new Map();
  for (const key of votes.map(getPairKey)) counts.set(key, (counts.get(key) ?? 0) + 1);
  return [...counts.values()].filter((count) => count >= data.questions.length).length;
}

function enlargeImage(index) {
  const images = [...$("media").querySelectorAll("img")];
  enlargedIndex = (index + images.length) % images.length;
  const image = images[enlargedIndex];
  $("enlarged").src = image.src;
  $("enlarged-label").textContent = $("enlarged").alt = image.alt;
  openDialog($("viewer"));
}

function loadMedia(file, label, figure) {
  const isVideo = file.endsWith(".mp4");
  const media = document.createElement(isVideo ? "video" : "img");
  if (isVideo) {
    Object.assign(media, { autoplay: true, loop: true, muted: true, controls: true, playsInline: true });
  } else {
    media.alt = label;
    media.onclick = () => enlargeImage([...$("media").querySelectorAll("img")].indexOf(media));
  }
  figure.replaceChildren($("figure").content.cloneNode(true));
  figure.querySelector(".frame").append(media);
  figure.querySelector(".label").textContent = label;
  figure.querySelector("figcaption").textContent = data.captions[file] ?? "";
  return new Promise((resolve, reject) => {
    media.addEventListener(isVideo ? "loadedmetadata" : "load", resolve);
    media.onerror = reject;
    media.src = data.embedded[file] ?? `pictures/${file}`;
  });
}

function displayPair({ files, sources }) {
  const pair = (displayedPair = { key: String(files), isLoaded: false });
  const focusedButton = choiceButtons.find((button) => button === document.activeElement);
  const showError = (id) => () => pair === displayedPair && ($(id).hidden = false);
  $("viewer").close();
  $("media-error").hidden = $("source-warning").hidden = true;
  for (const button of choiceButtons) button.disabled = true;
  $("sources").replaceChildren(...sources.map(() => document.createElement("figure")));
  sources.forEach((file, index) => {
    const label = sources.length > 1 ? `Source ${index + 1}` : "Source";
    loadMedia(file, label, $("sources").children[index]).catch(showError("source-warning"));
  });
  Promise.all([loadMedia(files[0], "A", $("left")), loadMedia(files[1], "B", $("right"))]).then(() => {
    if (pair !== displayedPair) return;
    pair.isLoaded = true;
    for (const button of choiceButtons) button.disabled = false;
    focusedButton?.focus();
  }, showError("media-error"));
}

function renderBallot() {
  const votes = filterCurrent(state.votes);
  const skipCount = filterCurrent(state.skips).length;
  currentQuestion = findNextQuestion(votes);
  $("progress").textContent = `${countFinishedPairs(votes)} of ${formatCount(pairCount, "pair")}`;
  Object.assign(document.querySelector("progress"), { max: pairCount * data.questions.length, value: votes.length });
  $("undo").disabled = !votes.length && !skipCount;
  $("save").disabled = !hasEntriesToSave(state);
  $("earlier-voters").hidden = !earlierVoters.length;
  $("skip").disabled = document.querySelector("main").hidden = !currentQuestion;
  $("done").hidden = Boolean(currentQuestion);
  $("unskip").hidden = !skipCount;
  $("unskip").textContent = `Return to ${formatCount(skipCount, "skipped pair")}`;
  if (!currentQuestion) {
    displayedPair = null;
    $("media-error").hidden = $("source-warning").hidden = true;
    for (const video of document.querySelectorAll("video")) video.pause();
    return;
  }
  const { prompt, text } = currentQuestion;
  $("prompt").textContent = prompt;
  $("question").textContent = text;
  if (displayedPair?.key !== String(currentQuestion.files)) displayPair(currentQuestion);
}

function commitChange(status) {
  hasUnsavedChanges = true;
  storeVoter();
  showStatus(status);
  renderBallot();
}

function castVote(choice) {
  if (!displayedPair?.isLoaded) return;
  const { vote, text } = currentQuestion;
  state.votes.push({ ...vote, choice, time: getNextTime() });
  state.retractions = state.retractions.filter((entry) => getVoteKey(entry) !== getVoteKey(vote));
  const highlight = { background: "var(--accent)", color: "var(--background)", opacity: 1 };
  choiceButtons.find((button) => button.value === choice).animate([highlight, highlight], DOUBLE_CLICK_MILLISECONDS);
  commitChange(`Vote ${filterCurrent(state.votes).length}: ${CHOICE_LABELS[choice]}, for “${text}”`);
}

function skipPair() {
  if (!currentQuestion) return;
  const { left, right } = currentQuestion.vote;
  state.skips.push({ left, right, time: getNextTime() });
  commitChange("Skipped a pair.");
}

function undoLastAction() {
  const [vote, skip] = [state.votes, state.skips].map((entries) => filterCurrent(entries).at(-1));
  if (skip && !(vote?.time > skip.time)) {
    state.skips = state.skips.filter((entry) => entry !== skip);
    commitChange("Returned to the skipped pair.");
  } else if (vote) {
    // An earlier file may hold this vote, so the next one must cancel it.
    const { left, right, question } = vote;
    state.retractions.push({ left, right, question, time: getNextTime() });
    state.votes = state.votes.filter((entry) => entry !== vote);
    state.skips = state.skips.filter((entry) => getPairKey(entry) !== getPairKey(vote));
    commitChange(`Undid vote ${filterCurrent(state.votes).length + 1}.`);
  }
}

function hasEntriesToSave({ votes, retractions }) {
  return filterCurrent([...votes, ...retractions]).length > 0;
}

function saveVotes(voterState) {
  if (!hasEntriesToSave(voterState)) return;
  const { voter, retractions } = voterState;
  const votes = filterCurrent(voterState.votes);
  const file = { format: data.format, study: data.study, voter, votes, retractions };
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  link.download = `votes-${voter.slice(0, 8)}.json`;
  link.click();
  if (voterState === state) hasUnsavedChanges = false;
  showStatus(`Saving ${formatCount(votes.length, "vote")} as ${link.download}. Send that file back.`);
}

function showEarlierVoters() {
  const rows = earlierVoters.map((voterState) => {
    const row = $("voter").content.cloneNode(true);
    const [saveButton, resumeButton] = row.querySelectorAll("button");
    const { time } = voterState.votes.at(-1) ?? voterState.retractions.at(-1);
    const voteCount = formatCount(filterCurrent(voterState.votes).length, "vote");
    row.querySelector("span").textContent = `${voteCount}, ${new Date(time).toLocaleString()}`;
    saveButton.disabled = !hasEntriesToSave(voterState);
    saveButton.onclick = () => {
      saveVotes(voterState);
      $("archive").close();
    };
    resumeButton.onclick = () => {
      switchVoter(voterState);
      $("archive").close();
      commitChange(`Resumed the voter with ${voteCount}.`);
    };
    return row;
  });
  $("voters").replaceChildren(...rows);
  openDialog($("archive"));
}

// Returns whether a video is focused or paused, in which case arrow keys seek instead of voting.
function isInspectingVideo(event) {
  const videos = [...document.querySelectorAll("video")];
  return videos.some((video) => video === event.target || (video.paused && video.played.length));
}

function handleKey(event) {
  const key = event.key.toLowerCase();
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || document.fullscreenElement) return;
  if (getOpenDialog()) {
    if ($("viewer").open && key === "arrowleft") enlargeImage(enlargedIndex - 1);
    if ($("viewer").open && key === "arrowright") enlargeImage(enlargedIndex + 1);
    return;
  }
  if (KEY_CHOICES.has(key) && key.startsWith("arrow") && currentQuestion && isInspectingVideo(event)) {
    showStatus("No vote: the arrow keys control the video now. Vote with A, T or B.");
    return;
  }
  if (KEY_CHOICES.has(key)) castVote(KEY_CHOICES.get(key));
  else if (key === "u" || key === "backspace") undoLastAction();
  else if (key === "n") skipPair();
  else if (key === "s") saveVotes(state);
  else return;
  event.preventDefault();
}

function reloadVoters() {
  $("archive").close();
  loadVoters();
  renderBallot();
}

for (const button of choiceButtons) button.onclick = () => castVote(button.value);
$("undo").onclick = undoLastAction;
$("skip").onclick = skipPair;
$("save").onclick = () => saveVotes(state);
$("unskip").onclick = () => {
  state.skips = [];
  commitChange("Returned to the skipped pairs.");
};
$("new-voter").onclick = () => {
  if (!confirm("Save these votes as a file, and start again for another person?")) return;
  const hadEntries = hasEntriesToSave(state);
  saveVotes(state);
  switchVoter(createVoter());
  commitChange(hadEntries ? "New voter. If no file was saved, use “Earlier voters”." : "New voter.");
};
$("earlier-voters").onclick = showEarlierVoters;
$("enlarged").onclick = () => $("viewer").close();
$("previous").onclick = () => enlargeImage(enlargedIndex - 1);
$("next").onclick = () => enlargeImage(enlargedIndex + 1);
addEventListener("keydown", handleKey);
addEventListener("beforeunload", (event) => hasStorageFailed && hasUnsavedChanges && event.preventDefault());
// The ballot may be open in another tab too, or be restored from the back-forward cache.
addEventListener("storage", reloadVoters);
addEventListener("pageshow", (event) => event.persisted && reloadVoters());
loadVoters();
storeVoter();
renderBallot();
