//! Finding an event's client without trusting its log.
//!
//! A stock release build follows `ev->log` only to report an error, so modules get away with a
//! log that is null or long freed. Neither read here can fault.

use std::mem::offset_of;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use super::sys::ngx_log_t;

/// Where a log keeps its client's connection number. It may point anywhere.
#[derive(Clone, Copy)]
pub struct ClientNumber(*const u64);

impl ClientNumber {
    #[inline(always)]
    pub(super) fn of(log: *const ngx_log_t) -> ClientNumber {
        ClientNumber(log.wrapping_byte_add(offset_of!(ngx_log_t, connection)).cast())
    }

    /// The number, if its memory can be read. The kernel makes the copy, since it answers a bad
    /// address with an error. `process_vm_readv` would do, but services' system call filters
    /// kill a process for it.
    pub fn read_by_kernel(self) -> Option<u64> {
        let (sender, receiver) = UnixDatagram::pair().ok()?;
        let mut number = [0; size_of::<u64>()];
        // SAFETY: `write` only reads, and fails with EFAULT where it cannot.
        let sent = unsafe { libc::write(sender.as_raw_fd(), self.0.cast(), number.len()) };
        (sent > 0 && receiver.recv(&mut number).is_ok()).then(|| u64::from_ne_bytes(number))
    }
}
