//! The table of connections, and the two listeners.

use std::cell::{Cell, RefCell};
use std::mem::zeroed;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::ptr::null_mut;
use std::rc::Rc;

use ngx_evcore::nginx::sys::*;

use crate::events::Handler;
use crate::process::cycle;
use crate::{Config, Ev, Form, c, kernel};

// SAFETY: plain data, for which zero is a value.
static mut LISTENING: [ngx_listening_t; 2] = unsafe { zeroed() };

thread_local! {
    /// The last is the next to be given out.
    static FREE: RefCell<Vec<Conn>> = const { RefCell::new(Vec::new()) };
    static NUMBER: Cell<u64> = const { Cell::new(0) };
    /// Whether a listener's handler itself takes all that waits.
    static TAKES_ALL: Cell<bool> = const { Cell::new(false) };
    /// The library asks the kernel for the size of a datagram listener's buffer.
    static SOCKET: UnixDatagram = UnixDatagram::unbound().unwrap();
}

pub(crate) fn allocate(config: Config) {
    let count = config.connections;
    TAKES_ALL.set(config.multi_accept && config.form == Form::Stock);
    // SAFETY: see `Sim`.
    unsafe {
        let cycle = cycle();
        (*cycle).connection_n = count;
        (*cycle).connections = libc::calloc(count, size_of::<ngx_connection_t>()).cast();
        (*cycle).read_events = libc::calloc(count, size_of::<ngx_event_t>()).cast();
        (*cycle).write_events = libc::calloc(count, size_of::<ngx_event_t>()).cast();
        (*cycle).listening.elts = (&raw mut LISTENING).cast();
        (*cycle).listening.nelts = Port::ALL.len();
        for index in 0..count {
            let c = &mut *(*cycle).connections.add(index);
            (c.read, c.write) = ((*cycle).read_events.add(index), (*cycle).write_events.add(index));
            c.fd = -1;
        }
        change_free(|free| {
            *free = (0..count).rev().map(|index| Conn((*cycle).connections.add(index))).collect()
        });
        for (port, kind) in Port::ALL.into_iter().zip([libc::SOCK_STREAM, libc::SOCK_DGRAM]) {
            let listener = Conn::open(Role::Listener, |_| {}).0;
            *port.listening() =
                ngx_listening_t { type_: kind, backlog: 511, connection: listener, ..zeroed() };
            (*listener).listening = port.listening();
            (*listener).fd = SOCKET.with(AsRawFd::as_raw_fd);
        }
    }
}

pub(crate) fn free_all() {
    // SAFETY: see `Sim`. The next simulation gives the library another table.
    unsafe {
        libc::free((*cycle()).connections.cast());
        libc::free((*cycle()).read_events.cast());
        libc::free((*cycle()).write_events.cast());
    }
}

fn change_free(change: impl FnOnce(&mut Vec<Conn>)) {
    FREE.with_borrow_mut(|free| {
        change(free);
        // SAFETY: see `Sim`.
        let cycle = unsafe { &mut *cycle() };
        cycle.free_connections = free.last().map_or(null_mut(), |next| next.0);
        cycle.free_connection_n = free.len();
    });
}

/// One of the configuration's listeners.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Port {
    Stream,
    Datagrams,
}

impl Port {
    pub const ALL: [Port; 2] = [Port::Stream, Port::Datagrams];

    /// Gives the listener a handler like nginx's, which calls `take` with the tag of a connection
    /// or a datagram from [`kernel::arrive`].
    pub fn listen(self, take: impl Fn(usize) + 'static) {
        self.listener().read().on(move |_| {
            while let Some(tag) = kernel::take_arrival(self) {
                if self == Port::Stream {
                    // SAFETY: see `Sim`.
                    unsafe {
                        let (all, free) = ((*cycle()).connection_n, (*cycle()).free_connection_n);
                        c::ngx_accept_disabled = (all / 8) as isize - free as isize;
                    }
                }
                take(tag);
                if !TAKES_ALL.get() {
                    return;
                }
            }
            kernel::set_errno(libc::EAGAIN);
        });
    }

    pub fn listener(self) -> Conn {
        // SAFETY: see `Sim`.
        Conn(unsafe { (*self.listening()).connection })
    }

    fn listening(self) -> *mut ngx_listening_t {
        (&raw mut LISTENING).cast::<ngx_listening_t>().wrapping_add(self as usize)
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Role {
    /// From the stream listener.
    Client,
    /// From the datagram listener.
    Session,
    /// A connection that this worker opened.
    Upstream,
    /// The same, idle in a pool.
    Pooled,
    /// One that a module has opened, which is not in the configuration.
    Listener,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Conn(pub *mut ngx_connection_t);

impl Conn {
    /// Opens a connection whose two events are active and share a handler.
    pub fn open(role: Role, handler: impl Fn(Ev) + 'static) -> Conn {
        let conn = FREE.with_borrow(|free| *free.last().expect("no connection is free"));
        let handler: Handler = Rc::new(handler);
        for ev in [conn.read(), conn.write()] {
            ev.register(handler.clone(), None).in_function(1);
        }
        conn.reopen(role)
    }

    /// What `ngx_get_connection` does with a closed connection. It keeps its handlers.
    pub fn reopen(self, role: Role) -> Conn {
        change_free(|free| _ = free.remove(free.iter().rposition(|&conn| conn == self).unwrap()));
        NUMBER.set(NUMBER.get() + 1);
        // SAFETY: see `Sim`.
        unsafe {
            let c = &mut *self.0;
            *c = ngx_connection_t {
                read: c.read,
                write: c.write,
                fd: i32::MAX,
                number: NUMBER.get(),
                ..zeroed()
            };
            c.listening = match role {
                Role::Client => Port::Stream.listening(),
                Role::Session => Port::Datagrams.listening(),
                _ => null_mut(),
            };
            c.set_idle(matches!(role, Role::Client | Role::Pooled).into());
        }
        for (ev, write) in [(self.read(), 0), (self.write(), 1)] {
            ev.edit(|ev| {
                let instance = 1 - ev.instance();
                *ev = ngx_event_t {
                    index: ev.index,
                    handler: ev.handler,
                    log: ev.log,
                    // SAFETY: plain data, for which zero is a value.
                    ..unsafe { zeroed() }
                };
                ev.data = self.0.cast();
                ev.set_instance(instance);
                ev.set_active(1);
                ev.set_write(write);
                ev.set_accept((write == 0 && role == Role::Listener).into());
            });
        }
        self
    }

    pub fn of(ev: Ev) -> Conn {
        Conn(ev.get().data.cast())
    }

    pub fn close(self) {
        for ev in [self.read(), self.write()] {
            ev.withdraw();
            ev.edit(|ev| ev.set_active(0));
        }
        // SAFETY: see `Sim`.
        unsafe { (*self.0).fd = -1 };
        kernel::forget(self, u64::MAX);
        change_free(|free| free.push(self));
    }

    pub fn is_open(self) -> bool {
        // SAFETY: see `Sim`.
        unsafe { (*self.0).fd != -1 }
    }

    pub fn read(self) -> Ev {
        // SAFETY: see `Sim`.
        Ev(unsafe { (*self.0).read })
    }

    pub fn write(self) -> Ev {
        // SAFETY: see `Sim`.
        Ev(unsafe { (*self.0).write })
    }
}
