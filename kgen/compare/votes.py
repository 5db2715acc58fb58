"""Validation, deduplication and storage of vote files."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from kgen.batch.items import raise_input_errors
from kgen.compare.plurals import format_count
from kgen.compare.study import (
    FORMAT_VERSION,
    RESULTS_DIRECTORY,
    VOTES_DIRECTORY,
    Case,
    Cell,
    HexId,
    StoredModel,
    Study,
    compute_blind_id,
    read_versioned_json,
    write_versioned_json,
)
from kgen.core.hashing import FINGERPRINT_DIGITS
from kgen.core.ownership import OwnedDirectory
from kgen.errors import InputError
from kgen.tasks.events import EventCallback, Note

MAX_VOTE_FILE_BYTES = 50_000_000
QUESTIONS = {"prompt": "Which follows the prompt better?", "looks": "Which looks better?"}


class BallotEntry(StoredModel):
    """A timestamped reference to one question about one pair of cells."""

    left: Annotated[HexId, Field(alias="left")]
    right: Annotated[HexId, Field(alias="right")]
    question: Annotated[Literal["prompt", "looks"], Field(alias="question")]
    # Unix time in milliseconds. A voter's later entry replaces an earlier one.
    time: Annotated[int, Field(alias="time")]


class Vote(BallotEntry):
    choice: Annotated[Literal["left", "tie", "right"], Field(alias="choice")]


class VoteFile(StoredModel):
    """The votes of one voter, as the ballot page saves them."""

    format: Annotated[int, Field(alias="format")]
    study: Annotated[HexId, Field(alias="study")]
    voter: Annotated[HexId, Field(alias="voter")]
    votes: Annotated[list[Vote], Field(alias="votes")]
    # Votes that the voter undid. Added in format 2.
    retractions: Annotated[list[BallotEntry], Field(alias="retractions")] = Field(
        default_factory=list
    )


class DecodedVote(NamedTuple):
    """A vote whose blind IDs are resolved to variant indices."""

    voter: str
    question: str
    case: Case
    pair: tuple[int, int]  # Variant indices, in ascending order.
    winner: int | None


type _CellLookup = dict[str, tuple[Case, int, Cell]]


def _read_vote_file(path: Path) -> VoteFile:
    return read_versioned_json(VoteFile, path, "file of votes from a ballot", MAX_VOTE_FILE_BYTES)


def _index_cells(study: Study) -> _CellLookup:
    return {cell_entry[2].blind_id: cell_entry for cell_entry in study.iter_cells()}


def _is_valid_pair(vote: Vote, cells_by_id: _CellLookup) -> bool:
    left, right = cells_by_id.get(vote.left), cells_by_id.get(vote.right)
    return bool(left and right and left is not right and left[0] is right[0])


def _read_and_validate(
    path: Path,
    study_directory: Path,
    study: Study,
    cells_by_id: _CellLookup,
    verified_ids: set[str],
) -> VoteFile:
    """Read the vote file at `path`, and raise InputError unless it matches `study`.

    `verified_ids` caches the blind IDs that match their result files, and is updated in place.
    """
    vote_file = _read_vote_file(path)
    if vote_file.study != study.study_id:
        raise InputError(f"{path} holds votes from another study")
    if not all(_is_valid_pair(vote, cells_by_id) for vote in vote_file.votes):
        raise InputError(
            f"{path} holds votes from before a result changed; have its voter open the new "
            "ballot, which keeps their other votes, and save again"
        )
    for blind_id in {
        blind_id for vote in vote_file.votes for blind_id in (vote.left, vote.right)
    } - verified_ids:
        result_path = study_directory / RESULTS_DIRECTORY / cells_by_id[blind_id][2].file_name
        if result_path.exists() and compute_blind_id(result_path, study.secret) != blind_id:
            raise InputError(f"{path} holds votes from before {result_path} changed; put that back")
        verified_ids.add(blind_id)
    return vote_file


def _get_latest_entries(vote_files: Sequence[VoteFile]) -> list[BallotEntry]:
    """Return the last vote or retraction for each pair and question, in any order of `ballots`."""
    entries = [
        entry for vote_file in vote_files for entry in (*vote_file.votes, *vote_file.retractions)
    ]
    entries.sort(key=lambda entry: (entry.time, not isinstance(entry, Vote)))
    return list(
        {
            (frozenset((entry.left, entry.right)), entry.question): entry for entry in entries
        }.values()
    )


def add_votes(
    directory: OwnedDirectory, study: Study, paths: Sequence[Path], on_event: EventCallback
) -> None:
    """Merge the vote files at `paths` into the study, by voter. If any is invalid, add none."""
    study_directory = directory.root
    cells_by_id = _index_cells(study)
    vote_files = []
    errors = []
    verified_ids: set[str] = set()
    for path in paths:
        try:
            vote_files.append(
                _read_and_validate(
                    path, study_directory, study, cells_by_id=cells_by_id, verified_ids=verified_ids
                )
            )
            directory.check_replaceable(
                study_directory / VOTES_DIRECTORY / f"{vote_files[-1].voter}.json"
            )
        except InputError as error:
            errors.append(str(error))
    raise_input_errors(errors)
    for path, vote_file in zip(paths, vote_files, strict=True):
        stored_path = study_directory / VOTES_DIRECTORY / f"{vote_file.voter}.json"
        stored_files = [_read_vote_file(stored_path)] if stored_path.exists() else []
        entries = _get_latest_entries([vote_file, *stored_files])
        if set(entries) == set(_get_latest_entries(stored_files)):
            on_event(Note(f"{path} has no new votes"))
            continue
        merged_votes = VoteFile(
            format=FORMAT_VERSION,
            study=vote_file.study,
            voter=vote_file.voter,
            votes=[entry for entry in entries if isinstance(entry, Vote)],
            retractions=[entry for entry in entries if not isinstance(entry, Vote)],
        )
        write_versioned_json(directory, stored_path, merged_votes)


def list_vote_files(study_directory: Path) -> list[Path]:
    """Return only the files named by voter ID, since a copied download would count twice."""
    return sorted(
        (study_directory / VOTES_DIRECTORY).glob("[0-9a-f]" * FINGERPRINT_DIGITS + ".json")
    )


def iter_decoded_votes(
    study_directory: Path, study: Study, on_event: EventCallback
) -> Iterator[DecodedVote]:
    cells_by_id = _index_cells(study)
    outdated_count = 0
    for path in list_vote_files(study_directory):
        vote_file = _read_vote_file(path)
        for vote in vote_file.votes:
            if not _is_valid_pair(vote, cells_by_id):
                outdated_count += 1
                continue
            case, left, _ = cells_by_id[vote.left]
            _, right, _ = cells_by_id[vote.right]
            winner = {"left": left, "right": right}.get(vote.choice)
            yield DecodedVote(
                voter=vote_file.voter,
                question=vote.question,
                case=case,
                pair=(min(left, right), max(left, right)),
                winner=winner,
            )
    if outdated_count:
        on_event(
            Note(
                f"left out {format_count(outdated_count, 'vote')} on results that have changed or "
                "gone"
            )
        )
