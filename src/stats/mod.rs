//! Each worker's figures, in memory that all workers share.
//!
//! A worker writes its own [`Record`] with plain stores, and any worker reads all of them.
//!
//! - [`record`]: the figures.
//! - [`zone`]: the shared memory, and who owns which record.
//! - [`report`]: the records summed by slot; [`json`] and [`prometheus`] print that.

mod json;
mod prometheus;
mod record;
mod report;
mod zone;

pub use record::{Modes, Record};
pub use zone::{claim, create_zone, mine, release};

/// A format of the status page.
#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Prometheus,
}

/// The status page at time `now`, in nanoseconds: its content type and its body.
pub fn render(format: Format, now: u64) -> (&'static str, String) {
    let slots = report::collect(zone::records(), now);
    match format {
        Format::Json => (json::CONTENT_TYPE, json::render(&slots)),
        Format::Prometheus => (prometheus::CONTENT_TYPE, prometheus::render(slots)),
    }
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
