//! Sleeping until a word changes. Unlike a condition variable it may be used in a signal handler.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps if `word` holds `value`, until it is woken or the time is up. It may return sooner.
pub fn wait(word: &AtomicU32, value: u32, limit: Option<Duration>) {
    let limit = limit.map(|limit| libc::timespec {
        tv_sec: limit.as_secs() as _,
        tv_nsec: limit.subsec_nanos().into(),
    });
    futex(word, libc::FUTEX_WAIT, value, limit.as_ref());
}

pub fn wake(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, 1, None);
}

fn futex(word: &AtomicU32, operation: libc::c_int, value: u32, limit: Option<&libc::timespec>) {
    let (operation, limit) =
        (operation | libc::FUTEX_PRIVATE_FLAG, limit.map_or(std::ptr::null(), std::ptr::from_ref));
    // SAFETY: both operations only read the word and the limit, which are borrowed.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), operation, value, limit) };
}
