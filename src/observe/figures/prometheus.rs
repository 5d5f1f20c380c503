//! The status page in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::report::{COUNTERS, GAUGES, HISTOGRAMS, LISTENER_GAUGES, Report, State, is_time};
use super::{VERSION, seconds};

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

pub fn render(report: Report) -> String {
    let mut registry = Registry::with_prefix("nginx_evcore");
    registry.register_collector(Box::new(report));
    let mut body = String::new();
    prometheus_text::encode(&mut body, &registry).expect("writing to a string cannot fail");
    body
}

type Labels = Vec<(&'static str, String)>;

fn labels(slot: u32, more: &[(&'static str, &str)]) -> Labels {
    let more = more.iter().map(|&(name, value)| (name, value.to_owned()));
    [("slot", slot.to_string())].into_iter().chain(more).collect()
}

/// Writes a gauge or a counter, unless it has no series.
fn family(
    page: &mut DescriptorEncoder,
    kind: MetricType,
    (name, help): (&str, &str),
    series: impl Iterator<Item = (Labels, u64)>,
) -> fmt::Result {
    let mut series = series.peekable();
    if series.peek().is_none() {
        return Ok(());
    }
    let mut family = page.encode_descriptor(name, help, None, kind)?;
    series.try_for_each(|(labels, value)| {
        let mut one = family.encode_family(&labels)?;
        match (kind, is_time(name)) {
            (MetricType::Gauge, true) => one.encode_gauge(&seconds(value)),
            (MetricType::Gauge, false) => one.encode_gauge(&value),
            (_, true) => one.encode_counter::<NoLabelSet, _, f64>(&seconds(value), None),
            (_, false) => one.encode_counter::<NoLabelSet, _, f64>(&value, None),
        }
    })
}

impl Report {
    fn states(&self) -> impl Iterator<Item = (u32, &'static str, &State)> {
        self.slots.iter().flat_map(|(&number, slot)| {
            slot.states.iter().map(move |(&name, state)| (number, name, state))
        })
    }

    /// Each live worker's labels and busy time.
    fn processes(&self) -> impl Iterator<Item = (Labels, u64)> {
        self.states().flat_map(|(slot, name, state)| {
            state.processes.iter().map(move |process| {
                (labels(slot, &[("state", name), ("pid", &process.pid.to_string())]), process.busy)
            })
        })
    }

    fn encode_gauges(&self, page: &mut DescriptorEncoder) -> fmt::Result {
        let modes = self.states().map(|(slot, name, state)| {
            let (scheduling, timers) = (("scheduling", state.scheduling), ("timers", state.timers));
            (labels(slot, &[("state", name), ("version", VERSION), scheduling, timers]), 1)
        });
        family(
            page,
            MetricType::Gauge,
            ("info", "The library's version and the modes in force."),
            modes,
        )?;

        let workers = self.processes().map(|(labels, _)| (labels, 1));
        family(
            page,
            MetricType::Gauge,
            ("worker_info", "A worker process, with its PID."),
            workers,
        )?;

        for (index, metric) in GAUGES.iter().enumerate() {
            let series = self.states().filter_map(|(slot, name, state)| {
                Some((labels(slot, &[("state", name)]), state.gauges[index]?))
            });
            family(page, MetricType::Gauge, (metric.name, metric.help), series)?;
        }

        LISTENER_GAUGES.iter().try_for_each(|metric| {
            let series = self.listeners.iter().map(|queue| {
                let mut labels = vec![("address", queue.address.clone())];
                labels.extend(queue.slot.map(|slot| ("slot", slot.to_string())));
                (labels, (metric.read)(queue).into())
            });
            family(page, MetricType::Gauge, (metric.name, metric.help), series)
        })
    }

    fn encode_counters(&self, page: &mut DescriptorEncoder) -> fmt::Result {
        for (index, metric) in COUNTERS.iter().enumerate() {
            let series = self
                .slots
                .iter()
                .map(|(&number, slot)| (labels(number, &[]), slot.counters[index]));
            family(page, MetricType::Counter, (metric.name, metric.help), series)?;
        }

        let about =
            ("worker_busy_seconds", "Time that one worker process has spent outside the poll.");
        family(page, MetricType::Counter, about, self.processes())?;

        let handlers = self.slots.iter().flat_map(|(&number, slot)| {
            slot.handlers
                .iter()
                .map(move |(name, &time)| (labels(number, &[("handler", name)]), time))
        });
        family(page, MetricType::Counter, ("handler_seconds", "Time spent in a handler."), handlers)
    }

    fn encode_histograms(&self, page: &mut DescriptorEncoder) -> fmt::Result {
        for (index, metric) in HISTOGRAMS.iter().enumerate() {
            let mut family =
                page.encode_descriptor(metric.name, metric.help, None, MetricType::Histogram)?;
            for (&number, slot) in &self.slots {
                let (labels, histogram) = (labels(number, &[]), &slot.histograms[index]);
                let buckets: Vec<_> = histogram.buckets().collect();
                let mut series = family.encode_family(&labels)?;
                series.encode_histogram::<NoLabelSet>(
                    histogram.sum(),
                    histogram.count(),
                    &buckets,
                    None,
                )?;
            }
        }
        Ok(())
    }
}

impl Collector for Report {
    fn encode(&self, mut page: DescriptorEncoder) -> fmt::Result {
        self.encode_gauges(&mut page)?;
        self.encode_counters(&mut page)?;
        self.encode_histograms(&mut page)
    }
}
