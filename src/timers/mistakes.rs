//! The mistakes that modules make with timers, and the line that names each.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::nginx::log::{ERROR, WARN, log};
use crate::nginx::symbols::Handler;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mistake {
    ArmedBeforeInit,
    ArmedInDyingPool,
    NotArmed,
    NegativeDelay,
    HugeDelay,
    EndlessRearming,
    Freed,
    Zeroed,
    Copied,
}

/// Each mistake is logged once for each handler: a module that makes one makes it often.
pub struct Mistakes(RefCell<BTreeSet<(Mistake, usize)>>);

impl Mistakes {
    pub const fn new() -> Mistakes {
        Mistakes(RefCell::new(BTreeSet::new()))
    }

    #[cold]
    pub fn report(&self, mistake: Mistake, handler: usize) {
        if !self.0.borrow_mut().insert((mistake, handler)) {
            return;
        }
        let text = match mistake {
            Mistake::ArmedBeforeInit => {
                "timer armed before the timers are initialised, ignored; arm it in init_process or later"
            }
            Mistake::ArmedInDyingPool => {
                "timer armed during the teardown of the pool that holds it, ignored"
            }
            Mistake::NotArmed => "cancel of a timer that is not armed, ignored",
            Mistake::NegativeDelay => "timer armed with a negative delay, fires at once",
            Mistake::HugeDelay => "timer armed with an absurdly large delay, cut to 8,900 years",
            Mistake::EndlessRearming => {
                "timer is re-armed without end with a zero delay, other work goes on"
            }
            Mistake::Freed => {
                "event was freed or overwritten while its timer was armed, timer dropped"
            }
            Mistake::Zeroed => "event was zeroed while its timer was armed, timer dropped",
            Mistake::Copied => "event was copied while its timer was armed, the copy is not armed",
        };
        let level = if mistake == Mistake::NegativeDelay { WARN } else { ERROR };
        log!(level, "evcore: {text}, handler: {}", Handler(handler));
    }
}
