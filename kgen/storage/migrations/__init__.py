"""The stored formats, and their migrations from earlier releases.

Stored keys are explicit strings or public job keys, never Python identifiers. A changed format gets
a new number, a migration, and a frozen fixture in the tests.

| Format             | Number | Defined in               | Migrated in             |
|--------------------|--------|--------------------------|-------------------------|
| Job metadata       | 2      | storage/metadata.py      | jobs.py                 |
| Resume state       | 3      | storage/resume.py        | jobs.py, video_files.py |
| Cached segment     | 1      | storage/segment_cache.py | not migrated            |
| Ownership manifest | 1      | core/ownership.py        | not migrated            |
| Batch manifest     | 3      | batch/manifest.py        | batch/output_status.py  |
| Study, votes       | 2      | compare/study.py         | studies.py              |
| Training run       | 2      | train/run_directory.py   | training.py             |

`.kgen-seeds` has the batch manifest's format, and `.kgen-sheets` the ownership manifest's. Each
shot of an unfinished storyboard is a resume state of its own.

A batch manifest's entry is migrated when its row runs, since that needs the row's current inputs.
"""
