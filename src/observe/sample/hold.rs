//! Stopping a running worker for a moment, without cutting short any of its system calls.
//!
//! A signal that is sent to a thread makes `poll` and `nanosleep` fail, whatever `SA_RESTART`
//! says. But the kernel raises the signal of a timer on a thread's CPU time only as that thread
//! returns to user code. So the watcher sets such a timer to expire at once. The signal's handler
//! says where the registers were saved and sleeps until the watcher has read what it needs. It
//! follows no pointer and takes no lock.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::time::Duration;

use crate::observe::futex;

/// After this the worker goes on, whatever has become of the watcher.
const LONGEST_HOLD: Duration = Duration::from_millis(20);

/// Only the watcher leaves `FREE`, so it cannot mistake one hold for another.
static STATE: AtomicU32 = AtomicU32::new(FREE);
const FREE: u32 = 0;
const WANTED: u32 = 1;
const HELD: u32 = 2;

/// The address of the held worker's `ucontext_t`.
static CONTEXT: AtomicUsize = AtomicUsize::new(0);

extern "C" fn on_signal(_: c_int, _: *mut libc::siginfo_t, context: *mut c_void) {
    CONTEXT.store(context.expose_provenance(), SeqCst);
    if STATE.compare_exchange(WANTED, HELD, SeqCst, SeqCst).is_err() {
        return;
    }
    // SAFETY: the location is this thread's own, and is valid as long as the thread is.
    let errno = unsafe { *libc::__errno_location() };
    futex::wake(&STATE);
    futex::wait(&STATE, HELD, Some(LONGEST_HOLD));
    let _ = STATE.compare_exchange(HELD, FREE, SeqCst, SeqCst);
    // SAFETY: as above.
    unsafe { *libc::__errno_location() = errno };
}

/// A signal that nobody else uses, and the timer that raises it in the worker's thread.
pub struct Holder {
    signal: c_int,
    /// A `timer_t`, which is a number or a handle that only libc follows.
    timer: usize,
}

impl Holder {
    /// Makes a holder of the calling thread, which must be the one to drop it.
    pub fn new() -> io::Result<Holder> {
        // Programs count their real-time signals up from the first, so take one from the end.
        let signal = (libc::SIGRTMIN()..libc::SIGRTMAX())
            .rfind(|&signal| action_of(signal) == libc::SIG_DFL)
            .ok_or_else(|| io::Error::other("every real-time signal is in use"))?;
        let mut timer = null_mut();
        // SAFETY: `sigevent` is integers and pointers that may be null, gettid cannot fail, and
        // timer_create writes only `timer`.
        let result = unsafe {
            let mut event: libc::sigevent = zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = signal;
            event.sigev_notify_thread_id = libc::syscall(libc::SYS_gettid) as c_int;
            libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer)
        };
        if result != 0 {
            return Err(io::Error::last_os_error());
        }
        provide_signal_stack();
        set_action(signal, our_action());
        Ok(Holder { signal, timer: timer.expose_provenance() })
    }

    /// Whether the signal is still ours. A module may have taken it since, and is left to have it.
    pub fn has_its_signal(&self) -> bool {
        action_of(self.signal) == our_action()
    }

    /// Calls `read` with the address of the held worker's `ucontext_t`. `None` if the worker did
    /// not run within `patience`, or went on before `read` was done.
    pub fn hold<T>(&self, patience: Duration, read: impl FnOnce(usize) -> Option<T>) -> Option<T> {
        if !self.has_its_signal() {
            return None;
        }
        STATE.store(WANTED, SeqCst);
        self.set_timer(1);
        futex::wait(&STATE, WANTED, Some(patience));
        if STATE.compare_exchange(WANTED, FREE, SeqCst, SeqCst).is_ok() {
            self.set_timer(0);
            return None;
        }
        let result = read(CONTEXT.load(SeqCst));
        let kept_still = STATE.swap(FREE, SeqCst) == HELD;
        futex::wake(&STATE);
        result.filter(|_| kept_still)
    }

    /// To expire after that much more CPU time, or with 0 never.
    fn set_timer(&self, nanoseconds: libc::c_long) {
        let after = |tv_nsec| libc::timespec { tv_sec: 0, tv_nsec };
        let setting = libc::itimerspec { it_interval: after(0), it_value: after(nanoseconds) };
        // SAFETY: the timer exists until `self` is dropped.
        unsafe { libc::timer_settime(self.timer(), 0, &setting, null_mut()) };
    }

    fn timer(&self) -> libc::timer_t {
        std::ptr::with_exposed_provenance_mut(self.timer)
    }
}

impl Drop for Holder {
    /// The handler's code may be unloaded next.
    fn drop(&mut self) {
        // SAFETY: the timer exists, and is not used again.
        unsafe { libc::timer_delete(self.timer()) };
        if self.has_its_signal() {
            // Ignoring a signal discards one that is pending, which would end the process.
            set_action(self.signal, libc::SIG_IGN);
            set_action(self.signal, libc::SIG_DFL);
        }
    }
}

fn our_action() -> libc::sighandler_t {
    on_signal as *const () as libc::sighandler_t
}

fn action_of(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and the call writes only that.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        let failed = libc::sigaction(signal, null(), &mut action) != 0;
        if failed { libc::SIG_ERR } else { action.sa_sigaction }
    }
}

/// Gives this thread a signal stack unless it has one. Without any, valgrind kills a process whose
/// stack must grow for an `SA_ONSTACK` handler.
fn provide_signal_stack() {
    /// Other handlers may come to use it too. It is touched only as far as they do.
    const SIZE: usize = 1 << 20;

    // SAFETY: all zeros is a valid `stack_t`, and the new stack's memory is never freed.
    unsafe {
        let mut old: libc::stack_t = zeroed();
        if libc::sigaltstack(null_mut(), &mut old) == 0 && old.ss_flags & libc::SS_DISABLE != 0 {
            let ss_sp = vec![0u8; SIZE].leak().as_mut_ptr().cast();
            libc::sigaltstack(&libc::stack_t { ss_sp, ss_flags: 0, ss_size: SIZE }, null_mut());
        }
    }
}

fn set_action(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: all zeros is a valid `sigaction`. The handler is one of the kernel's two, or
    // `on_signal`, which has the signature that SA_SIGINFO asks for and is safe at any moment.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        action.sa_sigaction = handler;
        // Runtimes with small stacks, such as Go's, need every handler to use their signal stack.
        action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART | libc::SA_ONSTACK;
        libc::sigfillset(&mut action.sa_mask);
        libc::sigaction(signal, &action, null_mut());
    }
}
