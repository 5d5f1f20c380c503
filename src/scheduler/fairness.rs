//! Who is light.
//!
//! A client is judged by what its *exchanges* have cost: a request, with whatever upstream replies
//! and timers followed from it. It is light if it is **cheap**, at under half of what those who
//! wait cost on average; or if it is **rare**: for what it costs, it pauses between exchanges far
//! longer than they do. Both compare it with the rest, so clients that are all alike keep the
//! kernel's order.
//!
//! A new connection has no history. It is judged with the other *newcomers* of its listener and
//! first handler, by what those have lately cost. That sorts out a storm of TLS handshakes with no
//! knowledge of TLS.

use std::collections::HashMap;

use bytemuck::Zeroable;
use rustc_hash::FxBuildHasher;

use super::{Lane, MS, US};

/// A connection's first events, which include any handshake, say little about its later ones.
const FIRST_EVENTS: u8 = 4;
/// Newcomers are light, whatever they cost, while less than this much of their kind is waiting.
const FEW_NEWCOMERS: u64 = MS;
/// A client's *leisure* is its pause over its usual cost. It is kept as a logarithm, in these steps
/// to a doubling, so that a few long pauses do not sway the crowd's mean.
const STEPS: u64 = 8;
/// A rare client has 32 times the leisure of one that never pauses, and 8 times the crowd's.
const RARE: u64 = 5 * STEPS;
const RARER: u64 = 3 * STEPS;
/// One exchange counts as no more than this many times the usual, for the worker may have lost
/// its CPU in the middle of it.
const OUTLIER: u64 = 4;
/// The typical turn is the mean of about this many.
const RECENT_TURNS: u64 = 64;
/// A listener's expensive newcomers are let in ahead of the queue for one part in this many of the
/// worker's time, and for a burst of this much.
const NEWCOMERS_PART: u64 = 8;
const NEWCOMERS_BURST: u64 = 10 * MS;
/// After this much silence an upstream's input begins a new exchange, as a pushed message does,
/// unless it is the first such since the client's own input. That one is a slow reply.
const PAUSE: u64 = 10 * MS;

/// All who wait. The light lane counts too: if it did not, then once most clients were there the
/// few that were left would make all others look light for good.
#[derive(Clone, Copy)]
pub struct Crowd {
    len: u64,
    cost: u64,
    leisure: u64,
    /// What a turn has lately cost, whoever's it was.
    typical_turn: u64,
}

impl Crowd {
    pub const NONE: Crowd = Crowd { len: 0, cost: 0, leisure: 0, typical_turn: 0 };

    /// The lane for work that is judged by its cost alone.
    #[inline]
    pub fn judge(self, cost: u64) -> Verdict {
        Verdict::new(if self.finds_cheap(cost) { Lane::Light } else { Lane::Heavy }, cost)
    }

    #[inline]
    fn finds_cheap(self, cost: u64) -> bool {
        2 * cost * self.len < self.cost
    }

    #[inline]
    fn finds_rare(self, leisure: u64) -> bool {
        leisure >= RARE && (leisure - RARER) * self.len > self.leisure
    }

    #[inline]
    pub(super) fn join(&mut self, verdict: Verdict) {
        self.len += 1;
        self.cost += u64::from(verdict.cost);
        self.leisure += u64::from(verdict.leisure);
    }

    #[inline]
    pub(super) fn leave(&mut self, verdict: Verdict) {
        self.len -= 1;
        self.cost -= u64::from(verdict.cost);
        self.leisure -= u64::from(verdict.leisure);
    }

    #[inline]
    pub(super) fn note_turn(&mut self, cost: u64) {
        self.typical_turn = ((RECENT_TURNS - 1) * self.typical_turn + cost) / RECENT_TURNS;
    }
}

#[derive(Clone, Copy)]
pub struct Verdict {
    pub lane: Lane,
    leisure: u8,
    /// What the work is expected to cost.
    cost: u32,
    /// One more than the index of the newcomers that it was judged with, or 0.
    kind: u32,
}

