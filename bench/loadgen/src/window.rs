//! Runs a group of clients for a window of time, and reports how they fared.
//!
//! Connections last from one window to the next. A window ends when all that was sent in it has
//! been answered or has failed, so that a slow answer is never left out.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_channel::{Receiver, Sender};
use hdrhistogram::Histogram;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::Commands;
use crate::session::{Protocol, Session, Spec, Target};

/// Connections that are being opened at once: few enough for any listener's queue.
const OPENING: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    seconds: f64,
    /// The mean of a client's random pause before each request. 0 is flat out.
    think: f64,
    /// If not 0, an open loop: this many random arrivals a second, whatever the server does. One
    /// that finds every connection busy waits for one, and that counts in its latency.
    arrivals: f64,
    /// Equal seeds give equal pauses and arrivals.
    seed: u64,
}

struct Window {
    target: &'static Target,
    start: Instant,
    end: Cell<Instant>,
    microseconds: RefCell<Histogram<u64>>,
    errors: RefCell<BTreeMap<String, u64>>,
}

/// The gap between two events of a Poisson process.
fn gap(random: &mut fastrand::Rng, mean: f64) -> Duration {
    Duration::from_secs_f64(-mean * (1.0 - random.f64()).ln())
}

impl Window {
    async fn exchange(&self, slot: &mut Option<Session>, since: Instant) {
        let target = self.target;
        let attempt = async {
            let mut session = match slot.take() {
                Some(session) => session,
                None => Box::pin(target.connect()).await?,
            };
            session.exchange(target).await?;
            *slot = (!target.spec.fresh).then_some(session);
            anyhow::Ok(())
        };
        let outcome = timeout(Duration::from_secs_f64(target.spec.patience), attempt).await;
        match outcome.context("no answer in time").and_then(|outcome| outcome) {
            Err(error) => *self.errors.borrow_mut().entry(error.to_string()).or_default() += 1,
            Ok(()) => *self.microseconds.borrow_mut() += since.elapsed().as_micros() as u64,
        }
    }

    async fn closed_loop(&self, slot: &mut Option<Session>, think: f64, seed: u64) {
        let mut random = fastrand::Rng::with_seed(seed);
        loop {
            let next = Instant::now() + gap(&mut random, think);
            if next >= self.end.get() {
                return;
            }
            if think > 0.0 {
                sleep_until(next).await;
            }
            self.exchange(slot, Instant::now()).await;
        }
    }

    async fn open_loop(&self, slot: &mut Option<Session>, arrivals: Receiver<Instant>) {
        while let Ok(arrived) = arrivals.recv().await {
            if Instant::now() >= self.end.get() {
                return;
            }
            self.exchange(slot, arrived).await;
        }
    }

    /// An arrival counts from when it is handed over, so that this process's timer is not measured.
    async fn arrive(&self, plan: &Plan, arrivals: Sender<Instant>) {
        let (mut random, mut next) = (fastrand::Rng::with_seed(plan.seed), Instant::now());
        while next < self.end.get() {
            if next > Instant::now() {
                sleep_until(next).await;
            }
            _ = arrivals.try_send(Instant::now());
            next += gap(&mut random, 1.0 / plan.arrivals);
        }
    }

    fn report(&self) -> Value {
        let flood = self.target.spec.protocol == Protocol::Flood;
        let histogram = self.microseconds.borrow();
        let answered = if flood { self.target.flood_answers.get() } else { histogram.len() };
        let waits = histogram.iter_recorded().filter(|_| !flood);
        let waits =
            waits.map(|wait| (wait.value_iterated_to() as f64 / 1000.0, wait.count_at_value()));
        json!({
            "answered": answered,
            "seconds": (Instant::now().max(self.end.get()) - self.start).as_secs_f64(),
            "errors": *self.errors.borrow(),
            "waits": waits.collect::<Vec<_>>(),
        })
    }
}

/// A slot for each request that may be in flight. An empty one connects when it is next used.
async fn open(target: &'static Target) -> Result<Vec<Option<Session>>> {
    let Spec { connections, streams, fresh, .. } = target.spec;
    let (mut slots, mut opening) = (Vec::new(), JoinSet::new());
    let mut left = if fresh { 0 } else { connections };
    loop {
        while left > 0 && opening.len() < OPENING {
            left -= 1;
            opening.spawn_local(timeout(Duration::from_secs(20), async move {
                let mut session = target.connect().await?;
                session.greet(target).await?;
                anyhow::Ok(session)
            }));
        }
        let Some(opened) = opening.join_next().await else { break };
        let session = opened??.context("could not open a connection")?;
        slots.extend((1..streams).map(|_| session.share()));
        slots.push(Some(session));
    }
    slots.resize_with(connections * streams, || None);
    Ok(slots)
}

pub async fn serve(spec: Spec, mut commands: Commands) -> Result<()> {
    let target = &*Box::leak(Box::new(Target::new(spec)?));
    let mut slots = open(target).await?;
    println!("{}", slots.len());

    while let Some(line) = commands.next_line().await? {
        if line.is_empty() {
            continue;
        }
        let plan: Plan = serde_json::from_str(&line)?;
        let start = Instant::now();
        let window = Rc::new(Window {
            target,
            start,
            end: Cell::new(start + Duration::from_secs_f64(plan.seconds)),
            microseconds: RefCell::new(Histogram::new(3)?),
            errors: RefCell::default(),
        });
        target.flood_answers.set(0);

        let (sender, receiver) = async_channel::unbounded();
        let (mut clients, mut seeds) = (JoinSet::new(), fastrand::Rng::with_seed(plan.seed));
        for mut slot in slots {
            let (window, arrivals, seed) = (window.clone(), receiver.clone(), seeds.u64(..));
            clients.spawn_local(async move {
                if plan.arrivals > 0.0 {
                    window.open_loop(&mut slot, arrivals).await;
                } else {
                    window.closed_loop(&mut slot, plan.think, seed).await;
                }
                slot
            });
        }
        let finished = async {
            if plan.arrivals > 0.0 {
                window.arrive(&plan, sender).await;
            }
            clients.join_all().await
        };
        tokio::pin!(finished);
        slots = tokio::select! {
            slots = &mut finished => slots,
            _ = commands.next_line() => {
                window.end.set(Instant::now());
                finished.await
            }
        };
        println!("{}", window.report());
    }
    Ok(())
}
