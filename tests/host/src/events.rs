//! Events and connections, with closures for handlers.

use std::cell::{Cell, RefCell};
use std::mem::zeroed;
use std::rc::Rc;

use ngx_evcore::exports::*;
use ngx_evcore::nginx::sys::*;

use crate::process::{cycle, is_stock, queue};
use crate::{CONNECTIONS, Posted, c, kernel};

type Handler = Rc<dyn Fn(Ev)>;

thread_local! {
    /// By `ev.index`: the handler, and the event if it is on the heap.
    static EVENTS: RefCell<Vec<(Handler, Option<Ev>)>> = const { RefCell::new(Vec::new()) };
    static OPENED: Cell<usize> = const { Cell::new(0) };
    static NUMBER: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn free_all() {
    // SAFETY: see `Sim`. The next simulation starts the store again, and never sees these.
    EVENTS
        .take()
        .into_iter()
        .flat_map(|(_, ev)| ev)
        .for_each(|ev| unsafe { libc::free(ev.0.cast()) });
    OPENED.set(0);
}

unsafe extern "C" fn trampoline(ev: *mut ngx_event_t) {
    let handler = EVENTS.with_borrow(|events| events[Ev(ev).id()].0.clone());
    handler(Ev(ev));
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Ev(pub *mut ngx_event_t);

impl Ev {
    /// A module's own event, on the heap so that a sanitizer sees its use after free.
    pub fn new(handler: impl Fn(Ev) + 'static) -> Ev {
        // SAFETY: calloc has no preconditions.
        let ev = Ev(unsafe { libc::calloc(1, size_of::<ngx_event_t>()) }.cast());
        ev.register(Rc::new(handler), Some(ev))
    }

    fn register(self, handler: Handler, owned: Option<Ev>) -> Ev {
        let index = EVENTS.with_borrow_mut(|events| {
            events.push((handler, owned));
            events.len() - 1
        });
        self.edit(|ev| {
            ev.index = index;
            ev.handler = Some(trampoline);
            // SAFETY: see `Sim`.
            ev.log = unsafe { (*cycle()).log };
        })
    }

    /// Replaces the handler.
    pub fn on(self, handler: impl Fn(Ev) + 'static) -> Ev {
        EVENTS.with_borrow_mut(|events| events[self.id()].0 = Rc::new(handler));
        self
    }

    /// Overwrites and frees an event that is neither armed nor posted.
    pub fn free(self) {
        assert!(EVENTS.with_borrow_mut(|events| events[self.id()].1.take()).is_some());
        // SAFETY: see `Sim`.
        unsafe {
            self.0.write_bytes(0xA5, 1);
            libc::free(self.0.cast());
        }
    }

    pub fn get(self) -> ngx_event_t {
        // SAFETY: see `Sim`.
        unsafe { *self.0 }
    }

    pub fn edit(self, change: impl FnOnce(&mut ngx_event_t)) -> Ev {
        // SAFETY: see `Sim`. `change` calls nothing that could reach the event.
        change(unsafe { &mut *self.0 });
        self
    }

    pub fn id(self) -> usize {
        self.get().index
    }

    pub fn is_armed(self) -> bool {
        self.get().timer_set() != 0
    }

    /// Reads and clears `timedout`.
    pub fn timed_out(self) -> bool {
        let timed_out = self.get().timedout() != 0;
        self.edit(|ev| ev.set_timedout(0));
        timed_out
    }

    pub fn mark(self, kind: usize) -> Ev {
        // SAFETY: see `Sim`.
        unsafe { ngx_evcore_mark_timer(self.0, kind) };
        self
    }

    pub fn arm(self, delay: usize) -> Ev {
        // SAFETY: see `Sim`.
        unsafe {
            (if is_stock() { c::stock_add_timer } else { ngx_event_add_timer })(self.0, delay)
        };
        self
    }

    pub fn cancel(self) {
        // SAFETY: see `Sim`.
        unsafe { (if is_stock() { c::stock_del_timer } else { ngx_event_del_timer })(self.0) }
    }

    /// Arms as a module built against stock headers does.
    pub fn arm_prebuilt(self, delay: usize) -> Ev {
        // SAFETY: see `Sim`.
        unsafe {
            (if is_stock() { c::stock_add_timer } else { c::prebuilt_add_timer })(self.0, delay)
        };
        self
    }

    pub fn cancel_prebuilt(self) {
        // SAFETY: see `Sim`.
        unsafe { (if is_stock() { c::stock_del_timer } else { c::prebuilt_del_timer })(self.0) }
    }

    pub fn post(self, posted: Posted) -> Ev {
        // SAFETY: see `Sim`.
        unsafe { c::stock_post_event(self.0, queue(posted)) };
        self
    }

    /// Cancels and unposts, as far as there is need.
    pub fn withdraw(self) {
        if self.is_armed() {
            self.cancel();
        }
        if self.get().posted() != 0 {
            // SAFETY: see `Sim`.
            unsafe { c::stock_delete_posted_event(self.0) }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Role {
    /// A connection that this worker opened.
    Upstream,
    /// A client's connection, between requests.
    Idle,
    /// A client's connection with a request under way.
    Busy,
    Listener,
    /// A datagram listener on this real socket.
    Datagrams(i32),
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Conn(pub *mut ngx_connection_t);

impl Conn {
    /// Opens a connection whose two events are active and share a handler.
    pub fn open(role: Role, handler: impl Fn(Ev) + 'static) -> Conn {
        let index = OPENED.replace(OPENED.get() + 1);
        assert!(index < CONNECTIONS);
        // SAFETY: see `Sim`.
        unsafe {
            let (cycle, handler) = (&*cycle(), Rc::new(handler));
            let conn = Conn(cycle.connections.add(index));
            (*conn.0).read = cycle.read_events.add(index);
            (*conn.0).write = cycle.write_events.add(index);
            for ev in [conn.read(), conn.write()] {
                ev.edit(|ev| *ev = zeroed()).register(handler.clone(), None);
            }
            conn.reopen(role)
        }
    }

    /// What `ngx_get_connection` does with a closed connection.
    pub fn reopen(self, role: Role) -> Conn {
        // SAFETY: plain data, for which zero is a value.
        static mut LISTENING: ngx_listening_t = unsafe { zeroed() };
        NUMBER.set(NUMBER.get() + 1);
        // SAFETY: see `Sim`.
        unsafe {
            LISTENING.backlog = 511;
            let c = &mut *self.0;
            *c = ngx_connection_t {
                read: c.read,
                write: c.write,
                fd: i32::MAX,
                number: NUMBER.get(),
                ..zeroed()
            };
            c.listening =
                if role == Role::Upstream { std::ptr::null_mut() } else { &raw mut LISTENING };
            c.set_reusable((role == Role::Idle).into());
            if let Role::Datagrams(fd) = role {
                (c.fd, c.type_) = (fd, libc::SOCK_DGRAM);
            }
        }
        for (ev, write) in [(self.read(), 0), (self.write(), 1)] {
            ev.edit(|ev| {
                let instance = 1 - ev.instance();
                // SAFETY: plain data, for which zero is a value.
                *ev = ngx_event_t {
                    index: ev.index,
                    handler: ev.handler,
                    log: ev.log,
                    ..unsafe { zeroed() }
                };
                ev.data = self.0.cast();
                ev.set_instance(instance);
                ev.set_active(1);
                ev.set_write(write);
                ev.set_accept(
                    (write == 0 && matches!(role, Role::Listener | Role::Datagrams(_))).into(),
                );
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
        kernel::forget(self);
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