impl Verdict {
    #[inline]
    pub fn new(lane: Lane, cost: u64) -> Verdict {
        Verdict { lane, leisure: 0, cost: clamp(cost), kind: 0 }
    }
}

/// What is known of one client. Zeroed, it is that of a new connection.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, packed(4))]
pub struct Client {
    /// When a handler last ran for it.
    last_served: u64,
    /// What its exchanges usually cost, and what the current one has so far.
    usual: u32,
    spent: u32,
    /// As in [`Verdict`], while it is judged as a newcomer.
    kind: u32,
    /// The leisure that counts, and that before each of its last inputs, the latest first.
    leisure: u8,
    pauses: [u8; 3],
    exchanges: u8,
    /// Whether its last exchange bore out what was usual before it.
    is_steady: bool,
    awaits_reply: bool,
}

impl Client {
    #[inline]
    pub fn charge(&mut self, cost: u64, now: u64) {
        self.spent = self.spent.saturating_add(clamp(cost));
        self.last_served = now;
    }

    /// For a connection that has had no event of its own yet. `key` names its kind of newcomer.
    pub fn arrive(&mut self, key: (usize, usize), newcomers: &mut Newcomers) {
        self.kind = newcomers.kind_of(key);
    }

    /// Judges input from the client itself, or from an upstream that works for it.
    #[inline]
    pub fn judge(
        &mut self,
        is_own: bool,
        crowd: Crowd,
        newcomers: &mut Newcomers,
        now: u64,
    ) -> Verdict {
        let away = now.saturating_sub(self.last_served);
        if is_own || away > PAUSE && !std::mem::take(&mut self.awaits_reply) {
            self.begin_exchange();
            self.awaits_reply = is_own;
        }
        if is_own && self.usual != 0 {
            let leisure = log(away).saturating_sub(log(self.usual.into()));
            self.note_pause(leisure.min(u8::MAX.into()) as u8);
        }
        if self.exchanges > FIRST_EVENTS {
            self.kind = 0;
        }
        if self.kind != 0 && is_own {
            let verdict = newcomers.judge(self.kind, crowd);
            // One that had to wait with the crowd goes on by its own history.
            self.kind = if verdict.lane == Lane::Light { self.kind } else { 0 };
            return Verdict { leisure: self.leisure(), ..verdict };
        }
        self.verdict(crowd)
    }

    /// Judges more work for the current exchange.
    #[inline]
    pub fn verdict(&self, crowd: Crowd) -> Verdict {
        let (cost, leisure) = (u64::from(self.usual.max(self.spent)), self.leisure());
        // A newcomer's exchange is light to its end, unless that is long in coming.
        let is_light = self.kind != 0 && u64::from(self.spent) <= FEW_NEWCOMERS
            || crowd.finds_rare(leisure.into())
            || crowd.finds_cheap(cost);
        // A cost that has been seen only once must not make everybody behind it look cheap.
        let is_known = self.is_steady && self.is_as_usual();
        let cost = if is_known { cost } else { cost.min(OUTLIER * crowd.typical_turn) };
        Verdict { leisure, ..Verdict::new(if is_light { Lane::Light } else { Lane::Heavy }, cost) }
    }

    #[inline]
    fn is_as_usual(&self) -> bool {
        u64::from(self.spent) <= OUTLIER * u64::from(self.usual)
    }

    #[inline]
    fn leisure(&self) -> u8 {
        if self.is_as_usual() { self.leisure } else { 0 }
    }

    /// The second greatest of the last four counts: any client may pause once, and any may ask
    /// again at once. A new one has too few, and goes by the greater of two.
    #[inline]
    fn note_pause(&mut self, leisure: u8) {
        let [b, c, d] = self.pauses;
        let second = leisure.max(b).min(c.max(d)).max(leisure.min(b)).max(c.min(d));
        self.leisure = if self.exchanges <= FIRST_EVENTS { leisure.max(b) } else { second };
        self.pauses = [leisure, b, c];
    }

