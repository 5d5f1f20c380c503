//! What the scheduling tests share: a record of what ran, and the usual actors.

use std::cell::RefCell;

use crate::kernel::{self, Call, send, work};
use crate::*;

thread_local! {
    /// What ran, and when in microseconds from the start.
    static RAN: RefCell<Vec<(&'static str, u64)>> = const { RefCell::new(Vec::new()) };
}

/// Microseconds from the start.
pub fn elapsed() -> u64 {
    kernel::micros() - 1000 * Config::PROMPT.now as u64
}

pub fn note(name: &'static str) {
    RAN.with_borrow_mut(|ran| ran.push((name, elapsed())));
}

pub fn noting(name: &'static str) -> impl Fn(Ev) {
    move |_| note(name)
}

/// What has run, with each run of one name given once.
pub fn order() -> Vec<&'static str> {
    let mut names = RAN.with_borrow(|ran| ran.iter().map(|entry| entry.0).collect::<Vec<_>>());
    names.dedup();
    names
}

/// When something ran, in milliseconds from the start.
pub fn times(name: &str) -> Vec<u64> {
    RAN.with_borrow(|ran| {
        ran.iter().filter(|entry| entry.0 == name).map(|entry| entry.1 / 1000).collect()
    })
}

/// The timeouts of the polls since the last call.
pub fn take_polls() -> Vec<i32> {
    let timeout = |call| if let Call::Poll { timeout, .. } = call { Some(timeout) } else { None };
    kernel::with(|kernel| kernel.calls.drain(..).filter_map(timeout).collect())
}

pub fn start(config: Config) -> Sim {
    RAN.take();
    Sim::start(config)
}

pub fn in_both_forms(config: Config, test: impl Fn()) {
    for form in [Form::Patched, Form::Module] {
        let _sim = start(Config { form, ..config });
        test();
    }
}

/// The rules hold in each form with each store, each event method, and the accept mutex.
pub fn in_every_mode(test: impl Fn()) {
    let prompt = Config::PROMPT;
    for config in [
        prompt,
        Config { tree: true, ..prompt },
        Config { epoll: false, ..prompt },
        Config { accept_mutex: true, ..prompt },
    ] {
        in_both_forms(config, &test);
    }
}

/// `count` connections with input now, each of which takes `micros` to handle.
pub fn batch(name: &'static str, role: Role, count: usize, micros: u64) {
    for _ in 0..count {
        let handler = move |_| {
            note(name);
            work(micros);
        };
        send(Conn::open(role, handler), 0);
    }
}

/// `count` clients, each of which asks again as soon as it is answered.
pub fn flood(name: &'static str, count: usize, micros: u64) {
    for _ in 0..count {
        let handler = move |ev| {
            note(name);
            work(micros);
            send(Conn::of(ev), 100);
        };
        send(Conn::open(Role::Client, handler), 0);
    }
}

/// A timer that notes "tick" every 20 ms.
pub fn ticker(kind: usize) -> Ev {
    let tick = |ev: Ev| {
        note("tick");
        ev.arm(20);
    };
    Ev::new(tick).mark(kind).arm(20)
}

/// A request that comes `after` milliseconds from now.
pub fn request(after: u64, handler: impl Fn(Ev) + 'static) -> Conn {
    let conn = Conn::open(Role::Client, handler);
    send(conn, 1000 * after);
    conn
}

/// A handler that blocks the worker, `after` milliseconds from now.
pub fn block(after: u64, msec: u64) {
    request(after, move |_| work(1000 * msec));
}

/// A connection that notes "answer" or "timeout".
pub fn awaiting(role: Role, timeout: usize) -> Conn {
    let conn = Conn::open(role, |ev| {
        note(if ev.timed_out() { "timeout" } else { "answer" });
        ev.withdraw();
    });
    conn.read().arm(timeout);
    conn
}
