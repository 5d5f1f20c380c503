//! The shared records, and their owners.
//!
//! The master maps the zone once and keeps it across reloads. A record stays with one slot for
//! good, and passes from each worker of that slot to a later one, counters and all. While an old
//! worker overlaps its successor the slot has several records, so each still has one writer.

use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::Record;
use crate::nginx::log::{WARN, log};

/// Four for each process that nginx can have. Only those in use take memory.
const RECORDS: usize = 4096;

/// Where a process with no slot, such as the cache manager, keeps its figures unseen.
static PRIVATE: Record = Record::new();

pub struct Zone {
    records: Cell<&'static [Record]>,
    mine: Cell<&'static Record>,
}

impl Zone {
    pub const fn new() -> Zone {
        Zone { records: Cell::new(&[]), mine: Cell::new(&PRIVATE) }
    }

    /// This process's record.
    #[inline]
    pub fn mine(&self) -> &'static Record {
        self.mine.get()
    }

    /// Maps the zone, unless that is done already.
    pub fn create(&self) -> io::Result<()> {
        if self.records.get().is_empty() {
            let (size, access) =
                (RECORDS * size_of::<Record>(), libc::PROT_READ | libc::PROT_WRITE);
            let sharing = libc::MAP_SHARED | libc::MAP_ANONYMOUS;
            // SAFETY: a new anonymous mapping disturbs nothing.
            let memory = unsafe { libc::mmap(std::ptr::null_mut(), size, access, sharing, -1, 0) };
            if memory == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            // SAFETY: it is page-aligned, zeroed and never unmapped, and records are all atomics.
            self.records.set(unsafe { std::slice::from_raw_parts(memory.cast(), RECORDS) });
        }
        Ok(())
    }

    /// Takes a record of `slot` for this process; with `None`, a private one.
    pub fn claim(&self, slot: Option<u32>) {
        let Some(slot) = slot else { return };
        let claimed = self.records.get().iter().find(|record| {
            let _ = record.slot.compare_exchange(0, slot + 1, AcqRel, Acquire);
            record.slot.load(Acquire) == slot + 1
                && live_owner(record).is_none()
                && record.owner.compare_exchange(0, std::process::id(), AcqRel, Acquire).is_ok()
        });
        match claimed {
            Some(record) => {
                record.inherit();
                self.mine.set(record);
            }
            None => {
                log!(WARN, "evcore: no statistics record is free, this worker will not be shown")
            }
        }
    }

    /// Leaves this process's record to the next worker of its slot.
    pub fn release(&self) {
        let _ = self.mine.replace(&PRIVATE).owner.compare_exchange(
            std::process::id(),
            0,
            AcqRel,
            Acquire,
        );
    }

    /// Every record ever used, with its slot and the live process that owns it.
    pub fn records(&self) -> impl Iterator<Item = (u32, &'static Record, Option<u32>)> {
        self.records.get().iter().map_while(|record| {
            Some((record.slot.load(Acquire).checked_sub(1)?, record, live_owner(record)))
        })
    }
}

/// Also frees the record of a worker that was killed.
fn live_owner(record: &Record) -> Option<u32> {
    let owner = record.owner.load(Acquire);
    if owner == 0 {
        return None;
    }
    // SAFETY: signal 0 sends nothing; it only asks whether the process exists.
    let failed = unsafe { libc::kill(owner as libc::pid_t, 0) } != 0;
    let gone = failed && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH);
    if gone && record.owner.compare_exchange(owner, 0, AcqRel, Acquire).is_ok() {
        record.restarts.fetch_add(1, AcqRel);
    }
    (!gone).then_some(owner)
}
