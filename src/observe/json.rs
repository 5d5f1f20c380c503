//! The status page as JSON.

use serde_json::{Map, Value, json};

use super::report::{COUNTERS, Distribution, GAUGES, HISTOGRAMS, Metric, Slot, Slots};
use super::{VERSION, seconds};

pub const CONTENT_TYPE: &str = "application/json";

pub fn render(slots: &Slots) -> String {
    let slots: Vec<Value> = slots.iter().map(|(&number, figures)| slot(number, figures)).collect();
    format!("{:#}\n", json!({ "version": VERSION, "slots": slots }))
}

fn slot(number: u32, slot: &Slot) -> Value {
    let mut object = numbers(&COUNTERS, &slot.counters);
    object.insert("slot".into(), number.into());
    for (metric, distribution) in HISTOGRAMS.iter().zip(&slot.histograms) {
        object.insert(metric.name.into(), histogram(distribution));
    }
    for (&name, state) in &slot.states {
        let mut gauges = numbers(&GAUGES, &state.gauges);
        gauges.insert("scheduling".into(), state.scheduling.into());
        gauges.insert("timers".into(), state.timers.into());
        object.insert(name.into(), gauges.into());
    }
    object.into()
}

fn numbers<Read>(metrics: &[Metric<Read>], values: &[u64]) -> Map<String, Value> {
    let number = |metric: &Metric<Read>, value| {
        if metric.is_time() { json!(seconds(value)) } else { json!(value) }
    };
    metrics
        .iter()
        .zip(values)
        .map(|(metric, &value)| (metric.name.into(), number(metric, value)))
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
