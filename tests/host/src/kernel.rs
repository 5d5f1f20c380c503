//! The simulated clock, epoll instance and accept mutex. Time passes only when a handler says
//! that it works, or a poll sleeps.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;

use ngx_evcore::nginx::sys::ngx_cycle_t;

use crate::{Config, Conn, Port, c, events};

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
    /// Edge-triggered input, by when it comes and then by number: where, and its epoll flags.
    inputs: BTreeMap<(u64, u64), (Conn, u32)>,
    sent: u64,
    /// For each [`Port`], when its connections or datagrams come, with their tags.
    pub waiting: [VecDeque<(u64, usize)>; 2],
    /// When each port was last reported, and so went to the back of the list.
    reported_at: [u64; 2],
    /// The connections of the last poll, other than the listeners.
    pub reported: Vec<Conn>,
    /// Is shown each poll's timeout.
    pub before_poll: Option<Rc<dyn Fn(i32)>>,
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
    report(conn, libc::EPOLLIN, after);
}

pub fn report(conn: Conn, events: i32, after: u64) {
    with(|kernel| {
        kernel.sent += 1;
        kernel.inputs.insert((kernel.micros + after, kernel.sent), (conn, events as u32));
    });
}

/// A connection or a datagram comes to a listener, whose handler is given `tag`.
pub fn arrive(port: Port, after: u64, tag: usize) {
    with(|kernel| {
        let (time, waiting) = (kernel.micros + after, &mut kernel.waiting[port as usize]);
        waiting.insert(waiting.partition_point(|other| other.0 <= time), (time, tag));
    });
}

pub(crate) fn take_arrival(port: Port) -> Option<usize> {
    with(|kernel| {
        let waiting = &mut kernel.waiting[port as usize];
        waiting.front().filter(|first| first.0 <= kernel.micros)?;
        waiting.pop_front().map(|first| first.1)
    })
}

pub fn back_off(iterations: isize) {
    // SAFETY: see `Sim`.
    unsafe { c::ngx_accept_disabled = iterations }
}

/// Drops the unreported input that comes on a connection by `micros`, as reading it does.
pub(crate) fn forget(conn: Conn, micros: u64) {
    with(|kernel| kernel.inputs.retain(|key, input| input.0 != conn || key.0 > micros));
}

pub(crate) fn set_errno(errno: i32) {
    // SAFETY: errno is this thread's.
    unsafe { *libc::__errno_location() = errno };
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

    fn next_arrival(&self, port: Port) -> Option<u64> {
        let first = self.waiting[port as usize].front()?;
        (port.listener().read().get().active() != 0).then_some(first.0)
    }

    /// In the order in which they became ready.
    fn take_ready(&mut self, room: usize) -> Vec<(Conn, u32)> {
        let mut ready = Vec::new();
        for port in Port::ALL {
            let time = self.next_arrival(port).filter(|&time| time <= self.micros);
            if let Some(time) = time.filter(|_| ready.len() < room) {
                let last = std::mem::replace(&mut self.reported_at[port as usize], self.micros);
                ready.push((time.max(last), port.listener(), libc::EPOLLIN as u32));
            }
        }
        let (mut places, listeners) = (HashMap::new(), ready.len());
        while let Some(input) = self.inputs.first_entry().filter(|it| it.key().0 <= self.micros) {
            let (time, (conn, events)) = (input.key().0, *input.get());
            let place = *places.entry(conn.0).or_insert(ready.len());
            match ready.get_mut(place) {
                Some(report) => report.2 |= events,
                None if place < room => ready.push((time, conn, events)),
                None => break,
            }
            input.remove();
        }
        self.reported = ready[listeners..].iter().map(|report| report.1).collect();
        ready.sort_by_key(|report| report.0);
        ready.into_iter().map(|(_, conn, events)| (conn, events)).collect()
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
        let arrivals = Port::ALL.into_iter().filter_map(|port| self.next_arrival(port));
        let input = arrivals.chain(self.inputs.keys().next().map(|key| key.0)).min();
        let input = input.unwrap_or(u64::MAX);
        let alarm = if self.alarm_every == 0 { u64::MAX } else { self.next_alarm };
        let wake = expiry.min(input).min(alarm).min(self.limit.max(self.micros));
        self.pass(wake - self.micros);
        (wake == expiry || wake == input).then(|| self.take_ready(room))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sim_epoll_wait(list: *mut libc::epoll_event, room: i32, timeout: i32) -> i32 {
    if let Some(watch) = with(|kernel| kernel.before_poll.clone()) {
        events::shielded(|| watch(timeout));
    }
    let Some(ready) = with(|kernel| kernel.poll(room as usize, timeout)) else {
        set_errno(libc::EINTR);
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
unsafe extern "C" fn sim_clock_gettime(_: i32, time: *mut libc::timespec) -> i32 {
    let (tv_sec, tv_nsec) = ((micros() / 1_000_000) as i64, (micros() % 1_000_000 * 1000) as i64);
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
        // nginx's unlock does nothing unless this process has the lock.
        if std::mem::take(&mut kernel.locked) {
            kernel.calls.push(Call::Unlock);
        }
    });
}
