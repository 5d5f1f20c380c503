//! The accept queues of a cycle's listening sockets.

use super::Cycle;
use super::sys::ngx_listening_t;

/// One socket's queue of connections that no worker has accepted yet.
#[derive(Debug)]
pub struct AcceptQueue {
    pub address: String,
    /// The worker whose socket it is, under `reuseport`.
    pub slot: Option<usize>,
    pub length: u32,
    /// The length beyond which the kernel drops new connections.
    pub limit: u32,
}

/// Those of the TCP sockets. Every worker has every other's sockets open.
pub fn accept_queues(cycle: Cycle) -> Vec<AcceptQueue> {
    // SAFETY: a `Cycle` is live.
    let array = unsafe { (*cycle.0).listening };
    let queue = |index| {
        // SAFETY: the array holds `nelts` listeners, and no handler runs while this one is borrowed.
        let listener = unsafe { &*array.elts.cast::<ngx_listening_t>().add(index) };
        let info = tcp_info(listener.fd)?;
        // SAFETY: nginx gives every listener the text of its address, in the cycle's pool.
        let address =
            unsafe { std::slice::from_raw_parts(listener.addr_text.data, listener.addr_text.len) };
        Some(AcceptQueue {
            address: String::from_utf8_lossy(address).into_owned(),
            slot: (listener.reuseport() != 0).then_some(listener.worker),
            // On a listening socket the kernel puts the queue's figures in these two fields.
            length: info.tcpi_unacked,
            limit: info.tcpi_sacked,
        })
    };
    (0..array.nelts).filter_map(queue).collect()
}

fn tcp_info(fd: libc::c_int) -> Option<libc::tcp_info> {
    // SAFETY: it is made of integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let (value, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
    // SAFETY: `value` points at `len` writable bytes.
    let result =
        unsafe { libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut len) };
    (result == 0).then_some(info)
}