    /// The usual cost falls quickly and rises slowly.
    #[inline]
    fn begin_exchange(&mut self) {
        let (usual, spent) = (u64::from(self.usual), u64::from(std::mem::take(&mut self.spent)));
        self.is_steady = usual.max(spent) <= OUTLIER * usual.min(spent);
        self.usual = clamp(match spent {
            0 => usual,
            _ if self.exchanges <= FIRST_EVENTS => spent,
            _ if spent < usual => (usual + spent) / 2,
            _ => (3 * usual + spent.min(OUTLIER * usual + US)) / 4,
        });
        self.exchanges = self.exchanges.saturating_add(1);
    }
}

/// New connections, by listener and first handler.
pub struct Newcomers {
    by_key: HashMap<(usize, usize), u32, FxBuildHasher>,
    kinds: Vec<Kind>,
    /// What all turns have cost. It is the clock for `paid_until`.
    worked: u64,
    /// By listener: when its expensive newcomers will have had no more than their part.
    paid_until: HashMap<usize, u64, FxBuildHasher>,
}

struct Kind {
    listener: usize,
    /// What one event of theirs has lately cost, once one has run.
    cost: Option<u64>,
    waiting: u64,
}

impl Newcomers {
    pub const fn new() -> Newcomers {
        Newcomers {
            by_key: HashMap::with_hasher(FxBuildHasher),
            kinds: Vec::new(),
            worked: 0,
            paid_until: HashMap::with_hasher(FxBuildHasher),
        }
    }

    /// Whether a listener brings so much expensive work that it is no light client's.
    pub fn are_flooding(&self, listener: usize) -> bool {
        let limit = self.worked + NEWCOMERS_PART * NEWCOMERS_BURST;
        self.paid_until.get(&listener).is_some_and(|&until| until > limit)
    }

    fn kind_of(&mut self, key: (usize, usize)) -> u32 {
        *self.by_key.entry(key).or_insert_with(|| {
            self.kinds.push(Kind { listener: key.0, cost: None, waiting: 0 });
            self.kinds.len() as u32
        })
    }

    fn judge(&mut self, number: u32, crowd: Crowd) -> Verdict {
        let kind = &mut self.kinds[number as usize - 1];
        let cost = kind.cost.unwrap_or(FEW_NEWCOMERS);
        let is_light = kind.waiting * cost < FEW_NEWCOMERS || crowd.finds_cheap(cost);
        kind.waiting += 1;
        Verdict {
            kind: number,
            ..Verdict::new(if is_light { Lane::Light } else { Lane::Heavy }, cost)
        }
    }

    #[inline]
    pub(super) fn served(&mut self, verdict: Verdict, cost: Option<u64>, crowd: Crowd) {
        self.worked += cost.unwrap_or(0);
        let Some(index) = verdict.kind.checked_sub(1) else { return };
        let kind = &mut self.kinds[index as usize];
        kind.waiting -= 1;
        let Some(cost) = cost else { return };
        kind.cost = Some(kind.cost.map_or(cost, |usual| (7 * usual + cost) / 8));
        if crowd.len != 0 && !crowd.finds_cheap(cost) {
            let until = self.paid_until.entry(kind.listener).or_default();
            let limit = self.worked + 2 * NEWCOMERS_PART * NEWCOMERS_BURST;
            *until = limit.min(self.worked.max(*until) + NEWCOMERS_PART * cost);
        }
    }
}

/// A logarithm in [`STEPS`], plus a constant: a float's exponent, and the top of its fraction.
#[inline]
fn log(time: u64) -> u32 {
    (time as i64 as f32).to_bits() >> (f32::MANTISSA_DIGITS - 1 - STEPS.ilog2())
}

#[inline]
fn clamp(cost: u64) -> u32 {
    cost.min(u32::MAX.into()) as u32
}
