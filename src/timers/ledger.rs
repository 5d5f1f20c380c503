//! Events that are destroyed while they are armed.
//!
//! Such an event leaves a broken list behind, which the store finds no later than the event's
//! deadline. By default it then says so and aborts, as stock would crash. Under `evcore_ledger on`
//! it keeps a record of each listed timer outside the event. With that it names the handler that
//! the event had, and starts again without it.

use std::collections::BTreeMap;

use super::Timers;
use super::mistakes::Mistake;
use crate::nginx::log::{ALERT, log};
use crate::nginx::sys::ngx_event_t;
use crate::nginx::{Event, Msec, Node, Pool};

#[derive(Clone, Copy)]
struct Entry {
    event: Event,
    handler: usize,
    key: Msec,
    spare_bits: u8,
    order: u64,
}

impl Entry {
    /// What has happened to the event, if it is not as arming left it.
    fn damage(&self) -> Option<Mistake> {
        let node = self.event.timer();
        if node.left() == 0 {
            Some(Mistake::Zeroed)
        } else {
            (node.key() != self.key || self.event.spare_bits() != self.spare_bits)
                .then_some(Mistake::Freed)
        }
    }
}

pub struct Ledger {
    by_address: BTreeMap<usize, Entry>,
    armings: u64,
}

impl Ledger {
    pub fn new() -> Ledger {
        Ledger { by_address: BTreeMap::new(), armings: 0 }
    }

    pub fn clear(&mut self) {
        self.by_address.clear();
    }
}

impl Timers {
    pub(super) fn record(&self, event: Event) {
        self.with_ledger(|ledger| {
            ledger.armings += 1;
            let (handler, key, spare_bits) =
                (event.handler(), event.timer().key(), event.spare_bits());
            ledger.by_address.insert(
                event.address(),
                Entry { event, handler, key, spare_bits, order: ledger.armings },
            )
        });
    }

    #[inline]
    pub(super) fn strike_out(&self, event: Event) {
        self.with_ledger(|ledger| ledger.by_address.remove(&event.address()));
    }

    /// Before arming: an event that the ledger still has was zeroed, and one that this event
    /// overlaps has lost its memory.
    pub(super) fn check_unarmed(&'static self, event: Event) {
        let reach = size_of::<ngx_event_t>() - 1;
        let overlapping = event.address().saturating_sub(reach)..=event.address() + reach;
        while let Some(entry) = self.first_entry(overlapping.clone()) {
            self.strike_out(entry.event);
            self.mistakes.report(
                if entry.event == event { Mistake::Zeroed } else { Mistake::Freed },
                entry.handler,
            );
            self.rebuild();
        }
    }

    /// Before cancelling: false, with the reason logged, if the ledger says that the timer is not
    /// in the store.
    pub(super) fn check_armed(&'static self, event: Event) -> bool {
        if self.ledger.borrow().is_none() {
            return true;
        }
        let Some(entry) = self.first_entry(event.address()..=event.address()) else {
            let is_copy =
                event.timer().left() != 0 && event.timer().key() != 0 && !self.has_orphans.get();
            self.mistakes
                .report(if is_copy { Mistake::Copied } else { Mistake::NotArmed }, event.handler());
            return false;
        };
        let damage = entry.damage();
        if damage.is_some() {
            self.rebuild();
        }
        damage.is_none()
    }

    /// False if the timer was damaged, so that the store has been rebuilt without it.
    #[inline]
    pub(super) fn check_before_firing(&'static self, node: Node) -> bool {
        self.ledger.borrow().is_none() || self.check_armed(node.event())
    }

    /// Drops the timers that are still armed inside a pool whose memory is about to be freed.
    #[inline]
    pub fn pool_freed(&'static self, pool: Pool) {
        if self.ledger.borrow().is_none() {
            return;
        }
        for range in pool.ranges().filter(|range| !range.is_empty()) {
            while let Some(entry) = self.first_entry(range.start..=range.end - 1) {
                if self.check_armed(entry.event) {
                    self.mistakes.report(Mistake::Freed, entry.handler);
                    // SAFETY: the ledger says that it is in the store, and whole.
                    unsafe { self.remove(entry.event.timer()) };
                }
            }
        }
    }

    /// Before the lists are walked. nginx walks the tree in every iteration of a shutdown, which
    /// is too often for this.
    pub(super) fn audit(&'static self) {
        let is_damaged =
            |ledger: &mut Ledger| ledger.by_address.values().any(|entry| entry.damage().is_some());
        if !self.is_tree() && self.with_ledger(is_damaged) == Some(true) {
            self.rebuild();
        }
    }

    /// True if a list had been found broken. It returns only if the ledger could mend that.
    #[inline]
    pub(super) fn recover_from_damage(&'static self) -> bool {
        let is_damaged = self.timeouts.lists.is_damaged()
            | self.ticks.lists.is_damaged()
            | self.lines.is_damaged();
        if is_damaged {
            self.rebuild();
        }
        is_damaged
    }

    /// Starts again from the ledger, following no link, and names each timer that is left out.
    #[cold]
    fn rebuild(&'static self) {
        let Some(mut entries) =
            self.with_ledger(|ledger| Vec::from_iter(ledger.by_address.values().copied()))
        else {
            log!(
                ALERT,
                "evcore: an event was freed or overwritten while its timer was armed, aborting; \
                 with \"evcore_ledger on\" a patched nginx names it and goes on"
            );
            std::process::abort();
        };
        entries.sort_by_key(|entry| entry.order);
        entries.retain(|entry| {
            entry
                .damage()
                .inspect(|&mistake| self.mistakes.report(mistake, entry.handler))
                .is_none()
        });
        let listed = entries.iter().map(|entry| entry.event.timer());
        self.refile(listed.chain(self.armed_with_stand_ins()).collect(), self.form.get(), 0);
    }

    fn first_entry(&self, addresses: std::ops::RangeInclusive<usize>) -> Option<Entry> {
        self.with_ledger(|ledger| {
            ledger.by_address.range(addresses).next().map(|(_, entry)| *entry)
        })?
    }

    #[inline]
    fn with_ledger<T>(&self, visit: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        self.ledger.borrow_mut().as_mut().map(visit)
    }
}
