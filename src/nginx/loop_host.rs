//! The part of the host table that the event loop needs.
#![allow(non_camel_case_types)]

use std::ffi::c_int;

use libc::{epoll_event, timespec};

use super::sys::*;
use super::{Connection, Cycle, Msec, Queue, ReadyList};

/// What the event loop needs from nginx. A field is named after the variable or function that
/// it points to, and may be null only where it says so.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ngx_evcore_loop_t {
    pub clock_gettime: unsafe extern "C" fn(clock: c_int, time: *mut timespec) -> c_int,
    pub time_update: unsafe extern "C" fn(),
    pub event_timer_alarm: *mut c_int,
    pub quit: *mut c_int,
    /// Where the signal handler leaves `ngx_quit`, for the loop to pass on when it is ready.
    pub quit_signalled: *mut c_int,
    pub exiting: *const ngx_uint_t,

    pub posted_events: *mut ngx_queue_t,
    pub posted_accept_events: *mut ngx_queue_t,
    pub posted_next_events: *mut ngx_queue_t,
    /// OpenResty's queue, or null.
    pub posted_delayed_events: *mut ngx_queue_t,
    /// Tengine's queue, or null.
    pub posted_commit: *mut ngx_queue_t,

    pub use_accept_mutex: *const ngx_uint_t,
    pub accept_mutex_held: *const ngx_uint_t,
    pub accept_mutex_delay: *const ngx_msec_t,
    pub accept_disabled: *mut ngx_int_t,
    pub trylock_accept_mutex: unsafe extern "C" fn(cycle: *mut ngx_cycle_t) -> ngx_int_t,
    pub unlock_accept_mutex: unsafe extern "C" fn(),

    pub event_flags: *const ngx_uint_t,
    /// The event method's own poll and dispatch.
    pub process_events: unsafe extern "C" fn(
        cycle: *mut ngx_cycle_t,
        timer: ngx_msec_t,
        flags: ngx_uint_t,
    ) -> ngx_int_t,
    /// Whether the method is epoll, as nginx has it and unwrapped by any module.
    pub is_plain_epoll: unsafe extern "C" fn() -> ngx_uint_t,
    /// `epoll_wait` on nginx's instance.
    pub epoll_wait:
        unsafe extern "C" fn(list: *mut epoll_event, size: c_int, timeout: c_int) -> c_int,
    /// Adds a listener to the poll, or takes it out.
    pub watch_listener: unsafe extern "C" fn(c: *mut ngx_connection_t, on: ngx_uint_t),
    /// Wakes another worker by its place in `ngx_processes`. Returns `NGX_OK` if it could.
    pub wake_worker: unsafe extern "C" fn(process_slot: ngx_int_t, pid: c_int) -> ngx_int_t,
}

