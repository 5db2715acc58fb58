// The per-voter order of pairs and sides. Saved progress depends on it, so it must not change.

// Returns a PRNG with values in [0, 1), seeded by the voter ID so that a reload keeps the order.
function createRandomGenerator(voter) {
  let value = parseInt(voter.slice(0, 8), 16);
  return () => {
    value = (value + 0x9e3779b9) | 0;
    let hash = Math.imul(value ^ (value >>> 16), 0x85ebca6b);
    hash = Math.imul(hash ^ (hash >>> 13), 0xc2b2ae35);
    return ((hash ^ (hash >>> 16)) >>> 0) / 2 ** 32;
  };
}

function shuffleItems(items, random) {
  return items.map((item) => [random(), item]).sort((a, b) => a[0] - b[0]).map(([, item]) => item);
}

function* iterateGroupPairs({ prompt, files, sources }, random) {
  const shuffledFiles = shuffleItems(files, random);
  for (let offset = 1; offset < shuffledFiles.length; offset++) {
    for (let index = 0; index + offset < shuffledFiles.length; index++) {
      yield { prompt, sources, files: shuffleItems([shuffledFiles[index], shuffledFiles[index + offset]], random) };
    }
  }
}

// Yields pairs round-robin across groups, which maximizes prompt coverage if a voter stops early.
function* iteratePairs() {
  const random = createRandomGenerator(state.voter);
  let groups = data.groups.map((group) => iterateGroupPairs(group, random));
  while (groups.length) {
    const unfinished = [];
    for (const group of shuffleItems(groups, random)) {
      const { value } = group.next();
      if (value) {
        unfinished.push(group);
        yield value;
      }
    }
    groups = unfinished;
  }
}
