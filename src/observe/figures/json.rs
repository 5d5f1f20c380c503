//! The status page as JSON.

use serde_json::{Map, Value, json};

use super::report::{COUNTERS, Distribution, GAUGES, HISTOGRAMS, Metric, Report, Slot, is_time};
use super::{VERSION, seconds};
use crate::nginx::accept_queue::AcceptQueue;

pub const CONTENT_TYPE: &str = "application/json";

pub fn render(report: &Report) -> String {
    let listeners: Vec<Value> = report.listeners.iter().map(listener).collect();
    let slots: Vec<Value> =
        report.slots.iter().map(|(&number, figures)| slot(number, figures)).collect();
    format!("{:#}\n", json!({ "version": VERSION, "slots": slots, "listeners": listeners }))
}

fn listener(queue: &AcceptQueue) -> Value {
    let mut object =
        json!({ "address": queue.address, "queue": queue.length, "queue_limit": queue.limit });
    if let Some(slot) = queue.slot {
        object["slot"] = slot.into();
    }
    object
}

fn slot(number: u32, slot: &Slot) -> Value {
    let mut object = numbers(&COUNTERS, &slot.counters.map(Some));
    let handlers = slot.handlers.iter().map(|(name, &time)| (name.as_str(), seconds(time)));
    object.insert("handler_seconds".into(), handlers.collect());
    object.insert("slot".into(), number.into());
    for (metric, distribution) in HISTOGRAMS.iter().zip(&slot.histograms) {
        object.insert(metric.name.into(), histogram(distribution));
    }
    for (&name, state) in &slot.states {
        let mut gauges = numbers(&GAUGES, &state.gauges);
        gauges.insert("scheduling".into(), state.scheduling.into());
        gauges.insert("timers".into(), state.timers.into());
        let processes = state
            .processes
            .iter()
            .map(|p| json!({ "pid": p.pid, "busy_seconds": seconds(p.busy) }));
        gauges.insert("processes".into(), processes.collect());
        object.insert(name.into(), gauges.into());
    }
    object.into()
}

fn numbers<Read>(metrics: &[Metric<Read>], values: &[Option<u64>]) -> Map<String, Value> {
    let number = |metric: &Metric<Read>, value| {
        if is_time(metric.name) { json!(seconds(value)) } else { json!(value) }
    };
    metrics
        .iter()
        .zip(values)
        .filter_map(|(metric, &value)| Some((metric.name.into(), number(metric, value?))))
        .collect()
}

/// Cumulative, as Prometheus's are. JSON has no infinity, so `count` stands for the last bucket.
fn histogram(distribution: &Distribution) -> Value {
    let mut below = 0;
    let finite = distribution.buckets().filter(|(bound, _)| bound.is_finite());
    let buckets: Vec<Value> = finite
        .map(|(bound, count)| {
            below += count;
            json!({ "le": bound, "count": below })
        })
        .collect();
    json!({ "count": distribution.count(), "sum": distribution.sum(), "buckets": buckets })
}
