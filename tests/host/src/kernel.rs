//! The simulated clock, epoll instance and accept mutex. Time passes only when a handler says
//! that it works, or a poll sleeps.

use std::cell::RefCell;
use std::rc::Rc;

use ngx_evcore::nginx::sys::ngx_cycle_t;

use crate::{Config, Conn, c};

#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    Poll { timeout: i32, at: usize },
    Lock,
    Unlock,
}

/// The state is open to tests, through [`with`].
#[derive(Default)]
pub struct Kernel {
    pub micros: u64,
    /// What nginx's clock is ahead of ours by. It is 0 unless nginx's is to wrap.
    offset: usize,
    alarm_every: u64,
    next_alarm: u64,
    /// A poll sleeps no further than this.
    pub limit: u64,
    /// Edge-triggered input: when it comes, where, and its epoll flags.
    pub inputs: Vec<(u64, Conn, u32)>,
    /// Level-triggered input.
    pub levels: Vec<(Conn, Rc<dyn Fn() -> bool>)>,
    /// The next poll is stopped for this many microseconds, and then fails with EINTR.
    pub interrupt: Option<u64>,
    pub mutex_is_elsewhere: bool,
    pub locked: bool,
    pub calls: Vec<Call>,
}

thread_local! {
    static KERNEL: RefCell<Kernel> = RefCell::default();
}

pub fn with<T>(visit: impl FnOnce(&mut Kernel) -> T) -> T {
    KERNEL.with_borrow_mut(visit)
}

pub(crate) fn reset(config: Config) {
    let start = if config.now < 1 << 40 { config.now } else { 1 << 20 };
    let (micros, alarm_every) = (start as u64 * 1000, config.timer_resolution as u64 * 1000);
    let offset = config.now - start;
    KERNEL.set(Kernel {
        micros,
        offset,
        alarm_every,
        next_alarm: micros + alarm_every,
        ..Kernel::default()
    });
    ngx_time_update();
    // SAFETY: see `Sim`.
    unsafe {
        c::ngx_event_timer_alarm = 0;
        c::ngx_use_accept_mutex = config.accept_mutex.into();
        (c::ngx_accept_mutex_held, c::ngx_accept_disabled, c::ngx_accept_mutex_delay) = (0, 0, 500);
    }
}

pub fn micros() -> u64 {
    with(|kernel| kernel.micros)
}

/// nginx's cached clock.
pub fn now() -> usize {
    // SAFETY: see `Sim`.
    unsafe { c::ngx_current_msec }
}

/// Moves nginx's clock, in either direction, without the time passing.
pub fn jump(msec: isize) {
    with(|kernel| kernel.offset = kernel.offset.wrapping_add_signed(msec));
    ngx_time_update();
}

/// The running handler takes this long.
pub fn work(micros: u64) {
    with(|kernel| kernel.pass(micros));
}

/// Input comes on a connection, this many microseconds from now.
pub fn send(conn: Conn, after: u64) {
    with(|kernel| kernel.inputs.push((kernel.micros + after, conn, libc::EPOLLIN as u32)));
}

/// A connection is readable whenever this says so.
pub fn readable_while(conn: Conn, is_readable: impl Fn() -> bool + 'static) {
    with(|kernel| kernel.levels.push((conn, Rc::new(is_readable))));
}

pub fn back_off(iterations: isize) {
    // SAFETY: see `Sim`.
    unsafe { c::ngx_accept_disabled = iterations }
}

pub(crate) fn forget(conn: Conn) {
    with(|kernel| kernel.inputs.retain(|input| input.1 != conn));
}

pub(crate) fn stop_after(msec: u64) -> u64 {
    with(|kernel| {
        kernel.limit = kernel.micros + 1000 * msec;
        kernel.limit
    })
}

impl Kernel {
    fn pass(&mut self, micros: u64) {
        self.micros += micros;
        if self.alarm_every != 0 && self.micros >= self.next_alarm {
            self.next_alarm +=
                (self.micros - self.next_alarm + 1).next_multiple_of(self.alarm_every);
            // SAFETY: see `Sim`.
            unsafe { c::ngx_event_timer_alarm = 1 }
        }
    }

