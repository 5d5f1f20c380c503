//! Listeners' turns, and giving way from inside a handler.
//!
//! A listener's handler can take any number of connections or datagrams in one call. Its turn is
//! worth as many as the kernel can have been holding, so a flood cannot keep the loop. If it gives
//! way to a timer before that, it goes on as soon as the timer has fired.

use std::cell::Cell;

use super::backlog::{BACKLOG, Turn};
use super::dispatch;
use crate::event_loop::accept_mutex::{self, Attempt};
use crate::event_loop::clock::{self, US};
use crate::event_loop::{lag, monitor, poll, settings};
use crate::nginx::{Connection, Cycle, Global, Msec, host};
use crate::timers::{Kind, TIMERS};

/// How long a handler may run before it gives way to an unmarked timer. Such a timer can stay due
/// for a whole iteration, and one packet an iteration would be no progress at all.
const QUANTUM: u64 = 250 * US;

/// The call of a listener's handler that is running.
#[derive(Clone, Copy)]
struct Call {
    listener: Connection,
    left: Option<usize>,
    gave_way: bool,
}

static CALL: Global<Cell<Option<Call>>> = Global(Cell::new(None));

/// Whether the running handler should return and go on later.
pub fn should_yield() -> bool {
    let Some(since) = monitor::handler_since().filter(|_| settings().prompt) else { return false };
    let ran = clock::read().saturating_sub(since);
    clock::update_nginx();
    TIMERS.sort_due();
    let now = host().now();
    let timer_waits = dispatch::may_fire(Kind::Pacing) && TIMERS.has_due(Kind::Pacing, now)
        || ran >= QUANTUM && TIMERS.has_due(Kind::Unmarked, now);

    let Some(call) = CALL.get() else { return timer_waits };
    let left = call.left.unwrap_or_else(|| call.listener.queue_capacity()).saturating_sub(1);
    CALL.set(Some(Call { left: Some(left), gave_way: timer_waits, ..call }));
    timer_waits || left == 0
}

/// Runs a turn from the backlog. A shared listener takes the accept mutex for the purpose.
#[inline(never)]
pub fn take_turn(cycle: Cycle, turn: Turn) {
    let Some(ready) = turn.work.still_ready() else { return };
    let needs_lock = accept_mutex::is_used() && !ready.connection.is_reuseport();
    if needs_lock && accept_mutex::try_lock(cycle) != Attempt::Locked {
        return;
    }
    call(cycle, turn);
    if needs_lock {
        accept_mutex::unlock();
    }
    dispatch::boundary();
}

/// After a poll under the accept mutex: accepts at once, so that other workers can have it.
#[inline(never)]
pub fn accept_and_unlock(cycle: Cycle) {
    let listeners = BACKLOG.borrow_mut().take_listeners();
    listeners.into_iter().for_each(|work| call(cycle, Turn::new(work)));
    accept_mutex::unlock();
}

/// A listener reads one datagram a call by default, and any of the rest may answer a timeout. If
/// one is due at `time`, queues the reading of them all and returns true.
#[inline(always)]
pub fn drain_before(time: Msec) -> bool {
    TIMERS.may_have_due(Kind::Timeout, time) && BACKLOG.borrow_mut().queue_drains(time)
}

/// One call of the handler. It fires no timer, as the accept mutex may be held.
fn call(cycle: Cycle, turn: Turn) {
    let Some(ready) = turn.work.still_ready() else { return };
    let listener = ready.connection;
    if turn.drain && (listener.fd() == -1 || !listener.has_input()) {
        return;
    }
    let left =
        if turn.drain { turn.left.or_else(|| Some(listener.queue_capacity())) } else { turn.left };

    lag::set_waiting_since(turn.work.waiting_since);
    let mut outcome = None;
    poll::deliver(cycle, ready, |event| {
        let outer = CALL.replace(Some(Call { listener, left, gave_way: false }));
        dispatch::account(monitor::run_io(event));
        outcome = CALL.replace(outer);
    });

    // A handler that did not give way took one unit more than it asked about.
    let left = match outcome {
        Some(Call { gave_way: true, left, .. }) => left,
        Some(Call { left, .. }) if turn.drain => left.map(|left| left.saturating_sub(1)),
        _ => None,
    };
    if left.is_some_and(|left| left > 0) {
        BACKLOG.borrow_mut().resume(Turn { left, ..turn });
    }
}
