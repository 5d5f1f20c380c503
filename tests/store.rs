//! The timer store's edges, through the exported symbols.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::{Cell, RefCell};
use std::rc::Rc;

use evcore_testhost::*;
use ngx_evcore::nginx::ngx_evcore_field_t;

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const HOUR: usize = 3_600_000;
const LIBRARY: Config = Config { prompt: false, ..Config::PROMPT };

type Fired = Rc<RefCell<Vec<usize>>>;

fn recorder(fired: &Fired) -> Ev {
    let fired = fired.clone();
    Ev::new(move |ev| fired.borrow_mut().push(ev.id()))
}

/// Sleeps as `find` says until no timer is left, and returns the number of wake-ups.
fn sleep_through() -> usize {
    std::iter::from_fn(|| Some(find()).filter(|&wait| wait != INFINITE))
        .map(|wait| {
            kernel::jump(wait as isize);
            expire();
        })
        .count()
}

#[test]
fn equal_deadlines_keep_arming_order_while_a_big_bucket_is_on_its_way_down() {
    let _sim = Sim::start(LIBRARY);
    let (fired, deadline) = (Fired::default(), kernel::now() + 5 * HOUR);
    let mut armed = Vec::new();
    for distance in [5 * HOUR, HOUR, 132_000, 130_000, 98_000, 97_999, 97_998, 1] {
        kernel::jump((deadline - distance - kernel::now()) as isize);
        expire();
        armed.extend((0..1000).map(|_| recorder(&fired).arm(distance).id()));
    }
    sleep_through();
    assert_eq!(kernel::now(), deadline);
    assert_eq!(*fired.borrow(), armed);
}

#[test]
fn every_timer_fires_on_its_very_millisecond() {
    let _sim = Sim::start(Config { now: usize::MAX - 40_000, ..LIBRARY });
    let on_time = Rc::new(Cell::new(0));
    let delays =
        (0..40).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]).chain(131_060..131_080);
    for delay in delays {
        let (deadline, on_time) = (kernel::now().wrapping_add(delay), on_time.clone());
        Ev::new(move |_| on_time.set(on_time.get() + usize::from(kernel::now() == deadline)))
            .arm(delay);
    }
    sleep_through();
    assert_eq!(on_time.get(), 140);
}

#[test]
fn a_far_timer_costs_one_extra_wake_up() {
    let _sim = Sim::start(LIBRARY);
    Ev::new(|_| {}).arm(30 * 24 * HOUR);
    assert_eq!(sleep_through(), 2);
}

#[test]
fn cancelled_timers_cause_no_wake_up() {
    let _sim = Sim::start(LIBRARY);
    Ev::new(|_| {}).arm(70_000);
    for delay in [5, 60_000, HOUR] {
        let ev = Ev::new(|_| {}).arm(delay);
        find();
        ev.cancel();
    }
    assert_eq!(sleep_through(), 1);
}

#[test]
fn a_slot_that_is_reused_a_lap_later_is_not_mistaken_for_the_old_deadline() {
    let _sim = Sim::start(LIBRARY);
    let first = Ev::new(|_| {}).arm(10);
    Ev::new(|_| {}).arm(5000);
    assert_eq!(find(), 10);
    first.cancel();
    kernel::jump(20);
    expire();
    first.arm(131_072 - 10);
    assert_eq!(find(), 4980);
}

