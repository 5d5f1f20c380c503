//! Each worker's figures, in memory that all workers share, and the pages that show them.
//!
//! A worker writes its own [`Record`] with plain stores, and any worker reads all of them.
//!
//! - [`record`] and [`handlers`]: the figures.
//! - [`zone`]: the shared memory, and who owns which record.
//! - [`report`]: the records summed by slot; [`json`] and [`prometheus`] print that.

mod handlers;
mod json;
mod prometheus;
mod record;
mod report;
mod zone;

pub use record::{Modes, Record};
pub use report::{HandlerNames, Report};
pub use zone::Zone;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A format of the status page.
#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Prometheus,
}

/// The page's content type and its body.
pub fn render(report: Report, format: Format) -> (&'static str, String) {
    match format {
        Format::Json => (json::CONTENT_TYPE, json::render(&report)),
        Format::Prometheus => (prometheus::CONTENT_TYPE, prometheus::render(report)),
    }
}

fn seconds(ns: u64) -> f64 {
    ns as f64 / 1e9
}
