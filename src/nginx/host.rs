//! The table through which the library reaches its host. It imports no nginx symbol.
#![allow(non_camel_case_types)]

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_int};

use libc::{epoll_event, timespec};

use super::layout::{self, ngx_evcore_field_t};
use super::log::{EMERG, log};
use super::sys::*;
use super::{Cycle, Global, Msec, Queue, ReadyList};

/// What the timers need from the program that hosts them. Every address must stay valid for
/// the life of the process. `ngx_evcore_describe_host()` fills in all but `log` and `event_loop`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ngx_evcore_host_t {
    /// `NGX_EVCORE_VERSION`. This field and the next stay first in every version.
    pub version: *const c_char,
    /// Writes one line. A null `log` means the process's own.
    pub log: Option<
        unsafe extern "C" fn(
            level: ngx_uint_t,
            log: *mut ngx_log_t,
            err: c_int,
            text: *const u8,
            len: usize,
        ),
    >,
    /// The layouts, as the host's compiler sees them.
    pub fields: *const ngx_evcore_field_t,
    /// How many there are.
    pub nfields: usize,
    /// `&ngx_current_msec`
    pub current_msec: *const ngx_msec_t,
    /// `&ngx_event_timer_rbtree`
    pub timer_tree: *mut ngx_rbtree_t,
    /// `ngx_rbtree_insert`
    pub tree_insert:
        Option<unsafe extern "C" fn(tree: *mut ngx_rbtree_t, node: *mut ngx_rbtree_node_t)>,
    /// `ngx_rbtree_delete`
    pub tree_delete:
        Option<unsafe extern "C" fn(tree: *mut ngx_rbtree_t, node: *mut ngx_rbtree_node_t)>,
    /// `ngx_rbtree_next`
    pub tree_next: Option<
        unsafe extern "C" fn(
            tree: *mut ngx_rbtree_t,
            node: *mut ngx_rbtree_node_t,
        ) -> *mut ngx_rbtree_node_t,
    >,
    /// `ngx_rbtree_insert_timer_value`
    pub tree_place: ngx_rbtree_insert_pt,
    /// The rest of nginx; null in a program that hosts only the timers.
    pub event_loop: *const ngx_evcore_loop_t,
}

/// What the event loop needs from nginx. A field is named after the variable or function that
/// it points to, and may be null only where it says so.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ngx_evcore_loop_t {
    pub clock_gettime: unsafe extern "C" fn(clock: c_int, time: *mut timespec) -> c_int,
    pub time_update: unsafe extern "C" fn(),
    pub event_timer_alarm: *mut c_int,
    pub quit: *const c_int,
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
    /// `epoll_events` while the method is epoll, unwrapped by any module; otherwise 0.
    pub epoll_events: unsafe extern "C" fn() -> ngx_uint_t,
    /// `epoll_wait` on nginx's instance.
    pub epoll_wait:
        unsafe extern "C" fn(list: *mut epoll_event, size: c_int, timeout: c_int) -> c_int,
}

pub type Host = ngx_evcore_host_t;

/// The clock until a host is attached.
static NO_CLOCK: Msec = 0;

static HOST: Global<UnsafeCell<Host>> = Global(UnsafeCell::new(Host {
    current_msec: &NO_CLOCK,
    // SAFETY: every field is an integer, a raw pointer or an optional function.
    ..unsafe { std::mem::zeroed() }
}));

#[inline(always)]
pub fn host() -> Host {
    // SAFETY: only `attach` writes it, on this same thread.
    unsafe { *HOST.get() }
}

/// Checks the table and keeps a copy, or logs why it cannot be used.
///
/// # Safety
///
/// `table` starts as every version's does. If it is of this version, it is as documented.
pub unsafe fn attach(table: *const Host) -> bool {
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    // SAFETY: the caller's promise covers the first two fields; no reference to `HOST` exists.
    let version = unsafe {
        (*HOST.get()).log = (*table).log;
        CStr::from_ptr((*table).version).to_string_lossy()
    };
    let problem = if version == VERSION {
        // SAFETY: the table is of this version, so the caller's promise covers all of it.
        unsafe { problem_with(&*table) }
    } else {
        Some(format!("nginx was built for version {version} and the library is {VERSION}"))
    };
    match &problem {
        Some(problem) => log!(
            EMERG,
            "libngx_evcore.so was built for another nginx: {problem}; to rebuild it, run \
             \"./configure --with-evcore=DIR\" and \"make\" in this nginx's source tree"
        ),
        // SAFETY: as above.
        None => unsafe { *HOST.get() = *table },
    }
    problem.is_none()
}

