//! What prompt scheduling keeps for each connection.
//!
//! A *session* is a client's connection with the upstream connections that work for it. An
//! upstream joins the session in whose handler its timer is armed, so its replies take the same
//! lane as the requests that they answer.

use bytemuck::Zeroable;

use super::Worker;
use crate::nginx::{ConnectionTable, Event, Msec, host, prefetch, sys};
use crate::scheduler::Client;
use crate::timers::{Origin, Timers, extend};

const LAZY_DELAY: u32 = sys::NGX_TIMER_LAZY_DELAY;

/// One cache line. Connections are named by one more than their index, and times and counts by
/// their low 32 bits.
#[derive(Clone, Copy, Zeroable)]
struct Slot {
    client: Client,
    /// What tells this connection from earlier ones in the same place.
    identity: [u32; 2],
    /// Changes with the connection, so that an old one's turn finds nothing to do.
    ticket: u32,
    /// What polls have reported since its last turn. It is in the queue if this is not 0.
    events: u32,
    /// For an upstream, its client. For a client, its latest upstream.
    partner: u32,
    /// For an upstream, how much had been sent to it.
    sent: u32,
    /// From when its read and its write timer count, as last seen.
    armed_at: [u32; 2],
    is_upstream: bool,
    was_reported: bool,
}

const _: () = assert!(size_of::<Slot>() == 64);

pub struct Sessions {
    table: ConnectionTable,
    slots: Vec<Slot>,
    /// Connections on which the running handler has made progress that no event of theirs shows.
    progressed: Vec<usize>,
    /// When a handler last armed more timers than could be noted.
    overflowed_at: u32,
}

impl Sessions {
    pub const fn new() -> Sessions {
        Sessions {
            table: ConnectionTable::EMPTY,
            slots: Vec::new(),
            progressed: Vec::new(),
            overflowed_at: 0,
        }
    }

    /// The memory is touched only as connections are used.
    pub fn for_table(table: ConnectionTable) -> Sessions {
        Sessions { table, slots: bytemuck::zeroed_vec(table.len()), ..Sessions::new() }
    }

    #[inline]
    pub fn prefetch(&self, index: usize) {
        let slot = self.slots.as_ptr().wrapping_add(index);
        prefetch(slot);
        prefetch(slot.wrapping_byte_add(size_of::<Slot>() - 1));
    }

    /// Adds to what is reported of a connection. If it needs a turn for that, returns the ticket,
    /// and whether this is its first report.
    #[inline]
    pub fn add_report(&mut self, index: usize, events: u32) -> Option<(u32, bool)> {
        let slot = self.current(index);
        let was_queued = slot.events != 0;
        slot.events |= events;
        (!was_queued).then(|| (slot.ticket, !std::mem::replace(&mut slot.was_reported, true)))
    }

    #[inline]
    pub fn take_report(&mut self, index: usize, ticket: u32) -> Option<u32> {
        let slot = self.current(index);
        (slot.ticket == ticket).then(|| std::mem::take(&mut slot.events))
    }

    /// The index of the client's connection, or of an upstream that has none.
    #[inline]
    pub fn session_of(&mut self, index: usize) -> usize {
        let slot = self.current(index);
        if slot.is_upstream && slot.partner != 0 { slot.partner as usize - 1 } else { index }
    }

    /// The history of a connection's session, and whether that is its own.
    #[inline]
    pub fn client_for(&mut self, index: usize) -> (&mut Client, bool) {
        let session = self.session_of(index);
        (self.client(session), session == index)
    }

    #[inline]
    pub fn client(&mut self, session: usize) -> &mut Client {
        &mut self.slots[session].client
    }

