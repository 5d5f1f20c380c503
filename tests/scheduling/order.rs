//! The kernel's order, and a timeout never overtakes its answer.

use crate::prelude::*;

#[test]
fn requests_and_replies_run_in_the_kernels_order() {
    in_every_mode(|| {
        for _ in 0..2 {
            batch("request", Role::Client, 3, 100);
            batch("reply", Role::Upstream, 3, 100);
        }
        run_for(10);
        assert_eq!(order(), ["request", "reply", "request", "reply"]);
    });
}

#[test]
fn input_on_a_pooled_upstream_comes_before_anybody_can_take_it() {
    in_every_mode(|| {
        batch("request", Role::Client, 3, 100);
        batch("closed", Role::Pooled, 1, 100);
        run_for(10);
        assert_eq!(order(), ["closed", "request"]);
    });
}

#[test]
fn a_connection_is_queued_once_however_often_it_is_reported() {
    in_every_mode(|| {
        batch("request", Role::Client, 50, 200);
        let conn = Conn::open(Role::Client, noting("chatty"));
        (0..5).for_each(|msec| send(conn, 1000 * msec));
        run_for(20);
        assert_eq!(times("chatty").len(), 1);
    });
}

#[test]
fn queued_work_does_not_reach_a_connection_that_was_reused_twice() {
    in_every_mode(|| {
        batch("request", Role::Client, 10, 1000);
        let victim = request(0, noting("stale"));
        let reuse = move |_| {
            for _ in 0..2 {
                victim.close();
                victim.reopen(Role::Upstream);
            }
        };
        Ev::new(reuse).mark(PACING).arm(1);
        run_for(50);
        assert_eq!(order(), ["request"]);
    });
}

#[test]
fn a_modules_timer_does_not_overtake_what_the_reply_posts() {
    in_every_mode(|| {
        let guard = Ev::new(noting("timeout")).arm(50);
        block(1, 100);
        let posted = Ev::new(move |_| {
            note("answer");
            guard.withdraw();
        });
        send(Conn::open(Role::Upstream, move |_| _ = posted.post(Posted::Now)), 10_000);
        run_for(200);
        assert_eq!(order(), ["answer"]);
    });
}

#[test]
fn a_timeout_does_not_overtake_an_earlier_timer_or_what_that_posts() {
    for kind in [0, PACING, TIMEOUT] {
        in_every_mode(|| {
            let conn = awaiting(Role::Upstream, 50);
            let posted = Ev::new(move |_| _ = conn.read().post(Posted::Now));
            Ev::new(move |_| _ = posted.post(Posted::Now)).mark(kind).arm(49);
            block(1, 100);
            run_for(200);
            assert_eq!(order(), ["answer"]);
        });
    }
}

#[test]
fn a_timeout_waits_for_input_at_the_back_of_the_queue() {
    in_every_mode(|| {
        batch("request", Role::Upstream, 1000, 200);
        let conn = awaiting(Role::Upstream, 50);
        send(conn, 40_000);
        run_for(400);
        assert_eq!((times("answer").len(), times("timeout")), (1, vec![]));
    });
}

#[test]
fn answers_beyond_stocks_event_list_are_not_lost() {
    let timeouts = |config| {
        let _sim = start(config);
        (0..1000).for_each(|_| send(awaiting(Role::Upstream, 3000), 1_000_000));
        block(1, 3500);
        run_for(4000);
        times("timeout").len()
    };
    assert_eq!([Config::STOCK, Config::PROMPT, Config::MODULE].map(timeouts), [488, 0, 0]);
    // An epoll that a module has wrapped posts its events, a list at a time.
    assert_eq!(timeouts(Config { epoll: false, wrapped: true, ..Config::PROMPT }), 0);
}

#[test]
fn an_interrupted_poll_proves_nothing() {
    in_every_mode(|| {
        send(awaiting(Role::Upstream, 100), 50_000);
        kernel::with(|kernel| kernel.interrupt = Some(300_000));
        run_for(400);
        assert_eq!(order(), ["answer"]);
    });
}

#[test]
fn a_silent_peer_is_cut_on_time_with_one_wake_up() {
    in_every_mode(|| {
        awaiting(Role::Upstream, 100);
        kernel::with(|kernel| kernel.limit = u64::MAX);
        iterate();
        assert_eq!((times("timeout"), take_polls()), (vec![100], vec![100]));
    });
}

#[test]
fn a_silent_peer_is_cut_within_one_round_of_a_flood() {
    in_every_mode(|| {
        flood("request", 500, 200);
        awaiting(Role::Upstream, 250);
        run_for(500);
        assert!(matches!(times("timeout")[..], [250..=355]), "{:?}", times("timeout"));
    });
}

