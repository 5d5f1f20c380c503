//! The posted queues. The caller says how an event is run: prompt scheduling fires pacing timers
//! after each, and the exported function, which handlers may call, never does.

use super::nginx;
use crate::nginx::log::{EVENT, debug};
use crate::nginx::{Cycle, Event, Queue};

/// nginx's `ngx_event_process_posted`.
#[inline(always)]
pub fn drain(cycle: Cycle, queue: Queue, mut run: impl FnMut(Event)) {
    while let Some(event) = queue.front().map(Event::from_posted) {
        debug!(EVENT, cycle.log(), "posted event {:016X}", event.address());
        event.unpost();
        run(event);
    }
}

/// nginx's `ngx_event_move_posted_next`. Returns how many events it moved.
pub fn move_next(cycle: Cycle) -> usize {
    let next = nginx().posted_next_events();
    let mut moved = 0;
    for event in next.iter().map(Event::from_posted) {
        debug!(EVENT, cycle.log(), "posted next event {:016X}", event.address());
        event.set_readable();
        moved += 1;
    }
    nginx().posted_events().append(next);
    moved
}

/// Whether OpenResty's delayed queue forbids the poll to block.
#[inline(always)]
pub(super) fn any_delayed(cycle: Cycle) -> bool {
    let any = nginx().posted_delayed_events().is_some_and(|queue| !queue.is_empty());
    if any {
        debug!(EVENT, cycle.log(), "posted delayed event queue not empty making poll timeout 0");
    }
    any
}

/// The queues that forks drain at the end of an iteration.
#[inline(always)]
pub(super) fn drain_forks(cycle: Cycle, mut run: impl FnMut(Event)) {
    if let Some(queue) = nginx().posted_delayed_events() {
        drain_delayed(cycle, queue, &mut run);
    }
    if let Some(queue) = nginx().posted_commit() {
        drain(cycle, queue, run);
    }
}

/// OpenResty posts here with `delayed` set. The flag holds an event, and all behind it, back for
/// one iteration.
fn drain_delayed(cycle: Cycle, queue: Queue, mut run: impl FnMut(Event)) {
    while let Some(event) = queue.front().map(Event::from_posted).filter(|event| !event.delayed()) {
        debug!(EVENT, cycle.log(), "delayed posted event {:016X}", event.address());
        event.unpost();
        run(event);
    }
    for event in queue.iter().map(Event::from_posted) {
        event.set_delayed(false);
        debug!(
            EVENT,
            cycle.log(),
            "skipping delayed posted event {:016X}, till next iteration",
            event.address()
        );
    }
}
