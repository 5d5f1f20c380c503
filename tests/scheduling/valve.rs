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
