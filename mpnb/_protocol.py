"""Every message between a parent and its children.

Reading a message runs no code of the user's: their objects ride inside as bytes, unless they are
*plain* (`mpnb._pickling.plain`). Descriptors travel beside the message that names them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from mpnb._notebook.surroundings.preloading import Imports
from mpnb._pickling.encoder import Packed
from mpnb._pickling.failures import Failure, Frame
from mpnb._pickling.writeback import Changes
from mpnb.status import Track

# From a parent to any child.


class Profile(NamedTuple):
    """What a parent decides about a child."""

    name: str
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    threads: int
    seed: tuple[int, ...]  # For `random`, NumPy and torch.
    device: str = "cpu"
    variables: tuple[tuple[str, str], ...] = ()  # Set on top of the notebook's environment.


class Start(NamedTuple):
    """The first message. The child runs `entry(parent)`, a name such as "module:function"."""

    entry: str
    profile: Profile
    in_kernel: bool
    authkey: bytes = b""  # Filled in on the child's host, so that it crosses no network.
    is_remote: bool = False


class SetEnvironment(NamedTuple):
    """The notebook's settings and modules, for the work that follows."""

    payload: bytes


class StackRequest(NamedTuple):
    """Answered by `Stack`."""


class Answer(NamedTuple):
    """To a `Prompt`."""

    line: str | None  # None if there is no one to ask.


class Stop(NamedTuple):
    """There is no more work: exit."""


# From a parent to a pool's worker.


class Initialize(NamedTuple):
    payload: bytes | None


class BeginCall(NamedTuple):
    """The function, with the notebook's state that it needs, for the batches that follow."""

    payload: bytes
    is_setup: bool  # What it changes is the worker's own, and lasts.


class PackedItem(NamedTuple):
    """An item that is not plain. Each is pickled alone, so that no two share an object."""

    packed: Packed
    extra: int | None = None  # The key, in the batch's `extras`, of the definitions that it names.
    common: int | None = None  # The key, in `commons`, of the parts that were left out of it.


# "map" is `f(item)` and "star" is `f(*item)`. In "apply", a packed item is (args, kwargs).
Style = Literal["map", "star", "apply"]


class RunBatch(NamedTuple):
    id: int
    first: int
    items: Sequence[Any]
    style: Style
    any_packed: bool
    extras: dict[int, bytes]
    commons: dict[int, PackedItem]
    dataclass_type: PackedItem | None  # If given, each item is the `__dict__` of an instance of it.
    seeds: Sequence[tuple[int, ...]] | None  # One for each item.
    chunksize: int | None  # Each chunk is delivered before the next begins.
    is_tiny: bool  # Items are expected to take less time than a look at the clock is worth.
    is_timed: bool  # The parent keeps a deadline for each item.
    stop_on_error: bool
    write_back: bool
    failures_with_locals: int  # So many of its failures bring their variables, for a debugger.


class Preempt(NamedTuple):
    """Deliver what is done, and start no more chunks; with `cut`, no more items."""

    batch: int
    cut: bool


class EndCall(NamedTuple):
    """Answered by `CallEnded`."""


class Resize(NamedTuple):
    workers: int
    threads: int


class Tidy(NamedTuple):
    """For an idle worker: drop these globals, and import these modules."""

    stale_globals: list[tuple[str, int]]  # Names, each with the version that is out of date.
    imports: Imports


# From a parent to a `Process` or a rank.


class RunProcess(NamedTuple):
    payload: bytes


class JoinGroup(NamedTuple):
    """Rank 0 of a local launch gets the store's listening socket with this."""

    backend: str | None
    is_one_machine: bool


class RunRank(NamedTuple):
    """Answered by `Began`, then `Standing` and an outcome. After its last call a rank exits."""

    id: int
    payload: bytes
    is_last: bool


class Inquire(NamedTuple):
    """Answered by `Standing`. With `hold`, the next optimizer step waits for an `Interrupt`."""

    call: int
    hold: bool


class Interrupt(NamedTuple):
    """Raise KeyboardInterrupt: now, or at the top of the loop that takes this optimizer step."""

    call: int
    after_step: int | None


class Sever(NamedTuple):
    """Cut the process groups' connections, which ends any wait in a collective."""

    call: int | None = None


