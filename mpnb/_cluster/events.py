"""Every event on a line. A child is known by its `number`."""

from typing import NamedTuple

from mpnb import _protocol as protocol

Name = tuple[int, int, int]  # A block's key, offset and size.
Whereabouts = tuple[str, int, int]  # A path to a mirror, and its device and inode.

# From the notebook to an agent.


class StartChild(NamedTuple):
    number: int
    start: protocol.Start


class Forward(NamedTuple):
    """A message for a child, once the blocks of these files have arrived."""

    number: int
    message: protocol.ToChild
    keys: list[int]
    payload: Name | None  # The message's `payload`, if that goes as a block.


class ForwardControl(NamedTuple):
    number: int
    message: protocol.Control


class Signal(NamedTuple):
    number: int
    signal: int


class Kill(NamedTuple):
    number: int


class Expect(NamedTuple):
    key: int
    size: int
    extents: set[tuple[int, int]]


class BlockPiece(NamedTuple):
    """Followed by its bytes."""

    name: Name
    offset: int


class Borrow(NamedTuple):
    name: Name
    whereabouts: Whereabouts


class Free(NamedTuple):
    key: int


# From an agent to the notebook.


class Started(NamedTuple):
    number: int
    pid: int


class RecordChanged(NamedTuple):
    number: int
    record: dict[int, int]


class FilePiece(NamedTuple):
    """Followed by its bytes. The file belongs to the next `Relayed`."""

    key: int
    size: int
    offset: int


class Relayed(NamedTuple):
    number: int
    message: protocol.FromChild


class Exited(NamedTuple):
    number: int
    exitcode: int | None
    trouble: str


class Stored(NamedTuple):
    name: Name
    whereabouts: Whereabouts


class CannotBorrow(NamedTuple):
    name: Name


class AgentFailed(NamedTuple):
    problem: str


AboutChild = Forward | ForwardControl | Signal | Kill
ToAgent = StartChild | AboutChild | Expect | BlockPiece | Borrow | Free
FromChild = Started | RecordChanged | Relayed | Exited
FromAgent = FromChild | FilePiece | Stored | CannotBorrow | AgentFailed
