//! The wording of the reports. Each is one line, and fits nginx's limit of 2,048 bytes.

use std::fmt::{self, Display};

use super::board::Case;
use crate::nginx::symbols::{Code, Symbols};
use crate::observe::sample::{Frame, Sample};
use crate::observe::{MS, Running, SECOND};

/// The bytes that the longest line may have beside nginx's prefix.
const LINE_LIMIT: usize = 1950;

/// The frames that are named at each end of a deep stack.
const FRAMES_AT_EACH_END: usize = 24;

/// The handlers that a saturated worker names.
const MOST_HANDLERS: usize = 5;

pub struct Stall<'a> {
    pub verb: &'a str,
    pub running: &'a Running,
    /// The time, and the worker's CPU time.
    pub now: u64,
    pub cpu: u64,
    pub case: Option<&'a Case>,
    pub unlogged: u64,
}

impl Display for Stall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Stall { verb, running, now, case, .. } = *self;
        let symbols = &mut Symbols::default();
        let sample = case.and_then(|case| Sample::typical(case.samples.iter()));
        let client = sample.map_or(case.map(|case| &case.client), |sample| Some(&sample.client));
        let client = client.and_then(Option::as_ref);

        let mut line = client.map(|client| format!("*{} ", client.number)).unwrap_or_default();
        line += &format!("evcore: worker {verb} for {} ms", now.saturating_sub(running.since) / MS);
        if self.unlogged > 0 {
            line += &format!(" ({} earlier ones not logged)", self.unlogged);
        }
        if let Some(doing) = sample.and_then(|sample| sample.doing.as_ref()) {
            line += &format!(", {doing}");
        }
        if let Some(case) = case {
            let cpu = self.cpu.saturating_sub(case.cpu_when_opened);
            line += &format!(", cpu: {}%", percent(cpu, now.saturating_sub(case.opened)));
        }
        line += &format!(
            ", event: {}, handler: {}",
            running.cause.name(),
            symbols.handler(running.handler)
        );
        finish(f, symbols, &line, sample, &client.map(ToString::to_string).unwrap_or_default())
    }
}

pub struct Saturated<'a> {
    /// The time that was observed, and the worker's CPU time in it.
    pub length: u64,
    pub cpu: u64,
    /// Each with its time, the busiest first.
    pub handlers: &'a [(usize, u64)],
    /// Of the busiest.
    pub sample: Option<&'a Sample>,
}

impl Display for Saturated<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let symbols = &mut Symbols::default();
        let shares =
            self.handlers.iter().map(|&(handler, time)| (handler, percent(time, self.length)));
        let shares: Vec<String> = shares
            .take(MOST_HANDLERS)
            .filter(|&(_, share)| share > 0)
            .map(|(handler, share)| format!("{} {share}%", symbols.handler(handler)))
            .collect();
        let (seconds, cpu) = (self.length / SECOND, percent(self.cpu, self.length));
        let line = format!(
            "evcore: worker saturated for {seconds} s, cpu: {cpu}%, handlers: {}",
            shares.join(" + ")
        );
        finish(f, symbols, &line, self.sample, "")
    }
}

pub fn percent(part: u64, whole: u64) -> u64 {
    (100.0 * part as f64 / whole.max(1) as f64).min(100.0) as u64
}

/// Writes a line with a sample's Lua and stack in its middle. The stack takes the room that is left.
fn finish(
    f: &mut fmt::Formatter,
    symbols: &mut Symbols,
    head: &str,
    sample: Option<&Sample>,
    tail: &str,
) -> fmt::Result {
    let mut line = head.to_owned();
    if let Some(sample) = sample {
        if !sample.lua.is_empty() {
            line += &format!(", lua: {}", sample.lua.join(" < "));
        }
        line += ", stack: ";
        line += &fit(
            frames(symbols, &sample.stack),
            LINE_LIMIT.saturating_sub(line.len() + tail.len()),
        );
    }
    write!(f, "{line}{tail}")
}

/// Of a run of frames with one name, or with none in one object, only the first is shown.
fn frames(symbols: &mut Symbols, stack: &[Frame]) -> Vec<String> {
    let mut stack = stack.to_vec();
    if stack.len() > 2 * FRAMES_AT_EACH_END {
        stack.splice(FRAMES_AT_EACH_END..stack.len() - FRAMES_AT_EACH_END, [Frame::Gap]);
    }
    let describe = |frame| match frame {
        Frame::Code(address) => symbols.find(address).ok_or("(generated code)"),
        Frame::Gap => Err(GAP),
    };
    let mut frames: Vec<Result<Code, &str>> = stack.into_iter().map(describe).collect();
    frames.dedup_by(
        |a, b| matches!((a, b), (Ok(a), Ok(b)) if a.name == b.name && a.object == b.object),
    );
    frames
        .iter()
        .map(|frame| frame.as_ref().map_or_else(ToString::to_string, ToString::to_string))
        .collect()
}

const GAP: &str = "...";

/// Joins the frames, and leaves out those in the middle until they fit.
fn fit(mut frames: Vec<String>, room: usize) -> String {
    loop {
        frames.dedup();
        let joined = frames.join(" < ");
        let middle = frames.len() / 2;
        let named = (0..frames.len()).filter(|&index| frames[index] != GAP);
        match named.min_by_key(|index| index.abs_diff(middle)) {
            Some(index) if joined.len() > room => frames[index] = GAP.into(),
            _ => return joined,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stack_keeps_both_its_ends() {
        let frames = || ["one", "two", "three", "four", "five", "six"].map(String::from).to_vec();
        assert_eq!(fit(frames(), 100), "one < two < three < four < five < six");
        assert_eq!(fit(frames(), 28), "one < two < ... < five < six");
        assert_eq!(fit(frames(), 0), "...");
    }
}
