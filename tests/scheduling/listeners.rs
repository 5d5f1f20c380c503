//! How much is taken from a listener, and which timeouts wait for it.

use crate::prelude::*;

const MULTI_ACCEPT: Config = Config { multi_accept: true, ..Config::PROMPT };

fn taking(port: Port, name: &'static str, micros: u64) {
    port.listen(move |_| {
        note(name);
        work(micros);
    });
}

/// A datagram listener that is never empty.
fn datagram_flood(micros: u64) {
    Port::Datagrams.listen(move |_| {
        note("datagram");
        work(micros);
        arrive(Port::Datagrams, 0, 0);
    });
    (0..200).for_each(|_| arrive(Port::Datagrams, 0, 0));
}

#[test]
fn a_listeners_turn_takes_one_or_with_multi_accept_all() {
    for port in Port::ALL {
        for (config, before_request) in [(Config::PROMPT, 1), (MULTI_ACCEPT, 10)] {
            in_both_forms(config, || {
                taking(port, "taken", 10);
                (0..10).for_each(|_| arrive(port, 0, 0));
                request(0, move |_| assert_eq!(times("taken").len(), before_request));
                run_for(1);
                assert_eq!(times("taken").len(), 10);
            });
        }
    }
}

#[test]
fn a_long_queue_takes_as_many_connections_as_stocks_batches_would() {
    let accepted = |config| {
        let _sim = start(Config { connections: 2600, ..config });
        flood("request", 2100, 20);
        taking(Port::Stream, "accept", 20);
        (0..500).for_each(|_| arrive(Port::Stream, 0, 0));
        run_for(400);
        times("accept").len()
    };
    let [stock, patched, module] = [Config::STOCK, Config::PROMPT, Config::MODULE].map(accepted);
    assert!(patched == module && (stock..stock * 3 / 2).contains(&patched), "{stock}, {patched}");
}

#[test]
fn a_storm_on_a_listener_leaves_ticks_on_time_and_requests_served() {
    for port in Port::ALL {
        in_both_forms(MULTI_ACCEPT, || {
            taking(port, "taken", 100);
            (0..3000).for_each(|_| arrive(port, 0, 0));
            request(50, noting("request"));
            ticker(PACING);
            run_for(110);
            assert_eq!(times("tick"), [20, 40, 60, 80, 100]);
            assert!(matches!(times("request")[..], [50..=53]), "{:?}", times("request"));
        });
    }
}

#[test]
fn multi_accept_empties_the_listener_although_the_table_is_nearly_full() {
    in_both_forms(Config { connections: 64, ..MULTI_ACCEPT }, || {
        (0..56).for_each(|_| _ = Conn::open(Role::Client, |_| {}));
        taking(Port::Stream, "accept", 1);
        (0..4).for_each(|_| arrive(Port::Stream, 0, 0));
        iterate();
        assert_eq!(times("accept").len(), 4);
    });
}

#[test]
fn no_handler_runs_under_the_accept_mutex() {
    in_both_forms(Config { accept_mutex: true, ..Config::PROMPT }, || {
        Port::Stream.listen(|_| note(kernel::with(|k| if k.locked { "locked" } else { "free" })));
        arrive(Port::Stream, 0, 0);
        run_for(1);
        assert_eq!(order(), ["free"]);
    });
}

#[test]
fn a_worker_without_the_accept_mutex_wakes_to_try_again() {
    in_both_forms(Config { accept_mutex: true, ..Config::PROMPT }, || {
        kernel::with(|kernel| kernel.mutex_is_elsewhere = true);
        run_for(1000);
        assert_eq!(take_polls(), [500, 500]);
    });
}

#[test]
fn a_timeout_waits_for_the_first_request_of_a_connection_that_was_waiting() {
    in_every_mode(|| {
        let guard = Ev::new(noting("timeout")).arm(50);
        Port::Stream.listen(move |_| {
            (0..5).for_each(|_| send(Conn::open(Role::Upstream, |_| work(200)), 0));
            request(0, move |_| guard.withdraw());
        });
        block(1, 100);
        arrive(Port::Stream, 10_000, 0);
        run_for(200);
        assert!(!guard.is_armed() && order().is_empty(), "{:?}", order());
    });
}

#[test]
fn a_timeout_that_a_datagram_could_answer_waits_for_the_listener() {
    in_every_mode(|| {
        let guards = [
            Ev::new(noting("timeout")).mark(TIMEOUT).arm(50),
            awaiting(Role::Session, 50).read(),
            Ev::new(noting("timeout")),
        ];
        Port::Datagrams.listen(move |tag| match tag {
            0 => _ = guards[2].arm(50),
            99 => guards.into_iter().for_each(Ev::withdraw),
            _ => work(100),
        });
        arrive(Port::Datagrams, 0, 0);
        block(1, 100);
        (1..100).for_each(|tag| arrive(Port::Datagrams, 10_000, tag));
        run_for(200);
        assert!(!guards.into_iter().any(Ev::is_armed) && order().is_empty(), "{:?}", order());
    });
}

