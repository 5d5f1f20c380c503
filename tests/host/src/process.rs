//! Starting a simulated worker, and the calls that concern all of it.

use std::cell::{Cell, RefCell};
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use ngx_evcore::exports::*;
use ngx_evcore::nginx::ngx_evcore_host_t;
use ngx_evcore::nginx::sys::*;

use crate::{Ev, c, events, kernel};

pub const CONNECTIONS: usize = 1100;
pub const INFINITE: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// Whether nginx's own C runs the simulation.
    pub stock: bool,
    pub prompt: bool,
    pub tree: bool,
    pub timer_resolution: usize,
    /// False for a method that posts every event, as poll and select do.
    pub epoll: bool,
    /// With `epoll` false: whether the method is an epoll all the same, which a module has wrapped.
    pub wrapped: bool,
    pub epoll_events: usize,
    pub accept_mutex: bool,
    /// nginx's clock at the start.
    pub now: usize,
}

impl Config {
    pub const PROMPT: Config = Config {
        stock: false,
        prompt: true,
        tree: false,
        timer_resolution: 0,
        epoll: true,
        wrapped: false,
        epoll_events: 512,
        accept_mutex: false,
        now: 1_000_000,
    };
    pub const STOCK: Config = Config { stock: true, prompt: false, ..Config::PROMPT };
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Posted {
    Now,
    Accept,
    Next,
    /// OpenResty's.
    Delayed,
    /// A module's own.
    Private,
}

struct Memory {
    cycle: ngx_cycle_t,
    log: ngx_log_t,
    private: ngx_queue_t,
    connections: [ngx_connection_t; CONNECTIONS],
    reads: [ngx_event_t; CONNECTIONS],
    writes: [ngx_event_t; CONNECTIONS],
}

// SAFETY: nginx's structures are plain data, for which zero is a value.
static mut MEMORY: Memory = unsafe { zeroed() };
static LOCK: Mutex<()> = Mutex::new(());

thread_local! {
    static STOCK: Cell<bool> = const { Cell::new(false) };
    static LOG: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// The right to use the simulation. Every `unsafe` block in this crate rests on it: the statics
/// of the C and of the library are this thread's alone, and events live until they are freed.
pub struct Sim(#[allow(dead_code)] MutexGuard<'static, ()>);

impl Sim {
    pub fn start(config: Config) -> Sim {
        let sim = Sim(LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner()));
        STOCK.set(config.stock);
        kernel::reset(config);
        let settings = ngx_evcore_settings_t {
            prompt: config.prompt.into(),
            rbtree: config.tree.into(),
            timer_resolution: config.timer_resolution,
            stall_threshold: 0,
            slot: -1,
        };
        // SAFETY: see `Sim`.
        unsafe {
            MEMORY.cycle.log = &raw mut MEMORY.log;
            MEMORY.cycle.connection_n = CONNECTIONS;
            MEMORY.cycle.connections = (&raw mut MEMORY.connections).cast();
            MEMORY.cycle.read_events = (&raw mut MEMORY.reads).cast();
            MEMORY.cycle.write_events = (&raw mut MEMORY.writes).cast();
            for posted in
                [Posted::Now, Posted::Accept, Posted::Next, Posted::Delayed, Posted::Private]
            {
                *queue(posted) = ngx_queue_t { prev: queue(posted), next: queue(posted) };
            }
            c::ngx_quit = 0;
            c::ngx_timer_resolution = config.timer_resolution;
            c::sim_always_posts = (!config.epoll).into();
            c::sim_event_flags =
                if config.epoll || config.wrapped { NGX_USE_EPOLL_EVENT as usize } else { 0 };
            c::nevents = config.epoll_events;

            assert_eq!(ngx_evcore_attach(c::sim_host()), 0, "{:?}", take_log());
            if config.stock {
                c::stock_timer_init(null_mut());
            } else {
                ngx_event_timer_init(null_mut());
                ngx_evcore_start(cycle(), &settings);
            }
        }
        take_log();
        sim
    }

    /// Attaches a host table that `change` has spoiled, and returns the result and the log.
    pub fn attach_changed(
        &self,
        change: impl FnOnce(&mut ngx_evcore_host_t),
    ) -> (isize, Vec<String>) {
        // SAFETY: see `Sim`.
        unsafe {
            let host = c::sim_host();
            change(&mut *host);
            (ngx_evcore_attach(host), take_log())
        }
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        events::free_all();
    }
}

pub(crate) fn is_stock() -> bool {
    STOCK.get()
}

pub(crate) fn cycle() -> *mut ngx_cycle_t {
    // SAFETY: see `Sim`.
    unsafe { &raw mut MEMORY.cycle }
}

pub(crate) fn queue(posted: Posted) -> *mut ngx_queue_t {
    match posted {
        Posted::Now => &raw mut c::ngx_posted_events,
        Posted::Accept => &raw mut c::ngx_posted_accept_events,
        Posted::Next => &raw mut c::ngx_posted_next_events,
        Posted::Delayed => &raw mut c::sim_delayed_events,
        // SAFETY: see `Sim`.
        Posted::Private => unsafe { &raw mut MEMORY.private },
    }
}

macro_rules! either {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? = $stock:ident | $ours:ident($($value:expr),*);)*) => {$(
        pub fn $name($($arg: $type),*) $(-> $result)? {
            // SAFETY: see `Sim`.
            unsafe { if is_stock() { c::$stock($($value),*) } else { $ours($($value),*) } }
        }
    )*};
}

