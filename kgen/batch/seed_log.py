"""The random seeds of results whose names depend on them, such as `{seed}.png`.

Without this log a second run would draw new seeds, and so could not find those results. It has the
format of the manifest, with a digest of the row in place of the file name.
"""

from pathlib import Path

from kgen.batch.manifest import BatchManifest, ManifestEntry

SEED_LOG_NAME = ".kgen-seeds"


class SeedLog:
    def __init__(self, directory: Path, batch_name: str) -> None:
        self._manifest, self._batch_name = BatchManifest(directory, SEED_LOG_NAME), batch_name

    def find_seed(self, key: str) -> int | None:
        """Return the latest seed that this batch recorded under `key`."""
        seeds = (
            entry.seed
            for entry in self._manifest.get_entries(key)
            if isinstance(entry, ManifestEntry) and entry.batch == self._batch_name
        )
        return next((seed for seed in seeds if isinstance(seed, int)), None)

    def record_seed(self, key: str, seed: int) -> None:
        if self.find_seed(key) != seed:
            self._manifest.append_entry(key, ManifestEntry(self._batch_name, None, seed))
