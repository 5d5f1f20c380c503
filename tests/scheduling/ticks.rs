//! A tick fires on time, and changes the order of nothing else.

use crate::prelude::*;

#[test]
fn a_pacing_timer_fires_between_two_replies() {
    in_every_mode(|| {
        batch("reply", Role::Upstream, 100, 1000);
        Ev::new(noting("marked")).mark(PACING).arm(10);
        Conn::open(Role::Client, noting("delayed")).write().edit(|ev| ev.set_delayed(1)).arm(30);
        Ev::new(noting("unmarked")).arm(10);
        run_for(200);
        assert_eq!(["marked", "delayed", "unmarked"].map(times), [[10], [30], [100]]);
    });
}

#[test]
fn a_repeating_timer_keeps_its_rate_in_a_flood_where_stock_does_not() {
    let counts = |config| {
        let _sim = start(config);
        ticker(0);
        run_for(100);
        flood("request", 1000, 200);
        run_for(1001);
        let is_in_flood = |time: &&u64| (101..=1100).contains(*time);
        (times("tick").iter().filter(is_in_flood).count(), times("request").len())
    };
    assert!(counts(Config::STOCK).0 <= 10);
    for (ticks, requests) in [Config::PROMPT, Config::MODULE].map(counts) {
        assert!(ticks == 50 && requests >= 4980, "{ticks} ticks, {requests} requests");
    }
}

/// Whether a timer is a tick after a chain of timers has led to it. `next` is given the one that
/// has fired and its number, and returns the one to arm and the delay.
fn is_tick_after(links: usize, next: impl Fn(Ev, usize) -> (Ev, usize) + 'static) -> bool {
    fn link(left: usize, number: usize, next: Rc<dyn Fn(Ev, usize) -> (Ev, usize)>, ev: Ev) {
        if left == 0 {
            return note("last");
        }
        let (ev, delay) = next(ev, number);
        ev.on(move |ev| link(left - 1, number + 1, next.clone(), ev)).arm(delay);
        if left == 1 {
            // A queue that lasts from before the deadline until long after it.
            batch("request", Role::Upstream, delay + 50, 1000);
        }
    }
    let next = Rc::new(next);
    let answers = [Config::PROMPT, Config::MODULE].map(|config| {
        let (_sim, next) = (start(config), next.clone());
        Ev::new(move |ev| link(links, 0, next.clone(), ev)).arm(20);
        run_for(10_000);
        assert_eq!(times("last").len(), 1);
        order().last() != Some(&"last")
    });
    assert_eq!(answers[0], answers[1]);
    answers[0]
}

fn another() -> Ev {
    Ev::new(|_| {})
}

#[test]
fn a_timer_is_a_tick_once_it_has_repeated_three_times() {
    assert!(!is_tick_after(2, |ev, _| (ev, 20)));
    assert!(is_tick_after(3, |ev, _| (ev, 20)));
}

#[test]
fn a_tick_may_change_its_event_or_its_delay_but_not_both() {
    assert!(is_tick_after(5, |_, _| (another(), 20)));
    assert!(is_tick_after(5, |ev, number| (ev, 20 + number % 2)));
    assert!(!is_tick_after(5, |_, number| (another(), 21 + number % 2)));
}

#[test]
fn retries_heartbeats_marked_timeouts_and_other_handlers_are_no_ticks() {
    assert!(!is_tick_after(4, |ev, number| (ev, 40 << number)));
    assert!(!is_tick_after(5, |ev, _| (ev, 1000)));
    assert!(is_tick_after(5, |ev, _| (ev, 999)));
    assert!(!is_tick_after(5, |ev, _| (ev.mark(TIMEOUT), 20)));
    assert!(!is_tick_after(5, |_, number| (another().in_function(2 + number % 2), 20)));
}

#[test]
fn a_tick_changes_the_order_of_nothing_else() {
    let served = |has_tick: bool| {
        let _sim = start(Config::PROMPT);
        let served = Rc::new(RefCell::new(Vec::new()));
        for n in 0..300 {
            let served = served.clone();
            let role = [Role::Client, Role::Upstream][n % 2];
            let handler = move |_| {
                served.borrow_mut().push(n);
                work(200);
            };
            send(Conn::open(role, handler), 0);
        }
        has_tick.then(|| ticker(PACING));
        run_for(100);
        served.take()
    };
    assert_eq!((served(true), served(true).len()), (served(false), 300));
}

#[test]
fn endless_rearming_leaves_requests_served_and_ticks_on_time() {
    in_every_mode(|| {
        let endless = |ev: Ev| {
            work(10);
            ev.arm(0);
        };
        Ev::new(endless).arm(0);
        flood("request", 100, 200);
        ticker(PACING);
        run_for(500);
        assert!(times("request").len() > 1100, "{}", times("request").len());
        assert!(times("tick").len() >= 23, "{:?}", times("tick"));
    });
}

#[test]
fn a_timer_and_a_posted_event_that_feed_each_other_leave_requests_served() {
    for (kind, delay, micros) in [(0, 0, 20), (PACING, 2, 2500)] {
        in_every_mode(|| {
            let timer = Ev::new(|_| {}).mark(kind).arm(delay);
            let posted = Ev::new(move |_| {
                // It ends after a second, so that a fault is a failure and not a hang.
                if elapsed() < 1_000_000 {
                    timer.arm(delay);
                }
                work(micros);
            });
            timer.on(move |_| _ = posted.post(Posted::Now));
            request(100, noting("request"));
            run_for(200);
            assert!(matches!(times("request")[..], [100..=106]), "{:?}", times("request"));
        });
    }
}

#[test]
fn a_handler_is_told_to_give_way_to_a_tick_or_after_half_a_millisecond() {
    for (kind, gives_way_at) in [(PACING, 10_000), (0, 10_400), (TIMEOUT, 10_400)] {
        in_every_mode(|| {
            Ev::new(|_| {}).mark(kind).arm(10);
            let reader = move |_| {
                while !should_yield() && elapsed() < 50_000 {
                    work(100);
                }
                assert_eq!(elapsed(), gives_way_at);
                note("returned");
            };
            send(Conn::open(Role::Client, reader), 9900);
            run_for(20);
            assert!(order() == ["returned"] && !should_yield());
        });
    }
}

#[test]
fn ticks_whose_work_gives_way_leave_requests_served() {
    in_both_forms(Config::PROMPT, || {
        flood("request", 100, 100);
        let tick = |ev: Ev| {
            let rest = move |_| {
                work(3000);
                ev.arm(1);
            };
            while !should_yield() {
                work(100);
            }
            Ev::new(rest).post(Posted::Next);
        };
        (0..3).for_each(|_| _ = Ev::new(tick).mark(PACING).arm(1));
        run_for(500);
        assert!(times("request").len() >= 2000, "{}", times("request").len());
    });
}
