//! A graceful shutdown loses no request and no timer.

use crate::prelude::*;

fn run_until_exiting() {
    let mut iterations = (0..10_000).map(|_| iterate());
    assert!(iterations.any(|()| begins_to_exit()), "nginx was never told to quit");
}

#[test]
fn requests_that_have_come_are_served_before_shutdown_closes_their_connections() {
    in_every_mode(|| {
        request(0, |_| signal_quit());
        batch("request", Role::Client, 600, 200);
        run_until_exiting();
        assert_eq!(times("request").len(), 600);
    });
}

#[test]
fn a_flood_and_work_without_end_do_not_put_shutdown_off() {
    in_every_mode(|| {
        flood("request", 100, 200);
        request(0, |ev| {
            work(100);
            ev.post(Posted::Next);
        });
        run_for(100);
        signal_quit();
        run_until_exiting();
        assert!(elapsed() < 125_000, "{}", elapsed());
    });
}

#[test]
fn nginx_finds_every_timer_in_its_tree_and_they_still_fire() {
    for prompt in [true, false] {
        in_both_forms(Config { prompt, ..Config::PROMPT }, || {
            let timers = [
                Ev::new(noting("pacing")).mark(PACING).arm(10),
                awaiting(Role::Upstream, 20).read(),
                Ev::new(noting("far")).arm(200_000),
            ];
            signal_quit();
            run_until_exiting();
            assert_eq!((walk_tree(), no_timers_left()), (timers.to_vec(), -2));
            run_for(200_001);
            assert_eq!(["pacing", "timeout", "far"].map(times), [[10], [20], [200_000]]);
            assert_eq!(no_timers_left(), 0);
        });
    }
}

#[test]
fn the_worker_does_not_exit_while_work_is_queued() {
    in_every_mode(|| {
        signal_quit();
        run_until_exiting();
        batch("request", Role::Client, 10, 1000);
        iterate();
        while no_timers_left() != 0 && elapsed() < 20_000 {
            iterate();
        }
        assert_eq!((times("request").len(), no_timers_left()), (10, 0));
    });
}

#[test]
fn timeouts_still_wait_for_their_answers() {
    in_every_mode(|| {
        send(awaiting(Role::Upstream, 50), 10_000);
        signal_quit();
        run_until_exiting();
        block(1, 100);
        run_for(200);
        assert_eq!(order(), ["answer"]);
    });
}

#[test]
fn a_timer_is_not_lost_that_is_armed_from_what_an_iteration_left_posted() {
    let _sim = start(Config { prompt: false, tree: true, ..Config::MODULE });
    let arming = |name| Ev::new(move |_| _ = Ev::new(noting(name)).arm(10));
    let (accept, posted) = (arming("accept"), arming("posted"));
    let last = Ev::new(move |_| _ = (accept.post(Posted::Accept), posted.post(Posted::Now)));
    request(0, move |_| _ = last.post(Posted::Delayed));
    run_for(50);
    assert_eq!((times("accept").len(), times("posted").len()), (1, 1));
}