/// # Safety
///
/// `fields` is null or points at `nfields` fields, each named by a C string.
unsafe fn problem_with(table: &Host) -> Option<String> {
    let required = [
        ("fields", !table.fields.is_null()),
        ("current_msec", !table.current_msec.is_null()),
        ("timer_tree", !table.timer_tree.is_null()),
        ("tree_insert", table.tree_insert.is_some()),
        ("tree_delete", table.tree_delete.is_some()),
        ("tree_next", table.tree_next.is_some()),
        ("tree_place", table.tree_place.is_some()),
    ];
    match required.iter().find(|(_, given)| !given) {
        Some((name, _)) => Some(format!("the host table has no {name}")),
        // SAFETY: the caller's promise.
        None => unsafe {
            layout::first_difference(std::slice::from_raw_parts(table.fields, table.nfields))
        },
    }
}

impl Host {
    /// nginx's cached clock.
    #[inline(always)]
    pub(crate) fn now(self) -> Msec {
        // SAFETY: it points at `NO_CLOCK` or at the host's clock, which is volatile in C.
        unsafe { self.current_msec.read_volatile() }
    }

    pub(crate) fn has_event_loop(self) -> bool {
        !self.event_loop.is_null()
    }

    #[inline(always)]
    pub(crate) fn event_loop(self) -> LoopHost {
        // SAFETY: `attach` was promised null or a table that lives as long as the process.
        LoopHost(unsafe { self.event_loop.as_ref() }.expect("the host table has no event loop"))
    }
}

/// The event loop's part of the table, behind safe methods.
#[derive(Clone, Copy)]
pub struct LoopHost(&'static ngx_evcore_loop_t);

macro_rules! variables {
    ($($name:ident: $type:ty,)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> $type {
            // SAFETY: `attach` was promised a valid address. Signal handlers write some of these.
            unsafe { self.0.$name.read_volatile() }
        }
    )*};
}

macro_rules! queues {
    ($($name:ident),*; $($optional:ident),*) => {
        $(
            #[inline(always)]
            pub fn $name(self) -> Queue {
                // SAFETY: `attach` was promised a queue, and nginx initialises it before the loop.
                unsafe { Queue::from_raw(self.0.$name) }
            }
        )*
        $(
            #[inline(always)]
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
        quit: c_int,
        exiting: usize,
        event_flags: usize,
        use_accept_mutex: usize,
        accept_mutex_held: usize,
        accept_mutex_delay: Msec,
        accept_disabled: isize,
    }

    queues!(posted_events, posted_accept_events, posted_next_events; posted_delayed_events, posted_commit);

    /// The time that nginx's clock is a cached copy of, in nanoseconds.
    #[inline(always)]
    pub fn monotonic_ns(self) -> u64 {
        self.clock_ns(libc::CLOCK_MONOTONIC)
    }

    /// The same as of the kernel's last tick, and several times cheaper.
    #[inline(always)]
    pub fn coarse_msec(self) -> Msec {
        let time = self.clock(libc::CLOCK_MONOTONIC_COARSE);
        (time.tv_sec as Msec)
            .wrapping_mul(1000)
            .wrapping_add((time.tv_nsec as u32 / 1_000_000) as Msec)
    }

    /// This thread's CPU time. It costs a system call.
    pub fn cpu_ns(self) -> u64 {
        self.clock_ns(libc::CLOCK_THREAD_CPUTIME_ID)
    }

    #[inline(always)]
    fn clock_ns(self, clock: libc::clockid_t) -> u64 {
        let time = self.clock(clock);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    #[inline(always)]
    fn clock(self, clock: libc::clockid_t) -> timespec {
        let mut time = timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is writable. Linux has all three clocks, so the call cannot fail.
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

    /// Whether the event method stops at a list's worth of reports, as poll and select do not.
    pub fn reports_are_bounded(self) -> bool {
        self.event_flags() & NGX_USE_EPOLL_EVENT as usize != 0
    }

    #[inline(always)]
    pub fn epoll_events(self) -> usize {
        // SAFETY: it only reads two of nginx's variables.
        unsafe { (self.0.epoll_events)() }
    }

    /// Replaces the list's contents with up to `room` reports, or returns `errno`.
    #[inline(always)]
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