    fn take_ready(&mut self, room: usize) -> Vec<(Conn, u32)> {
        let levels = self
            .levels
            .iter()
            .filter(|(conn, is_readable)| conn.read().get().active() != 0 && is_readable());
        let mut ready: Vec<_> =
            levels.map(|level| (level.0, libc::EPOLLIN as u32)).take(room).collect();
        self.inputs.sort_by_key(|input| input.0);
        self.inputs.retain(|&(time, conn, events)| {
            if time > self.micros {
                return true;
            }
            match ready.iter().position(|report| report.0 == conn) {
                Some(index) => ready[index].1 |= events,
                None if ready.len() < room => ready.push((conn, events)),
                None => return true,
            }
            false
        });
        ready
    }

    /// `None` for EINTR.
    fn poll(&mut self, room: usize, timeout: i32) -> Option<Vec<(Conn, u32)>> {
        self.calls.push(Call::Poll { timeout, at: now() });
        if let Some(stopped) = self.interrupt.take_if(|_| timeout != 0) {
            self.pass(stopped);
            return None;
        }
        let ready = self.take_ready(room);
        if !ready.is_empty() || timeout == 0 {
            // Any poll takes a moment, so a loop that spins still reaches its deadline.
            self.pass(u64::from(self.limit != 0));
            return Some(ready);
        }
        let expiry = u64::try_from(timeout).map_or(u64::MAX, |msec| self.micros + 1000 * msec);
        let input = self.inputs.first().map_or(u64::MAX, |input| input.0);
        let alarm = if self.alarm_every == 0 { u64::MAX } else { self.next_alarm };
        let wake = expiry.min(input).min(alarm).min(self.limit.max(self.micros));
        self.pass(wake - self.micros);
        (wake == expiry || wake == input).then(|| self.take_ready(room))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_epoll_wait(list: *mut libc::epoll_event, room: i32, timeout: i32) -> i32 {
    let Some(ready) = with(|kernel| kernel.poll(room as usize, timeout)) else {
        // SAFETY: errno is this thread's.
        unsafe { *libc::__errno_location() = libc::EINTR };
        return -1;
    };
    for (index, &(conn, events)) in ready.iter().enumerate() {
        let data = conn.0.expose_provenance() as u64 | u64::from(conn.read().get().instance());
        // SAFETY: the caller has `room` places, and there are no more reports than that.
        unsafe { list.add(index).write(libc::epoll_event { events, u64: data }) };
    }
    ready.len() as i32
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_clock_gettime(clock: i32, time: *mut libc::timespec) -> i32 {
    let (micros, offset) = with(|kernel| (kernel.micros, kernel.offset));
    let (tv_sec, tv_nsec) = if clock == libc::CLOCK_MONOTONIC_COARSE {
        // A 4 ms tick, on the same scale as nginx's clock.
        let msec = offset.wrapping_add(micros as usize / 4000 * 4);
        ((msec / 1000) as i64, (msec % 1000 * 1_000_000) as i64)
    } else {
        ((micros / 1_000_000) as i64, (micros % 1_000_000 * 1000) as i64)
    };
    // SAFETY: the caller passes a writable timespec.
    unsafe { time.write(libc::timespec { tv_sec, tv_nsec }) };
    0
}

#[unsafe(no_mangle)]
extern "C" fn ngx_time_update() {
    let now = with(|kernel| kernel.offset.wrapping_add(kernel.micros as usize / 1000));
    // SAFETY: see `Sim`.
    unsafe { c::ngx_current_msec = now }
}

#[unsafe(no_mangle)]
extern "C" fn ngx_trylock_accept_mutex(_: *mut ngx_cycle_t) -> isize {
    let locked = with(|kernel| {
        kernel.calls.push(Call::Lock);
        kernel.locked = !kernel.mutex_is_elsewhere;
        kernel.locked
    });
    // SAFETY: see `Sim`.
    unsafe { c::ngx_accept_mutex_held = locked.into() };
    0
}

#[unsafe(no_mangle)]
extern "C" fn sim_unlock() {
    with(|kernel| {
        kernel.calls.push(Call::Unlock);
        kernel.locked = false;
    });
}