/// The event loop's part of the table, behind safe methods.
#[derive(Clone, Copy)]
pub struct LoopHost(pub(super) &'static ngx_evcore_loop_t);

macro_rules! variables {
    ($($name:ident: $type:ty,)*) => {$(
        #[inline]
        pub fn $name(self) -> $type {
            // SAFETY: `attach` was promised a valid address. Signal handlers write some of these.
            unsafe { self.0.$name.read_volatile() }
        }
    )*};
}

macro_rules! queues {
    ($($name:ident),*; $($optional:ident),*) => {
        $(
            #[inline]
            pub fn $name(self) -> Queue {
                // SAFETY: `attach` was promised a queue, and nginx initialises it before the loop.
                unsafe { Queue::from_raw(self.0.$name) }
            }
        )*
        $(
            #[inline]
            pub fn $optional(self) -> Option<Queue> {
                // SAFETY: as for the others, where the host has it.
                (!self.0.$optional.is_null()).then(|| unsafe { Queue::from_raw(self.0.$optional) })
            }
        )*
    };
}

impl LoopHost {
    variables! {
        event_timer_alarm: c_int,
        exiting: usize,
        event_flags: usize,
        use_accept_mutex: usize,
        accept_mutex_held: usize,
        accept_mutex_delay: Msec,
        accept_disabled: isize,
    }

    queues!(posted_events, posted_accept_events, posted_next_events; posted_delayed_events, posted_commit);

    /// The time that nginx's clock is a cached copy of, in nanoseconds.
    #[inline]
    pub fn monotonic_ns(self) -> u64 {
        self.clock_ns(libc::CLOCK_MONOTONIC)
    }

    pub fn monotonic_msec(self) -> Msec {
        (self.monotonic_ns() / 1_000_000) as Msec
    }

    #[inline]
    fn clock_ns(self, clock: libc::clockid_t) -> u64 {
        let time = self.clock(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline]
    fn clock(self, clock: libc::clockid_t) -> timespec {
        let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable. Linux has both clocks, so the call cannot fail.
        unsafe { (self.0.clock_gettime)(clock, &mut time) };
        time
    }

    pub fn time_update(self) {
        // SAFETY: nginx allows it at any time.
        unsafe { (self.0.time_update)() }
    }

    pub fn clear_timer_alarm(self) {
        // SAFETY: `attach` was promised a valid address.
        unsafe { self.0.event_timer_alarm.write_volatile(0) }
    }

    /// Whether the process has been told to quit since the last call. nginx no longer knows.
    #[inline]
    pub fn take_quit(self) -> bool {
        // SAFETY: `attach` was promised valid addresses. A signal between the read and the write
        // only repeats what the read saw.
        let take = |flag: *mut c_int| unsafe {
            flag.read_volatile() != 0 && {
                flag.write_volatile(0);
                true
            }
        };
        take(self.0.quit) | take(self.0.quit_signalled)
    }

    pub fn set_quit(self) {
        // SAFETY: `attach` was promised a valid address.
        unsafe { self.0.quit.write_volatile(1) }
    }

    pub fn watch_listener(self, listener: Connection, on: bool) {
        // SAFETY: a `Connection` is live, and the call runs no handler.
        unsafe { (self.0.watch_listener)(listener.0, on.into()) }
    }

    pub fn wake_worker(self, process_slot: u32, pid: u32) -> bool {
        // SAFETY: it checks both against nginx's table of processes.
        unsafe { (self.0.wake_worker)(process_slot as isize, pid as c_int) == NGX_OK as isize }
    }

    #[inline]
    pub fn set_accept_disabled(self, value: isize) {
        // SAFETY: `attach` was promised a valid address.
        unsafe { *self.0.accept_disabled = value }
    }

    /// False on an error; otherwise `accept_mutex_held` has the outcome.
    pub fn trylock_accept_mutex(self, cycle: Cycle) -> bool {
        // SAFETY: the cycle is live.
        unsafe { (self.0.trylock_accept_mutex)(cycle.0) != NGX_ERROR as isize }
    }

    pub fn unlock_accept_mutex(self) {
        // SAFETY: nginx's unlock does nothing unless this process is the owner.
        unsafe { (self.0.unlock_accept_mutex)() }
    }

    /// Whether the event method returned `NGX_OK`.
    pub fn process_events(self, cycle: Cycle, timeout: Msec, flags: u32) -> bool {
        // SAFETY: the cycle is live, and the library holds no exclusive reference.
        unsafe { (self.0.process_events)(cycle.0, timeout, flags as usize) == NGX_OK as isize }
    }

    #[inline]
    pub fn is_plain_epoll(self) -> bool {
        // SAFETY: it only compares two of nginx's variables.
        unsafe { (self.0.is_plain_epoll)() != 0 }
    }

    /// Replaces the list's contents with up to `room` reports, or returns `errno`.
    #[inline]
    pub fn epoll_wait(self, list: &mut ReadyList, room: usize, timeout: Msec) -> Result<(), c_int> {
        let list = &mut list.0;
        list.clear();
        list.reserve(room);
        // SAFETY: the list has room for `room` reports.
        let count =
            unsafe { (self.0.epoll_wait)(list.as_mut_ptr(), room as c_int, timeout as c_int) };
        let Ok(count) = usize::try_from(count) else {
            return Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(0));
        };
        // SAFETY: the kernel wrote that many, and no more than `room`.
        unsafe { list.set_len(count) };
        Ok(())
    }
}
