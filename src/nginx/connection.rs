//! Connections, and the cycle that owns them.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr::null_mut;

use super::log::Log;
use super::sys::{ngx_connection_t, ngx_cycle_t, ngx_event_t};
use super::{Event, Msec, prefetch};

/// A cycle.
#[derive(Clone, Copy)]
pub struct Cycle(pub(super) *mut ngx_cycle_t);

impl Cycle {
    /// # Safety
    ///
    /// `cycle` is live while the handle is used.
    pub unsafe fn from_raw(cycle: *mut ngx_cycle_t) -> Cycle {
        Cycle(cycle)
    }

    #[inline(always)]
    pub fn log(self) -> Log {
        // SAFETY: a `Cycle` is live, and so is its log.
        unsafe { Log::from_raw((*self.0).log) }
    }

    pub fn open_connections(self) -> usize {
        // SAFETY: a `Cycle` is live.
        unsafe { (*self.0).connection_n.saturating_sub((*self.0).free_connection_n) }
    }

    pub fn connections(self) -> ConnectionTable {
        // SAFETY: a `Cycle` is live.
        let cycle = unsafe { &*self.0 };
        ConnectionTable {
            connections: cycle.connections,
            reads: cycle.read_events,
            writes: cycle.write_events,
            event_bytes: cycle.connection_n * size_of::<ngx_event_t>(),
        }
    }
}

/// A worker's arrays of connections and of their events. nginx never frees them.
#[derive(Clone, Copy)]
pub struct ConnectionTable {
    connections: *mut ngx_connection_t,
    reads: *mut ngx_event_t,
    writes: *mut ngx_event_t,
    event_bytes: usize,
}

impl ConnectionTable {
    pub const EMPTY: ConnectionTable = ConnectionTable {
        connections: null_mut(),
        reads: null_mut(),
        writes: null_mut(),
        event_bytes: 0,
    };

    pub fn len(self) -> usize {
        self.event_bytes / size_of::<ngx_event_t>()
    }

    pub fn get(self, index: usize) -> Connection {
        assert!(index < self.len());
        Connection(self.connections.wrapping_add(index))
    }

    /// `None` for the connections that nginx and modules keep elsewhere, such as an eventfd's.
    #[inline(always)]
    pub fn index_of(self, connection: Connection) -> Option<usize> {
        let offset = connection.0.addr().wrapping_sub(self.connections.addr());
        Some(offset / size_of::<ngx_connection_t>()).filter(|&index| index < self.len())
    }

    /// Whether this is a connection's own event, by its address alone: `data` may be anything.
    #[inline(always)]
    pub fn owns(self, event: Event) -> bool {
        self.offset_of(event) < self.event_bytes
    }

    /// The addresses from the start of one array of events to the end of the other.
    pub fn span(self) -> Range<usize> {
        let (reads, writes) = (self.reads.addr(), self.writes.addr());
        reads.min(writes)..reads.max(writes) + self.event_bytes
    }

    /// The connection whose own event this is.
    pub fn connection_of(self, event: Event) -> Option<Connection> {
        self.owns(event).then(|| self.get(self.offset_of(event) / size_of::<ngx_event_t>()))
    }

    #[inline(always)]
    fn offset_of(self, event: Event) -> usize {
        let from = |array: *mut ngx_event_t| event.address().wrapping_sub(array.addr());
        from(self.reads).min(from(self.writes))
    }

    /// Starts loading a connection and its read event.
    #[inline(always)]
    pub fn prefetch(self, connection: Connection) {
        for offset in (0..size_of::<ngx_connection_t>()).step_by(64) {
            prefetch(connection.0.wrapping_byte_add(offset));
        }
        prefetch(connection.0.wrapping_byte_add(offset_of!(ngx_connection_t, _bitfield_1)));
        if let Some(index) = self.index_of(connection) {
            Event(self.reads.wrapping_add(index)).prefetch();
        }
    }
}

/// A connection. Closing one leaves its memory, and its events', in place for the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Connection(pub(super) *mut ngx_connection_t);

