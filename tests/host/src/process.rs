//! Starting a simulated worker, and the calls that concern all of it.

use std::cell::{Cell, RefCell};
use std::mem::zeroed;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard};

use ngx_evcore::exports::*;
use ngx_evcore::nginx::ngx_evcore_host_t;
use ngx_evcore::nginx::sys::*;

use crate::{Ev, c, connections, events, kernel};

pub const INFINITE: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Form {
    /// nginx's own C, with no library.
    Stock,
    Patched,
    /// nginx's own C, with the library loaded into it.
    Module,
}

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub form: Form,
    pub prompt: bool,
    pub tree: bool,
    pub ledger: bool,
    pub timer_resolution: usize,
    /// False for a method that posts every event, as poll and select do.
    pub epoll: bool,
    /// With `epoll` false: whether the method is an epoll all the same, which a module has wrapped.
    pub wrapped: bool,
    pub epoll_events: usize,
    pub accept_mutex: bool,
    pub multi_accept: bool,
    pub connections: usize,
    /// nginx's clock at the start. From 2^40 on it is not the true clock, which prompt scheduling
    /// needs it to be.
    pub now: usize,
}

impl Config {
    pub const PROMPT: Config = Config {
        form: Form::Patched,
        prompt: true,
        tree: false,
        ledger: false,
        timer_resolution: 0,
        epoll: true,
        wrapped: false,
        epoll_events: 512,
        accept_mutex: false,
        multi_accept: false,
        connections: 4096,
        now: 1_000_000,
    };
    pub const MODULE: Config = Config { form: Form::Module, ..Config::PROMPT };
    pub const STOCK: Config = Config { form: Form::Stock, prompt: false, ..Config::PROMPT };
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
}

// SAFETY: nginx's structures are plain data, for which zero is a value.
static mut MEMORY: Memory = unsafe { zeroed() };
static LOCK: Mutex<()> = Mutex::new(());