    /// Takes note of the timers that a handler has armed, and of those that it may have. `address`
    /// is its event's, and `began` is by nginx's clock.
    #[inline]
    pub fn handler_ended(
        &mut self,
        timers: &'static Timers,
        address: usize,
        origin: Origin,
        began: Msec,
    ) {
        let now = host().now();
        let has_seen_all = timers.handler_ended(now, |index, is_write, start| {
            let slot = self.current(index);
            slot.armed_at[usize::from(is_write)] = start as u32;
            if let Some(session) =
                origin.session().filter(|&session| slot.is_upstream && session as usize != index)
            {
                slot.partner = session + 1;
                let client = &mut self.slots[session as usize];
                client.partner = if client.is_upstream { client.partner } else { index as u32 + 1 };
            }
        });
        if !has_seen_all {
            self.overflowed_at = now as u32;
        }
        if timers.has_lazy_callers() {
            self.allow_for_lazy_rule(timers, address, began as u32, now as u32);
        }
    }

    /// Stock's inline code skips a re-arming that would move a deadline by under 300 ms, and so
    /// cuts a peer that trickles. Any handler of a session may have tried one. So a timeout of a
    /// connection that made progress counts from that handler, and errs by being late.
    #[inline]
    fn allow_for_lazy_rule(
        &mut self,
        timers: &'static Timers,
        address: usize,
        began: u32,
        ended: u32,
    ) {
        if let Some((index, _)) = self.table.locate(address) {
            self.count_from(timers, index, began, ended);
            let Slot { partner, is_upstream, .. } = self.slots[index];
            // A client's timeout guards the whole session. An upstream's guards only that one.
            if let Some(partner) = partner.checked_sub(1).map(|partner| partner as usize) {
                let sent = self.table.get(partner).sent() as u32;
                if is_upstream || std::mem::replace(&mut self.slots[partner].sent, sent) != sent {
                    self.count_from(timers, partner, began, ended);
                }
            }
        }
        while let Some(index) = self.progressed.pop() {
            self.count_from(timers, index, began, ended);
        }
    }

    #[inline]
    fn count_from(&mut self, timers: &'static Timers, index: usize, began: u32, ended: u32) {
        for (is_write, armed_at) in [false, true].into_iter().zip(self.slots[index].armed_at) {
            let event = self.table.event(index, is_write);
            let is_recent =
                |time: &u32| ended.wrapping_sub(*time) < LAZY_DELAY + ended.wrapping_sub(began);
            if armed_at != ended && event.timer_set() {
                // One that was armed unnoted may be as old as the lazy rule allows.
                let oldest =
                    is_recent(&self.overflowed_at).then(|| began.wrapping_sub(LAZY_DELAY - 1));
                if let Some(armed_at) = Some(armed_at).filter(is_recent).or(oldest) {
                    let grace = ended.wrapping_sub(armed_at) as Msec;
                    if timers.move_for_long_grace(event, grace) {
                        self.slots[index].armed_at[usize::from(is_write)] = ended;
                    } else {
                        extend(event, grace);
                    }
                }
            }
        }
    }

    /// A connection's slot, started afresh if it was an earlier connection's.
    #[inline]
    fn current(&mut self, index: usize) -> &mut Slot {
        let (connection, slot) = (self.table.get(index), &mut self.slots[index]);
        // Some connections get no number, and the instance bit alone would miss a second reuse.
        let instance = u32::from(self.table.event(index, false).instance());
        let identity =
            [connection.number() as u32, (connection.fd() as u32).wrapping_add(2) << 1 | instance];
        if slot.identity != identity {
            let is_upstream = connection.listener_address() == 0;
            *slot = Slot {
                identity,
                is_upstream,
                ticket: slot.ticket.wrapping_add(1),
                ..Slot::zeroed()
            };
        }
        slot
    }
}

impl Worker {
    /// Says that the running handler has made progress which may make it re-arm this event.
    pub fn note_progress(&self, event: Event) {
        if !self.is_prompt() || !self.timers.has_lazy_callers() || !event.timer_set() {
            return;
        }
        let progressed = &mut self.sessions.borrow_mut().progressed;
        match self.connections.get().locate(event.address()) {
            Some((index, _)) if progressed.last() != Some(&index) => progressed.push(index),
            Some(_) => {}
            // When it was armed is not known, so it gets all that the lazy rule can have cost it.
            None => extend(event, LAZY_DELAY as Msec - 1),
        }
    }
}