macro_rules! fields {
    ($($field:ident: $type:ty,)*) => {$(
        #[inline(always)]
        pub fn $field(self) -> $type {
            // SAFETY: a `Connection` is live.
            unsafe { (*self.0).$field as $type }
        }
    )*};
}

impl Connection {
    fields! {
        fd: i32,
        number: u64,
        start_time: Msec,
    }

    pub fn address(self) -> usize {
        self.0.addr()
    }

    #[inline(always)]
    pub fn read(self) -> Event {
        // SAFETY: a `Connection` is live, and a polled one has a read event.
        Event(unsafe { (*self.0).read })
    }

    /// Only for a connection reported writable: an eventfd's has no write event.
    #[inline(always)]
    pub fn write(self) -> Event {
        // SAFETY: a `Connection` is live.
        Event(unsafe { (*self.0).write })
    }

    /// Whether the descriptor that a poll reported has been closed since.
    #[inline(always)]
    pub fn is_stale(self, event: Event, instance: bool) -> bool {
        self.fd() == -1 || event.instance() != instance
    }

    #[inline(always)]
    pub fn is_reusable(self) -> bool {
        // SAFETY: a `Connection` is live.
        unsafe { ngx_connection_t::reusable_raw(self.0) != 0 }
    }

    /// Whether a client opened it, as opposed to this worker.
    #[inline(always)]
    pub fn is_accepted(self) -> bool {
        // SAFETY: a `Connection` is live.
        unsafe { !(*self.0).listening.is_null() }
    }

    pub fn is_datagram(self) -> bool {
        // SAFETY: a `Connection` is live.
        unsafe { (*self.0).type_ == libc::SOCK_DGRAM }
    }

    /// Whether this listener is the worker's own, and so outside the accept mutex.
    pub fn is_reuseport(self) -> bool {
        // SAFETY: a `Connection` is live, and so is its listener if it has one.
        unsafe { (*self.0).listening.as_ref() }.is_some_and(|ls| ls.reuseport() != 0)
    }

    /// No fewer than the connections or datagrams that can be waiting on this listener.
    pub fn queue_capacity(self) -> usize {
        /// Less than the kernel charges to a receive buffer for the smallest datagram.
        const DATAGRAM_CHARGE: usize = 256;

        if !self.is_datagram() {
            // SAFETY: a `Connection` is live, and so is its listener if it has one.
            let backlog = unsafe { (*self.0).listening.as_ref() }.map_or(0, |ls| ls.backlog);
            return usize::try_from(backlog).unwrap_or(libc::SOMAXCONN as usize) + 1;
        }
        let mut bytes: libc::c_int = 0;
        let mut len = size_of_val(&bytes) as libc::socklen_t;
        let value = (&raw mut bytes).cast();
        // SAFETY: `value` points at `len` writable bytes. On failure it stays 0.
        unsafe { libc::getsockopt(self.fd(), libc::SOL_SOCKET, libc::SO_RCVBUF, value, &mut len) };
        bytes as usize / DATAGRAM_CHARGE + 1
    }

    /// Asks the kernel whether this listener has input now.
    pub fn has_input(self) -> bool {
        let mut request = libc::pollfd { fd: self.fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to the one request that the count says.
        unsafe { libc::poll(&mut request, 1, 0) };
        request.revents & libc::POLLIN != 0
    }

    /// Starts loading what a handler of this connection soon touches: its pool, where its log
    /// and its session live, its write event, and its neighbours in the timer and idle lists.
    #[inline(always)]
    pub fn prefetch_session(self) {
        /// nginx's default `connection_pool_size`.
        const POOL: usize = 512;

        let timer = self.read().timer().link();
        // SAFETY: a `Connection` is live. The pointers are only prefetched, so may be stale.
        let (pool, idle) = unsafe { ((*self.0).pool, (*self.0).queue) };
        (0..=POOL).step_by(64).for_each(|offset| prefetch(pool.wrapping_byte_add(offset)));
        [timer.prev().0, timer.next().0, idle.prev, idle.next]
            .into_iter()
            .for_each(|link| prefetch(link));
        self.write().prefetch();
    }
}