#[test]
fn a_datagram_flood_holds_only_its_own_timeouts_and_only_for_one_buffer() {
    in_every_mode(|| {
        datagram_flood(100);
        Conn::open(Role::Session, noting("session")).read().arm(50);
        Conn::open(Role::Upstream, noting("upstream")).read().arm(50);
        Ev::new(noting("sleep")).arm(50);
        run_for(300);
        assert_eq!((times("upstream"), times("sleep")), (vec![50], vec![50]));
        assert!(matches!(times("session")[..], [70..=200]), "{:?}", times("session"));
    });
}

#[test]
fn sessions_time_out_at_once_when_connections_run_short() {
    in_both_forms(Config { connections: 64, ..Config::PROMPT }, || {
        datagram_flood(100);
        (0..50).for_each(|_| _ = awaiting(Role::Session, 50));
        run_for(60);
        assert_eq!(times("timeout"), [50; 50]);
    });
}

#[test]
fn a_datagram_flood_takes_little_from_requests() {
    let requests = |config| {
        let _sim = start(config);
        datagram_flood(50);
        flood("request", 100, 100);
        (0..100).for_each(|n| _ = awaiting(Role::Session, 1 + 4 * n));
        run_for(400);
        times("request").len()
    };
    let [stock, patched, module] = [Config::STOCK, Config::PROMPT, Config::MODULE].map(requests);
    assert!(patched == module && patched >= stock * 3 / 4, "{stock}, {patched}");
}

#[test]
fn a_modules_listener_that_gives_way_leaves_ticks_on_time_and_is_called_again() {
    in_every_mode(|| {
        let accept_all = |ev| {
            loop {
                note("accept");
                work(100);
                if should_yield() {
                    return send(Conn::of(ev), 0);
                }
            }
        };
        send(Conn::open(Role::Listener, accept_all), 0);
        request(50, noting("request"));
        ticker(PACING);
        run_for(110);
        assert_eq!((times("tick"), times("request")), (vec![20, 40, 60, 80, 100], vec![50]));
        assert!(times("accept").len() > 1000);
    });
}

#[test]
fn should_yield_under_a_listener_counts_from_each_datagram() {
    in_both_forms(MULTI_ACCEPT, || {
        Port::Datagrams.listen(|micros| {
            work(micros as u64);
            note(if should_yield() { "yields" } else { "goes on" });
        });
        [100, 100, 400, 400, 600, 100].into_iter().for_each(|tag| arrive(Port::Datagrams, 0, tag));
        run_for(5);
        assert_eq!((order(), times("goes on").len()), (vec!["goes on", "yields", "goes on"], 5));
    });
}

#[test]
fn a_timeout_that_a_late_datagram_has_lengthened_lets_the_worker_sleep() {
    let _sim = start(Config::MODULE);
    let session = Conn::open(Role::Session, noting("timeout")).read();
    Port::Datagrams.listen(move |tag| {
        if tag % 9 == 0 {
            note_progress(session.arm(50));
        }
    });
    arrive(Port::Datagrams, 0, 0);
    block(1, 100);
    (1..10).for_each(|tag| arrive(Port::Datagrams, 10_000, tag));
    run_for(500);
    assert_eq!(times("timeout"), [151]);
    assert!(take_polls().len() < 20);
}

#[test]
fn a_tick_that_a_datagram_armed_comes_before_later_timeouts_in_the_tree() {
    in_both_forms(Config { tree: true, ..Config::PROMPT }, || {
        let slow = |_| {
            note("tick");
            work(1000);
        };
        Port::Datagrams.listen(move |tag| {
            (0..tag).for_each(|_| _ = Ev::new(slow).mark(PACING).arm(40));
            arrive(Port::Datagrams, 0, 0);
        });
        arrive(Port::Datagrams, 0, 5);
        block(1, 100);
        awaiting(Role::Upstream, 50);
        run_for(110);
        assert_eq!(order(), ["tick", "timeout"]);
    });
}

#[test]
fn a_storm_of_handshakes_takes_little_more_from_kept_clients_than_on_stock() {
    let served = |config| {
        let _sim = start(config);
        flood("request", 100, 60);
        Port::Stream.listen(|_| {
            work(10);
            request(0, |ev| {
                work(700);
                Conn::of(ev).close();
            });
        });
        (0..2000).for_each(|_| arrive(Port::Stream, 0, 0));
        run_for(1000);
        times("request").len()
    };
    let [stock, patched, module] = [Config::STOCK, Config::PROMPT, Config::MODULE].map(served);
    assert!(patched.min(module) >= stock * 95 / 100, "{stock}, {patched}, {module}");
}

#[test]
fn a_light_listener_that_gives_way_keeps_its_place() {
    in_both_forms(MULTI_ACCEPT, || {
        taking(Port::Datagrams, "datagram", 5);
        let ask = |_| {
            note("request");
            work(200);
        };
        let clients: Vec<Conn> = (0..5).map(|_| request(0, ask)).collect();
        let all_ask = || clients.iter().for_each(|&client| send(client, 0));
        // Until they are no newcomers, which are light too.
        for _ in 0..6 {
            all_ask();
            run_for(2);
        }
        (0..150).for_each(|_| arrive(Port::Datagrams, 0, 0));
        all_ask();
        run_for(10);
        assert_eq!(order(), ["request", "datagram", "request"]);
    });
}
