//! Light clients do not wait for heavy ones, and nobody waits over twice as long as on stock.

use crate::prelude::*;

type Waits = Rc<RefCell<Vec<u64>>>;

/// A client whose requests cost `micros`, and who asks again `pause` after each answer. Returns
/// how long each request has waited, in microseconds.
fn client(micros: u64, pause: u64) -> Waits {
    let (waits, asked) = (Waits::default(), Cell::new(elapsed()));
    let seen = waits.clone();
    request(0, move |ev| {
        seen.borrow_mut().push(elapsed() - asked.get());
        work(micros);
        asked.set(elapsed() + pause);
        send(Conn::of(ev), pause);
    });
    waits
}

/// Leaves out the first requests, of which nothing was known.
fn longest(waits: &Waits) -> u64 {
    *waits.borrow()[3..].iter().max().expect("the client starved")
}

#[test]
fn a_cheap_client_does_not_wait_for_expensive_ones() {
    let wait = |config| {
        let _sim = start(config);
        flood("heavy", 200, 500);
        let waits = client(10, 1000);
        run_for(1000);
        longest(&waits)
    };
    assert!(wait(Config::STOCK) > 90_000);
    for wait in [Config::PROMPT, Config::MODULE].map(wait) {
        assert!(wait <= 1000, "{wait}");
    }
}

#[test]
fn a_rare_client_does_not_wait_although_its_requests_cost_the_same() {
    in_both_forms(Config::PROMPT, || {
        // It uses more than its share of so busy a worker.
        flood("heavy", 1000, 200);
        let waits = client(200, 100_000);
        run_for(2500);
        assert!(longest(&waits) <= 1000, "{waits:?}");
    });
}

#[test]
fn one_pause_of_many_heavy_clients_does_not_make_them_rare() {
    in_both_forms(Config::PROMPT, || {
        for _ in 0..1000 {
            request(0, |ev| {
                work(200);
                // The process that they are all in stops for 50 ms.
                let is_stopped = (1_500_000..1_550_000).contains(&elapsed());
                send(Conn::of(ev), if is_stopped { 1_550_000 - elapsed() } else { 100 });
            });
        }
        run_for(1000);
        let waits = client(10, 5000);
        run_for(1200);
        assert!(longest(&waits) <= 1000, "{}", longest(&waits));
    });
}

#[test]
fn a_client_is_rare_although_each_request_comes_in_two_parts() {
    in_both_forms(Config::PROMPT, || {
        flood("heavy", 500, 200);
        let (waits, asked) = (Waits::default(), Cell::new(0));
        let seen = waits.clone();
        request(0, move |ev| {
            seen.borrow_mut().push(elapsed() - asked.get());
            work(200);
            let pause = if seen.borrow().len() % 2 == 0 { 100_000 } else { 100 };
            asked.set(elapsed() + pause);
            send(Conn::of(ev), pause);
        });
        run_for(2000);
        assert!(longest(&waits) <= 1000, "{waits:?}");
    });
}

#[test]
fn alike_clients_that_pause_at_random_keep_the_kernels_order() {
    for mean in [2000.0, 10_000.0, 50_000.0] {
        in_both_forms(Config::PROMPT, || {
            let random = Rc::new(RefCell::new(fastrand::Rng::with_seed(0)));
            let (latest, overtaken) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
            for _ in 0..500 {
                let (random, latest, overtaken) =
                    (random.clone(), latest.clone(), overtaken.clone());
                let asked = Cell::new(0);
                request(0, move |ev| {
                    note("request");
                    let overtakes = latest.replace(asked.get()) > asked.get() + 1000;
                    overtaken
                        .set(overtaken.get() + usize::from(overtakes && elapsed() > 1_000_000));
                    work(200);
                    let pause = (-mean * (1.0 - random.borrow_mut().f64()).ln()) as u64;
                    asked.set(elapsed() + pause);
                    send(Conn::of(ev), pause);
                });
            }
            run_for(2000);
            let (served, overtaken) = (times("request").len(), overtaken.get());
            assert!(served > 9000 && overtaken <= 5, "{overtaken} of {served}");
        });
    }
}