# From a child: how a piece of work ended. `mpnb._runtime.outcomes` opens these.


class Returned(NamedTuple):
    packed: Packed
    definitions: bytes | None = None  # Of the functions and classes in it that the parent lacks.
    # What the task wrote into the tensors of its item, and into those of the common parts.
    changes: tuple[Changes | None, Changes | None] | None = None


class Raised(NamedTuple):
    failure: Failure
    definitions: bytes | None
    time: float  # By the wall clock, to compare with other children's.


class Ready(NamedTuple):
    """It has loaded its work; a worker has also run the initializer."""


class Began(NamedTuple):
    """The function is loaded. The time of the first item of a timed batch counts from now."""


class Results(NamedTuple):
    """The outcomes of a batch's next items: each a plain value, `Returned` or `Raised`."""

    batch: int
    outcomes: list[Any]
    any_packed: bool
    failed: list[int]  # The indexes of the items that raised.
    stop: int  # Where the batch will end, which is sooner once it is preempted.
    is_final: bool


class Notice(NamedTuple):
    """Something that the user should know about the oldest call that has not ended."""

    text: str


class CallEnded(NamedTuple):
    """All notices of that call have been sent."""


class ProcessFailed(NamedTuple):
    summary: str
    frames: list[Frame]


class Standing(NamedTuple):
    """How far a rank has got."""

    call: int
    steps: int  # The optimizer steps that this call has begun,
    step_seconds: float  # and the longest time from one to the next.
    collectives: dict[str, int]  # How many it has ever begun, by the group's name.
    is_stopping: bool = False  # It has begun to handle an interrupt.
    is_severed: bool = False
    is_mid_pass: bool = False  # An exception has cut a forward or backward pass short.
    ended_at: tuple[int, ...] | None = ()  # The lines of its traceback; None after a signal.


class Unsendable(NamedTuple):
    """What a rank returns in place of a value that can't be pickled."""

    why: str


class Lingering(NamedTuple):
    """This rank is done, but keeps its sockets open for the others until `Stop`."""


class HandlesSignals(NamedTuple):
    """The answer to `PROBE_SIGNAL`: Python code runs here, and has handlers for these."""

    numbers: list[int]


class QueueBacklog(NamedTuple):
    """What an exiting child still has to put on a queue, with the keys of each one's handles."""

    datagrams: list[tuple[bytes, list[int]]]


# From a child: where it is.


class Stack(NamedTuple):
    frames: list[Frame]  # Of its main thread, outermost first.
    is_dump: bool = False  # It answers a signal, and not a `StackRequest`.


class Prompt(NamedTuple):
    """It is at a breakpoint, and waits for an `Answer`. The text's last line is the prompt."""

    text: str


class Resumed(NamedTuple):
    text: str
    is_stepping: bool  # Another prompt, or the end of its work, is likely to follow at once.


# From a child: what it shows.


class Text(NamedTuple):
    stream: int
    data: bytes
    from_pipe: bool = False  # Written to the descriptor, as C code does.


class Display(NamedTuple):
    bundle: str  # The data, metadata and options, as JSON.


class ClearOutput(NamedTuple):
    wait: bool


class Log(NamedTuple):
    fields: dict[str, Any]
    handled_by: list[str]  # The loggers that have handlers in the child.


class Progress(NamedTuple):
    bar: int
    track: Track | None  # None when the bar has ended.


class Report(NamedTuple):
    """New (step, value) points, by the index of the item and the curve's name."""

    points: dict[tuple[int, str], list[tuple[int, float]]]


Outcome = Returned | Raised
Output = Text | Display | ClearOutput | Log | Progress
ToWorker = Initialize | BeginCall | RunBatch | EndCall | Resize | Tidy
ToChild = Start | SetEnvironment | Stop | ToWorker | RunProcess | JoinGroup | RunRank
# These have a channel of their own, which a thread reads while a task runs.
Control = Preempt | StackRequest | Answer | Inquire | Interrupt | Sever
FromWorker = Began | Results | Notice | CallEnded
FromProcess = ProcessFailed | Standing | Lingering
FromAnyChild = Ready | Outcome | Output | Report | HandlesSignals | QueueBacklog
FromChild = FromAnyChild | Stack | Prompt | Resumed | FromWorker | FromProcess
