//! What epoll reports.

use std::ptr::with_exposed_provenance_mut;

use super::Connection;

/// One descriptor's report.
#[derive(Clone, Copy)]
pub struct Ready {
    pub connection: Connection,
    /// The events' `instance` bit when the descriptor was registered.
    pub instance: bool,
    /// `EPOLLIN` and its kin.
    pub events: u32,
}

/// The reports of one `epoll_wait` on nginx's instance.
#[derive(Default)]
pub struct ReadyList(pub(super) Vec<libc::epoll_event>);

impl ReadyList {
    pub const fn new() -> ReadyList {
        ReadyList(Vec::new())
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn swap(&mut self, a: usize, b: usize) {
        self.0.swap(a, b);
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<Ready> {
        let &libc::epoll_event { events, u64: data } = self.0.get(index)?;
        // nginx registers the connection's address with the instance in its lowest bit.
        let connection = Connection(with_exposed_provenance_mut(data as usize & !1));
        Some(Ready { connection, instance: data & 1 != 0, events })
    }
}
