//! Every timer runs its whole delay, from the moment of its arming.

use crate::prelude::*;

const ROUTES: [fn(Ev, usize) -> Ev; 2] = [Ev::arm, Ev::arm_prebuilt];

#[test]
fn a_timer_counts_from_its_arming_inside_a_long_handler() {
    for arm in ROUTES {
        in_every_mode(|| {
            request(0, move |_| {
                work(700_000);
                arm(Conn::open(Role::Upstream, noting("own")).read(), 500);
                arm(Ev::new(noting("module")), 500);
                arm(Ev::new(noting("pacing")).mark(PACING), 500);
            });
            run_for(2000);
            assert_eq!(["own", "module", "pacing"].map(times), [[1200], [1200], [1200]]);
        });
    }
}

#[test]
fn none_is_early_however_many_a_handler_arms() {
    for (arm, delay) in ROUTES.into_iter().flat_map(|arm| [(arm, 500), (arm, 200_000)]) {
        in_every_mode(|| {
            request(0, move |_| {
                for n in 0..600 {
                    work(300);
                    let deadline = elapsed() / 1000 + delay as u64;
                    let check =
                        move |_| note(if elapsed() / 1000 < deadline { "early" } else { "whole" });
                    let is_own = n % 7 == 0 || n > 400;
                    let ev = if is_own {
                        Conn::open(Role::Upstream, check).read()
                    } else {
                        Ev::new(check)
                    };
                    arm(ev, delay);
                }
            });
            run_for(201_000);
            assert_eq!((order(), times("whole").len()), (vec!["whole"], 600));
            assert_eq!(times("whole")[599], 180 + delay as u64);
        });
    }
}

#[test]
fn a_tick_that_works_after_it_has_armed_itself_keeps_its_period() {
    in_every_mode(|| {
        let tick = |ev: Ev| {
            note("tick");
            ev.arm(20);
            work(5000);
        };
        Ev::new(tick).arm(20);
        run_for(90);
        assert_eq!(times("tick"), [20, 40, 60, 80]);
    });
}

#[test]
fn timers_that_other_modules_armed_first_count_from_the_end_of_a_slow_start() {
    for config in [Config::PROMPT, Config::MODULE] {
        let _sim = Sim::start_after(config, || _ = Ev::new(noting("timer")).arm(100));
        work(300_000);
        run_for(500);
        assert_eq!(times("timer").last(), Some(&400));
    }
}

#[test]
fn only_timeouts_escape_the_lazy_rule() {
    let _sim = start(Config::PROMPT);
    let timers = [
        Conn::open(Role::Upstream, noting("own")).read(),
        Ev::new(noting("marked")).mark(TIMEOUT),
        Ev::new(noting("unmarked")),
        Ev::new(noting("pacing")).mark(PACING),
    ];
    for after in [0, 80] {
        request(after, move |_| timers.iter().for_each(|ev| _ = ev.arm(200)));
    }
    run_for(400);
    assert_eq!(["own", "marked", "unmarked", "pacing"].map(times), [[280], [280], [200], [200]]);
}

/// A peer whose input comes at these times. Its handler calls `act` with the number of the input,
/// and a function that re-arms a timeout of `delay` through stock's inline code.
fn trickling(inputs: &[u64], delay: usize, act: impl Fn(usize, &dyn Fn()) + 'static) {
    let count = Cell::new(0);
    let conn = Conn::open(Role::Client, move |ev| match ev.timed_out() {
        true => note("timeout"),
        false => act(count.replace(count.get() + 1), &|| _ = ev.arm_prebuilt(delay)),
    });
    inputs.iter().for_each(|msec| send(conn, 1000 * msec));
}

#[test]
fn a_rearming_that_the_lazy_rule_skips_still_counts() {
    in_every_mode(|| {
        trickling(&[0, 150, 290], 200, |_, rearm| rearm());
        run_for(1000);
        assert_eq!(times("timeout"), [490]);
    });
}

#[test]
fn a_skipped_rearming_counts_from_the_upstreams_input_too() {
    in_every_mode(|| {
        let client = request(0, |_| {});
        let upstream = Conn::open(Role::Upstream, move |_| _ = client.read().arm_prebuilt(200));
        client.read().on(move |ev| match ev.timed_out() {
            true => note("timeout"),
            false => _ = (ev.arm_prebuilt(200), upstream.write().arm_prebuilt(60_000)),
        });
        send(upstream, 150_000);
        run_for(1000);
        assert_eq!(times("timeout"), [350]);
    });
}

#[test]
fn a_skipped_rearming_counts_although_the_first_handler_went_on_working() {
    in_every_mode(|| {
        trickling(&[0, 150], 200, |input, rearm| {
            rearm();
            // This reads the clock, so the timeout no longer moves to the handler's end.
            Ev::new(|_| {}).arm(1);
            work(if input == 0 { 40_000 } else { 0 });
        });
        run_for(1000);
        assert_eq!(times("timeout"), [350]);
    });
}

#[test]
fn a_skipped_rearming_counts_among_handlers_that_arm_more_than_is_noted() {
    let arm_many = || (0..200).for_each(|_| _ = Conn::open(Role::Client, |_| {}).read().arm(900));
    in_every_mode(|| {
        trickling(&[0, 190], 200, move |input, rearm| {
            rearm();
            (input == 0).then(arm_many);
        });
        request(100, move |_| arm_many());
        run_for(1000);
        assert!(matches!(times("timeout")[..], [390..690]), "{:?}", times("timeout"));
    });
}

#[test]
fn a_skipped_rearming_counts_after_a_handler_of_seconds() {
    in_every_mode(|| {
        trickling(&[0, 100], 200, |input, rearm| {
            work(3_000_000 * input as u64);
            rearm();
        });
        run_for(5000);
        assert_eq!(times("timeout"), [3300]);
    });
}

#[test]
fn a_timer_that_is_armed_outside_any_handler_does_not_count_from_the_next_one() {
    in_every_mode(|| {
        run_for(1);
        awaiting(Role::Upstream, 1000);
        request(900, |_| {});
        run_for(3000);
        assert_eq!(times("timeout"), [1001]);
    });
}

#[test]
fn a_skipped_rearming_counts_although_the_first_handler_asked_for_the_tree() {
    in_both_forms(Config::PROMPT, || {
        trickling(&[0, 150], 200, |_, rearm| {
            rearm();
            use_rbtree();
        });
        run_for(1000);
        assert!(matches!(times("timeout")[..], [350..650]), "{:?}", times("timeout"));
    });
}