#[test]
fn alike_clients_keep_the_kernels_order() {
    in_every_mode(|| {
        let waits: Vec<Waits> = (0..100).map(|_| client(200, 100)).collect();
        run_for(500);
        // Their first requests are judged as newcomers'.
        for wait in waits.iter().flat_map(|waits| waits.take().split_off(7)) {
            assert!((19_500..=20_100).contains(&wait), "{wait}");
        }
    });
}

#[test]
fn a_request_that_lost_the_cpu_does_not_make_the_others_look_light() {
    for unlucky_round in [2, 4, 12] {
        in_both_forms(Config::PROMPT, || {
            let served = Rc::new(RefCell::new(Vec::new()));
            let clients = [(); 200].map(|()| Conn::open(Role::Client, |_| {}));
            for round in 0..20 {
                for (number, conn) in clients.into_iter().enumerate() {
                    let served = served.clone();
                    conn.read().on(move |_| {
                        served.borrow_mut().push(number);
                        work(if (round, number) == (unlucky_round, 150) { 8000 } else { 20 });
                    });
                    send(conn, 0);
                }
                run_for(20);
                assert!(served.take().into_iter().eq(0..200), "{unlucky_round}, {round}");
            }
        });
    }
}

#[test]
fn nothing_overtakes_while_the_worker_keeps_up() {
    in_both_forms(Config::PROMPT, || {
        let clients = [("heavy", 400), ("heavy", 400), ("heavy", 400), ("light", 5)];
        for (name, micros) in clients {
            let conn = Conn::open(Role::Client, move |_| {
                note(name);
                work(micros);
            });
            (0..20).for_each(|round| send(conn, 1500 * round));
        }
        run_for(40);
        assert_eq!(order(), ["heavy", "light"].repeat(20));
    });
}

#[test]
fn cheap_requests_on_many_connections_do_not_starve_a_handshake() {
    let wait = |config| {
        let _sim = start(config);
        flood("cheap", 1000, 10);
        let handshakes: Vec<Waits> = (0..10).map(|_| client(3000, 100)).collect();
        run_for(600);
        handshakes.iter().map(longest).max().unwrap()
    };
    let [stock, patched, module] = [Config::STOCK, Config::PROMPT, Config::MODULE].map(wait);
    assert!(patched.max(module) <= 2 * stock, "{stock}, {patched}, {module}");
}

#[test]
fn fresh_connections_gain_at_most_half() {
    in_both_forms(Config::PROMPT, || {
        flood("kept alive", 100, 500);
        run_for(300);
        // Each looks light, for it has no history, and together they could fill the worker.
        for _ in 0..4 {
            request(0, |ev| {
                note("fresh");
                work(100);
                Conn::of(ev).close();
                send(Conn::of(ev).reopen(Role::Client), 0);
            });
        }
        run_for(500);
        let fresh = 100 * times("fresh").len();
        assert!((200_000..=255_000).contains(&fresh), "{fresh}");
    });
}

#[test]
fn a_new_light_client_does_not_wait_for_a_storm_of_handshakes() {
    in_both_forms(Config { multi_accept: true, ..Config::PROMPT }, || {
        Port::Stream.listen(|tag| {
            let handler = move |_| if tag == 0 { work(3000) } else { note("light") };
            request(0, handler).read().in_function(2 + tag);
            work(10);
        });
        (0..200).for_each(|_| arrive(Port::Stream, 0, 0));
        [100_000, 200_000].into_iter().for_each(|after| arrive(Port::Stream, after, 1));
        run_for(700);
        assert!(matches!(times("light")[..], [100..=110, 200..=210]), "{:?}", times("light"));
    });
}

/// A client whose upstream replies `delay` after each request. Returns how long the replies waited.
fn proxied(request_costs: u64, reply_costs: u64, delay: u64) -> Waits {
    let (client, waits) = (request(0, |_| {}), Waits::default());
    let replied = Rc::new(Cell::new(0));
    let (seen, replied_at) = (waits.clone(), replied.clone());
    let upstream = Conn::open(Role::Upstream, move |ev| {
        ev.cancel();
        seen.borrow_mut().push(elapsed() - replied_at.get());
        work(reply_costs);
        send(client, 100);
    });
    client.read().on(move |_| {
        work(request_costs);
        replied.set(elapsed() + delay);
        upstream.read().arm(60_000);
        send(upstream, delay);
    });
    waits
}

