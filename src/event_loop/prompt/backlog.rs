//! The queue of new work, with a marker behind each poll at which a timeout was due.
//!
//! A connection is in the queue at most once, however often it is reported, so the queue is no
//! longer than twice `worker_connections`. Nothing here calls a handler.

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::event_loop::poll::LOOKAHEAD;
use crate::nginx::{ConnectionTable, Global, Msec, Ready, before};

pub static BACKLOG: Global<RefCell<Backlog>> = Global(RefCell::new(Backlog::new()));

/// A report that has waited, perhaps for many iterations.
#[derive(Clone, Copy)]
pub struct Work {
    ready: Ready,
    /// In that time the connection may be closed and reused twice, which `instance` cannot show.
    number: u64,
    pub waiting_since: u64,
}

impl Work {
    #[inline(always)]
    pub fn still_ready(self) -> Option<Ready> {
        (self.ready.connection.number() == self.number).then_some(self.ready)
    }
}

/// A listener's right to be called.
#[derive(Clone, Copy)]
pub struct Turn {
    pub work: Work,
    /// Connections or datagrams that it may still take; `None` for a turn not yet begun.
    pub left: Option<usize>,
    /// Whether it goes on until the socket is empty.
    pub drain: bool,
}

impl Turn {
    pub fn new(work: Work) -> Turn {
        Turn { work, left: None, drain: false }
    }
}

pub enum Entry {
    Connection(Work),
    Listener(Turn),
    /// All that the poll of this time reported is out of the queue.
    Polled(Msec),
    /// So are the datagrams that were waiting then.
    Drained(Msec),
}

#[derive(Clone, Copy)]
enum Queued {
    Connection(usize),
    Polled(Msec),
}

/// What is kept for each connection, by index.
#[derive(Clone, Copy, Default)]
struct Pending {
    number: u64,
    waiting_since: u64,
    /// 0 if the connection is not queued.
    events: u32,
    instance: bool,
    /// Whether it counts towards `listeners`.
    is_listener: bool,
    /// Whether it is in `unread`.
    unread: bool,
}

pub struct Backlog {
    connections: ConnectionTable,
    /// Turns that were interrupted and drains, which go before the queue. The last is first.
    urgent: Vec<Entry>,
    queue: VecDeque<Queued>,
    pending: Vec<Pending>,
    /// How many in the queue are listeners.
    listeners: usize,
    /// The datagram listeners reported since they were last drained.
    unread: Vec<usize>,
    /// The time of the latest poll, and of the latest whose datagrams have been drained.
    polled: Msec,
    drained: Option<Msec>,
}

impl Backlog {
    const fn new() -> Backlog {
        Backlog {
            connections: ConnectionTable::EMPTY,
            urgent: Vec::new(),
            queue: VecDeque::new(),
            pending: Vec::new(),
            listeners: 0,
            unread: Vec::new(),
            polled: 0,
            drained: None,
        }
    }

    pub fn reset(&mut self, connections: ConnectionTable) {
        *self = Backlog { connections, ..Backlog::new() };
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.urgent.is_empty()
    }

    /// False for a connection that is not one of the worker's own, and so cannot wait here.
    #[inline(always)]
    pub fn push(&mut self, ready: Ready, waiting_since: u64) -> bool {
        let Some(index) = self.connections.index_of(ready.connection) else { return false };
        if self.pending.len() <= index {
            // nginx hands out the lowest connections first, so this follows the load.
            self.pending.resize(index + 1, Pending::default());
        }
        let pending = &mut self.pending[index];
        let number = ready.connection.number();
        if pending.events == 0 {
            self.queue.push_back(Queued::Connection(index));
        }
        if pending.events == 0 || (pending.number, pending.instance) != (number, ready.instance) {
            let (instance, is_listener) = (ready.instance, ready.connection.read().is_accept());
            self.listeners =
                self.listeners + usize::from(is_listener) - usize::from(pending.is_listener);
            *pending =
                Pending { number, waiting_since, events: 0, instance, is_listener, ..*pending };
        }
        pending.events |= ready.events;
        if ready.connection.is_datagram() && !pending.unread {
            pending.unread = true;
            self.unread.push(index);
        }
        true
    }

    #[inline(always)]
    pub fn push_polled(&mut self, time: Msec) {
        self.polled = time;
        if let Some(Queued::Polled(earlier)) = self.queue.back_mut() {
            *earlier = time;
        } else {
            self.queue.push_back(Queued::Polled(time));
        }
    }

    /// The next entry, unless it is work and `is_over` says that the slice has had enough.
    #[inline(always)]
    pub fn pop(&mut self, is_over: impl FnOnce() -> bool) -> Option<Entry> {
        if let Some(next) = self.urgent.last() {
            return if matches!(next, Entry::Listener(_)) && is_over() {
                None
            } else {
                self.urgent.pop()
            };
        }
        let entry = match *self.queue.front()? {
            Queued::Polled(time) => Entry::Polled(time),
            Queued::Connection(_) if is_over() => return None,
            Queued::Connection(index) if self.pending[index].is_listener => {
                Entry::Listener(Turn::new(self.take(index)))
            }
            Queued::Connection(index) => Entry::Connection(self.take(index)),
        };
        self.queue.pop_front();
        self.prefetch();
        Some(entry)
    }

    /// Lets a listener that gave way to a timer go on before any other new work.
    pub fn resume(&mut self, turn: Turn) {
        self.urgent.push(Entry::Listener(turn));
    }

    /// Puts a drain of each datagram listener that may hold input from before `time` at the head
    /// of the queue, and `Drained(time)` behind them. False if there is none to drain.
    pub fn queue_drains(&mut self, time: Msec) -> bool {
        if self.unread.is_empty() || self.drained.is_some_and(|drained| !before(drained, time)) {
            return false;
        }
        self.drained = Some(self.polled);
        self.urgent.push(Entry::Drained(time));
        while let Some(index) = self.unread.pop() {
            self.pending[index].unread = false;
            let mut work = self.work(index);
            work.ready.events = libc::EPOLLIN as u32;
            self.resume(Turn { drain: true, ..Turn::new(work) });
        }
        true
    }

    /// Takes the listeners out of the queue. Those of the latest poll are near its end.
    pub fn take_listeners(&mut self) -> Vec<Work> {
        let mut listeners = Vec::new();
        let mut positions = (0..self.queue.len()).rev();
        while let Some(position) = positions.next().filter(|_| self.listeners > 0) {
            match self.queue[position] {
                Queued::Connection(index) if self.pending[index].is_listener => {
                    self.queue.remove(position);
                    listeners.push(self.take(index));
                }
                _ => {}
            }
        }
        listeners.reverse();
        listeners
    }

    #[inline(always)]
    fn take(&mut self, index: usize) -> Work {
        let work = self.work(index);
        self.pending[index].events = 0;
        self.listeners -= usize::from(std::mem::take(&mut self.pending[index].is_listener));
        work
    }

    #[inline(always)]
    fn work(&self, index: usize) -> Work {
        let Pending { number, waiting_since, events, instance, .. } = self.pending[index];
        Work {
            ready: Ready { connection: self.connections.get(index), instance, events },
            number,
            waiting_since,
        }
    }

    #[inline(always)]
    fn prefetch(&self) {
        if let Some(&Queued::Connection(index)) = self.queue.get(LOOKAHEAD) {
            self.connections.prefetch(self.connections.get(index));
            crate::nginx::prefetch(&self.pending[index]);
        }
        if let Some(&Queued::Connection(index)) = self.queue.front() {
            self.connections.get(index).prefetch_session();
        }
    }
}