#[test]
fn a_timeout_waits_for_a_reader_that_goes_on_in_later_iterations() {
    in_every_mode(|| {
        let guard = Ev::new(noting("timeout")).arm(50);
        block(1, 100);
        let records = Cell::new(5);
        request(10, move |ev| {
            work(300);
            match records.replace(records.get() - 1) {
                0 => guard.withdraw(),
                _ => _ = ev.post(Posted::Next),
            }
        });
        run_for(200);
        assert!(!guard.is_armed() && order().is_empty(), "{:?}", order());
    });
}

#[test]
fn work_without_end_holds_timeouts_back_only_so_long() {
    for (posted, fires_at) in [(Posted::Next, 50..=51), (Posted::Now, 20..=21)] {
        in_every_mode(|| {
            request(0, move |ev| {
                work(100);
                // It does end, so that a fault is a failure and not a hang.
                if elapsed() < 200_000 {
                    ev.post(posted);
                }
            });
            awaiting(Role::Upstream, 10);
            run_for(100);
            assert!(fires_at.contains(&times("timeout")[0]), "{:?}", times("timeout"));
        });
    }
}

#[test]
fn posted_events_and_zero_delays_run_before_the_next_connection() {
    in_every_mode(|| {
        request(0, |_| {
            Ev::new(noting("next")).post(Posted::Next);
            Ev::new(noting("direct")).arm(0);
            Ev::new(noting("inline")).arm_prebuilt(0);
            Ev::new(noting("posted")).post(Posted::Now);
            Ev::new(noting("accept")).post(Posted::Accept);
        });
        request(0, noting("second"));
        run_for(1);
        assert_eq!(order(), ["direct", "inline", "posted", "accept", "second", "next"]);
    });
}

#[test]
fn a_mass_expiry_of_any_kind_leaves_requests_served() {
    for kind in [0, PACING, TIMEOUT] {
        in_both_forms(Config::PROMPT, || {
            let handler = |_| {
                work(5);
                note("timer");
            };
            (0..20_000).for_each(|_| _ = Ev::new(handler).mark(kind).arm(10));
            request(50, noting("request"));
            run_for(120);
            assert_eq!((times("request"), times("timer").len()), (vec![50], 20_000));
        });
    }
}

#[test]
fn a_mass_expiry_gets_half_of_a_flooded_worker() {
    for micros in [10, 1000] {
        in_both_forms(Config::PROMPT, || {
            flood("request", 200, 50);
            let handler = move |_| {
                note("timer");
                work(micros);
            };
            (0..50_000 / micros).for_each(|_| _ = Ev::new(handler).arm(10));
            run_for(200);
            let (first, last) = (times("timer")[0], times("timer").pop().unwrap());
            assert!((90..=105).contains(&(last - first)), "{first} to {last}");
        });
    }
}

#[test]
fn a_nested_drain_of_a_private_queue_fires_no_timer() {
    in_both_forms(Config::PROMPT, || {
        Ev::new(noting("timer")).mark(PACING).arm(1);
        request(0, |_| {
            work(5000);
            should_yield();
            Ev::new(noting("private")).post(Posted::Private);
            process(Posted::Private);
            note("returned");
        });
        run_for(10);
        assert_eq!(order(), ["private", "returned", "timer"]);
    });
}

#[test]
fn openrestys_delayed_events_leave_requests_served_and_never_let_the_poll_block() {
    for prompt in [true, false] {
        let _sim = start(Config { prompt, ..Config::PROMPT });
        let sleep_zero = |ev: Ev| {
            note("resumed");
            work(300);
            ev.edit(|ev| ev.set_delayed(1)).post(Posted::Delayed);
        };
        Ev::new(sleep_zero).post(Posted::Delayed);
        request(5, noting("request"));
        run_for(10);
        assert_eq!((order(), times("request")), (vec!["resumed", "request", "resumed"], vec![5]));
        assert!(take_polls().iter().all(|&timeout| timeout == 0));
    }
}

#[test]
fn what_is_delivered_at_once_leaves_the_queue_half_of_the_worker() {
    in_both_forms(Config::PROMPT, || {
        flood("request", 100, 100);
        let results = Conn::open(Role::Pooled, |ev| {
            work(5000);
            send(Conn::of(ev), 0);
        });
        send(results, 0);
        run_for(500);
        assert!((2400..=2600).contains(&times("request").len()), "{}", times("request").len());
    });
}

#[test]
fn timers_with_no_delay_gather_behind_a_few_requests_and_fire_before_the_next_poll() {
    in_every_mode(|| {
        let log_later = |_| {
            note("request");
            work(10);
            let timer = |_| {
                note("timer");
                work(100);
            };
            Ev::new(timer).arm(0);
        };
        // The first of these show what such a timer costs.
        (0..30).for_each(|n| _ = request(n, log_later));
        (0..40).for_each(|_| _ = request(50, log_later));
        run_for(49);
        let before = order().len();
        run_for(11);
        assert_eq!(order()[before..], ["request", "timer"].repeat(2));
        assert_eq!(times("timer").len(), 70);
    });
}
