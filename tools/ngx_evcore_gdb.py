"""Adds `ngx-timers` to gdb. Load it with `source ngx_evcore_gdb.py`.

It only reads memory, so it works on a core file. It needs debug information for nginx's types,
from nginx or from the module; a default build of either has it.
"""

import contextlib
import struct
from collections.abc import Iterator

import gdb

WORD = 8
# Lists' heads overlap, this far apart.
HEAD_STRIDE = 3 * WORD
# No timer is this many milliseconds away, but for the placeholder that keeps nginx's tree from being empty.
NEVER = 2**50
# The store's note on a timer, as src/timers/note.rs lays it out.
KIND_MASK, TICK, SPAN_SHIFT = 3, 1, 6
KINDS_WITH_GRACE = (2, 3)


def c_value(expression: str) -> gdb.Value:
    """Evaluates C, although the selected frame may be Rust's."""
    language = gdb.parameter("language")
    gdb.execute("set language c", to_string=True)
    try:
        return gdb.parse_and_eval(expression)
    finally:
        gdb.execute(f"set language {language}", to_string=True)


def offset_of(structure: str, field: str) -> int:
    return int(c_value(f"(long) &(({structure} *) 0)->{field}"))


def column(form: str, address: int, count: int = 1, stride: int = 0) -> list[int]:
    """`count` numbers of one `struct` format, which lie `stride` bytes apart."""
    memory = gdb.selected_inferior().read_memory(address, (count - 1) * stride + struct.calcsize(form))
    return [struct.unpack_from(form, memory, index * stride)[0] for index in range(count)]


def word(address: int) -> int:
    return column("P", address)[0]


def listed_nodes() -> Iterator[int]:
    right, parent = (offset_of("ngx_rbtree_node_t", link) for link in ("right", "parent"))
    for lists in column("P", int(c_value("(long) &ngx_evcore_timer_lists")), 3, WORD):
        heads, count = column("P", lists, 2, WORD)
        for index, node in enumerate(column("P", heads + right, count, HEAD_STRIDE) if heads else []):
            head = previous = heads + index * HEAD_STRIDE
            # A list that is no longer in use may still lead to where its timers were.
            with contextlib.suppress(gdb.MemoryError):
                while node not in (0, head) and word(node + parent) == previous:
                    yield node
                    previous, node = node, word(node + right)


def connections_events() -> Iterator[int]:
    """The events of open connections, whose timeouts are in no list."""
    cycle = c_value("**(ngx_cycle_t **) &ngx_cycle")
    if not int(cycle["connections"]):
        return
    first_fd = int(cycle["connections"]) + offset_of("ngx_connection_t", "fd")
    fds = column("i", first_fd, int(cycle["connection_n"]), cycle["connections"].type.target().sizeof)
    for index in (index for index, fd in enumerate(fds) if fd != -1):
        yield from (int(cycle[array] + index) for array in ("read_events", "write_events"))


def tree_nodes() -> Iterator[int]:
    tree = c_value("*(ngx_rbtree_t *) &ngx_event_timer_rbtree")
    seen = {0, int(tree["sentinel"])}
    stack = [tree["root"]]
    while stack:
        node = stack.pop()
        if int(node) not in seen:
            seen.add(int(node))
            yield int(node)
            stack += [node["left"], node["right"]]


class Timers(gdb.Command):
    """List nginx's armed timers, earliest first.

    Usage: ngx-timers [COUNT]"""

    def __init__(self) -> None:
        super().__init__("ngx-timers", gdb.COMMAND_DATA)

    def invoke(self, argument: str, from_tty: bool) -> None:
        if argument and not argument.isdecimal():
            raise gdb.GdbError("usage: ngx-timers [COUNT]")
        now = word(int(c_value("(long) &ngx_current_msec")))
        timer, note = offset_of("ngx_event_t", "timer"), offset_of("ngx_event_t", "timer.data") + 1
        pointer = c_value("(ngx_event_t *) 0").type

        addresses = {node - timer for node in (*listed_nodes(), *tree_nodes())} | {*connections_events()}
        timers = []
        for address in addresses:
            event, flags = gdb.Value(address).cast(pointer), column("H", address + note)[0]
            grace = flags >> SPAN_SHIFT if flags & KIND_MASK in KINDS_WITH_GRACE else 0
            due_in = (int(event["timer"]["key"]) + grace - now + 2**63) % 2**64 - 2**63
            if event["timer_set"] and due_in < NEVER:
                timers.append((due_in, "tick" if flags & KIND_MASK == TICK else "timeout", event))
        timers.sort(key=lambda entry: entry[0])

        print(f"{'due in ms':>12}  {'kind':8}  {'cancelable':10}  {'event':14}  handler")
        for due_in, kind, event in timers[: int(argument) if argument else None]:
            cancelable = "yes" if event["cancelable"] else "no"
            print(f"{due_in:12}  {kind:8}  {cancelable:10}  {int(event):#14x}  {event['handler']}")
        print(f"{len(timers)} timers")


Timers()
