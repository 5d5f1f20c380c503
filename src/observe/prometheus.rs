//! The status page in Prometheus's text format.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use super::report::{COUNTERS, GAUGES, HISTOGRAMS, Slots, State};
use super::{VERSION, seconds};

pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

pub fn render(slots: Slots) -> String {
    let mut registry = Registry::with_prefix("nginx_evcore");
    registry.register_collector(Box::new(Page(slots)));
    let mut body = String::new();
    prometheus_text::encode(&mut body, &registry).expect("writing to a string cannot fail");
    body
}

#[derive(Debug)]
struct Page(Slots);

impl Page {
    fn states(&self) -> impl Iterator<Item = (String, &'static str, &State)> {
        self.0.iter().flat_map(|(number, slot)| {
            slot.states.iter().map(move |(&name, state)| (number.to_string(), name, state))
        })
    }
}

impl Collector for Page {
    fn encode(&self, mut page: DescriptorEncoder) -> fmt::Result {
        let help = "The library's version and the modes in force.";
        let mut family = page.encode_descriptor("info", help, None, MetricType::Gauge)?;
        for (slot, name, state) in self.states() {
            let labels = [
                ("slot", slot.as_str()),
                ("state", name),
                ("version", VERSION),
                ("scheduling", state.scheduling),
                ("timers", state.timers),
            ];
            family.encode_family(&labels)?.encode_gauge(&1u64)?;
        }

        for (index, metric) in GAUGES.iter().enumerate() {
            let mut family =
                page.encode_descriptor(metric.name, metric.help, None, MetricType::Gauge)?;
            for (slot, name, state) in self.states() {
                let (labels, value) =
                    ([("slot", slot.as_str()), ("state", name)], state.gauges[index]);
                let mut series = family.encode_family(&labels)?;
                if metric.is_time() {
                    series.encode_gauge(&seconds(value))
                } else {
                    series.encode_gauge(&value)
                }?;
            }
        }

        for (index, metric) in COUNTERS.iter().enumerate() {
            let mut family =
                page.encode_descriptor(metric.name, metric.help, None, MetricType::Counter)?;
            for (&number, slot) in &self.0 {
                let (labels, value) = ([("slot", number)], slot.counters[index]);
                let mut series = family.encode_family(&labels)?;
                if metric.is_time() {
                    series.encode_counter::<NoLabelSet, _, f64>(&seconds(value), None)?;
                } else {
                    series.encode_counter::<NoLabelSet, _, f64>(&value, None)?;
                }
            }
        }

        for (index, metric) in HISTOGRAMS.iter().enumerate() {
            let mut family =
                page.encode_descriptor(metric.name, metric.help, None, MetricType::Histogram)?;
            for (&number, slot) in &self.0 {
                let (labels, histogram) = ([("slot", number)], &slot.histograms[index]);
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
