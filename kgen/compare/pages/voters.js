// Voters' state in localStorage. STORAGE_KEY holds the current voter, and ARCHIVE_KEY the earlier ones.
const STORAGE_KEY = `kgen-${data.study}`;
const ARCHIVE_KEY = `${STORAGE_KEY}-earlier`;
const STORAGE_FORMAT = 2;

let state = createVoter();
let earlierVoters = [];
let hasStorageFailed = false;

// Format 1 has only `voter` and `votes`, so `stored` is completed with empty lists.
function createVoter(stored) {
  const bytes = crypto.getRandomValues(new Uint8Array(10));
  const voter = [...bytes].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  return { voter, votes: [], retractions: [], skips: [], ...stored, format: STORAGE_FORMAT };
}

function useStorage(operation) {
  try {
    operation();
  } catch {
    hasStorageFailed = true;
    $("storage-warning").hidden = false;
  }
}

function loadVoters() {
  if (hasStorageFailed) return; // the stored state is older than this page's
  useStorage(() => {
    state = createVoter(JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? state);
    earlierVoters = JSON.parse(localStorage.getItem(ARCHIVE_KEY)) ?? [];
  });
}

function storeVoter() {
  useStorage(() => localStorage.setItem(STORAGE_KEY, JSON.stringify(state)));
}

// A page cannot tell whether a download was saved, so the outgoing voter is always archived.
function switchVoter(nextVoter) {
  if (state.votes.length || state.retractions.length) earlierVoters.push(state);
  earlierVoters = earlierVoters.filter(({ voter }) => voter !== nextVoter.voter);
  state = nextVoter;
  useStorage(() => {
    localStorage.setItem(ARCHIVE_KEY, JSON.stringify(earlierVoters));
    storeVoter();
  });
}

// `kgen tally` keeps the latest entry, so times must increase even if the clock is set back.
function getNextTime() {
  const entries = [...state.votes, ...state.retractions, ...state.skips];
  return entries.reduce((latest, { time }) => Math.max(latest, time + 1), Date.now());
}
