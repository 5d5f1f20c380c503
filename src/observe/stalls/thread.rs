//! A thread that the worker does not feel.
//!
//! It takes no signals, and it has a table of descriptors to itself: while two threads share one,
//! the kernel counts references on every system call, which costs a small request about 2%.

use std::io;
use std::mem::zeroed;
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread::{Builder, JoinHandle};

use crate::observe::SECOND;

pub struct Thread(JoinHandle<()>);

impl Thread {
    /// Runs `work`, which owns `descriptors`. Of the others that are open now it may use `shared`.
    pub fn spawn(
        descriptors: Vec<RawFd>,
        shared: RawFd,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<Thread> {
        let start = Arc::new((Barrier::new(2), AtomicBool::new(false), descriptors));
        let theirs = Arc::clone(&start);
        let handle = with_signals_blocked(|| {
            Builder::new().name("evcore watcher".into()).spawn(move || {
                let (ready, has_own_table, descriptors) = &*theirs;
                has_own_table.store(take_own_table(&[descriptors, &[shared][..]].concat()), SeqCst);
                ready.wait();
                work();
            })
        })?;

        // For a moment the thread has a copy of every socket, and closing one here would not end it.
        let (ready, has_own_table, descriptors) = &*start;
        ready.wait();
        for &descriptor in descriptors.iter().filter(|_| has_own_table.load(SeqCst)) {
            // SAFETY: its owner has moved to the other table, so nothing here refers to it.
            unsafe { libc::close(descriptor) };
        }
        Ok(Thread(handle))
    }

    pub fn join(self) {
        // A panic aborts the process, so the result says nothing.
        let _ = self.0.join();
    }
}

/// A new thread starts with its creator's mask.
fn with_signals_blocked<T>(action: impl FnOnce() -> T) -> T {
    // SAFETY: a `sigset_t` is integers, and the calls write only the sets that they are given.
    let before = unsafe {
        let (mut all, mut before) = (zeroed(), zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        before
    };
    let result = action();
    // SAFETY: it only reads the set.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut()) };
    result
}

/// Leaves this thread with only the standard streams and `kept`. Before Linux 5.9 it changes
/// nothing and returns false.
fn take_own_table(kept: &[RawFd]) -> bool {
    let close = |first: RawFd, last: RawFd| {
        // SAFETY: with this flag the kernel closes nothing until the thread has a table of its
        // own, and the thread uses only the descriptors that it keeps.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) == 0 }
    };
    let mut kept = [kept, &[libc::STDERR_FILENO]].concat();
    kept.sort_unstable();
    let has_own_table = close(kept[kept.len() - 1] + 1, RawFd::MAX);
    for pair in kept.windows(2).filter(|pair| has_own_table && pair[0] + 1 < pair[1]) {
        close(pair[0] + 1, pair[1] - 1);
    }
    has_own_table
}

/// A clock that any thread can read, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Clock(libc::clockid_t);

impl Clock {
    pub const MONOTONIC: Clock = Clock(libc::CLOCK_MONOTONIC);

    /// The calling thread's CPU time.
    pub fn cpu() -> Clock {
        let mut clock = libc::CLOCK_THREAD_CPUTIME_ID;
        // SAFETY: the thread exists, and the call writes only `clock`.
        unsafe { libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock) };
        Clock(clock)
    }

    pub fn read(self) -> u64 {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the call writes only `time`.
        unsafe { libc::clock_gettime(self.0, &mut time) };
        time.tv_sec as u64 * SECOND + time.tv_nsec as u64
    }
}