#[test]
fn nothing_allocates() {
    let _sim = Sim::start(Config::PROMPT);
    let own = (0..1000).map(|_| Conn::open(Role::Client, |_| {}).read());
    let events: Vec<Ev> = (0..2000).map(|_| Ev::new(|_| {})).chain(own).collect();
    let before = ALLOCATIONS.get();
    for (n, ev) in events.iter().enumerate() {
        ev.arm(n * n).arm_prebuilt(n * n + 400);
    }
    events.iter().step_by(3).for_each(|ev| ev.cancel());
    assert!(sleep_through() >= 2000);
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn a_timer_armed_in_the_past_stays_behind_an_equal_one_in_the_tree() {
    let _sim = Sim::start(Config::PROMPT);
    let overdue = Ev::new(|_| {}).arm(7);
    kernel::jump(8);
    let past = Ev::new(|_| {}).arm(1usize.wrapping_neg());
    use_rbtree();
    assert_eq!(walk_tree(), [overdue, past]);
}

#[test]
fn the_move_to_tree_form_takes_timers_from_every_level() {
    let _sim = Sim::start(Config::PROMPT);
    let events = [0, 1, 60_000, HOUR, 1000 * HOUR].map(|delay| Ev::new(|_| {}).arm(delay));
    assert_eq!(walk_tree(), []);
    use_rbtree();
    assert_eq!(walk_tree(), events);
    let later = Ev::new(|_| {}).arm(2);
    assert_eq!(walk_tree()[2], later);
}

#[test]
fn an_idle_worker_with_100_000_closed_connections_behind_it_goes_back_to_sleep() {
    story::in_both_forms(Config { connections: 100_002, ..Config::PROMPT }, || {
        let conns: Vec<Conn> = (0..100_000).map(|_| Conn::open(Role::Client, |_| {})).collect();
        conns.iter().enumerate().for_each(|(n, conn)| _ = conn.read().arm(10_000 + n / 2));
        run_for(1);
        conns.into_iter().for_each(Conn::close);
        story::take_polls();
        run_for(100_000);
        // Dropping the stand-ins takes some steps, with a poll between them that does not sleep.
        let polls = story::take_polls();
        let (last, steps) = polls.split_last().unwrap();
        assert!(*last == -1 && steps.len() < 1000 && steps.iter().all(|&timeout| timeout == 0));
    });
}

#[test]
fn a_connections_timeout_that_moves_either_way_fires_once_at_its_last_deadline() {
    for delays in [[1000, 5000], [5000, 1000], [1000, 40 * 24 * HOUR], [40 * 24 * HOUR, 1000]] {
        story::in_both_forms(Config::PROMPT, || {
            let ev = Conn::open(Role::Client, story::noting("timeout")).read();
            let deadline = kernel::now() + delays[1];
            delays.into_iter().for_each(|delay| _ = ev.arm(delay));
            sleep_through();
            assert_eq!((kernel::now(), story::times("timeout").len()), (deadline, 1));
        });
    }
}

#[test]
fn a_connection_does_not_inherit_the_timeout_of_the_last_in_its_place() {
    story::in_both_forms(Config::PROMPT, || {
        let conn = story::awaiting(Role::Client, 100);
        conn.close();
        conn.reopen(Role::Client).read().arm(500);
        run_for(1000);
        assert_eq!((story::times("timeout"), story::take_polls()), (vec![500], vec![500, -1]));
    });
}

#[test]
fn a_host_with_other_layouts_is_refused_by_the_fields_name() {
    let sim = Sim::start(LIBRARY);
    for (name, words) in
        [(c"ngx_event_t.cancelable", "is bit "), (c"ngx_connection_t.fd", "4 bytes at offset 25")]
    {
        let (result, log) = sim.attach_changed(|host| {
            // SAFETY: the test host's fields are a writable array, with C strings for names.
            let field: &mut ngx_evcore_field_t = unsafe {
                let fields = std::slice::from_raw_parts_mut(host.fields.cast_mut(), host.nfields);
                fields
                    .iter_mut()
                    .find(|field| std::ffi::CStr::from_ptr(field.name) == name)
                    .unwrap()
            };
            field.offset += 8;
        });
        assert_eq!(result, -1);
        assert!(
            [name.to_str().unwrap(), words, "to rebuild"].iter().all(|part| log[0].contains(part)),
            "{log:?}"
        );
    }
    let (result, log) = sim.attach_changed(|host| host.version = c"0.0.1".as_ptr());
    assert!(result == -1 && log[0].contains("version 0.0.1"), "{log:?}");
}

#[test]
fn a_timeout_that_has_moved_weeks_away_causes_no_wake_up_where_it_was() {
    story::in_both_forms(Config::PROMPT, || {
        Conn::open(Role::Client, |_| {}).read().arm(10).arm(40 * 24 * HOUR);
        assert!(find() > 24 * HOUR);
    });
}

#[test]
fn input_just_before_a_far_timer_needs_attention_causes_no_spin() {
    story::in_both_forms(Config::PROMPT, || {
        Ev::new(story::noting("far")).arm(200_000);
        story::request(197_900, |_| {});
        run_for(201_000);
        assert!(story::times("far") == [200_000] && story::take_polls().len() < 10);
    });
}
