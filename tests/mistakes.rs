//! Modules' mistakes, as far as a simulation can make them. tests/nginx has the rest.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::rc::Rc;

use evcore_testhost::*;

fn counter() -> (Ev, Rc<Cell<usize>>) {
    let count = Rc::new(Cell::new(0));
    let seen = count.clone();
    (Ev::new(move |_| seen.set(seen.get() + 1)), count)
}

fn in_every_store(test: impl Fn()) {
    for (tree, ledger) in [(false, false), (true, false), (false, true), (true, true)] {
        let _sim = Sim::start(Config { tree, ledger, ..Config::PROMPT });
        test();
    }
}

#[test]
fn a_second_cancel_harms_no_other_timer() {
    in_every_store(|| {
        let (bystander, fired) = counter();
        let ev = Ev::new(|_| {}).arm(10);
        bystander.arm(10);
        ev.cancel();
        ev.cancel();
        ev.cancel_prebuilt();
        Ev::new(|_| {}).cancel();
        run_for(20);
        assert_eq!(fired.get(), 1);
    });
}

#[test]
fn timers_from_before_a_second_init_can_be_cancelled_and_armed_again() {
    in_every_store(|| {
        let old: Vec<_> = (0..9).map(|_| counter()).collect();
        old.iter().for_each(|(ev, _)| _ = ev.arm(10));
        timer_init();
        assert!(take_log()[0].contains("initialised twice, 9 armed timers dropped"));
        let (new, fired) = counter();
        new.arm(10);
        old[0].0.cancel();
        old[4].0.cancel_prebuilt();
        old[8].0.arm(1000);
        run_for(2000);
        assert_eq!(fired.get(), 1);
        assert_eq!(
            old.iter().map(|(_, count)| count.get()).collect::<Vec<_>>(),
            [0, 0, 0, 0, 0, 0, 0, 0, 1]
        );
    });
}

#[test]
fn extreme_delays_disturb_no_other_timer() {
    in_every_store(|| {
        let delays = [isize::MAX, 10, isize::MIN, -1, isize::MAX - 5, 1 << 32];
        let counts = delays.map(|delay| {
            let (ev, count) = counter();
            ev.arm(delay as usize);
            count
        });
        run_for(20);
        assert_eq!(counts.map(|count| count.get()), [0, 1, 1, 1, 0, 0]);
    });
}

#[test]
fn a_huge_delay_is_cut_on_an_empty_wheel_too() {
    for power in 49..63 {
        let _sim = Sim::start(Config::PROMPT);
        let ev = Ev::new(|_| {}).arm((1 << power) + 3_600_000);
        assert_eq!(ev.get().timer.key, kernel::now() + (1 << 48), "2^{power}");
    }
}

#[test]
fn a_wait_beyond_an_int_is_cut_to_one() {
    let _sim = Sim::start(Config::PROMPT);
    Ev::new(|_| {}).arm((1 << 32) + 2005);
    iterate();
    let calls = kernel::with(|kernel| kernel.calls.clone());
    assert!(matches!(calls[..], [kernel::Call::Poll { timeout: i32::MAX, .. }]), "{calls:?}");
}

#[test]
fn endless_rearming_ends_an_expiry_in_stock_order_too() {
    let _sim = Sim::start(Config { prompt: false, ..Config::PROMPT });
    let ev = Ev::new(|ev| _ = ev.arm(0)).arm(0);
    expire();
    assert!(ev.is_armed());
}

#[test]
fn a_second_cancel_of_a_connections_timeout_harms_nothing() {
    in_every_store(|| {
        let ev = Conn::open(Role::Client, |_| {}).read().arm(10);
        ev.cancel();
        ev.cancel();
        ev.arm(30);
        run_for(40);
        assert!(ev.timed_out());
    });
}

fn zero_timer(ev: Ev) -> Ev {
    ev.edit(|ev| {
        // SAFETY: plain data, for which zero is a value.
        ev.timer = unsafe { std::mem::zeroed() };
        ev.set_timer_set(0);
    })
}

#[test]
fn without_the_ledger_a_broken_list_aborts_and_says_why() {
    if let Ok(form) = std::env::var("BREAK_A_LIST") {
        let _sim = Sim::start(if form == "module" { Config::MODULE } else { Config::PROMPT });
        let timers = [(); 3].map(|()| Ev::new(|_| {}).arm(10));
        run_for(1);
        zero_timer(timers[1]);
        return run_for(20);
    }
    // The runner is qemu, where this is a cross build.
    let script = r#"ulimit -c 0
        exec $CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER "$0" --nocapture a_broken_list_aborts"#;
    for form in ["patched", "module"] {
        let child = Command::new("sh")
            .args(["-c", script])
            .arg(std::env::current_exe().unwrap())
            .env("BREAK_A_LIST", form)
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&child.stderr);
        assert_eq!(child.status.signal(), Some(libc::SIGABRT), "{log}");
        assert!(log.contains("freed or overwritten while its timer was armed"), "{log}");
    }
}

mod with_the_ledger {
    use super::*;

    /// Harms the middle one of three timers in a list, and checks that the others still fire.
    fn survives(harm: impl Fn(Ev)) {
        for delay in [0, 10, 150_000] {
            let _sim = Sim::start(Config { ledger: true, ..Config::PROMPT });
            let timers = [counter(), counter(), counter()];
            timers.iter().for_each(|(ev, _)| _ = ev.arm(delay));
            run_for(u64::from(delay != 0));
            harm(timers[1].0);
            run_for(200_000);
            assert_eq!([timers[0].1.get(), timers[2].1.get()], [1, 1]);
            assert_eq!(find(), INFINITE);
        }
    }

    #[test]
    fn an_event_zeroed_while_armed() {
        survives(|ev| _ = zero_timer(ev));
    }

    #[test]
    fn an_event_zeroed_and_armed_again() {
        survives(|ev| _ = zero_timer(ev).arm(10));
    }

    #[test]
    fn an_event_overwritten_while_armed() {
        // SAFETY: the event is live, and the library must not follow what is now in it.
        survives(|ev| unsafe { (&raw mut (*ev.0).timer).write_bytes(0xA5, 1) });
    }

    #[test]
    fn a_copy_of_an_armed_event_is_cancelled() {
        survives(|ev| Ev::new(|_| {}).edit(|copy| *copy = ev.get()).cancel());
    }

    #[test]
    fn an_event_zeroed_before_the_move_to_tree_form() {
        survives(|ev| {
            zero_timer(ev);
            use_rbtree();
        });
    }
}