thread_local! {
    static FORM: Cell<Form> = const { Cell::new(Form::Stock) };
    static LOG: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// The right to use the simulation. Every `unsafe` block in this crate rests on it: the statics
/// of the C and of the library are this thread's alone, and events live until they are freed.
pub struct Sim {
    config: Config,
    _lock: MutexGuard<'static, ()>,
}

impl Sim {
    pub fn start(config: Config) -> Sim {
        Sim::start_after(config, || {})
    }

    /// `other_modules` runs once the timers are initialised, and before the library is started.
    pub fn start_after(config: Config, other_modules: impl FnOnce()) -> Sim {
        let sim =
            Sim { config, _lock: LOCK.lock().unwrap_or_else(|poisoned| poisoned.into_inner()) };
        FORM.set(config.form);
        kernel::reset(config);
        let settings = ngx_evcore_settings_t {
            module: (config.form == Form::Module).into(),
            prompt: config.prompt.into(),
            rbtree: config.tree.into(),
            ledger: config.ledger.into(),
            multi_accept: config.multi_accept.into(),
            lag: 0,
            epoll_events: config.epoll_events,
            capacity: config.connections,
            timer_resolution: config.timer_resolution,
            stall_threshold: 0,
            slot: -1,
            process_slot: 0,
        };
        // SAFETY: see `Sim`.
        unsafe {
            MEMORY.cycle.log = &raw mut MEMORY.log;
            connections::allocate(config);
            for posted in
                [Posted::Now, Posted::Accept, Posted::Next, Posted::Delayed, Posted::Private]
            {
                *queue(posted) = ngx_queue_t { prev: queue(posted), next: queue(posted) };
            }
            (c::ngx_quit, c::sim_quit_signalled, c::ngx_exiting) = (0, 0, 0);
            c::ngx_timer_resolution = config.timer_resolution;
            c::sim_always_posts = (!config.epoll).into();
            c::sim_event_flags =
                if config.epoll || config.wrapped { NGX_USE_EPOLL_EVENT as usize } else { 0 };
            // poll(2) reports all that is ready, and oracle.c has room for this many.
            let is_bounded = config.epoll || config.wrapped;
            c::nevents = if is_bounded { config.epoll_events } else { 4096 };

            assert_eq!(ngx_evcore_attach(c::sim_host()), 0, "{:?}", take_log());
            timer_init();
            other_modules();
            if config.form == Form::Module {
                c::sim_load_as_module();
            }
            if config.form != Form::Stock {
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
        if std::thread::panicking() {
            println!("{:?}", self.config);
        }
        events::free_all();
        connections::free_all();
    }
}

pub fn form() -> Form {
    FORM.get()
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

macro_rules! by_form {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = $functions:tt $values:tt;)*) => {$(
        pub fn $name($($arg: $type),*) -> $result {
            // SAFETY: see `Sim`.
            let result = unsafe { $functions[form() as usize] $values };
            events::rethrow();
            result
        }
    )*};
}

by_form! {
    fn timer_init() -> isize =
        [c::stock_timer_init, ngx_event_timer_init, c::stock_timer_init](null_mut());
    fn find() -> usize = [c::stock_find_timer, ngx_event_find_timer, ngx_evcore_find_timer]();
    fn expire() -> () =
        [c::stock_expire_timers, ngx_event_expire_timers, ngx_evcore_expire_timers]();
    fn no_timers_left() -> isize =
        [c::stock_no_timers_left, ngx_event_no_timers_left, c::stock_no_timers_left]();
    fn process(posted: Posted) -> () =
        [c::stock_process_posted, ngx_event_process_posted, c::stock_process_posted]
        (cycle(), queue(posted));
    fn move_next() -> () =
        [c::stock_move_posted_next, ngx_event_move_posted_next, c::stock_move_posted_next](cycle());
    fn iterate() -> () = [
        c::stock_process_events_and_timers,
        ngx_process_events_and_timers,
        c::stock_process_events_and_timers,
    ](cycle());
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
    form() != Form::Stock && unsafe { ngx_evcore_should_yield() } != 0
}

/// Says that the running handler may have tried to re-arm this event.
pub fn note_progress(ev: Ev) {
    // SAFETY: see `Sim`.
    unsafe { ngx_evcore_note_progress(ev.0) }
}

/// What SIGQUIT's handler does.
pub fn signal_quit() {
    // SAFETY: see `Sim`.
    unsafe { if form() == Form::Stock { c::ngx_quit = 1 } else { c::sim_quit_signalled = 1 } }
}

/// What a worker does after each iteration. Returns whether it has just begun to shut down.
pub fn begins_to_exit() -> bool {
    // SAFETY: see `Sim`.
    unsafe {
        let is_told = (&raw mut c::ngx_quit).replace(0) != 0;
        is_told && (&raw mut c::ngx_exiting).replace(1) == 0
    }
}

pub fn use_rbtree() {
    if form() != Form::Stock {
        // SAFETY: see `Sim`.
        unsafe { ngx_evcore_use_rbtree() }
    }
}

/// The timers in the exported tree, in order, found as a module that walks it would find them.
/// The library's placeholder must come last, and is left out.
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
    if form() != Form::Stock {
        let placeholder = found.pop().expect("the tree has no placeholder");
        assert!(placeholder.key().wrapping_sub(kernel::now()) > 1 << 50);
    }
    found
}

/// The lines that the library has logged since the last call.
pub fn take_log() -> Vec<String> {
    LOG.take()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_log(level: usize, _: *mut ngx_log_t, _: i32, text: *const u8, len: usize) {
    // SAFETY: the library passes `len` readable bytes.
    let text = unsafe { std::slice::from_raw_parts(text, len) };
    let line = String::from_utf8_lossy(text).into_owned();
    // The process may be about to abort.
    if level <= NGX_LOG_ALERT as usize {
        eprintln!("{line}");
    }
    LOG.with_borrow_mut(|log| log.push(line));
}
