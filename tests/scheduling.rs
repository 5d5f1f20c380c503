//! The ordering rules of prompt scheduling, on a simulated clock.

use std::cell::{Cell, RefCell};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::rc::Rc;

use evcore_testhost::kernel::{self, Call, send, work};
use evcore_testhost::*;
use ngx_evcore::exports::{NGX_EVCORE_TIMER_PACING as PACING, NGX_EVCORE_TIMER_TIMEOUT as TIMEOUT};

thread_local! {
    /// What ran, and when in milliseconds from the start.
    static RAN: RefCell<Vec<(&'static str, u64)>> = const { RefCell::new(Vec::new()) };
}

fn note(name: &'static str) {
    RAN.with_borrow_mut(|ran| {
        ran.push((name, kernel::micros() / 1000 - Config::PROMPT.now as u64))
    });
}

fn noting(name: &'static str) -> impl Fn(Ev) {
    move |_| note(name)
}

fn order() -> Vec<&'static str> {
    let mut names = RAN.with_borrow(|ran| ran.iter().map(|entry| entry.0).collect::<Vec<_>>());
    names.dedup();
    names
}

fn times(name: &str) -> Vec<u64> {
    RAN.with_borrow(|ran| ran.iter().filter(|entry| entry.0 == name).map(|entry| entry.1).collect())
}

fn start(config: Config) -> Sim {
    RAN.take();
    Sim::start(config)
}

/// The rules hold with each store, each event method, and the accept mutex.
fn in_every_mode(test: impl Fn()) {
    let prompt = Config::PROMPT;
    for config in [
        prompt,
        Config { tree: true, ..prompt },
        Config { epoll: false, ..prompt },
        Config { accept_mutex: true, ..prompt },
    ] {
        println!("{config:?}");
        let _sim = start(config);
        test();
    }
}

/// `count` connections with input now, each of which takes `micros` to handle.
fn batch(name: &'static str, role: Role, count: usize, micros: u64, again: bool) {
    for _ in 0..count {
        let handler = move |ev| {
            note(name);
            work(micros);
            if again {
                send(Conn::of(ev), 100);
            }
        };
        send(Conn::open(role, handler), 0);
    }
}

fn ticker(kind: usize) -> Ev {
    let tick = |ev: Ev| {
        note("tick");
        ev.arm(20);
    };
    Ev::new(tick).mark(kind).arm(20)
}

/// A handler that blocks the worker, `after` milliseconds from now.
fn block(after: u64, msec: u64) {
    send(Conn::open(Role::Busy, move |_| work(1000 * msec)), 1000 * after);
}

/// A connection that notes "answer" or "timeout".
fn awaiting(role: Role, timeout: usize) -> Conn {
    let conn = Conn::open(role, |ev| {
        note(if ev.timed_out() { "timeout" } else { "answer" });
        ev.withdraw();
    });
    conn.read().arm(timeout);
    conn
}

#[test]
fn a_pacing_timer_fires_between_two_replies() {
    in_every_mode(|| {
        batch("reply", Role::Upstream, 100, 1000, false);
        Ev::new(noting("marked")).mark(PACING).arm(10);
        Conn::open(Role::Busy, noting("delayed")).write().edit(|ev| ev.set_delayed(1)).arm(30);
        run_for(200);
        assert_eq!((times("marked"), times("delayed")), (vec![10], vec![30]));
    });
}

#[test]
fn an_unmarked_timer_waits_for_replies_but_not_for_new_work() {
    in_every_mode(|| {
        batch("request", Role::Idle, 100, 1000, false);
        batch("reply", Role::Upstream, 20, 1000, false);
        Ev::new(noting("timer")).arm(10);
        run_for(200);
        assert_eq!(order(), ["reply", "request", "timer", "request"]);
        assert!(times("timer")[0] <= 26, "{:?}", times("timer"));
    });
}

