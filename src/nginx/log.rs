//! Writing to nginx's error log.

use std::fmt::Arguments;
use std::io::{Cursor, Write};
use std::ptr::null_mut;

use super::host;
use super::sys::{self, ngx_log_t};

pub const EMERG: u32 = sys::NGX_LOG_EMERG;
pub const ALERT: u32 = sys::NGX_LOG_ALERT;
pub const ERROR: u32 = sys::NGX_LOG_ERR;
pub const WARN: u32 = sys::NGX_LOG_WARN;
pub const NOTICE: u32 = sys::NGX_LOG_NOTICE;
pub const INFO: u32 = sys::NGX_LOG_INFO;

/// The debug masks.
pub const CORE: u32 = sys::NGX_LOG_DEBUG_CORE;
pub const EVENT: u32 = sys::NGX_LOG_DEBUG_EVENT;

/// A log, or none: modules do not always give their events one.
#[derive(Clone, Copy)]
pub struct Log(*mut ngx_log_t);

impl Log {
    /// The process's own log, whichever that is when the line is written.
    pub const PROCESS: Log = Log(null_mut());

    /// # Safety
    ///
    /// `log` is null, or live while the handle is used.
    #[inline(always)]
    pub unsafe fn from_raw(log: *mut ngx_log_t) -> Log {
        Log(log)
    }

    #[inline(always)]
    pub fn debugs(self, mask: u32) -> bool {
        // SAFETY: a `Log` is null or live.
        !self.0.is_null() && unsafe { (*self.0).log_level } & mask as usize != 0
    }

    /// Writes one line, cut to nginx's limit. It allocates nothing.
    #[cold]
    #[inline(never)]
    pub fn write(self, level: u32, errno: i32, text: Arguments) {
        let Some(write) = host().log else { return };
        let mut line = Cursor::new([0; sys::NGX_MAX_ERROR_STR as usize]);
        let _ = line.write_fmt(text);
        let len = line.position() as usize;
        // SAFETY: the log is null or live, and `len` bytes of the buffer are written.
        unsafe { write(level as usize, self.0, errno, line.get_ref().as_ptr(), len) }
    }
}

/// A line in the process's log.
macro_rules! log {
    ($level:expr, $($text:tt)*) => {
        $crate::nginx::log::Log::PROCESS.write($level, 0, format_args!($($text)*))
    };
}

/// nginx's `ngx_log_debugN`: nothing at all unless nginx was configured `--with-debug`.
macro_rules! debug {
    ($mask:expr, $log:expr, $($text:tt)*) => {
        if $crate::nginx::DEBUG && $log.debugs($mask) {
            $log.write($crate::nginx::sys::NGX_LOG_DEBUG, 0, format_args!($($text)*));
        }
    };
}

pub(crate) use {debug, log};
