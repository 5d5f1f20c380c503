//! Modules' mistakes, as far as a simulation can make them. tests/nginx has the rest.

use std::cell::Cell;
use std::rc::Rc;

use evcore_testhost::*;

fn counter() -> (Ev, Rc<Cell<usize>>) {
    let count = Rc::new(Cell::new(0));
    let seen = count.clone();
    (Ev::new(move |_| seen.set(seen.get() + 1)), count)
}

fn in_both_forms(test: impl Fn()) {
    for tree in [false, true] {
        let _sim = Sim::start(Config { tree, ..Config::PROMPT });
        test();
    }
}

#[test]
fn a_second_cancel_harms_no_other_timer() {
    in_both_forms(|| {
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
    in_both_forms(|| {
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
    in_both_forms(|| {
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
    let _sim = Sim::start(Config { stock: false, ..Config::STOCK });
    let ev = Ev::new(|ev| _ = ev.arm(0)).arm(0);
    expire();
    assert!(ev.is_armed());
}

#[cfg(ngx_debug)]
mod with_debug {
    use super::*;

    /// Harms the middle one of three timers in a list, and checks that the others still fire.
    fn survives(harm: impl Fn(Ev)) {
        for delay in [0, 10, 100_000] {
            let _sim = Sim::start(Config::PROMPT);
            let timers = [counter(), counter(), counter()];
            timers.iter().for_each(|(ev, _)| _ = ev.arm(delay));
            harm(timers[1].0);
            run_for(200_000);
            assert_eq!([timers[0].1.get(), timers[2].1.get()], [1, 1]);
            assert_eq!(find(), INFINITE);
        }
    }

    fn zero_timer(ev: Ev) -> Ev {
        ev.edit(|ev| {
            // SAFETY: plain data, for which zero is a value.
            ev.timer = unsafe { std::mem::zeroed() };
            ev.set_timer_set(0);
        })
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
