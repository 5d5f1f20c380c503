//! Events, with closures for handlers.

use std::any::Any;
use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;

use ngx_evcore::exports::*;
use ngx_evcore::nginx::sys::*;

use crate::process::{cycle, form, queue};
use crate::{Form, Posted, c};

pub(crate) type Handler = Rc<dyn Fn(Ev)>;

thread_local! {
    /// By `ev.index`: the handler, and the event if it is on the heap.
    static EVENTS: RefCell<Vec<(Handler, Option<Ev>)>> = const { RefCell::new(Vec::new()) };
    static FAILURE: RefCell<Option<Box<dyn Any + Send>>> = const { RefCell::new(None) };
}

pub(crate) fn free_all() {
    for ev in EVENTS.take().into_iter().flat_map(|(_, ev)| ev) {
        // SAFETY: see `Sim`. The next simulation starts the store again, and never sees these.
        unsafe { libc::free(ev.0.cast()) }
    }
    FAILURE.take();
}

/// Runs a test's closure from inside C, which no panic may cross. After one, nothing more runs.
pub(crate) fn shielded(run: impl FnOnce()) {
    if FAILURE.with_borrow(Option::is_none) {
        FAILURE.set(catch_unwind(AssertUnwindSafe(run)).err());
    }
}

/// Goes on with a panic that [`shielded`] has caught.
pub(crate) fn rethrow() {
    if let Some(failure) = FAILURE.take() {
        resume_unwind(failure);
    }
}

/// `N` keeps the copies apart, since the library tells handlers by their addresses.
unsafe extern "C" fn trampoline<const N: usize>(ev: *mut ngx_event_t) {
    std::hint::black_box(N);
    let handler = EVENTS.with_borrow(|events| events[Ev(ev).id()].0.clone());
    shielded(|| handler(Ev(ev)));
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

    pub(crate) fn register(self, handler: Handler, owned: Option<Ev>) -> Ev {
        let index = EVENTS.with_borrow_mut(|events| {
            events.push((handler, owned));
            events.len() - 1
        });
        self.edit(|ev| {
            ev.index = index;
            ev.handler = Some(trampoline::<0>);
            // SAFETY: see `Sim`.
            ev.log = unsafe { (*cycle()).log };
        })
    }

    /// Replaces the handler.
    pub fn on(self, handler: impl Fn(Ev) + 'static) -> Ev {
        EVENTS.with_borrow_mut(|events| events[self.id()].0 = Rc::new(handler));
        self
    }

    /// Gives the event one of four C functions for its handler. A module's event starts with the
    /// first, and a connection's with the second.
    pub fn in_function(self, which: usize) -> Ev {
        let functions = [trampoline::<0>, trampoline::<1>, trampoline::<2>, trampoline::<3>];
        self.edit(|ev| ev.handler = Some(functions[which]))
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

    pub fn is_posted(self) -> bool {
        self.get().posted() != 0
    }

    pub fn key(self) -> usize {
        self.get().timer.key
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
            (if is_unpatched() { c::stock_add_timer } else { ngx_event_add_timer })(self.0, delay)
        };
        self
    }

    pub fn cancel(self) {
        // SAFETY: see `Sim`.
        unsafe { (if is_unpatched() { c::stock_del_timer } else { ngx_event_del_timer })(self.0) }
    }

    /// Arms as a module built against stock headers does.
    pub fn arm_prebuilt(self, delay: usize) -> Ev {
        // SAFETY: see `Sim`.
        unsafe {
            (if is_unpatched() { c::stock_add_timer } else { c::prebuilt_add_timer })(self.0, delay)
        };
        self
    }

    pub fn cancel_prebuilt(self) {
        // SAFETY: see `Sim`.
        unsafe { (if is_unpatched() { c::stock_del_timer } else { c::prebuilt_del_timer })(self.0) }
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
        if self.is_posted() {
            // SAFETY: see `Sim`.
            unsafe { c::stock_delete_posted_event(self.0) }
        }
    }
}

fn is_unpatched() -> bool {
    form() != Form::Patched
}
