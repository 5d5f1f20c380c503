//! The files of the main error log, for a thread that must write there without nginx's help.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use super::Cycle;
use super::sys::{self, ngx_open_file_t};

/// The files that take lines of the level `error`.
fn files_of(cycle: Cycle) -> impl Iterator<Item = *const ngx_open_file_t> {
    // SAFETY: a `Cycle` is live, and so is the chain of its logs, which only this thread changes.
    let (first, next) =
        unsafe { ((*cycle.0).log.as_ref(), |log: &&sys::ngx_log_t| log.next.as_ref()) };
    std::iter::successors(first, next)
        .filter(|log| log.log_level >= sys::NGX_LOG_ERR as usize && log.writer.is_none())
        .map(|log| log.file.cast_const())
        .filter(|file| !file.is_null())
}

/// Tells that nginx has reopened its logs, which gives each file a new descriptor.
#[derive(Clone, Copy)]
pub struct Reopening {
    descriptor: *const RawFd,
    known: RawFd,
}

impl Reopening {
    pub const NEVER: Reopening = Reopening { descriptor: &0, known: 0 };

    pub fn of(cycle: Cycle) -> Reopening {
        // SAFETY: a cycle's files live as long as it does.
        let watch = |file: *const ngx_open_file_t| unsafe {
            // Standard error has no name, and is never reopened.
            ((*file).name.len > 0)
                .then(|| Reopening { descriptor: &raw const (*file).fd, known: (*file).fd })
        };
        files_of(cycle).find_map(watch).unwrap_or(Reopening::NEVER)
    }

    #[inline]
    pub fn has_happened(self) -> bool {
        // SAFETY: it points at a constant, or into the cycle, which is live.
        unsafe { *self.descriptor != self.known }
    }
}

/// Descriptors of its own for each file.
pub struct LogFiles(Vec<File>);

impl LogFiles {
    pub fn of(cycle: Cycle) -> std::io::Result<LogFiles> {
        let duplicate = |file: *const ngx_open_file_t| {
            // SAFETY: a cycle's files live as long as it does, and a worker has them all open.
            unsafe { BorrowedFd::borrow_raw((*file).fd) }.try_clone_to_owned().map(File::from)
        };
        files_of(cycle).map(duplicate).collect::<Result<_, _>>().map(LogFiles)
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        self.0.iter().map(File::as_raw_fd).collect()
    }

    /// Writes a line as nginx would at the level `error`. nginx's cached time stands still while
    /// a handler runs, so this reads the clock.
    pub fn write(&self, text: &str) {
        // SAFETY: `tm` is integers and a pointer that may be null, and both calls write only
        // where they are told to.
        let libc::tm { tm_year, tm_mon, tm_mday, tm_hour, tm_min, tm_sec, .. } = unsafe {
            let mut local = std::mem::zeroed();
            libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut local);
            local
        };
        let date = format!("{}/{:02}/{tm_mday:02}", tm_year + 1900, tm_mon + 1);
        let pid = std::process::id();
        let line =
            format!("{date} {tm_hour:02}:{tm_min:02}:{tm_sec:02} [error] {pid}#{pid}: {text}\n");
        for mut file in &self.0 {
            // There is nowhere to say that the log cannot be written.
            let _ = file.write_all(line.as_bytes());
        }
    }
}
