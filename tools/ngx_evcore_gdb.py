"""Adds `ngx-timers` to gdb. Load it with `source ngx_evcore_gdb.py`.

It only reads memory, so it works on a core file. nginx needs its debug information, which a
default build has; the library needs none.
"""

import struct
from collections.abc import Iterator

import gdb

MARKS = {0xE1: "pacing", 0xE2: "timeout"}
NO_DELAY = 0x04


def c_value(expression: str) -> gdb.Value:
    """Evaluates C, although the selected frame may be Rust's."""
    language = gdb.parameter("language")
    gdb.execute("set language c", to_string=True)
    try:
        return gdb.parse_and_eval(expression)
    finally:
        gdb.execute(f"set language {language}", to_string=True)


def pairs(address: int, count: int) -> list[tuple[int, ...]]:
    """An array of pairs of words: list heads, or the table that describes them."""
    return list(struct.iter_unpack("PP", gdb.selected_inferior().read_memory(address, 16 * count)))


def listed_nodes() -> Iterator[int]:
    links = int(c_value("(long) &((ngx_rbtree_node_t *) 0)->left"))
    for heads, count in pairs(int(c_value("(long) &ngx_evcore_timer_lists")), 3):
        for index, (_, link) in enumerate(pairs(heads, count)):
            seen = {0, heads + 16 * index}
            while link not in seen:
                seen.add(link)
                yield link - links
                link = pairs(link, 1)[0][1]


def tree_nodes() -> Iterator[int]:
    tree = c_value("ngx_event_timer_rbtree")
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
        now = int(c_value("ngx_current_msec"))
        offset = int(c_value("(long) &((ngx_event_t *) 0)->timer"))
        pointer = c_value("(ngx_event_t *) 0").type
        cycle = c_value("*ngx_cycle")
        size = int(cycle["connection_n"]) * pointer.target().sizeof
        own = [range(int(cycle[array]), int(cycle[array]) + size) for array in ("read_events", "write_events")]

        def due_in(event: gdb.Value) -> int:
            return (int(event["timer"]["key"]) - now + 2**63) % 2**64 - 2**63

        nodes = [*listed_nodes(), *tree_nodes()]
        events = sorted((gdb.Value(node - offset).cast(pointer) for node in nodes), key=due_in)

        print(f"{'due in ms':>12}  {'kind':8}  {'cancelable':10}  {'event':14}  handler")
        for event in events[: int(argument) if argument else None]:
            unmarked = "timeout" if any(int(event) in array for array in own) else "unmarked"
            kind = "pacing" if event["delayed"] else MARKS.get(int(event["timer"]["data"]) & ~NO_DELAY, unmarked)
            cancelable = "yes" if event["cancelable"] else "no"
            print(f"{due_in(event):12}  {kind:8}  {cancelable:10}  {int(event):#14x}  {event['handler']}")
        print(f"{len(events)} timers")


Timers()