#[test]
fn an_unmarked_tick_keeps_its_rate_under_saturating_requests_where_stock_does_not() {
    let ticks = |config| {
        let _sim = start(config);
        batch("request", Role::Idle, 1000, 200, true);
        ticker(0);
        run_for(1001);
        (times("tick").iter().filter(|&&time| time <= 1000).count(), times("request").len())
    };
    let (stock, prompt) = (ticks(Config::STOCK), ticks(Config::PROMPT));
    assert!(stock.0 <= 10, "{stock:?}");
    assert_eq!(prompt.0, 50);
    assert!(prompt.1 >= 4990, "{prompt:?}");
}

#[test]
fn dear_replies_are_kept_from_bunching_while_a_tick_runs() {
    let _sim = start(Config::PROMPT);
    for _ in 0..500 {
        let client = Conn::open(Role::Idle, |_| {});
        let upstream = Conn::open(Role::Upstream, move |_| {
            work(200);
            send(client, 100);
        });
        client.read().on(move |_| {
            work(20);
            send(upstream, 100);
        });
        send(client, 0);
    }
    ticker(0);
    run_for(2000);
    assert!(
        times("tick").iter().filter(|&&time| time >= 1000).count() >= 47,
        "{:?}",
        times("tick")
    );
}

#[test]
fn a_private_timer_does_not_overtake_the_reply_that_it_guards() {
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
fn a_timeout_waits_for_input_at_the_back_of_the_new_work() {
    in_every_mode(|| {
        batch("request", Role::Idle, 1000, 200, false);
        send(awaiting(Role::Idle, 50), 40_000);
        run_for(400);
        assert_eq!(order(), ["request", "answer"]);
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
    assert_eq!((timeouts(Config::STOCK), timeouts(Config::PROMPT)), (488, 0));
    // An epoll that a module has wrapped posts its events, a list at a time.
    assert_eq!(timeouts(Config { epoll: false, wrapped: true, ..Config::PROMPT }), 0);
}

#[test]
fn poll_and_select_are_asked_once_an_iteration() {
    let _sim = start(Config { epoll: false, ..Config::PROMPT });
    send(awaiting(Role::Upstream, 10), 0);
    work(20_000);
    iterate();
    assert_eq!(order(), ["answer"]);
    assert_eq!(kernel::with(|kernel| kernel.calls.len()), 1);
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
    let _sim = start(Config::PROMPT);
    awaiting(Role::Upstream, 100);
    kernel::with(|kernel| kernel.limit = u64::MAX);
    iterate();
    assert_eq!(times("timeout"), [100]);
}

#[test]
fn a_silent_peer_is_cut_within_one_round_of_a_flood() {
    in_every_mode(|| {
        batch("request", Role::Idle, 500, 200, true);
        awaiting(Role::Upstream, 250);
        run_for(1000);
        assert!(matches!(times("timeout")[..], [250..=355]), "{:?}", times("timeout"));
    });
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
    timers.iter().for_each(|ev| _ = ev.arm(200));
    run_for(80);
    timers.iter().for_each(|ev| _ = ev.arm(200));
    run_for(400);
    assert_eq!(
        ["own", "marked", "unmarked", "pacing"].map(|name| times(name)[0]),
        [280, 280, 200, 200]
    );
}

#[test]
fn a_timeout_counts_from_its_arming_inside_a_long_handler() {
    let _sim = start(Config::PROMPT);
    let slow = |_| {
        work(700_000);
        awaiting(Role::Upstream, 500);
    };
    send(Conn::open(Role::Idle, slow), 0);
    run_for(2000);
    assert_eq!(times("timeout"), [1200]);
}

#[test]
fn a_timeout_waits_for_a_reader_that_goes_on_in_later_iterations() {
    in_every_mode(|| {
        let guard = Ev::new(noting("timeout")).mark(TIMEOUT).arm(50);
        block(1, 100);
        let records = Cell::new(5);
        let reader = move |ev: Ev| match records.replace(records.get() - 1) {
            0 => guard.cancel(),
            _ => _ = ev.post(Posted::Next),
        };
        send(Conn::open(Role::Busy, reader), 10_000);
        run_for(200);
        assert!(!guard.is_armed() && order().is_empty(), "{:?}", order());
    });
}

#[test]
fn an_endless_reader_holds_timers_back_only_so_long() {
    let _sim = start(Config::PROMPT);
    let reader = |ev: Ev| {
        work(100);
        ev.post(Posted::Next);
    };
    send(Conn::open(Role::Busy, reader), 0);
    awaiting(Role::Upstream, 100);
    Ev::new(noting("sleep")).arm(100);
    run_for(300);
    assert_eq!((times("sleep"), times("timeout")), (vec![101], vec![150]));
}

/// A datagram listener that reads one a call, and passes it to `receive`. Returns its peer.
fn datagram_listener(receive: impl Fn(u8) + 'static) -> UnixDatagram {
    let (ours, peer) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let fd = ours.as_raw_fd();
    let listener = Conn::open(Role::Datagrams(fd), move |_| {
        let mut datagram = [0];
        if ours.recv(&mut datagram).is_ok() {
            receive(datagram[0]);
        }
    });
    // SAFETY: one request, as the count says.
    kernel::readable_while(
        listener,
        move || unsafe { libc::poll(&mut libc::pollfd { fd, events: 1, revents: 0 }, 1, 0) } > 0,
    );
    peer
}

#[test]
fn a_timeout_waits_for_the_datagrams_in_a_listener() {
    in_every_mode(|| {
        let session = Ev::new(noting("timeout")).mark(TIMEOUT).arm(50);
        let peer = datagram_listener(move |byte| {
            if byte == 99 {
                session.cancel()
            }
        });
        let blocker = move |_| {
            (0..100).for_each(|byte| _ = peer.send(&[byte]).unwrap());
            work(100_000);
        };
        send(Conn::open(Role::Busy, blocker), 1000);
        run_for(200);
        assert!(!session.is_armed() && order().is_empty(), "{:?}", order());
    });
}

#[test]
fn a_datagram_flood_does_not_hold_a_timeout_for_ever() {
    let _sim = start(Config::PROMPT);
    let peer = Rc::new(RefCell::new(None::<UnixDatagram>));
    let flooder = peer.clone();
    peer.replace(Some(datagram_listener(move |_| {
        work(10);
        flooder.borrow().as_ref().unwrap().send(&[0]).unwrap();
    })));
    peer.borrow().as_ref().unwrap().send(&[0]).unwrap();
    awaiting(Role::Upstream, 50);
    run_for(1000);
    assert!(matches!(times("timeout")[..], [51..1000]), "{:?}", times("timeout"));
}

#[test]
fn a_zero_delay_fires_in_the_iteration_that_armed_it() {
    in_every_mode(|| {
        let request = |ev: Ev| {
            if ev.timed_out() {
                note("timeout");
            } else {
                Ev::new(noting("posted")).post(Posted::Now);
                ev.arm(0);
                Ev::new(noting("unmarked")).arm_prebuilt(0);
            }
        };
        send(Conn::open(Role::Idle, request), 0);
        iterate();
        assert_eq!(order(), ["timeout", "unmarked", "posted"]);
    });
}

#[test]
fn endless_rearming_leaves_requests_served_and_ticks_on_time() {
    in_every_mode(|| {
        let endless = |ev: Ev| {
            work(2);
            ev.arm(0);
        };
        Ev::new(endless).arm(0);
        batch("request", Role::Idle, 100, 200, true);
        ticker(0);
        run_for(1000);
        assert!(times("request").len() > 1500, "{}", times("request").len());
        assert!(times("tick").len() >= 44, "{}", times("tick").len());
    });
}

#[test]
fn a_timer_and_a_posted_event_that_feed_each_other_leave_requests_served() {
    for (kind, delay, micros) in [(0, 0, 20), (PACING, 2, 2500)] {
        let _sim = start(Config::PROMPT);
        let timer = Ev::new(|_| {}).mark(kind).arm(delay);
        let posted = Ev::new(move |_| {
            // It ends after a second, so that the fault is a failure and not a hang.
            if kernel::now() < Config::PROMPT.now + 1000 {
                timer.arm(delay);
            }
            work(micros);
        });
        timer.on(move |_| _ = posted.post(Posted::Now));
        send(Conn::open(Role::Idle, noting("request")), 100_000);
        run_for(200);
        assert!(matches!(times("request")[..], [100..=106]), "{:?}", times("request"));
    }
}

#[test]
fn a_pacing_timer_that_posts_keeps_its_rate_in_a_long_posted_queue() {
    let _sim = start(Config { epoll: false, ..Config::PROMPT });
    batch("reply", Role::Upstream, 500, 200, false);
    let posted = Ev::new(|_| {});
    ticker(PACING).on(move |ev| {
        note("tick");
        posted.post(Posted::Now);
        ev.arm(20);
    });
    run_for(90);
    assert_eq!(times("tick")[..4], [20, 40, 60, 80]);
}

#[test]
fn an_event_that_a_module_posts_to_the_accept_queue_runs() {
    in_every_mode(|| {
        Ev::new(noting("posted")).post(Posted::Accept);
        run_for(10);
        assert_eq!(times("posted"), [0]);
    });
}

#[test]
fn a_mass_expiry_of_any_kind_leaves_requests_served() {
    for kind in [0, PACING, TIMEOUT] {
        let _sim = start(Config::PROMPT);
        let fired = Rc::new(Cell::new(0));
        for _ in 0..100_000 {
            let fired = fired.clone();
            let handler = move |_| {
                work(5);
                fired.set(fired.get() + 1);
            };
            Ev::new(handler).mark(kind).arm(10);
        }
        send(Conn::open(Role::Idle, noting("request")), 100_000);
        run_for(600);
        assert!(matches!(times("request")[..], [100..=102]), "{:?}", times("request"));
        assert_eq!(fired.get(), 100_000);
    }
}

#[test]
fn a_flood_of_replies_leaves_many_timers_keeping_up() {
    let _sim = start(Config::PROMPT);
    batch("reply", Role::Upstream, 500, 200, true);
    for _ in 0..5000 {
        let handler = |_| {
            note("timer");
            work(10);
        };
        Ev::new(handler).arm(10);
    }
    run_for(260);
    assert_eq!(times("timer").len(), 5000);
}

#[test]
fn busy_sessions_do_not_crowd_out_new_work() {
    let _sim = start(Config::PROMPT);
    batch("bulk", Role::Busy, 100, 50, true);
    batch("request", Role::Idle, 900, 20, true);
    ticker(0);
    run_for(1000);
    assert!(times("request").len() * 20 >= times("bulk").len() * 50);
}

#[test]
fn a_handler_gives_way_to_pacing_and_unmarked_timers_but_never_to_a_timeout() {
    for (kind, gives_way_at) in [(PACING, 10), (0, 10), (TIMEOUT, 50)] {
        let _sim = start(Config::PROMPT);
        Ev::new(|_| {}).mark(kind).arm(10);
        let reader = |_| {
            for _ in 0..500 {
                work(100);
                if should_yield() {
                    break;
                }
            }
            note("returned");
        };
        send(Conn::open(Role::Busy, reader), 0);
        iterate();
        assert_eq!(times("returned"), [gives_way_at]);
        assert!(!should_yield());
    }
}

#[test]
fn a_listener_that_gave_way_goes_on_first_and_a_storm_cannot_keep_the_loop() {
    in_every_mode(|| {
        let accept_all = |_| {
            loop {
                note("accept");
                work(100);
                if should_yield() {
                    break;
                }
            }
        };
        kernel::readable_while(Conn::open(Role::Listener, accept_all), || true);
        batch("request", Role::Idle, 1, 0, false);
        ticker(PACING);
        run_for(200);
        assert_eq!(times("tick")[..9], [20, 40, 60, 80, 100, 120, 140, 160, 180]);
        let accepted_first =
            RAN.with_borrow(|ran| ran.iter().take_while(|entry| entry.0 != "request").count());
        assert_eq!(accepted_first, 512 + 2);
    });
}

#[test]
fn a_worker_that_backs_off_accepts_only_under_the_mutex() {
    let _sim = start(Config { accept_mutex: true, ..Config::PROMPT });
    let accept = |_| note(if kernel::with(|kernel| kernel.locked) { "locked" } else { "unlocked" });
    kernel::readable_while(Conn::open(Role::Listener, accept), || true);
    iterate();
    kernel::back_off(5);
    iterate();
    kernel::with(|kernel| kernel.mutex_is_elsewhere = true);
    iterate();
    assert_eq!((order(), times("locked").len()), (vec!["locked"], 2));
}

#[test]
fn queued_work_does_not_reach_a_connection_that_was_reused_twice() {
    let _sim = start(Config::PROMPT);
    batch("request", Role::Idle, 10, 1000, false);
    let victim = Conn::open(Role::Idle, noting("stale"));
    send(victim, 0);
    let reuse = move |_| {
        for _ in 0..2 {
            victim.close();
            victim.reopen(Role::Upstream);
        }
    };
    Ev::new(reuse).arm(3);
    run_for(50);
    assert_eq!(order(), ["request"]);
}

#[test]
fn requests_that_have_come_are_served_before_shutdown_closes_their_connections() {
    let _sim = start(Config::PROMPT);
    batch("request", Role::Idle, 600, 200, false);
    send(Conn::open(Role::Upstream, |_| signal_quit()), 0);
    ticker(0);
    iterate();
    assert_eq!(times("request").len(), 600);
}

#[test]
fn timer_resolution_schedules_by_the_coarse_clock_alone() {
    let _sim = start(Config { timer_resolution: 100, ..Config::PROMPT });
    Ev::new(noting("sleep")).arm(120);
    awaiting(Role::Upstream, 250);
    run_for(350);
    assert_eq!((times("sleep"), times("timeout")), (vec![200], vec![300]));
    let calls = kernel::with(|kernel| kernel.calls.clone());
    assert!(
        calls.iter().all(|call| matches!(call, Call::Poll { timeout: -1 | 0, .. })),
        "{calls:?}"
    );
}

#[test]
fn a_nested_drain_of_a_private_queue_fires_no_timer() {
    let _sim = start(Config::PROMPT);
    Ev::new(noting("timer")).mark(PACING).arm(1);
    let outer = |_| {
        work(5000);
        should_yield();
        Ev::new(noting("private")).post(Posted::Private);
        process(Posted::Private);
        note("returned");
    };
    send(Conn::open(Role::Busy, outer), 0);
    iterate();
    assert_eq!(order(), ["private", "returned", "timer"]);
}

#[test]
fn openrestys_delayed_events_skip_one_iteration_and_never_let_the_poll_block() {
    for prompt in [true, false] {
        let _sim = start(Config { prompt, ..Config::PROMPT });
        let sleep_zero = |ev: Ev| {
            note("resumed");
            ev.edit(|ev| ev.set_delayed(1)).post(Posted::Delayed);
        };
        Ev::new(sleep_zero).post(Posted::Delayed);
        (0..3).for_each(|_| iterate());
        assert_eq!(times("resumed").len(), 3);
        let calls = kernel::with(|kernel| kernel.calls.clone());
        assert!(
            calls.iter().all(|call| matches!(call, Call::Poll { timeout: 0, .. })),
            "{calls:?}"
        );
    }
}

#[test]
fn lag_counts_the_wait_in_the_kernel_and_not_an_old_stall() {
    for prompt in [true, false] {
        let _sim = start(Config { prompt, ..Config::PROMPT });
        let lags = Rc::new(RefCell::new(Vec::new()));
        let seen = lags.clone();
        let client = Conn::open(Role::Idle, move |_| seen.borrow_mut().push(loop_lag()));
        block(10, 300);
        send(client, 20_000);
        block(400, 300);
        send(client, 900_000);
        run_for(1000);
        assert_eq!(*lags.borrow(), [300, 0]);
    }
}
