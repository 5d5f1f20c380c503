//! Keeping events that are destroyed while armed from taking the worker with them.
//!
//! Every build refuses a timer that is armed inside a pool during that pool's teardown. The rest
//! needs the [`super::ledger`], and so runs only under `--with-debug`.

use super::ledger::Entry;
use super::mistakes::{Mistake, report};
use super::{LEDGER, Timers, list};
use crate::nginx::{DEBUG, Event, Node, Pool};

impl Timers {
    /// Names the pool whose cleanup handlers are running, and returns the one named before.
    #[inline(always)]
    pub fn set_dying_pool(&self, pool: Option<Pool>) -> Option<Pool> {
        let outer = self.dying.replace(pool);
        self.update_plain_delays();
        outer
    }

    pub(super) fn is_in_dying_pool(&self, event: Event) -> bool {
        self.dying
            .get()
            .is_some_and(|pool| pool.ranges().any(|range| range.contains(&event.address())))
    }

    /// Drops the timers that are still armed inside a pool whose memory is about to be freed.
    #[inline(always)]
    pub fn pool_freed(&'static self, pool: Pool) {
        if !DEBUG {
            return;
        }
        for range in pool.ranges() {
            loop {
                let Some(entry) = LEDGER.borrow().first_in(range.clone()) else { break };
                if self.check_armed(entry.event) {
                    report(Mistake::Freed, entry.handler);
                    self.remove(entry.event.timer());
                }
            }
        }
    }

    /// Before arming: an event that the ledger still lists has lost its `timer_set`, and one
    /// that this event overlaps has lost its memory.
    #[inline(always)]
    pub(super) fn check_unarmed(&'static self, event: Event) {
        let entry = LEDGER.borrow_mut().remove(event);
        if let Some(entry) = entry {
            let mistake = if entry.event == event { Mistake::Zeroed } else { Mistake::Freed };
            report(mistake, entry.handler);
            self.rebuild();
        }
    }

    /// Takes a listed timer out of the ledger, if all is as arming left it.
    #[inline(always)]
    pub(super) fn check_out(&self, event: Event) -> bool {
        let is_whole = |entry: &Entry| {
            entry.event == event
                && entry.damage().is_none()
                && list::is_intact(event.timer().link())
        };
        LEDGER.borrow_mut().remove_if(event, is_whole).is_some()
    }

    /// Before cancelling: false, with the reason logged, if the timer is not in the store.
    pub(super) fn check_armed(&'static self, event: Event) -> bool {
        let node = event.timer();
        let Some(entry) = LEDGER.borrow().get(event) else {
            report(
                if node.has_links() && !self.has_orphans.get() {
                    Mistake::Copied
                } else {
                    Mistake::NotArmed
                },
                event.handler(),
            );
            return false;
        };
        let damaged = entry.damage().is_some();
        if damaged || self.tree.first().is_none() && !list::is_intact(node.link()) {
            self.rebuild();
        }
        !damaged
    }

    /// Before firing `next`: false if there was damage, so that the store has been rebuilt.
    pub(super) fn check_store(&'static self, next: Option<Node>) -> bool {
        let is_whole =
            |node: Node| LEDGER.borrow().get(node.event()).is_some_and(|e| e.damage().is_none());
        let sound = !list::take_damage() && next.is_none_or(is_whole);
        if !sound {
            self.rebuild();
        }
        sound
    }

    /// Before walking the lists. nginx walks the tree in every iteration of a shutdown, which is
    /// too often for this.
    pub(super) fn audit(&'static self) {
        if DEBUG
            && !self.is_tree()
            && LEDGER.borrow().entries().any(|entry| entry.damage().is_some())
        {
            self.rebuild();
        }
    }

    /// Starts again from the ledger, following no link, and names each timer that is left out.
    #[cold]
    fn rebuild(&'static self) {
        let entries: Vec<Entry> = LEDGER.borrow_mut().take_all();
        self.clear();
        for entry in entries {
            match entry.damage() {
                Some(mistake) => report(mistake, entry.handler),
                None => self.enter(entry.event.timer(), entry.immediate),
            }
        }
    }
}
