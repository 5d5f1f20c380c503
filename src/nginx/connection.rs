//! Connections, and the cycle that owns them.

use std::mem::offset_of;
use std::ptr::null_mut;
use std::time::{Duration, UNIX_EPOCH};

use super::log::Log;
use super::sys::{ngx_connection_t, ngx_cycle_t, ngx_event_t};
use super::{Event, prefetch};

const CACHE_LINE: usize = 64;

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

    #[inline]
    pub fn log(self) -> Log {
        // SAFETY: a `Cycle` is live, and so is its log.
        unsafe { Log::from_raw((*self.0).log) }
    }

    #[inline]
    pub fn open_connections(self) -> usize {
        // SAFETY: a `Cycle` is live.
        unsafe { (*self.0).connection_n.saturating_sub((*self.0).free_connection_n) }
    }

    /// Whether `ngx_get_connection` would fail: none is free, and none is idle to be closed.
    #[inline]
    pub fn is_full(self) -> bool {
        // SAFETY: a `Cycle` is live.
        unsafe { (*self.0).free_connection_n == 0 && (*self.0).reusable_connections_n == 0 }
    }

    /// The connection that `ngx_get_connection` will give out next, unless it first frees some.
    pub fn next_connection(self) -> Option<Connection> {
        // SAFETY: a `Cycle` is live.
        Some(unsafe { (*self.0).free_connections }).filter(|next| !next.is_null()).map(Connection)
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

    #[inline]
    pub fn len(self) -> usize {
        self.event_bytes / size_of::<ngx_event_t>()
    }

    #[inline]
    pub fn get(self, index: usize) -> Connection {
        assert!(index < self.len());
        Connection(self.connections.wrapping_add(index))
    }

    /// `None` for the connections that nginx and modules keep elsewhere, such as an eventfd's.
    #[inline]
    pub fn index_of(self, connection: Connection) -> Option<usize> {
        let offset = connection.0.addr().wrapping_sub(self.connections.addr());
        Some(offset / size_of::<ngx_connection_t>()).filter(|&index| index < self.len())
    }

    /// Whether this is the address of a connection's own event. Nothing is read.
    #[inline]
    pub fn owns(self, address: usize) -> bool {
        let offset = |array: *mut ngx_event_t| address.wrapping_sub(array.addr());
        offset(self.reads) < self.event_bytes || offset(self.writes) < self.event_bytes
    }

    /// The index of the connection whose own event has this address, and whether it is the write
    /// event.
    #[inline]
    pub fn locate(self, address: usize) -> Option<(usize, bool)> {
        [(self.reads, false), (self.writes, true)].into_iter().find_map(|(array, is_write)| {
            let offset = address.wrapping_sub(array.addr());
            (offset < self.event_bytes).then_some((offset / size_of::<ngx_event_t>(), is_write))
        })
    }

    #[inline]
    pub fn event(self, index: usize, is_write: bool) -> Event {
        assert!(index < self.len());
        Event(if is_write { self.writes } else { self.reads }.wrapping_add(index))
    }

    /// Starts loading a connection and its read event.
    #[inline]
    pub fn prefetch(self, index: usize) {
        let connection = self.connections.wrapping_add(index);
        for offset in (0..size_of::<ngx_connection_t>()).step_by(CACHE_LINE) {
            prefetch(connection.wrapping_byte_add(offset));
        }
        prefetch(connection.wrapping_byte_add(offset_of!(ngx_connection_t, _bitfield_1)));
        Event(self.reads.wrapping_add(index)).prefetch();
    }
}

/// A connection. Closing one leaves its memory, and its events', in place for the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Connection(pub(super) *mut ngx_connection_t);

macro_rules! fields {
    ($($field:ident: $type:ty,)*) => {$(
        #[inline]
        pub fn $field(self) -> $type {
            // SAFETY: a `Connection` is live.
            unsafe { (*self.0).$field as $type }
        }
    )*};
}

impl Connection {
    /// # Safety
    ///
    /// `connection` is live while the handle is used.
    pub unsafe fn from_raw(connection: *mut ngx_connection_t) -> Connection {
        Connection(connection)
    }

    fields! {
        fd: i32,
        number: u64,
        sent: u64,
        requests: u64,
    }

    pub fn address(self) -> usize {
        self.0.addr()
    }

    #[inline]
    pub fn read(self) -> Event {
        // SAFETY: a `Connection` is live, and a polled one has a read event.
        Event(unsafe { (*self.0).read })
    }

    /// `None` for an eventfd's connection.
    #[inline]
    pub fn write(self) -> Option<Event> {
        // SAFETY: a `Connection` is live, and so is its write event if it has one.
        Some(unsafe { (*self.0).write }).filter(|write| !write.is_null()).map(Event)
    }

    /// Whether the descriptor that a poll reported has been closed since.
    #[inline]
    pub fn is_stale(self, event: Event, instance: bool) -> bool {
        self.fd() == -1 || event.instance() != instance
    }

    /// Whether it is between requests, or in a pool of upstream connections.
    #[inline]
    pub fn is_idle(self) -> bool {
        // SAFETY: a `Connection` is live.
        unsafe { ngx_connection_t::idle_raw(self.0) != 0 }
    }

    /// The address of the listener that accepted it; 0 if this worker opened it.
    #[inline]
    pub fn listener_address(self) -> usize {
        // SAFETY: a `Connection` is live.
        unsafe { (*self.0).listening }.addr()
    }

    /// How long ago its last data came, or it was established if none has. Of datagrams, it
    /// is the one last read. A Unix socket does not know.
    pub fn input_age(self) -> Option<Duration> {
        /// The same number on every architecture that nginx's layouts are checked on.
        const SIOCGSTAMPNS: u32 = 0x8907;

        if let Some(info) = self.option::<libc::tcp_info>(libc::IPPROTO_TCP, libc::TCP_INFO) {
            return Some(Duration::from_millis(info.tcpi_last_data_recv.into()));
        }
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: this request writes one `timespec`.
        let is_known = unsafe { libc::ioctl(self.fd(), SIOCGSTAMPNS as _, &mut time) } == 0;
        let came = UNIX_EPOCH + Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        came.elapsed().ok().filter(|_| is_known)
    }

    /// The size of its receive buffer.
    pub fn receive_buffer(self) -> usize {
        self.option::<libc::c_int>(libc::SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0) as usize
    }

    /// `T` is made of integers.
    fn option<T>(self, level: libc::c_int, name: libc::c_int) -> Option<T> {
        let mut value = std::mem::MaybeUninit::<T>::zeroed();
        let mut len = size_of::<T>() as libc::socklen_t;
        // SAFETY: `value` is `len` writable bytes, and any bytes are a value of the two types used.
        unsafe {
            let result =
                libc::getsockopt(self.fd(), level, name, value.as_mut_ptr().cast(), &mut len);
            (result == 0).then(|| value.assume_init())
        }
    }

    /// Starts loading what a handler of this connection soon touches: its pool, where its log
    /// and its session live, its write event, and its neighbours in the idle list.
    #[inline]
    pub fn prefetch_session(self) {
        /// nginx's default `connection_pool_size`.
        const POOL: usize = 512;

        // SAFETY: a `Connection` is live. The pointers are only prefetched, so may be stale.
        let (pool, idle, write) = unsafe { ((*self.0).pool, (*self.0).queue, (*self.0).write) };
        (0..=POOL).step_by(CACHE_LINE).for_each(|offset| prefetch(pool.wrapping_byte_add(offset)));
        prefetch(idle.prev);
        prefetch(idle.next);
        Event(write).prefetch();
    }
}
