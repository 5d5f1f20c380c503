//! A timer of the kernel's that one thread sets and another sleeps on.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use crate::observe::SECOND;

pub struct Alarm(File);

impl Alarm {
    pub fn new() -> io::Result<Alarm> {
        // SAFETY: the call takes no pointer, and nothing else owns the descriptor that it returns.
        unsafe {
            match libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Alarm(File::from_raw_fd(descriptor))),
            }
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// To ring after so many nanoseconds, or with 0 never.
    pub fn set(&self, delay: u64) {
        let after =
            |time| libc::timespec { tv_sec: (time / SECOND) as _, tv_nsec: (time % SECOND) as _ };
        let setting = libc::itimerspec { it_interval: after(0), it_value: after(delay) };
        // SAFETY: the call only reads `setting`.
        unsafe { libc::timerfd_settime(self.descriptor(), 0, &setting, std::ptr::null_mut()) };
    }

    pub fn wait(&self) -> io::Result<()> {
        (&self.0).read_exact(&mut [0; size_of::<u64>()])
    }
}
