//! Modules' timers never pile up further than on stock, however long the queue is.

use crate::prelude::*;

/// The most timers that are pending at once while each of many requests arms one.
fn pile(config: Config, requests: usize) -> usize {
    let _sim = start(config);
    let counts = Rc::new(Cell::new((0, 0)));
    for _ in 0..requests {
        let counts = counts.clone();
        request(0, move |_| {
            let (pending, most) = counts.get();
            counts.set((pending + 1, most.max(pending + 1)));
            let counts = counts.clone();
            Ev::new(move |_| counts.set((counts.get().0 - 1, counts.get().1))).arm(1);
            work(20);
        });
    }
    run_for(200);
    assert_eq!(counts.get().0, 0);
    counts.get().1
}

#[test]
fn timers_that_requests_arm_stay_under_luas_limit() {
    for config in [Config::STOCK, Config::PROMPT, Config::MODULE] {
        for tree in [false, true] {
            let pile = pile(Config { tree, ..config }, 3000);
            assert!((512..=1024).contains(&pile), "{pile}");
        }
    }
}

/// A long queue of replies of which one in `every` arms a timer, with the answer to `guard` at its end.
fn behind_a_long_queue(guard: Ev, every: usize) {
    for n in 0..2000 {
        let reply = move |_| {
            (n % every == 0).then(|| Ev::new(|_| {}).arm(1));
            work(20);
        };
        send(Conn::open(Role::Upstream, reply), 0);
    }
    guard.on(noting("timeout")).arm(2);
    send(Conn::open(Role::Upstream, move |_| guard.withdraw()), 0);
    run_for(100);
}

#[test]
fn the_valve_opens_only_for_a_pile() {
    for (every, timeouts) in [(10, 0), (1, 1)] {
        in_every_mode(|| {
            behind_a_long_queue(Ev::new(|_| {}), every);
            assert_eq!(times("timeout").len(), timeouts);
        });
    }
}

#[test]
fn the_valve_never_opens_for_a_connections_timeout() {
    in_every_mode(|| {
        behind_a_long_queue(Conn::open(Role::Upstream, |_| {}).read(), 1);
        assert!(times("timeout").is_empty());
    });
}

/// 300 clients whose cheap requests each arm a timer with 100 µs of work. Returns their longest
/// wait, and that of a light client, in microseconds.
fn waits_beside_expensive_timers() -> (u64, u64) {
    let client = |pause: u64, arms: bool| {
        let (longest, asked) = (Rc::new(Cell::new(0)), Cell::new(0));
        let seen = longest.clone();
        request(0, move |ev| {
            if asked.get() > 200_000 {
                seen.set(seen.get().max(elapsed() - asked.get()));
            }
            arms.then(|| Ev::new(|_| work(100)).arm(1));
            work(10);
            asked.set(elapsed() + pause);
            send(Conn::of(ev), pause);
        });
        longest
    };
    let heavy: Vec<_> = (0..300).map(|_| client(100, true)).collect();
    let light = client(7000, false);
    run_for(1000);
    (heavy.iter().map(|longest| longest.get()).max().unwrap(), light.get())
}

#[test]
fn requests_do_not_run_ahead_of_the_timers_that_they_arm() {
    let stock = {
        let _sim = start(Config::STOCK);
        waits_beside_expensive_timers().0
    };
    in_both_forms(Config::PROMPT, || {
        ticker(PACING);
        let (heavy, light) = waits_beside_expensive_timers();
        assert!(heavy <= stock + stock / 10 && light <= 2500, "{stock}, {heavy}, {light}");
        let ticks = times("tick");
        assert!(ticks.windows(2).all(|pair| pair[1] - pair[0] <= 21), "{ticks:?}");
    });
}
