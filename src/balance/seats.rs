//! The memory in which workers show each other their load. All zeros is an empty seat.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// Only `requests` and `requested_at` are written by other workers. Each figure is a hint that
/// stands alone, so none is ordered with another.
#[repr(align(128))]
pub struct Seat {
    /// When the worker last began or ended a poll, with 1 in the lowest bit if it began one.
    state: AtomicU64,
    connections: AtomicU64,
    accepts: AtomicU64,
    /// The listeners that it has been asked to take from, and since when.
    requests: AtomicU64,
    requested_at: AtomicU64,
    pid: AtomicU32,
    process_slot: AtomicU32,
    can_accept: AtomicBool,
    is_saturated: AtomicBool,
}

impl Seat {
    pub fn take(&self, process_slot: u32) {
        self.pid.store(std::process::id(), Relaxed);
        self.process_slot.store(process_slot, Relaxed);
        self.accepts.store(0, Relaxed);
        self.set_saturated(false);
        self.set_can_accept(true);
    }

    pub fn pid(&self) -> u32 {
        self.pid.load(Relaxed)
    }

    pub fn process_slot(&self) -> u32 {
        self.process_slot.load(Relaxed)
    }

    /// Whether the worker is in its poll, and since when it has been or has not.
    pub fn state(&self) -> (bool, u64) {
        let state = self.state.load(Relaxed);
        (state & 1 != 0, state)
    }

    #[inline]
    pub fn set_state(&self, is_polling: bool, now: u64) {
        self.state.store(now & !1 | u64::from(is_polling), Relaxed);
    }

    pub fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    #[inline]
    pub fn set_connections(&self, connections: u64) {
        self.connections.store(connections, Relaxed);
    }

    pub fn accepts(&self) -> u64 {
        self.accepts.load(Relaxed)
    }

    pub fn count_accept(&self) {
        self.accepts.store(self.accepts() + 1, Relaxed);
    }

    pub fn can_accept(&self) -> bool {
        self.can_accept.load(Relaxed)
    }

    pub fn set_can_accept(&self, can_accept: bool) {
        self.can_accept.store(can_accept, Relaxed);
    }

    pub fn is_saturated(&self) -> bool {
        self.is_saturated.load(Relaxed)
    }

    pub fn set_saturated(&self, is_saturated: bool) {
        self.is_saturated.store(is_saturated, Relaxed);
    }

    /// Returns whether this is the first request since the worker last took them. Only that one
    /// needs to wake it, so messages cannot pile up for a worker that is stopped.
    pub fn request(&self, listeners: u64, now: u64) -> bool {
        if self.requests.load(Acquire) == 0 {
            self.requested_at.store(now, Relaxed);
        }
        self.requests.fetch_or(listeners, AcqRel) == 0
    }

    pub fn unanswered_since(&self) -> Option<u64> {
        (self.requests.load(Acquire) != 0).then(|| self.requested_at.load(Relaxed))
    }

    #[inline]
    pub fn take_requests(&self) -> u64 {
        if self.requests.load(Relaxed) == 0 { 0 } else { self.requests.swap(0, AcqRel) }
    }
}

/// Seats that processes forked from now on share.
pub fn map(count: usize) -> io::Result<&'static [Seat]> {
    if count == 0 {
        return Ok(&[]);
    }
    let (size, access) = (count * size_of::<Seat>(), libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: a new anonymous mapping disturbs nothing.
    let memory = unsafe {
        libc::mmap(
            std::ptr::null_mut(),
            size,
            access,
            libc::MAP_SHARED | libc::MAP_ANONYMOUS,
            -1,
            0,
        )
    };
    if memory == libc::MAP_FAILED {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is page-aligned and zeroed, and a seat is all atomics.
    Ok(unsafe { std::slice::from_raw_parts(memory.cast(), count) })
}

/// # Safety
///
/// They came from [`map`], and this process does not use them again.
pub unsafe fn unmap(seats: *const [Seat]) {
    if !seats.is_empty() {
        // SAFETY: the caller's promise.
        unsafe { libc::munmap(seats.cast_mut().cast(), seats.len() * size_of::<Seat>()) };
    }
}
