//! The accept mutex.

use super::nginx;
use crate::nginx::{Cycle, Msec};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Locked,
    /// It is off, another worker has it, or this one is backing off.
    NotLocked,
    Failed,
}

#[inline(always)]
pub fn is_used() -> bool {
    nginx().use_accept_mutex() != 0
}

/// Tries for the mutex before a poll. A worker that misses it polls only until the next try.
#[inline(always)]
pub fn before_poll(cycle: Cycle, timeout: &mut Msec) -> Attempt {
    if !is_used() {
        return Attempt::NotLocked;
    }
    let back_off = nginx().accept_disabled();
    if back_off > 0 {
        nginx().set_accept_disabled(back_off - 1);
        return Attempt::NotLocked;
    }
    let attempt = try_lock(cycle);
    if attempt != Attempt::Locked {
        *timeout = nginx().accept_mutex_delay().min(*timeout);
    }
    attempt
}

pub fn try_lock(cycle: Cycle) -> Attempt {
    if !nginx().trylock_accept_mutex(cycle) {
        Attempt::Failed
    } else if nginx().accept_mutex_held() != 0 {
        Attempt::Locked
    } else {
        Attempt::NotLocked
    }
}

/// `ngx_accept_mutex_held` stays set after this: it means that the listeners are being polled. An
/// accept handler that runs out of descriptors clears it, and unlocks by itself.
#[inline(always)]
pub fn unlock() {
    if nginx().accept_mutex_held() != 0 {
        nginx().unlock_accept_mutex();
    }
}