#[test]
fn a_reply_takes_the_lane_of_its_client() {
    in_both_forms(Config::PROMPT, || {
        let heavy: Vec<Waits> = (0..100).map(|_| proxied(5, 500, 100)).collect();
        let (light, heavy_with_cheap_replies) = (proxied(5, 5, 100), proxied(500, 5, 100));
        run_for(600);
        let later = light.take().split_off(20);
        assert!(later.iter().all(|&wait| wait <= 3000), "{later:?}");
        assert!(longest(&heavy[50]).min(longest(&heavy_with_cheap_replies)) > 10_000);
    });
}

#[test]
fn a_slow_upstream_does_not_make_its_client_look_cheap() {
    in_both_forms(Config::PROMPT, || {
        flood("heavy", 100, 500);
        let slow = proxied(5, 500, 30_000);
        run_for(2000);
        let later = slow.take().split_off(6);
        assert!(later.len() > 5 && later.iter().all(|&wait| wait > 10_000), "{later:?}");
    });
}

#[test]
fn messages_that_an_upstream_pushes_do_not_add_up() {
    in_both_forms(Config::PROMPT, || {
        flood("heavy", 100, 500);
        let upstream = Conn::open(Role::Upstream, |_| {
            note("pushed");
            work(50);
        });
        request(0, move |_| _ = upstream.read().arm(60_000));
        (0..20).for_each(|n| send(upstream, 500_000 + 100_000 * n));
        run_for(2500);
        let late: Vec<u64> = times("pushed").iter().map(|time| time % 100).collect();
        assert!(late.len() == 20 && late.iter().all(|&late| late <= 2), "{late:?}");
    });
}

/// Work of `msec` in all, which gives way whenever it is asked to.
fn download(msec: u64) {
    let left = Cell::new(10 * msec);
    request(0, move |ev| {
        while left.replace(left.get().saturating_sub(1)) != 0 {
            work(100);
            if should_yield() {
                Conn::of(ev).write().post(Posted::Next);
                return;
            }
        }
        note("downloaded");
    });
}

#[test]
fn a_light_client_does_not_wait_for_work_that_gives_way() {
    in_every_mode(|| {
        download(200);
        let waits = client(10, 1000);
        run_for(190);
        assert!(longest(&waits) <= 600, "{waits:?}");
    });
}

#[test]
fn work_that_gives_way_gets_its_half_beside_clients_that_all_look_light() {
    in_both_forms(Config::PROMPT, || {
        download(400);
        run_for(30);
        flood("request", 100, 500);
        run_for(1000);
        assert!(matches!(times("downloaded")[..], [600..=800]), "{:?}", times("downloaded"));
    });
}

#[test]
fn a_light_client_that_is_told_to_give_way_stays_light() {
    in_both_forms(Config::PROMPT, || {
        flood("heavy", 100, 3000);
        let conn = request(0, |_| work(10));
        (1..8).for_each(|round| send(conn, 400_000 * round));
        run_for(3190);
        let left = Cell::new(8);
        conn.read().on(move |ev| {
            while left.replace(left.get() - 1) != 0 {
                work(100);
                if should_yield() {
                    ev.post(Posted::Next);
                    return;
                }
            }
            note("answered");
        });
        send(conn, 0);
        let asked = elapsed() / 1000;
        run_for(400);
        assert!(times("answered")[0] - asked <= 10, "{asked}, {:?}", times("answered"));
    });
}

#[test]
fn work_that_first_gives_way_after_long_goes_behind_what_it_kept_waiting() {
    in_both_forms(Config::PROMPT, || {
        request(0, |_| {
            work(30_000);
            assert!(should_yield());
            Ev::new(noting("rest")).post(Posted::Next);
        });
        request(0, noting("request"));
        run_for(40);
        assert_eq!(order(), ["request", "rest"]);
    });
}

#[test]
fn a_batch_that_nothing_could_overtake_is_not_broken_up_by_polls() {
    in_both_forms(Config::PROMPT, || {
        batch("request", Role::Client, 100, 15);
        iterate();
        assert_eq!(times("request").len(), 100);
    });
}
