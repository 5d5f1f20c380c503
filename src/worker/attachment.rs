//! Where nginx's own loop ends and ours begins.
//!
//! A patched nginx calls the library in place of `ngx_process_events_and_timers`. An unpatched one
//! keeps that function, which tries for the accept mutex, and calls the library in place of the
//! event method's `process_events`. The iteration then leaves the rest of that function nothing
//! to do.

use super::{Worker, follow_ups, nginx};
use crate::nginx::{Cycle, INFINITE, Msec, host};
use crate::scheduler::MS;
use crate::timers::Origin;

/// What stock's code has done by the time that it polls.
#[derive(Clone, Copy)]
pub struct BeforePoll {
    pub has_mutex: bool,
    /// The longest that it would have let the poll sleep, timers aside.
    pub limit: Msec,
}

impl Worker {
    /// `ngx_process_events_and_timers`, in a patched nginx.
    pub fn process_events_and_timers(&'static self, cycle: Cycle) {
        let mut before = BeforePoll { has_mutex: false, limit: INFINITE };
        if follow_ups::any_delayed(cycle) {
            before.limit = 0;
        }
        if nginx().use_accept_mutex() != 0 {
            match nginx().accept_disabled() {
                back_off @ 1.. => nginx().set_accept_disabled(back_off - 1),
                _ if !nginx().trylock_accept_mutex(cycle) => return,
                _ if nginx().accept_mutex_held() != 0 => before.has_mutex = true,
                _ => before.limit = before.limit.min(nginx().accept_mutex_delay()),
            }
        }
        if !nginx().posted_next_events().is_empty() {
            follow_ups::move_next(cycle);
            before.limit = 0;
        }
        self.iterate(cycle, before);
    }

    /// The event method's `process_events`, in an unpatched nginx.
    pub fn process_events(&'static self, cycle: Cycle, timeout: Msec, has_mutex: bool) {
        if !self.timers.tree().is_hooked() {
            self.timers.take_over();
        }
        // In tree form stock's timeout is that of the first timer, which may have to wait.
        let limit = match self.is_prompt() {
            true if nginx().use_accept_mutex() != 0 && !has_mutex => nginx().accept_mutex_delay(),
            false if timeout <= i32::MAX as Msec => timeout,
            _ => INFINITE,
        };
        self.iterate(cycle, BeforePoll { has_mutex, limit });
        if self.timers.is_tree() {
            // No handler may run while the tree is hidden, so whatever is posted goes behind.
            let (posted, left) =
                (nginx().posted_events(), self.take_all(nginx().posted_accept_events()));
            left.append(posted);
            self.timers.tree().hide_until_posted(posted);
            posted.append(left);
            self.spare_queues.borrow_mut().push(left);
        }
    }

    #[inline]
    fn iterate(&'static self, cycle: Cycle, before: BeforePoll) {
        self.cycle.set(Some(cycle));
        // Between iterations nginx does next to nothing, except at start-up and at shutdown.
        if !self.has_begun.get() || nginx().exiting() != 0 || self.timers.has_open_journal() {
            self.resume_after_nginx();
        }
        if self.is_prompt() {
            self.iterate_promptly(cycle, before);
        } else {
            self.iterate_as_stock(cycle, before);
            if nginx().take_quit() {
                self.quit();
            }
        }
        self.publish_gauges(cycle);
    }

    #[cold]
    fn resume_after_nginx(&'static self) {
        let now = self.read_clock();
        self.publish_modes();
        if self.is_prompt() {
            let stale = ((now / MS) as Msec).wrapping_sub(host().now()) as isize;
            if !self.has_begun.get() {
                self.timers.begin_scheduling(stale.max(0) as Msec);
            }
            self.update_nginx_clock();
            self.sessions.borrow_mut().handler_ended(&self.timers, 0, Origin::NOBODY, host().now());
        }
        self.has_begun.set(true);
    }

    /// Lets nginx begin its graceful shutdown. Lua then walks the timer tree, and nginx asks it
    /// whether the worker may exit, so the timers must be there first.
    #[cold]
    pub(super) fn quit(&'static self) {
        self.move_timers_to_tree();
        nginx().set_quit();
    }
}

/// `ngx_accept_mutex_held` stays set after this: it means that the listeners are being polled.
#[inline]
pub fn unlock_accept_mutex() {
    if nginx().accept_mutex_held() != 0 {
        nginx().unlock_accept_mutex();
    }
}
