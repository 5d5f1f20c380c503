//! Listening sockets.

use super::sys::ngx_listening_t;
use super::{Connection, Cycle};

/// A listener that this process watches. It lives in the cycle's pool, as long as the process.
#[derive(Clone, Copy)]
pub struct Listener(*mut ngx_listening_t);

impl Cycle {
    /// Every listener of the configuration in order, with `None` for those that this process does
    /// not watch.
    pub fn watched_listeners(self) -> impl Iterator<Item = Option<Listener>> {
        // SAFETY: a `Cycle` is live.
        let array = unsafe { (*self.0).listening };
        (0..array.nelts).map(move |index| {
            let listening = array.elts.cast::<ngx_listening_t>().wrapping_add(index);
            // SAFETY: the index is inside the array.
            (!unsafe { (*listening).connection }.is_null()).then_some(Listener(listening))
        })
    }
}

impl Listener {
    /// How far apart the addresses of a cycle's listeners are.
    pub const STRIDE: usize = size_of::<ngx_listening_t>();

    /// What its connections give as [`Connection::listener_address`].
    pub fn address(self) -> usize {
        self.0.addr()
    }

    /// Once the worker stops listening, this may be closed, or be some other connection.
    pub fn connection(self) -> Connection {
        // SAFETY: a `Listener` is live, and has a connection.
        Connection(unsafe { (*self.0).connection })
    }

    pub fn is_open(self) -> bool {
        let connection = self.connection();
        connection.fd() != -1
            && connection.read().is_accept()
            && connection.listener_address() == self.address()
    }

    pub fn is_datagram(self) -> bool {
        // SAFETY: a `Listener` is live.
        unsafe { (*self.0).type_ == libc::SOCK_DGRAM }
    }

    /// Under `reuseport`, the worker that this socket is for.
    pub fn owner(self) -> Option<usize> {
        // SAFETY: a `Listener` is live.
        unsafe { (ngx_listening_t::reuseport_raw(self.0) != 0).then(|| (*self.0).worker) }
    }

    /// No fewer than the connections or datagrams that can be waiting on it.
    pub fn capacity(self) -> usize {
        /// Less than the kernel charges to a receive buffer for the smallest datagram.
        const DATAGRAM_CHARGE: usize = 512;

        if self.is_datagram() {
            return self.connection().receive_buffer() / DATAGRAM_CHARGE + 1;
        }
        // SAFETY: a `Listener` is live.
        usize::try_from(unsafe { (*self.0).backlog }).unwrap_or(libc::SOMAXCONN as usize) + 1
    }
}