either! {
    fn timer_init() -> isize = stock_timer_init | ngx_event_timer_init(null_mut());
    fn find() -> usize = stock_find_timer | ngx_event_find_timer();
    fn expire() = stock_expire_timers | ngx_event_expire_timers();
    fn no_timers_left() -> isize = stock_no_timers_left | ngx_event_no_timers_left();
    fn process(posted: Posted) = stock_process_posted | ngx_event_process_posted(cycle(), queue(posted));
    fn move_next() = stock_move_posted_next | ngx_event_move_posted_next(cycle());
    fn iterate() = stock_process_events_and_timers | ngx_process_events_and_timers(cycle());
}

/// Iterates until the clock has moved on by `msec`.
pub fn run_for(msec: u64) {
    let end = kernel::stop_after(msec);
    for _ in 0..10_000_000 {
        if kernel::micros() >= end {
            return;
        }
        iterate();
    }
    panic!("the loop spins without the clock moving");
}

pub fn should_yield() -> bool {
    // SAFETY: see `Sim`.
    !is_stock() && unsafe { ngx_evcore_should_yield() } != 0
}

pub fn loop_lag() -> usize {
    // SAFETY: see `Sim`.
    unsafe { ngx_evcore_loop_lag() }
}

pub fn signal_quit() {
    // SAFETY: see `Sim`.
    unsafe { c::ngx_quit = 1 }
}

/// What `ngx_close_idle_connections` does first.
pub fn use_rbtree() {
    if !is_stock() {
        // SAFETY: see `Sim`.
        unsafe { ngx_evcore_use_rbtree() }
    }
}

/// The timers in the exported tree, in order, found as a module that walks it would find them.
pub fn walk_tree() -> Vec<Ev> {
    fn walk(node: *mut ngx_rbtree_node_t, parent: *mut ngx_rbtree_node_t, found: &mut Vec<Ev>) {
        // SAFETY: see `Sim`.
        unsafe {
            if node != c::ngx_event_timer_rbtree.sentinel {
                assert!(parent.is_null() || (*node).parent == parent);
                walk((*node).left, node, found);
                found.push(Ev(node.byte_sub(std::mem::offset_of!(ngx_event_t, timer)).cast()));
                walk((*node).right, node, found);
            }
        }
    }
    let mut found = Vec::new();
    // SAFETY: see `Sim`.
    walk(unsafe { c::ngx_event_timer_rbtree.root }, null_mut(), &mut found);
    found
}

/// The lines that the library has logged since the last call.
pub fn take_log() -> Vec<String> {
    LOG.take()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_log(_: usize, _: *mut ngx_log_t, _: i32, text: *const u8, len: usize) {
    // SAFETY: the library passes `len` readable bytes.
    let text = unsafe { std::slice::from_raw_parts(text, len) };
    LOG.with_borrow_mut(|log| log.push(String::from_utf8_lossy(text).into_owned()));
}
